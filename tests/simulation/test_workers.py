"""How many workers a Ray cluster gets. A node is written as its cores and its GPUs."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.common.errors import InputError
from cxrfed.simulation.ray_session import share_of_cluster


def share(nodes, threads, device="auto", most=None):
    """Ray leaves out what a node has none of."""
    held = [{name: float(count) for name, count in zip(("CPU", "GPU"), node) if count} for node in nodes]
    listed = [{"Alive": True, "Resources": each} for each in held] + [{"Alive": False, "Resources": {"CPU": 999.0}}]
    count, asked = share_of_cluster(SimpleNamespace(nodes=lambda: listed), threads, device, most)
    return count, asked["num_cpus"], asked["num_gpus"]


@pytest.mark.parametrize(
    ("nodes", "threads", "device", "most", "expected"),
    [
        ([(64, 8)], 64, "auto", 20, (8, 8, 1)),
        ([(64, 8)], 32, "cuda", 20, (8, 8, 1)),
        ([(64, 8)], 1, "auto", None, (32, 1, 0.25)),
        ([(64, 8)], 1, "auto", 5, (5, 1, 1)),
        ([(64, 8)], 32, "cpu", None, (2, 32, 0)),
        ([(64, 0), (8, 1)], 64, "auto", 4, (1, 8, 1)),
        ([(64, 0), (3, 1)], 1, "auto", None, (3, 1, 0.3333)),
        ([(0, 0), (4, 8)], 8, "auto", None, (4, 1, 1)),
        ([(1, 0), (1, 0)], 8, "auto", 3, (2, 1, 0)),
    ],
)
def test_every_gpu_gets_a_worker(nodes, threads, device, most, expected):
    assert share(nodes, threads, device, most) == expected


@given(
    st.lists(st.tuples(st.integers(1, 128), st.integers(0, 8)), min_size=1, max_size=5),
    st.integers(1, 128),
    st.sampled_from(["auto", "cpu"]),
    st.none() | st.integers(1, 40),
)
def test_every_worker_has_a_place(nodes, threads, device, most):
    count, cores, part = share(nodes, threads, device, most)
    places = sum(min(cpus // cores, gpus * int(1 / part) if part else cpus) for cpus, gpus in nodes)
    usable_gpus = 0 if device == "cpu" else sum(min(node) for node in nodes)
    assert max(1, min(usable_gpus, most or usable_gpus)) <= count <= min(places, most or places)


def test_a_cluster_without_a_gpu_refuses_cuda():
    with pytest.raises(InputError, match="no node of the Ray cluster has a GPU"):
        share([(8, 0)], 1, "cuda")
