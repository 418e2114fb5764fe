import multiprocessing
import os
import sys

import numpy as np
import pytest
import torch

from cxrfed.common.errors import Failure
from cxrfed.simulation.grids import Worker
from cxrfed.simulation.side_by_side import Division, divide
from tests.support import TINY, simulate, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.mark.parametrize(
    ("films", "cores", "division"),
    [
        ([1188, 178, 705, 115], 2, Division(1, (0, 1, 1, 1))),
        ([5000, 100, 100], 8, Division(8, (0, 0, 0))),
        ([50, 50, 0], 8, Division(4, (0, 1, 0))),
    ],
)
def test_cores_are_divided_only_where_a_round_ends_sooner(films, cores, division):
    assert divide(films, cores) == division


@pytest.fixture
def cores(request):
    torch.set_num_threads(request.param)
    torch.rand(10**6).sum()  # OpenMP has started its threads before the fork
    yield request.param
    torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "threads"), [(3, 1), (6, 2)], indirect=["cores"])
def test_sites_side_by_side_give_the_same_model(teachers, tmp_path, monkeypatch, cores, threads):
    words = [*TINY, "rounds=1", "device=cpu", "recipe.min_steps=1", "secure_aggregation=true"]
    in_turn = simulate(tmp_path / "in-turn", *words, f"threads={threads}", data=teachers)
    answer = Worker.answer
    monkeypatch.setattr("cxrfed.simulation.grids.divide", lambda films, cores: Division(threads, (0, 1, 2)))
    monkeypatch.setattr(Worker, "answer", lambda *each: (tmp_path / f"{os.getpid()}.pid").touch() or answer(*each))
    assert np.array_equal(weights(simulate(tmp_path / "forked", *words, data=teachers)), weights(in_turn))
    pids = {int(file.stem) for file in tmp_path.glob("*.pid")}
    assert len(pids - {os.getpid()}) == 3
    assert not pids & {child.pid for child in multiprocessing.active_children()}
    assert torch.get_num_threads() == cores


@pytest.mark.parametrize("cores", [3], indirect=True)
def test_a_process_that_dies_ends_the_run_with_a_remedy(sites, tmp_path, monkeypatch, cores):
    parent = os.getpid()
    monkeypatch.setattr(Worker, "answer", lambda *each: os.getpid() == parent or os._exit(9))
    with pytest.raises(Failure, match="threads=N"):
        simulate(tmp_path / "run", *TINY, "rounds=1", "device=cpu", data=sites)
