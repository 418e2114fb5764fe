"""Grids that hand messages to ClientApps on this machine."""

import contextlib
import copy
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import torch
from flwr.app import Message

from cxrfed.client.answers.app import call
from cxrfed.client.device import choose_device
from cxrfed.common.config.settings import Simulation
from cxrfed.common.terminal import show_log
from cxrfed.server.transport.grid import Member, SiteGrid
from cxrfed.simulation.dropout import Dropout
from cxrfed.simulation.ray_session import ray_failures, share_of_cluster, started_ray
from cxrfed.simulation.side_by_side import Division, divide, forked, process_failures
from cxrfed.simulation.sites import SimulatedSite, predicts_a_deployment

log = logging.getLogger(__name__)

_FIRST_NODE = 100
_MOST_AHEAD = 8
_IDLE_SECONDS = 30.0  # of simulated time, that pass whenever no site has anything to answer


class Worker:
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

    def _next_message(self, is_free: Callable[[int], bool] = lambda site: True) -> Message | None:
        for message in self._line:
            site = message.metadata.dst_node_id - _FIRST_NODE
            if is_free(site) and not self._dropout.is_away(self._names[site]):
                self._line.remove(message)
                return message
        return None

    def _idle(self) -> list[Message]:
        self._dropout.clock.sleep(_IDLE_SECONDS)
        return []


class LocalGrid(_SimulatedGrid):
    def __init__(self, sites: Sequence[SimulatedSite], dropout: Dropout, worker: Worker) -> None:
        super().__init__(sites, dropout)
        self._worker = worker

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        message = self._next_message()
        return [self._worker.answer(message)] if message else self._idle()


class ForkedGrid(_SimulatedGrid):
    def __init__(self, sites: Sequence[SimulatedSite], dropout: Dropout, connections: Sequence[Connection]) -> None:
        """`connections` holds, for each site, the one to its process."""
        super().__init__(sites, dropout)
        self._connections = connections
        self._sent = 0
        self._running: dict[Connection, int] = {}  # which message each busy process has

    def _is_free(self, site: int) -> bool:
        # The server holds replies that come out of turn, so no process may run far ahead.
        ahead = self._sent - min(self._running.values(), default=self._sent)
        return self._connections[site] not in self._running and ahead < _MOST_AHEAD

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with process_failures():
            while message := self._next_message(self._is_free):
                connection = self._connections[message.metadata.dst_node_id - _FIRST_NODE]
                connection.send(message)
                self._running[connection] = self._sent
                self._sent += 1
            if not self._running:
                return self._idle()
            connection = cast(Connection, wait(list(self._running))[0])
            reply = connection.recv()
        del self._running[connection]
        if isinstance(reply, Exception):
            raise reply
        return [reply]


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


def _division(sites: Sequence[SimulatedSite], settings: Simulation) -> Division:
    cores = torch.get_num_threads()
    # Once CUDA has started, as it may have in an earlier run of this process, a fork cannot train even on the CPU.
    if settings.threads or cores == 1 or choose_device(settings.device).type != "cpu" or torch.cuda.is_initialized():
        return Division(settings.threads or cores, (0,) * len(sites))
    return divide([len(site.read_films(settings, settings.spec).splits["train"]) for site in sites], cores)


@contextlib.contextmanager
def _local_grid(sites: Sequence[SimulatedSite], settings: Simulation, dropout: Dropout) -> Iterator[SiteGrid]:
    division = _division(sites, settings)
    torch.set_num_threads(division.threads)
    if division.processes == 1:
        yield LocalGrid(sites, dropout, Worker(sites, settings, division.threads))
        return

    def start() -> Callable[[Message], Message]:
        # A copy has no films read, and so none of this process's SQLite connections.
        return Worker(copy.deepcopy(sites), settings, division.threads).answer

    log.info(f"Sites run side by side in {division.processes} processes, each as with threads={division.threads}.")
    with forked(division.processes, start) as connections:
        yield ForkedGrid(sites, dropout, [connections[place] for place in division.places])


@contextlib.contextmanager
def _ray_grid(sites: Sequence[SimulatedSite], settings: Simulation, dropout: Dropout) -> Iterator[SiteGrid]:
    threads = settings.threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    with started_ray(settings.ray_address) as ray:
        count, resources = share_of_cluster(ray, threads, settings.device, len(sites))
        worker = ray.remote(Worker).options(**resources, scheduling_strategy="SPREAD")
        actors = [worker.remote(sites, settings, threads) for _ in range(count)]
        with ray_failures(ray):
            nodes = set(ray.get([actor.node.remote() for actor in actors]))
        log.info(f"Using {count} Ray workers on {len(nodes)} nodes.")
        yield RayGrid(sites, dropout, ray, actors)


@contextlib.contextmanager
def open_grid(sites: Sequence[SimulatedSite], settings: Simulation, dropout: Dropout) -> Iterator[SiteGrid]:
    cores = torch.get_num_threads()
    try:
        with (_local_grid if settings.backend == "local" else _ray_grid)(sites, settings, dropout) as grid:
            yield grid
    finally:
        torch.set_num_threads(cores)
