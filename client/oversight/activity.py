"""What a running client is doing, written where `flwr-client status` can read it."""

import contextlib
import datetime
import hashlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

import cxrfed
from cxrfed.client.state import StateFolder, path_key
from cxrfed.common.errors import Failure
from cxrfed.common.kit import Kit
from cxrfed.common.storage import held, read_record, to_plain, write_record
from cxrfed.common.terminal import duration, one_line

Doing = Literal["starting", "idle", "working", "between runs", "disconnected", "stopped"]

_WRITE_SECONDS = 10.0
# Far longer than a loaded machine keeps one thread waiting.
_STALLED_SECONDS = 120.0


@dataclass(frozen=True)
class ClientStatus:
    site: str  # as the kit names it
    folder: str
    device: str
    version: str
    doing: Doing
    detail: str
    since: float
    updated: float
    last_contact: float | None = None
    fault: str = ""  # why the last request failed, if the cause lies at this hospital
    coordinator: str = ""


def has_served(state: StateFolder, site: Path) -> bool:
    """Clients before 0.3 wrote no status, but each run that they joined left a folder."""
    key = path_key(site)
    return any(state.folder.glob(f"status/{key}-*.json")) or any(state.folder.glob(f"runs/*-{key[:8]}"))


class Activity:
    def __init__(self, file: Path, snapshot: ClientStatus) -> None:
        self._file = file
        self._snapshot = snapshot
        self._lock = threading.Lock()

    def now(self, doing: Doing, detail: str = "") -> None:
        """Cheap to call again with the same words, as at every poll."""
        with self._lock:
            if self._snapshot.doing == "stopped":  # a link's thread may outlast the client by a moment
                return
            moment = time.time()
            changed = (doing, detail) != (self._snapshot.doing, self._snapshot.detail)
            if doing in ("idle", "working"):
                self._snapshot = replace(self._snapshot, last_contact=moment)
            if changed:
                self._snapshot = replace(self._snapshot, doing=doing, detail=detail, since=moment)
        if changed:
            self.write()

    def note_fault(self, fault: str) -> None:
        """An empty one clears the last."""
        with self._lock:
            self._snapshot = replace(self._snapshot, fault=fault)

    def write(self) -> None:
        # A full disk must not stop the client here. The status then goes stale, which `status` reports.
        with self._lock, contextlib.suppress(OSError):
            write_record(self._file, replace(self._snapshot, updated=time.time()), private=True)


@contextlib.contextmanager
def announced(state: StateFolder, folder: Path, kit: Kit, device: str) -> Iterator[Activity]:
    """Shows the client as running until the block ends or the process dies."""
    name = f"{path_key(folder)}-{hashlib.sha256(f'{kit.authority} {kit.site}'.encode()).hexdigest()[:8]}"
    file = state.subfolder("status") / f"{name}.json"
    moment = time.time()
    first = ClientStatus(
        kit.site,
        str(folder.resolve()),
        device,
        cxrfed.__version__,
        "starting",
        "",
        moment,
        moment,
        coordinator=kit.coordinator,
    )
    activity = Activity(file, first)
    stop = threading.Event()

    def keep_fresh() -> None:
        while not stop.wait(_WRITE_SECONDS):
            activity.write()

    with held(file.with_suffix(".lock"), f"{folder}: a client already serves it with this kit. Stop that one first."):
        activity.write()
        threading.Thread(target=keep_fresh, daemon=True).start()
        why = ""
        try:
            yield activity
        except Failure as failure:
            why = failure.lines[0]
            raise
        finally:
            stop.set()
            activity.now("stopped", why)


def _is_running(file: Path) -> bool:
    # Making the lock file, perhaps as root, could keep the client's own user from taking it.
    if not file.with_suffix(".lock").exists():
        return False
    try:
        with FileLock(file.with_suffix(".lock")).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _time(moment: float | None) -> str | None:
    return datetime.datetime.fromtimestamp(moment, datetime.UTC).isoformat(timespec="seconds") if moment else None


def read_clients(state: StateFolder) -> list[dict[str, Any]]:
    """The clients that are running from a state folder, and the last to stop of each site that has none running."""
    found = []
    for file in (state.folder / "status").glob("*.json"):
        snapshot = read_record(file, ClientStatus, "Remove it; a running client writes it again.")
        found.append((snapshot, _is_running(file)))
    clients: list[dict[str, Any]] = []
    for snapshot, running in sorted(found, key=lambda each: (not each[1], -each[0].updated)):
        if not running and any(client["folder"] == snapshot.folder for client in clients):
            continue
        client = to_plain(snapshot) | {"running": running, "seconds": time.time() - snapshot.since}
        silence = time.time() - snapshot.updated
        if not running and snapshot.doing != "stopped":
            client |= {"doing": "stopped", "detail": "it was killed, or the machine restarted", "seconds": silence}
        elif running and silence > _STALLED_SECONDS:
            client |= {
                "doing": "stalled",
                "detail": "it is suspended, or the disk is full",
                "seconds": silence,
            }
        client["healthy"] = client["doing"] not in ("stopped", "stalled", "disconnected") and not snapshot.fault
        clients.append(client | {key: _time(client[key]) for key in ("since", "updated", "last_contact")})
    return clients


def print_client(client: dict[str, Any]) -> None:
    detail = f": {client['detail']}" if client["detail"] else ""
    lines = [
        f"{client['site']}: {client['doing']} for {duration(client['seconds'])}{detail}",
        f"  films: {client['folder']}",
        f"  device: {client['device']}",
        f"  version: {client['version']}",
        f"  coordinator: {client['coordinator'] or 'not recorded'}",
        f"  last contact with the coordinator: {client['last_contact'] or 'none'}",
    ]
    if client["fault"]:
        lines.append(f"  It declined its last request: {client['fault']}.")
    print(*map(one_line, lines), sep="\n")
