"""Simulated sites in forked processes, which use a CPU's cores better than one site's threads do."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from cxrfed.common.errors import Failure

# n threads are taken to train n ** 0.6 times as fast as one: on two cores, two processes measured 7 to 20% faster.
_THREAD_SCALING = 0.6
# Each process holds a network and a batch's activations.
_MAX_PROCESSES = 4
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Division:
    threads: int  # of each process
    places: tuple[int, ...]  # each site's process

    @property
    def processes(self) -> int:
        return max(self.places) + 1


def divide(films: Sequence[int], cores: int) -> Division:
    """The division of sites among processes under which a round ends soonest. Only Linux forks safely."""
    most = min(cores, len(films), _MAX_PROCESSES) if sys.platform == "linux" else 1
    options = []
    for count in range(1, most + 1):
        loads = [0] * count
        places = [0] * len(films)
        for site in sorted(range(len(films)), key=lambda site: -films[site]):
            places[site] = loads.index(min(loads))
            loads[places[site]] += films[site]
        threads = cores // count
        options.append((max(loads) / threads**_THREAD_SCALING, Division(threads, tuple(places))))
    return min(options, key=lambda option: option[0])[1]


def _answer_all(connection: Connection, start: Callable[[], Callable[[Any], Any]]) -> None:
    try:
        answer = start()
        while True:
            connection.send(answer(connection.recv()))
    except Exception as error:
        connection.send(error)


def _serve(connection: Connection, start: Callable[[], Callable[[Any], Any]]) -> None:
    # The parent ends this process, even by being killed: the run folder's lock is inherited, and must not outlive it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # PyTorch's optimisers start CUDA wherever they see a GPU, even to train on the CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # OpenMP's threads did not survive the fork, and the main thread would wait for them. A new one starts its own.
    ThreadPoolExecutor(1).submit(_answer_all, connection, start).result()


@contextlib.contextmanager
def forked(count: int, start: Callable[[], Callable[[Any], Any]]) -> Iterator[list[Connection]]:
    """Each process calls `start`, and answers what it is sent with the function that this returns."""
    context = multiprocessing.get_context("fork")
    connections = []
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, start), daemon=True)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            connections.append(stack.enter_context(ours))
        yield connections


@contextlib.contextmanager
def process_failures() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise Failure(
            "A simulated site's process ended, most likely for lack of memory. "
            "The same command resumes; with threads=N it keeps to one process."
        ) from error
