"""What differs on a GPU, tried without one. Each command on the stand-in device runs in a process of its own."""

import csv
import json
import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from cxrfed.client import device
from cxrfed.client.answers.dp_handler import DPHandler
from cxrfed.client.config.policy import Policy
from cxrfed.client.oversight.ledger import Ledger
from cxrfed.client.training import accelerate
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.folder import load_model
from cxrfed.common.protocol.messages import DPGradientRequest
from cxrfed.common.protocol.vector import to_vector
from cxrfed.simulation.phantoms import PhantomSite, write_federation, write_site
from cxrfed.simulation.sites import read_site
from tests import stand_in
from tests.client.fitted import COVID, FINDINGS, fitted_model, phantom_site
from tests.processes import Forked
from tests.support import TINY, command, metrics, rounds, simulate, weights
from tests.visits import Visit

pytestmark = pytest.mark.slow

SHORT = (*TINY, "rounds=2", "threads=1")
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider passing"
FATAL = "CUDA error: an illegal memory access was encountered"
# Every network runs it, and the trial step does not.
IN_A_NETWORK = "native_batch_norm"


@pytest.fixture
def on_stand_in(tmp_path):
    """Runs a command, and returns its output."""

    def run(name, *words, status=0, prepare=stand_in.install):
        log = tmp_path / "stand-in.log"
        log.unlink(missing_ok=True)
        with Forked(name, *words, log=log, prepare=prepare) as process:
            assert process.wait(300) == status and "Traceback" not in log.read_text(), log.read_text()[-3000:]
        if prepare is stand_in.install:
            assert f"standin ran {IN_A_NETWORK}" in log.read_text()
        return log.read_text()

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_federation(tmp_path_factory.mktemp("data"), {"one": PhantomSite((25, 25, 25))})


@pytest.fixture
def predicting(tmp_path):
    return "flwr-client", "predict", fitted_model(tmp_path / "model"), phantom_site(tmp_path / "site", (1, 1, 1))


def check_refusals():
    stand_in.install()
    there, here = torch.ones(3, device=stand_in.NAME), torch.ones(3)
    for slip in (
        lambda: there + here,
        lambda: torch.cat([here, there]),
        lambda: here[there.long()],
        lambda: torch.zeros(()).add_(there.sum()),
        lambda: torch.nn.Linear(3, 1)(there),
    ):
        with pytest.raises(RuntimeError, match=stand_in.NAME):
            slip()
    for slip in (there.numpy, there.double, lambda: np.asarray(there)):
        with pytest.raises((TypeError, RuntimeError), match=r"numpy|float64"):
            slip()
    assert (there[here.long()] * torch.tensor(2)).cpu().numpy().tolist() == [2, 2, 2]


def test_the_stand_in_refuses_what_a_gpu_does(on_stand_in):
    assert "standin ran index" in on_stand_in("flwr-sim", "--version", prepare=check_refusals)


# Random weights switch these off in the default recipe.
DEFAULT = ["recipe.freeze_statistics=true", "recipe.frozen_stages=4"]
# With SGD, since Adam turns the rounding of a gradient that is 0, as before a learnt BatchNorm, into whole steps.
OTHER_PATHS = ["recipe=paper", "recipe.optimizer=sgd", "recipe.learning_rate=0.003", "hierarchy=hierarchical"]
OTHER_PATHS += [
    "recipe.training_set=balanced",
    "recipe.class_size=16",
    "recipe.fedprox=1",
    "recipe.site_statistics=true",
]


@pytest.mark.parametrize(("words", "rounding"), [(DEFAULT, 1e-5), (OTHER_PATHS, 5e-4)], ids=["default", "other paths"])
def test_training_follows_the_cpu(on_stand_in, data, tmp_path, monkeypatch, words, rounding):
    words = [*SHORT, *words, "recipe.min_steps=1", "recipe.dropout=[0,0]", f"data={data}"]
    assert "standin ran _fused_" in on_stand_in("flwr-sim", "run", *words, f"out={tmp_path / 'there'}")
    monkeypatch.setenv(accelerate.SWITCH, "off")  # the fused arithmetic is the CPU's alone
    here, there = simulate(tmp_path / "here", *words, "device=cpu"), tmp_path / "there"
    assert len(rounds(there)) == 2
    assert np.allclose(weights(there), weights(here), atol=rounding)
    assert metrics(there)["test"]["all"]["accuracy"] == metrics(here)["test"]["all"]["accuracy"]


