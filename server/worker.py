"""Running a federation's jobs, one at a time, until each ends, is cancelled or steps aside."""

import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from cxrfed.common.errors import Failure, Problems
from cxrfed.common.terminal import explain, one_line, printable
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.queries import QuorumPolicy
from cxrfed.server.federation.replies import Cause
from cxrfed.server.federation.replies import explain as explain_reason
from cxrfed.server.jobs.base import Job
from cxrfed.server.jobs.kinds import settings_of
from cxrfed.server.jobs.preparation import check_job, make_job
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.progress import Progress
from cxrfed.server.scheduler import Scheduler
from cxrfed.server.transport.grid import OFFLINE_SECONDS, SiteGrid

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
# How long a stalled job keeps others waiting: enough for clients to dial again, or in a round, for one to restart.
_GRACE_SECONDS, _GRACE_IN_ROUND_SECONDS = 5.0, 60.0


class _Cancelled(Exception):
    pass


class _StepsAside(Exception):
    pass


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


class Worker:
    def __init__(self, queue: JobQueue, grid: SiteGrid, only: int | None = None) -> None:
        """With `only`, the other jobs stay queued."""
        self._queue, self._grid, self._scheduler = queue, grid, Scheduler(queue, grid, only)
        self._opened = Clock().now()
        self.latest: tuple[Entry, Progress] | None = None  # the job that runs, or ran last

    def run_next(self) -> Entry | None:
        """Returns the job's entry once it is closed or has stepped aside, or None if no job can run."""
        if (entry := self._scheduler.take_next()) is None:
            return None
        if not entry.alone:
            log.info(f"Starting {one_line(entry.name)}.")
        progress = Progress(entry.settings.get("rounds", 0) if entry.kind == "train" else 0)
        self.latest = entry, progress
        try:
            with _logged_to(self._queue.log_file(entry.number)):
                try:
                    finished = self._run(entry, progress)
                except _StepsAside:
                    return self._step_aside(entry, progress)
        except Failure as failure:
            return self._queue.close(entry, "failed", failure.lines, failure.exit_status)
        except OSError as error:
            return self._queue.close(entry, "failed", (explain(error),), 1)
        except Exception as error:
            log.error(traceback.format_exc())
            why = f"An unexpected {type(error).__name__} ended the job. The details are in the server's log."
            return self._queue.close(entry, "failed", (why,), 1)
        return self._queue.close(entry, "finished" if finished else "stopped")

    def _step_aside(self, entry: Entry, progress: Progress) -> Entry:
        connected, reasons = self._grid.connected(), {}
        for name in progress.waiting_for or self._grid.members():
            reasons[name] = progress.left_out.get(name, "") if name in connected else explain_reason(Cause.OFFLINE)
        log.info(f"Job {entry.number} waits for {', '.join(reasons)}, so other jobs go first. It resumes by itself.")
        return self._scheduler.set_aside(entry, reasons)

    def _asked(self, entry: Entry) -> str | None:
        """An entry whose file was deleted counts as paused."""
        current = self._queue.get(entry.number)
        return current.cancel if current else "pause"

    def _run(self, entry: Entry, progress: Progress) -> bool:
        federation, settings = self._queue.federation, settings_of(entry)
        if entry.cancel == "pause":
            return False
        folder = check_job(federation, settings, Problems(), ending=bool(entry.cancel))
        job = make_job(federation, settings, folder)
        policy = QuorumPolicy(settings.deadline, settings.quorum if entry.kind == "train" else 0)

        def watch() -> None:
            if self._asked(entry):
                raise _Cancelled
            grace = min(policy.deadline, _GRACE_IN_ROUND_SECONDS) if progress.in_round else 0
            if progress.stalled_seconds > max(grace, _GRACE_SECONDS) and self._scheduler.another_can_run():
                raise _StepsAside

        def watch_ending() -> None:
            if self._asked(entry) == "pause":
                raise _Cancelled

        with folder.claimed():
            if not entry.cancel and self._attempt(job, folder, policy, progress, watch):
                return True
            if self._asked(entry) == "pause" or not isinstance(job, TrainJob):
                return False
            # The sites' absence may be the very reason to cancel, so none is needed, and none that is gone is awaited.
            ending = dataclasses.replace(policy, quorum=0, silence=OFFLINE_SECONDS)
            self._attempt(dataclasses.replace(job, cancelled=True), folder, ending, progress, watch_ending)
            return folder.finished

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
