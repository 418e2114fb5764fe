"""`--notify COMMAND`: telling a person of an event, through a command of their own."""

import contextlib
import datetime
import json
import logging
import os
import queue
import signal
import subprocess
import threading
from typing import Annotated, Any

from typer import Option

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_BACKLOG = 100

NotifyCommand = Annotated[
    str | None,
    Option(
        "--notify", metavar="COMMAND", help="A shell command to run for each event. Its input is the event as JSON."
    ),
]


class Notifier:
    """Runs the command in a thread of its own, for one event after another.

    The shell sees only the operator's command. Events hold other people's text, and reach it only as input.
    """

    def __init__(self, command: str) -> None:
        self._command = command
        self._events: queue.Queue[str] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._deliver, daemon=True).start()

    def send(self, event: str, message: str, **facts: Any) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        try:
            self._events.put_nowait(json.dumps({"event": event, "time": time, "message": message, **facts}) + "\n")
        except queue.Full:
            log.info(f"--notify: {_BACKLOG} events already wait for the command, so this one is dropped.")

    def _deliver(self) -> None:
        while True:
            try:
                status = run_command(self._command, self._events.get())
            except subprocess.TimeoutExpired:
                log.info(f"--notify: the command was stopped after {_TIMEOUT_SECONDS} s. The work goes on.")
            except OSError as error:
                log.info(f"--notify: the command could not be started: {error.strerror}. The work goes on.")
            else:
                if status:
                    log.info(f"--notify: the command failed with status {status}. The work goes on.")


def run_command(command: str, event: str) -> int:
    with subprocess.Popen(
        command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            process.communicate(event.encode(), _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            if os.name == "posix":
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)  # also what the shell has started
            process.kill()
            raise
    return process.returncode
