"""The events of `serve --notify`, found by comparing each status with the ones before."""

import time
from typing import Any

from cxrfed.common.notify import Notifier
from cxrfed.server.jobs.queue import JobQueue
from cxrfed.server.status import describe_causes, describe_wait, is_amiss, read_status

_DIAL_SECONDS = 5.0  # after the port opens, clients need this long to connect
_ENDINGS = {
    "finished": "has finished.",
    "failed": "has failed.",
    "stopped": "was stopped before it ended.",
    "cancelled": "was cancelled before it began.",
}


class Events:
    def __init__(self, queue: JobQueue, notifier: Notifier) -> None:
        self._queue, self._notifier = JobQueue(queue.federation), notifier
        self._began = time.monotonic()
        self._ended = {(entry.number, entry.changed) for entry in queue.entries() if not entry.is_open}
        self._told: dict[tuple[int, str], int] = {}  # by job and awaited site: the round in which the wait began

    def look(self) -> None:
        status = read_status(self._queue.federation, self._queue)
        for job in status["jobs"]:
            if job["state"] in _ENDINGS:
                self._tell_end(job)
            elif time.monotonic() - self._began > _DIAL_SECONDS:
                self._tell_wait(job, status)

    def _tell_end(self, job: dict[str, Any]) -> None:
        entry = self._queue.get(job["number"])
        if entry and (entry.number, entry.changed) not in self._ended:
            self._ended.add((entry.number, entry.changed))
            self._told = {key: round for key, round in self._told.items() if key[0] != entry.number}
            self._send(job["state"], job, [f"Job {entry.number} {_ENDINGS[job['state']]}", *entry.error])

    def _tell_wait(self, job: dict[str, Any], status: dict[str, Any]) -> None:
        """Once for each site, and again only after that site has been back for a later round."""
        number, is_running = job["number"], job["state"] == "running" and job["number"] == status["job"]
        for name, site in status["sites"].items():
            if is_running and not is_amiss(site) and status["round"] > self._told.get((number, name), 0):
                self._told.pop((number, name), None)
        if new := [(number, name) for name in job["waiting_for"] if (number, name) not in self._told]:
            self._told |= dict.fromkeys(new, status["round"])
            lines = describe_wait(status) if is_running else describe_causes(job["waiting_for"])
            self._send("waiting", job, [f"Job {number} waits.", *lines])

    def _send(self, event: str, job: dict[str, Any], lines: list[str]) -> None:
        facts = {key: job[key] for key in ("kind", "out", "study", "error", "waiting_for")}
        federation = str(self._queue.federation.path.resolve())
        self._notifier.send(event, " ".join(lines), federation=federation, job=job["number"], **facts)