def test_findings_train(on_stand_in, tmp_path):
    site, run = phantom_site(tmp_path / "data" / "one", (30, 30, 30), task=FINDINGS), tmp_path / "run"
    words = [*SHORT, "recipe.min_steps=1", "findings=[mass,nodule]", f"data={site.parent}", f"out={run}"]
    assert "standin ran _fused_adam_" in on_stand_in("flwr-sim", "run", *words)
    assert len(rounds(run)) == 2 and np.isfinite(weights(run)).all()


def test_a_private_run_trains(on_stand_in, tmp_path):
    # Enough test patients that their noisy count never stops the run.
    site, run = write_site(tmp_path / "data" / "one", PhantomSite((60, 60, 60))), tmp_path / "run"
    words = [*SHORT, "privacy=dp", "privacy.epsilon=100", "privacy.steps=1", "privacy.train=last_blocks"]
    assert "standin ran linalg_vector_norm" in on_stand_in(
        "flwr-sim", "run", *words, f"data={site.parent}", f"out={run}"
    )
    assert len(rounds(run)) == 2 and np.isfinite(weights(run)).all()


def on_cpu(*words):
    with mock.patch.dict(os.environ):  # the command hides the GPUs
        command(*words, "--device", "cpu")


@pytest.mark.parametrize("task", [COVID, FINDINGS], ids=["classes", "findings"])
def test_predictions_and_heatmaps_are_the_cpus(on_stand_in, tmp_path, task):
    model, films = fitted_model(tmp_path / "model", task), phantom_site(tmp_path / "films", (1, 1, 1), task=None)

    def results(run, out):
        run("flwr-client", "predict", model, films, "--csv", out.with_suffix(".csv"), "--heatmaps", out)
        rows = list(csv.DictReader(out.with_suffix(".csv").read_text("utf-8-sig").splitlines()))
        maps = [np.asarray(Image.open(file), float) for file in sorted(out.iterdir())]
        return [row["prediction"] for row in rows], [[float(row[name]) for name in task.names] for row in rows], maps

    there, here = results(on_stand_in, tmp_path / "there"), results(on_cpu, tmp_path / "here")
    assert there[0] == here[0] and len(there[2]) >= 3
    assert np.allclose(there[1], here[1], atol=2e-3) and np.allclose(there[2], here[2], atol=3)


def test_a_hospital_evaluates_calibrates_and_adapts_as_on_the_cpu(on_stand_in, tmp_path):
    model, site = fitted_model(tmp_path / "model", shift=3), phantom_site(tmp_path / "site", (25, 25, 25))

    def results(run, out):
        out.mkdir()
        places = model, site, "--state", out / "state"
        run("flwr-client", "evaluate", *places, "--report", out / "report.html")
        run("flwr-client", "calibrate", *places, "--out", out / "cut", "--sensitivity", 0.8)
        run("flwr-client", "adapt", *places, "--out", out / "adapted")
        adapted, record = load_model(out / "adapted")
        assert record.adaptation and (out / "report.html").exists()
        return load_model(out / "cut")[1].thresholds, to_vector(adapted)

    there, here = results(on_stand_in, tmp_path / "there"), results(on_cpu, tmp_path / "here")
    assert there[0] and there[0] == pytest.approx(here[0], abs=1e-3)
    assert np.allclose(there[1], here[1], rtol=1e-2, atol=0.05)


