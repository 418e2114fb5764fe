"""Grids that hand messages to ClientApps on this machine."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from flwr.app import Message

from cxrfed.client.answers.app import call
from cxrfed.common.config.settings import Simulation
from cxrfed.common.terminal import show_log
from cxrfed.server.transport.grid import Member, SiteGrid
from cxrfed.simulation.dropout import Dropout
from cxrfed.simulation.ray_session import ray_failures, share_of_cluster, started_ray
from cxrfed.simulation.sites import SimulatedSite, predicts_a_deployment

log = logging.getLogger(__name__)

_FIRST_NODE = 100
_START_SECONDS = 60.0
_IDLE_SECONDS = 30.0  # of simulated time, that pass whenever no site has anything to answer


class SiteHost:
    """Holds some sites' ClientApps, and so their films, from round to round."""

    def __init__(self, sites: Sequence[SimulatedSite], settings: Simulation, threads: int) -> None:
        show_log()
        # Sums round differently on another number of threads, so a result follows from `threads` alone.
        torch.set_num_threads(threads)
        deployed = predicts_a_deployment(settings, sum(not site.evaluate_only for site in sites))
        self._apps = [site.client_app(settings, None if deployed else 1) for site in sites]

    def node(self) -> str:
        import ray

        return ray.get_runtime_context().get_node_id()

    def answer(self, message: Message) -> Message:
        return call(self._apps[message.metadata.dst_node_id - _FIRST_NODE], message)


class _SimulatedGrid(SiteGrid):
    """Messages wait in line and are answered as replies are collected, so few replies exist at once."""

    def __init__(self, sites: Sequence[SimulatedSite], dropout: Dropout) -> None:
        super().__init__()
        self._dropout, self._names = dropout, [site.name for site in sites]
        self._members = {site.name: Member(node, site.evaluate_only) for node, site in enumerate(sites, _FIRST_NODE)}
        self._line: deque[Message] = deque()

    def members(self) -> dict[str, Member]:
        return self._members

    def deliver(self, message: Message) -> None:
        self._line.append(message)

    def withdraw(self, message_ids: Iterable[str]) -> None:
        ids = set(message_ids)
        self._line = deque(message for message in self._line if message.metadata.message_id not in ids)

    def silent_for(self, site: str) -> float:
        return math.inf if self._dropout.is_away(site) else 0.0

    def _next_message(self) -> Message | None:
        for message in self._line:
            if not self._dropout.is_away(self._names[message.metadata.dst_node_id - _FIRST_NODE]):
                self._line.remove(message)
                return message
        return None

    def _idle(self) -> list[Message]:
        self._dropout.clock.sleep(_IDLE_SECONDS)
        return []


class LocalGrid(_SimulatedGrid):
    def __init__(self, sites: Sequence[SimulatedSite], dropout: Dropout, worker: SiteHost) -> None:
        super().__init__(sites, dropout)
        self._worker = worker

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        message = self._next_message()
        return [self._worker.answer(message)] if message else self._idle()


class RayGrid(_SimulatedGrid):
    def __init__(self, sites: Sequence[SimulatedSite], dropout: Dropout, ray: Any, actors: list[Any]) -> None:
        super().__init__(sites, dropout)
        self._ray, self._actors = ray, actors
        self._running: deque[Any] = deque()

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        while len(self._running) < 2 * len(self._actors) and (message := self._next_message()):
            self._running.append(self._actors[message.metadata.dst_node_id % len(self._actors)].answer.remote(message))
        with ray_failures(self._ray):
            return [self._ray.get(self._running.popleft())] if self._running else self._idle()


@contextlib.contextmanager
def _ray_grid(
    sites: Sequence[SimulatedSite], settings: Simulation, dropout: Dropout, threads: int
) -> Iterator[SiteGrid]:
    with started_ray(settings.ray_address) as ray:
        count, resources = share_of_cluster(ray, threads, settings.device, len(sites))
        if resources["num_gpus"]:  # a GPU's sums do not depend on the threads
            threads = int(resources["num_cpus"])
        worker = ray.remote(SiteHost).options(**resources, scheduling_strategy="SPREAD")
        actors = [worker.remote(sites, settings, threads) for _ in range(count)]
        starting = [actor.node.remote() for actor in actors]
        if late := ray.wait(starting, num_returns=count, timeout=_START_SECONDS)[1]:
            log.info(f"Still waiting for {len(late)} of {count} Ray workers. `ray status` shows what else is running.")
        with ray_failures(ray):
            nodes = set(ray.get(starting))
        log.info(f"Using {count} Ray workers on {len(nodes)} nodes.")
        yield RayGrid(sites, dropout, ray, actors)


@contextlib.contextmanager
def open_grid(sites: Sequence[SimulatedSite], settings: Simulation, dropout: Dropout) -> Iterator[SiteGrid]:
    cores = torch.get_num_threads()
    torch.set_num_threads(threads := settings.threads or cores)
    try:
        if settings.backend == "local":
            yield LocalGrid(sites, dropout, SiteHost(sites, settings, threads))
        else:
            with _ray_grid(sites, settings, dropout, threads) as grid:
                yield grid
    finally:
        torch.set_num_threads(cores)
