"""Running a federation's jobs, one at a time, until each ends, is cancelled or steps aside."""

import contextlib
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from cxrfed.common.errors import Failure, Problems
from cxrfed.common.terminal import explain, one_line, printable
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.waiting import QuorumPolicy, Wait
from cxrfed.server.jobs.base import Job
from cxrfed.server.jobs.kinds import settings_of
from cxrfed.server.jobs.preparation import check_job, make_job
from cxrfed.server.jobs.queue import JobEntry, JobQueue
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.scheduler import Scheduler
from cxrfed.server.transport.grid import OFFLINE_SECONDS, SiteGrid

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
# How long a stalled job keeps others waiting: enough for clients to dial again, or in a round, for one to restart.
_GRACE_SECONDS, _GRACE_IN_ROUND_SECONDS = 5.0, 60.0


class _Cancelled(Exception):
    pass


class _StepsAside(Exception):
    def __init__(self, wait: Wait) -> None:
        self.wait = wait


class _WatchingClock(Clock):
    """Every wait of a job looks at the clock, so `watch` can end any of them by raising."""

    def __init__(self, watch: Callable[[], None]) -> None:
        self._watch = watch
        self._looked = -_LOOK_SECONDS

    def now(self) -> float:
        now = time.monotonic()
        if now - self._looked >= _LOOK_SECONDS:
            self._looked = now
            self._watch()
        return now

    def sleep(self, seconds: float) -> None:
        until = self.now() + seconds
        while (left := until - self.now()) > 0:
            time.sleep(min(left, _LOOK_SECONDS))


class _JobLog(logging.Handler):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as file:
            file.write(printable(record.getMessage()) + "\n")


@contextlib.contextmanager
def _logged_to(file: Path) -> Iterator[None]:
    logger, handler = logging.getLogger("cxrfed"), _JobLog(file)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _results(folder: RunFolder) -> bytes | None:
    return folder.metrics.read_bytes() if folder.metrics.exists() else None


class Worker:
    def __init__(self, queue: JobQueue, grid: SiteGrid, only: int | None = None) -> None:
        """With `only`, the other jobs stay queued."""
        self._queue, self._grid, self._scheduler = queue, grid, Scheduler(queue, grid, only)
        self._opened = Clock().now()
        self.latest: tuple[JobEntry, Progress] | None = None  # the job that runs, or ran last

    def run_next(self) -> JobEntry | None:
        """Returns the job's entry once it is closed or has stepped aside, or None if no job can run."""
        if (entry := self._scheduler.take_next()) is None:
            return None
        log.info(f"Starting {one_line(entry.name)}.")
        progress = Progress(entry.settings.get("rounds", 0) if entry.kind == "train" else 0)
        self.latest = entry, progress
        try:
            with _logged_to(self._queue.log_file(entry.number)):
                try:
                    ended = self._run(entry, progress)
                except _StepsAside as stall:
                    whom = ", ".join(stall.wait.blocked)
                    log.info(f"Job {entry.number} waits for {whom}, so other jobs go first. It resumes by itself.")
                    return self._scheduler.set_aside(entry, stall.wait)
        except Failure as failure:
            return self._queue.close(entry, "failed", failure.lines, failure.exit_status)
        except OSError as error:
            return self._queue.close(entry, "failed", (explain(error),), 1)
        except Exception as error:
            log.error(traceback.format_exc())
            why = f"An unexpected {type(error).__name__} ended the job. The details are in the server's log."
            return self._queue.close(entry, "failed", (why,), 1)
        return self._queue.close(ended, ended.state)

    def _asked(self, entry: JobEntry) -> str | None:
        """An entry whose file was deleted counts as paused."""
        current = self._queue.get(entry.number)
        return current.cancel if current else "pause"

    def _run(self, entry: JobEntry, progress: Progress) -> JobEntry:
        """Returns the entry with the state in which it has ended."""
        federation, settings = self._queue.federation, settings_of(entry)
        if entry.cancel == "pause":
            return replace(entry, state="stopped")
        folder = check_job(federation, settings, Problems(), ending=bool(entry.cancel))
        job = make_job(federation, settings, folder)
        policy = QuorumPolicy(settings.deadline, settings.quorum if entry.kind == "train" else 0)

        def watch() -> None:
            if self._asked(entry):
                raise _Cancelled
            grace = min(policy.deadline, _GRACE_IN_ROUND_SECONDS) if progress.in_round else 0
            wait, _ = progress.waiting
            if wait and progress.stalled_seconds > max(grace, _GRACE_SECONDS) and self._scheduler.another_can_run():
                raise _StepsAside(wait)

        def watch_ending() -> None:
            if self._asked(entry) == "pause":
                raise _Cancelled

        with folder.claimed():
            if not entry.cancel and self._attempt(job, folder, policy, progress, watch):
                return replace(entry, state="finished")
            if self._asked(entry) == "pause" or not isinstance(job, TrainJob):
                return replace(entry, state="stopped")
            was_finished, earlier = folder.finished and not folder.extends, _results(folder)
            # The sites' absence may be the very reason to cancel, so none is needed, and none that is gone is awaited.
            ending = replace(policy, quorum=0, silence=OFFLINE_SECONDS)
            self._attempt(replace(job, cancelled=True), folder, ending, progress, watch_ending)
            if not folder.finished:
                return replace(entry, state="stopped")
            if was_finished or progress.round == progress.rounds:
                return replace(entry, state="finished")
            return replace(
                entry, state="cancelled", cancelled_after=0 if _results(folder) == earlier else progress.round
            )

    def _attempt(
        self, job: Job, folder: RunFolder, policy: QuorumPolicy, progress: Progress, watch: Callable[[], None]
    ) -> bool:
        progress.begin("starting")
        coordinator = Coordinator(policy, progress, _WatchingClock(watch), sites_hold_weights=True, opened=self._opened)
        try:
            coordinator.run(job, folder, self._grid)
        except _Cancelled:
            return False
        return True
