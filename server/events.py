"""The events of `serve --notify`, found by comparing each status with the ones before."""

import time

from cxrfed.common.notify import Notifier
from cxrfed.common.storage import to_plain
from cxrfed.server.jobs.queue import JobQueue
from cxrfed.server.status import FederationStatus, JobStatus, read_status

_DIAL_SECONDS = 5.0  # after the port opens, clients need this long to connect
_FACTS = ("kind", "out", "study", "error", "has_results", "waiting_for", "remedies")


class Events:
    def __init__(self, queue: JobQueue, notifier: Notifier) -> None:
        self._queue, self._notifier = JobQueue(queue.federation), notifier
        self._began = time.monotonic()
        self._ended = {(job.number, job.changed) for job in read_status(self._queue).jobs if not job.is_open}
        self._told: dict[tuple[int, str], int] = {}  # by job and awaited site: the round in which the wait began

    def look(self) -> None:
        status = read_status(self._queue)
        for job in status.jobs:
            if not job.is_open:
                self._tell_end(job)
            elif time.monotonic() - self._began > _DIAL_SECONDS:
                self._tell_wait(job, status)

    def _tell_end(self, job: JobStatus) -> None:
        if (job.number, job.changed) not in self._ended:
            self._ended.add((job.number, job.changed))
            self._told = {key: round for key, round in self._told.items() if key[0] != job.number}
            self._send(job.state, job, job.lines)

    def _tell_wait(self, job: JobStatus, status: FederationStatus) -> None:
        """Once for each site, and again only after that site has been back for a later round."""
        number, is_running = job.number, job.state == "running" and job.number == status.job
        for name, site in status.sites.items():
            if is_running and not site.is_amiss and status.round > self._told.get((number, name), 0):
                self._told.pop((number, name), None)
        if new := [(number, name) for name in job.waiting_for if (number, name) not in self._told]:
            self._told |= dict.fromkeys(new, status.round)
            self._send("waiting", job, [f"Job {number} waits.", *job.lines] if is_running else job.lines)

    def _send(self, event: str, job: JobStatus, lines: list[str]) -> None:
        facts = {key: value for key, value in to_plain(job).items() if key in _FACTS}
        federation = str(self._queue.federation.path.resolve())
        self._notifier.send(event, "\n".join(lines), federation=federation, job=job.number, **facts)
