"""Starting Ray so that it talks to nothing beyond this machine, and obeys nobody else on it."""

import contextlib
import logging
import math
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from cxrfed.common.errors import Failure, InputError

_WORKERS_A_GPU = 4


@contextlib.contextmanager
def started_ray(address: str | None) -> Iterator[Any]:
    """With an address, joins that cluster on the cluster's own terms."""
    if not address:
        # Read on import. Despite its name, the first keeps Ray on loopback on every system.
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    elif address != "auto":
        _require_listener(address)
    try:
        import ray
    except ImportError:
        raise InputError("backend=ray: Ray is not installed. Install cxrfed with its [ray] extra.") from None
    with tempfile.TemporaryDirectory() as empty:
        with (
            # Ray puts the working folder first on its workers' path, where a user's client.py would hide ours.
            contextlib.chdir(empty),
            # With the dashboard and usage reports both off, this process still probes cloud metadata addresses.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            try:
                ray.init(address or "local", include_dashboard=False, logging_level=logging.ERROR)
            except (ConnectionError, ray.exceptions.RayError) as error:
                raise Failure(f"Ray did not start: {error}") from error
        try:
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def ray_failures(ray: Any) -> Iterator[None]:
    """A worker's own explanation is passed on as it is."""
    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), Failure | OSError):
            raise cause from None
        raise Failure(f"A Ray worker failed. The same command resumes.\n{error}") from error


def _require_listener(address: str) -> None:
    """Ray itself goes on trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"ray_address={address}: nothing answers there. Give the head node's host and port."
        ) from error


def share_of_cluster(ray: Any, threads: int, device: str, most: int | None = None) -> tuple[int, dict[str, float]]:
    """How many workers can run at once, and what each asks of Ray, which waits for ever for what no node has."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [(int(each["CPU"]), int(each.get("GPU", 0))) for each in resources if each.get("CPU", 0) >= 1]
    if not nodes:
        raise Failure("The Ray cluster has no CPUs. Add a worker node.")
    if device != "cpu" and (with_gpus := [(cpus, gpus) for cpus, gpus in nodes if gpus]):
        return _share_of_gpus(with_gpus, threads, most)
    if device.startswith("cuda"):
        raise InputError(f"device {device}: no node of the Ray cluster has a GPU. Add one, or choose the device auto.")
    cores = min(threads, max(cpus for cpus, _ in nodes))
    count = sum(cpus // cores for cpus, _ in nodes)
    return min(count, most or count), {"num_cpus": cores, "num_gpus": 0}


def _share_of_gpus(nodes: list[tuple[int, int]], threads: int, most: int | None) -> tuple[int, dict[str, float]]:
    """Each GPU gets a worker before any gets two. `nodes` has each node's cores and GPUs."""
    cores_a_gpu = max(1, min(cpus // gpus for cpus, gpus in nodes))
    cores = min(threads, cores_a_gpu)
    sharing = min(_WORKERS_A_GPU, cores_a_gpu // cores)
    if most:  # Ray fills one GPU before it begins the next
        sharing = min(sharing, math.ceil(most / sum(gpus for _, gpus in nodes)))
    count = sum(min(cpus // cores, gpus * sharing) for cpus, gpus in nodes)
    # Ray counts in ten-thousandths.
    return min(count, most or count), {"num_cpus": cores, "num_gpus": 10_000 // sharing / 10_000}
