"""Running a federation's jobs, one at a time, and heeding a request to cancel."""

import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from cxrfed.common.errors import Failure, Problems
from cxrfed.common.terminal import explain, printable
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.queries import QuorumPolicy
from cxrfed.server.jobs.base import Job
from cxrfed.server.jobs.kinds import settings_of
from cxrfed.server.jobs.preparation import check_job, make_job
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.progress import Progress
from cxrfed.server.transport.grid import SiteGrid

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2


class _Cancelled(Exception):
    pass


class _CancellingClock(Clock):
    """Every wait of a job looks at the clock, so this ends any of them."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled = is_cancelled
        self._looked = -_LOOK_SECONDS

    def now(self) -> float:
        now = time.monotonic()
        if now - self._looked >= _LOOK_SECONDS:
            self._looked = now
            if self._is_cancelled():
                raise _Cancelled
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
    def __init__(self, queue: JobQueue, grid: SiteGrid) -> None:
        self._queue, self._grid = queue, grid
        self._opened = Clock().now()
        self.latest: tuple[Entry, Progress] | None = None  # the job that runs, or ran last

    def run(self, entry: Entry) -> Entry:
        """Returns the entry, closed. Only an interruption leaves it open."""
        self.latest = entry, Progress(entry.settings.get("rounds", 0) if entry.kind == "train" else 0)
        try:
            with _logged_to(self._queue.log_file(entry.number)):
                finished = self._run(entry, self.latest[1])
        except Failure as failure:
            return self._queue.close(entry, "failed", failure.lines, failure.exit_status)
        except OSError as error:
            return self._queue.close(entry, "failed", (explain(error),), 1)
        except Exception as error:
            log.error(traceback.format_exc())
            why = f"An unexpected {type(error).__name__} ended the job. The details are in the server's log."
            return self._queue.close(entry, "failed", (why,), 1)
        return self._queue.close(entry, "finished" if finished else "stopped")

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
        with folder.claimed():
            if not entry.cancel and self._attempt(job, folder, policy, progress, lambda: bool(self._asked(entry))):
                return True
            if self._asked(entry) == "pause" or not isinstance(job, TrainJob):
                return False
            # The sites' absence may be the very reason to cancel, so none is needed.
            ending, policy = dataclasses.replace(job, cancelled=True), dataclasses.replace(policy, quorum=0)
            self._attempt(ending, folder, policy, progress, lambda: self._asked(entry) == "pause")
            return folder.finished

    def _attempt(
        self, job: Job, folder: RunFolder, policy: QuorumPolicy, progress: Progress, is_cancelled: Callable[[], bool]
    ) -> bool:
        clock = _CancellingClock(is_cancelled)
        try:
            Coordinator(policy, progress, clock, sites_hold_weights=True, opened=self._opened).run(
                job, folder, self._grid
            )
        except _Cancelled:
            return False
        return True
