"""The default job on a real GPU, at the default level and sizes. `make gpu` runs these."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from cxrfed.client.inference.loading import open_model
from cxrfed.client.scoring.scores import judge_all
from cxrfed.client.training.accelerate import SWITCH
from cxrfed.common.config.settings import Simulation
from cxrfed.simulation.phantoms import PhantomSite, write_site
from cxrfed.simulation.sites import SimulatedSite
from tests.support import metrics, needs_gpu, simulate

pytestmark = [needs_gpu, pytest.mark.slow]

ON_THE_SECOND = """
import sys, torch, cxrfed
from concurrent.futures import ThreadPoolExecutor
from tests.support import simulate
from pathlib import Path
data, out = map(Path, sys.argv[1:])
model = cxrfed.load_model(simulate(out, "rounds=1", "device=cuda:1", data=data) / "model", "cuda:1")
ThreadPoolExecutor().submit(lambda: model.predict(next(data.rglob("*.png")))).result()
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""


@pytest.fixture(scope="module", autouse=True)
def default_level():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(SWITCH, raising=False)
        yield


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Large enough for whole batches."""
    return write_site(tmp_path_factory.mktemp("data") / "one", PhantomSite((220, 220, 220)))


@pytest.fixture(scope="module")
def run(site, tmp_path_factory):
    torch.cuda.reset_peak_memory_stats()
    folder = simulate(tmp_path_factory.mktemp("runs") / "default", data=site.parent)
    assert torch.cuda.max_memory_allocated() > 100e6
    return folder


def test_the_default_job_learns(run):
    assert metrics(run)["test"]["all"]["accuracy"] > 0.8


def test_a_gpu_and_a_cpu_give_a_film_the_same_probabilities(run, site):
    """These are the scores that `calibrate` cuts and `predict` prints."""
    there, here = (open_model(run / "model", name) for name in ("cuda", "cpu"))
    films = SimulatedSite("one", (site,)).read_films(Simulation(), here.spec).splits["test"]
    assert np.allclose(judge_all(there, films)[0], judge_all(here, films)[0], rtol=1e-4, atol=1e-4)


def test_no_step_waits_for_the_gpu(site, tmp_path):
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def count(*step):
            waits.append(sum("synchronizing" in str(each.message) for each in caught))

        torch.cuda.set_sync_debug_mode("warn")
        try:
            with register_optimizer_step_post_hook(count):
                simulate(tmp_path / "run", "rounds=1", data=site.parent)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Moving the network to the GPU does wait, which shows that waits are counted.
    assert len(waits) >= 24 and waits[-1] == waits[0] > 0


def test_work_on_the_second_gpu_leaves_the_first_alone(site, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    said = subprocess.check_output([sys.executable, "-c", ON_THE_SECOND, site.parent, tmp_path / "run"], text=True)
    assert said.splitlines()[-1] == "[False, True]"
