"""The federation's jobs, past and waiting: a file each in its folder, so only who can write there has a say."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from cxrfed.common.errors import Failure, InputError
from cxrfed.common.storage import held, read_record, write_record, write_whole
from cxrfed.server.federation.waiting import Wait
from cxrfed.server.transport.invitations import FederationFolder

log = logging.getLogger(__name__)

JobKind = Literal["train", "evaluate", "count"]
JobState = Literal["queued", "running", "finished", "failed", "stopped", "cancelled"]
# "keep": end with the best round so far as a finished model. "pause": stop at once, to be resumed.
Cancel = Literal["keep", "pause"]

# What a job leaves in its folder, and the suffix of the copy that is kept, since a later job may use the folder.
Result = Literal["report", "card", "counts"]
_RESULTS: dict[Result, tuple[tuple[JobKind, ...], str, str]] = {
    "report": (("train", "evaluate"), "report.html", ".html"),
    "card": (("train",), "model/MODEL_CARD.md", ".md"),
    "counts": (("count",), "metrics.json", ".counts"),
}

_PROBE_SECONDS = 0.1  # longer than another probe holds a lock


@dataclass(frozen=True)
class JobEntry:
    kind: JobKind
    out: str
    settings: dict[str, Any]
    number: int = 0
    state: JobState = "queued"
    cancel: Cancel | None = None
    changed: float = 0.0  # seconds since 1970
    error: list[str] = field(default_factory=list)
    exit_status: int = 0
    wait: Wait | None = None  # what made it step aside
    cancelled_after: int = 0  # the rounds of a run that was cancelled, and made a model of them

    @property
    def has_results(self) -> bool:
        return self.state == "finished" or self.cancelled_after > 0

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def name(self) -> str:
        return f"job {self.number} ({'count' if self.kind == 'count' else f'{self.kind}, {self.out}'})"


def _has_rounds(entry: JobEntry) -> bool:
    rounds = Path(entry.out, "rounds.jsonl")
    return rounds.is_file() and rounds.stat().st_size > 0


def _upgrade(fields: dict[str, Any]) -> dict[str, Any]:
    """Before 0.5, a job that was run without `serve` counted as stopped once its command had died."""
    return fields | {"state": "stopped"} if fields.get("alone") and fields["state"] == "running" else fields


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock).acquire(timeout=_PROBE_SECONDS, poll_interval=_PROBE_SECONDS / 5):
            return False
    except Timeout:
        return True


class JobQueue:
    def __init__(self, federation: FederationFolder) -> None:
        self.federation = federation
        self.serve_lock = federation.path / "serve.lock"
        self._folder = federation.path / "jobs"
        self._known: dict[Path, tuple[object, JobEntry | None]] = {}

    def is_served(self) -> bool:
        return self.serve_lock.exists() and _is_held(self.serve_lock)

    def has_server(self) -> bool:
        """Whether any command holds the federation's port."""
        return _is_held(self.federation.run_lock)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """From here on commands queue their jobs. One that was quicker to take the port may end its job first."""
        self.federation.register()
        with held(self.serve_lock, f"{self.federation.path}: another server uses it. Stop that one first."):
            if self.has_server():
                log.info("Another command has the port for its job. The queue starts when that job ends or is stopped.")
            with FileLock(self.federation.run_lock):
                yield

    def _file(self, number: int) -> Path:
        return self._folder / f"{number:06}.json"

    def log_file(self, number: int) -> Path:
        return self._file(number).with_suffix(".log")

    def results_of(self, entry: JobEntry) -> dict[Result, Path]:
        """The files that this job wrote. Its folder may hold an earlier or a later job's."""
        found: dict[Result, Path] = {}
        for result, (kinds, name, suffix) in _RESULTS.items():
            if entry.has_results and entry.kind in kinds:
                copy, latest = self._file(entry.number).with_suffix(suffix), Path(entry.out, name)
                if copy.exists() or self._has_written(entry, latest):
                    found[result] = copy if copy.exists() else latest
        return found

    def _has_written(self, entry: JobEntry, file: Path) -> bool:
        before = (each for each in self.entries() if each.number < entry.number and each.has_results)
        since = max((each.changed for each in before if each.out == entry.out), default=0.0)
        with suppress(OSError):
            return since < file.stat().st_mtime <= entry.changed
        return False

    def _read(self, file: Path) -> JobEntry | None:
        """A damaged entry must not hold up the others."""
        try:
            status = file.stat()
        except FileNotFoundError:
            return None
        stamp = status.st_ino, status.st_ctime_ns, status.st_size
        if file not in self._known or self._known[file][0] != stamp:
            try:
                remedy = "Delete it, and give that job's command again."
                self._known[file] = stamp, read_record(file, JobEntry, remedy, upgrade=_upgrade)
            except InputError as error:
                log.info(f"Passing over a job: {error}")
                self._known[file] = stamp, None
        return self._known[file][1]

    def _files(self) -> list[Path]:
        return sorted(file for file in self._folder.glob("*.json") if file.stem.isdecimal())

    def entries(self) -> list[JobEntry]:
        """The oldest first."""
        return [entry for file in self._files() if (entry := self._read(file))]

    def get(self, number: int) -> JobEntry | None:
        return self._read(self._file(number))

    def require(self, number: int) -> JobEntry:
        if (entry := self.get(number)) is None:
            raise Failure(f"Job {number} is no longer in the federation's folder. Give the command again.")
        return entry

    def open_entry(self, out: str) -> JobEntry | None:
        return next((entry for entry in self.entries() if entry.is_open and entry.out == out), None)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        with FileLock(self._folder / "lock"):
            # Two writes within one tick of the file system's clock can look alike.
            self._known = {file: known for file, known in self._known.items() if not (known[1] and known[1].is_open)}
            yield

    def _write(self, entry: JobEntry, **changes: Any) -> JobEntry:
        entry = dataclasses.replace(entry, changed=time.time(), **changes)
        write_record(self._file(entry.number), entry)
        return entry

    def add(self, entry: JobEntry) -> tuple[JobEntry, bool]:
        """The entry for that `out`, and whether it is new: a folder has at most one open."""
        with self._locked():
            if existing := self.open_entry(entry.out):
                return existing, False
            number = 1 + max((int(file.stem) for file in self._files()), default=0)
            for suffix in (".log", *(suffix for *_, suffix in _RESULTS.values())):
                self._file(number).with_suffix(suffix).unlink(missing_ok=True)
            return self._write(entry, number=number), True

    def take(self, number: int) -> JobEntry | None:
        """For the port's holder, so any other job that seems to run has lost its server. None if it left the queue."""
        with self._locked():
            for other in self.entries():
                if other.state == "running" and other.number != number:
                    self._write(other, state="queued")
            entry = self.get(number)
            return self._write(entry, state="running", wait=None) if entry and entry.is_open else None

    def set_aside(self, entry: JobEntry, wait: Wait) -> JobEntry:
        """The job keeps its place, and any request to cancel it that has just come."""
        with self._locked():
            return self._write(self.get(entry.number) or entry, state="queued", wait=wait)

    def close(self, entry: JobEntry, state: JobState, error: tuple[str, ...] = (), exit_status: int = 0) -> JobEntry:
        with self._locked():
            entry = self._write(entry, state=state, error=list(error), exit_status=exit_status, wait=None)
        with suppress(OSError):
            for result, file in self.results_of(entry).items():
                write_whole(self._file(entry.number).with_suffix(_RESULTS[result][2]), file.read_bytes())
        return entry

    def cancel(self, out: str, how: Cancel) -> JobEntry | None:
        """A job that has not begun leaves the queue. One that runs finds the request within a second."""
        with self._locked():
            entry = self.open_entry(out)
            if entry and entry.state == "queued":
                has_begun = self.log_file(entry.number).exists()
                if not (how == "keep" and (entry.cancel or (has_begun and _has_rounds(entry)))):
                    return self._write(entry, state="stopped" if has_begun else "cancelled", wait=None)
            return entry and self._write(entry, cancel=how)
