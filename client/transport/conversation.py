"""Answering the coordinator's messages one after another, through broken links and full disks."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from flwr.app import Message

from cxrfed.client.answers.app import App, call
from cxrfed.client.oversight.activity import Activity
from cxrfed.client.oversight.audit import AuditLog
from cxrfed.client.transport.causes import LinkDown
from cxrfed.client.transport.fleet import Link
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import MEANINGS, Code, Refusal, Reply

log = logging.getLogger(__name__)

T = TypeVar("T")

_HEARTBEAT_SECONDS = 5.0
_FIRST_RETRY_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_DISK_RETRY_SECONDS = 3.0
_OWN_FAULTS = {Code.DATA, Code.NO_MODEL, Code.DISK_FULL, Code.OUT_OF_MEMORY, Code.INTERNAL}


def when_there_is_room(write: Callable[[], T], link: Link) -> T:
    """Try `write` until the disk has room for it. Meanwhile the coordinator is told why the site is silent."""
    waited = False
    while True:
        try:
            result = write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if not waited:
                place = f"{error.filename}: " if error.filename else ""
                log.info(f"{place}the disk is full. Free some space; the client then goes on by itself.")
            waited = True
            link.disk_full = True
            with contextlib.suppress(LinkDown):
                link.heartbeat()
            time.sleep(_DISK_RETRY_SECONDS)
        else:
            link.disk_full = False
            if waited:
                log.info("The disk has room again.")
            return result


class _Connection:
    """Repeats a step until the link carries it, and logs each change in the link's state once."""

    def __init__(self, link: Link, activity: Activity) -> None:
        self._link = link
        self._activity = activity
        self._trouble: str | None = "start"

    def persist(self, step: Callable[[], T], sending: str = "") -> T:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                if self._trouble:
                    self._link.heartbeat()
                    log.info(f"Connected to {self._link.kit.host} as {self._link.kit.site}.")
                    self._trouble = None
                self._activity.now("working" if sending else "idle", sending)
                return when_there_is_room(step, self._link)
            except LinkDown as down:
                if down.final or down.cause == "size":
                    raise
                if down.cause != self._trouble:
                    log.info(f"Not connected: {down} Trying again until it works.")
                self._trouble = down.cause
                self._activity.now(
                    "between runs" if down.cause in ("refused", "stopped") else "disconnected", str(down)
                )
            time.sleep(pause)
            pause = min(2 * pause, _RETRY_SECONDS)


@contextlib.contextmanager
def _heartbeats(link: Link) -> Iterator[None]:
    """Keeps the site shown as connected while it computes."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(LinkDown):
                link.heartbeat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _own_fault(reply: Message) -> str:
    """Why the request was declined, if the cause lies at this hospital."""
    if wire.kind_of(reply) != "Refusal":
        return ""
    code = wire.decode(reply.content, Reply).code
    return MEANINGS[code] if code in _OWN_FAULTS else ""


def converse(link: Link, app: App, audit: AuditLog, activity: Activity, *, once: bool) -> None:
    connection = _Connection(link, activity)
    while True:
        message = connection.persist(partial(link.receive, audit))
        if message is None:
            continue
        activity.now("working", wire.kind_of(message))
        started = time.monotonic()
        with _heartbeats(link):
            reply = call(app, message)
        log.info(f"{wire.kind_of(message)}: {wire.kind_of(reply)} ready in {time.monotonic() - started:.1f} s")
        activity.note_fault(_own_fault(reply))
        sending = f"sending {wire.kind_of(reply)}"
        try:
            taken = connection.persist(partial(link.send, reply, audit), sending)
        except LinkDown as down:
            if down.final:
                raise
            log.info(f"The reply was not sent: {down}")
            reply = Message(wire.encode(Refusal(Code.BAD_REQUEST)), reply_to=message)
            taken = connection.persist(partial(link.send, reply, audit), sending)
        if not taken:
            log.info("The coordinator no longer waits for that reply.")
        elif once and (wire.kind_of(message), wire.kind_of(reply)) == ("Finish", "Done"):
            return