@pytest.mark.parametrize(
    ("message", "name", "status", "said"),
    [
        (NO_KERNEL, "auto", 0, "The CPU is used. PyTorch"),
        (NO_KERNEL, stand_in.NAME, 2, "/whl/cu126`. Or choose the device cpu."),
        ("GET was unable to find an engine to execute this computation", stand_in.NAME, 2, "has no kernels"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "auto", 1, "Check the GPU with `nvidia-smi`"),
    ],
)
def test_a_gpu_that_cannot_take_a_step_is_found_at_the_start(on_stand_in, predicting, message, name, status, said):
    broken = partial(stand_in.install, "convolution", message)
    output = on_stand_in(*predicting, "--device", name, status=status, prepare=broken)
    assert said in output and "For debugging" not in output
    assert ("Classified 3 films" in output) is (status == 0)


def test_a_fatal_error_ends_the_client_and_its_restart_finishes_the_run(deployed):
    deployed.invite("east")
    server = deployed.server("rounds=1", "recipe.min_steps=1")
    assert deployed.client("east", prepare=partial(stand_in.install, "_fused_adam_", FATAL)).wait(120) == 1
    assert f"error: device standin: has stopped working ({FATAL})" in deployed.log("east")
    assert deployed.client("east", "--once", prepare=stand_in.install).wait(120) == 0
    assert server.wait(120) == 0 and len(rounds(deployed.out)) == 1
    assert "Refusal" not in json.dumps(deployed.audit("east")) and "CUDA" not in deployed.log("server")


def plant_a_passing_error():
    stand_in.install()
    torch.optim.Adam.step = lambda optimizer: torch.ones(2, device=stand_in.NAME) + torch.ones(2)


def test_an_error_that_leaves_the_gpu_working_is_only_declined(deployed):
    deployed.invite("east")
    deployed.server("rounds=1")
    client = deployed.client("east", prepare=plant_a_passing_error)
    deployed.wait_for_log("east", "Refusal ready")
    assert client.poll() is None


@pytest.mark.parametrize("way", ["FIND", "GET"])
def test_cudnn_finding_no_engine_is_a_lack_of_memory(way):
    assert device.is_out_of_memory(RuntimeError(f"{way} was unable to find an engine to execute this computation"))


@pytest.mark.parametrize(("number", "failing"), [(0, "forward"), (39, "forward"), (39, "backward")])
def test_private_training_splits_its_batches_with_the_same_sum(tmp_path, monkeypatch, number, failing):
    """Step 0 trains the head on frozen features, and step 39 the backbone too."""
    site = write_site(tmp_path / "site", PhantomSite((10, 10, 10)))
    visit = Visit(site, "privacy=dp", "privacy.train=all", "recipe.within_site=false", "rounds=8")
    stage, films = visit.model.stages[0], read_site(site, Simulation(), visit.plan.model).by_split()
    probe, direction = np.random.default_rng(0).normal(size=(3, stage.width)), np.eye(stage.width)[0]
    request, ledger = (
        DPGradientRequest(visit.plan, visit.weights, number, probe, direction),
        Ledger(tmp_path / "ledger"),
    )
    ledger.create()
    refused = []

    def total():
        # Drawing a second sample would go on to other numbers.
        monkeypatch.setattr("cxrfed.client.answers.dp_handler.uniform", np.random.default_rng(0).random)
        handler = DPHandler("site", visit.plan, films, Policy(min_patients=1), ledger, tmp_path / "run")
        return handler.gradient_sum(request, visit.model, 0.7)

    def refuse(batch):
        if len(batch) > 2:
            refused.append(len(batch))
            raise torch.OutOfMemoryError

    def cramp(module, inputs, output):
        if failing == "forward":
            refuse(output)
        else:
            output.register_hook(refuse)

    monkeypatch.setattr("cxrfed.client.images.cache.FilmCache.features", lambda *_: {})  # so each is worked out anew
    whole = total()
    stage.backbone.blocks[1].register_forward_hook(cramp)
    assert np.linalg.norm(total() - whole) < 1e-4 * np.linalg.norm(whole)
    assert refused[-2:] == [8, 4]
