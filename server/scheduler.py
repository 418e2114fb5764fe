"""Which job runs next. One that has stepped aside gets its turn back when there is reason to think it can go on."""

import time
from dataclasses import dataclass

from cxrfed.server.federation.waiting import Wait
from cxrfed.server.jobs.queue import JobEntry, JobQueue
from cxrfed.server.transport.grid import Member, SiteGrid

_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 900.0


@dataclass(frozen=True)
class _Stall:
    """How things stood when a job stepped aside."""

    members: dict[str, Member]
    connected: set[str]
    time: float
    pause: float


class Scheduler:
    def __init__(self, queue: JobQueue, grid: SiteGrid, only: int | None) -> None:
        self._queue, self._grid, self._only = queue, grid, only
        self._stalls: dict[int, _Stall] = {}  # after a restart, every job is tried once

    def _open_entries(self) -> list[JobEntry]:
        return [entry for entry in self._queue.entries() if entry.is_open and self._only in (None, entry.number)]

    def _reachable(self, entry: JobEntry) -> set[str]:
        return set(entry.wait.sites if entry.wait else ()).intersection(self._grid.connected())

    def _can_run(self, entry: JobEntry) -> bool:
        stall = self._stalls.get(entry.number)
        if not (stall and entry.wait) or entry.cancel or stall.members != self._grid.members():
            return True
        # Only asking shows whether a site that declined has changed its mind. The pause keeps two such jobs from
        # doing nothing but interrupt each other.
        reachable = self._reachable(entry)
        return bool(reachable - stall.connected or (reachable and time.monotonic() - stall.time > stall.pause))

    def another_can_run(self) -> bool:
        return any(entry.state == "queued" and self._can_run(entry) for entry in self._open_entries())

    def take_next(self) -> JobEntry | None:
        """One that was interrupted comes first, then the oldest that can run, then one that has a site to ask again."""
        entries = sorted(self._open_entries(), key=lambda entry: entry.state != "running")
        entry = next(filter(self._can_run, entries), None) or next(filter(self._reachable, entries), None)
        return entry and self._queue.take(entry.number)

    def set_aside(self, entry: JobEntry, wait: Wait) -> JobEntry:
        last = self._stalls.get(entry.number)
        pause = min(2 * last.pause, _LONGEST_PAUSE) if last else _FIRST_PAUSE
        self._stalls[entry.number] = _Stall(self._grid.members(), set(self._grid.connected()), time.monotonic(), pause)
        return self._queue.set_aside(entry, wait)
