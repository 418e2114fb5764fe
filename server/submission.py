"""What the commands do with a job: queue it and follow it or, if nobody serves the queue, serve that one job."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from cxrfed.common.config.migrations import read_stored_settings
from cxrfed.common.config.settings import Deployment
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.storage import held
from cxrfed.server.advice import describe_end
from cxrfed.server.jobs.kinds import deciding, entry_for, settings_of
from cxrfed.server.jobs.queue import Cancel, JobEntry, JobQueue

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_REMIND_SECONDS = 60.0


def enqueue(queue: JobQueue, wanted: JobEntry) -> JobEntry:
    entry, is_new = queue.add(wanted)
    ahead = [each for each in queue.entries() if each.is_open and each.number < entry.number]
    if is_new:
        log.info(f"Queued as job {entry.number}" + (f", after {ahead[-1].name}." if ahead else "."))
    elif (entry.kind, deciding(settings_of(entry))) == (wanted.kind, deciding(settings_of(wanted))):
        log.info(f"This is already job {entry.number}, which keeps the deadline and quorum that it has.")
    else:
        raise InputError(f"{entry.out}: is taken by job {entry.number}, with other settings. Choose another `out`.")
    return entry


def follow(queue: JobQueue, number: int, *, from_start: bool = True) -> JobEntry:
    """Repeats the job's log until it ends, also over a restart of the server."""
    file = queue.log_file(number)
    shown = 0 if from_start or not file.exists() else file.stat().st_size
    reminded = -_REMIND_SECONDS
    while True:
        entry = queue.require(number)
        with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
            lines.seek(shown)
            for line in lines:
                if line.endswith(b"\n"):
                    shown += len(line)
                    log.info(line.decode(errors="replace").rstrip("\n"))
        if not entry.is_open:
            return entry
        is_due = time.monotonic() - reminded > _REMIND_SECONDS
        if is_due and not queue.has_server() and not queue.is_served() and queue.get(number) == entry:
            reminded = time.monotonic()
            log.info("The server is not running. The job stays queued until `flwr-server serve` is started.")
        time.sleep(_POLL_SECONDS)


def _take_port(queue: JobQueue, stack: contextlib.ExitStack) -> bool:
    """False if `serve` will run the job, also if it has only just been started."""
    if queue.is_served():
        return False
    busy = "another command's job is running. Wait for it, or let `flwr-server serve` queue the jobs."
    try:
        stack.enter_context(held(queue.federation.run_lock, f"{queue.federation.path}: {busy}"))
    except InputError:
        if queue.is_served():
            return False
        raise
    return True


def _stop(queue: JobQueue, entry: JobEntry | None) -> None:
    if entry and entry.is_open:
        queue.close(entry, "stopped")


def carry_out(queue: JobQueue, entry: JobEntry, health_port: int | None = None) -> JobEntry:
    """Returns the entry, closed."""
    with contextlib.ExitStack() as stack:
        if _take_port(queue, stack):
            from cxrfed.server.service import serve

            _stop(queue, queue.open_entry(entry.out))  # this command takes it over, perhaps with another deadline
            number = queue.add(entry)[0].number
            stack.callback(lambda: _stop(queue, queue.get(number)))
            return serve(queue, only=number, health_port=health_port)
    if health_port:
        log.info("--health-port is left to `flwr-server serve`, which runs this job.")
    return follow(queue, enqueue(queue, entry).number)


def require_results(entry: JobEntry) -> None:
    if entry.state == "failed":
        raise (InputError if entry.exit_status == InputError.exit_status else Failure)(*entry.error)
    if not entry.has_results:
        raise Failure(f"{describe_end(entry)} The same command resumes it.")


@contextlib.contextmanager
def keeping_best_on_interrupt(queue: JobQueue, out: str) -> Iterator[None]:
    """The first Ctrl-C cancels the job, and the second interrupts as usual. SIGTERM always interrupts."""

    def keep(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        if queue.open_entry(out) is None:
            raise KeyboardInterrupt
        # The interrupted code may hold the queue's lock.
        threading.Thread(target=JobQueue(queue.federation).cancel, args=(out, "keep")).start()

    usual = signal.signal(signal.SIGINT, keep)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def cancel(queue: JobQueue, run: Path, how: Cancel) -> JobEntry:
    """Returns the job's entry once it is closed."""
    queue.federation.register()
    out = str(run.expanduser().resolve())
    if entry := queue.cancel(out, how):
        if not entry.is_open:
            return entry
        if queue.is_served() or (entry.state == "running" and queue.has_server()):
            if entry.state == "queued":
                log.info(f"Job {entry.number} is letting other jobs go first. Its model is written at its next turn.")
            return follow(queue, entry.number, from_start=False)
        if how == "pause" or entry.kind != "train":
            return queue.close(entry, "stopped")
        return carry_out(queue, entry)
    if not (run / "config.yaml").is_file():
        raise InputError(f"{run}: is not a run of this federation. `flwr-server status` lists the jobs.")
    if how == "pause" or read_stored_settings(run / "config.yaml").get("kind") != "deployment":
        raise InputError(f"{run}: is neither queued nor running, so nothing was changed.")
    if not (run / "checkpoint.safetensors").is_file():
        ended = "has already finished" if (run / "metrics.json").exists() else "has no round to keep"
        raise InputError(f"{run}: {ended}, so nothing was changed.")
    settings = parse_settings(Deployment, [f"out={out}"])
    return carry_out(queue, dataclasses.replace(entry_for(settings), cancel="keep"))
