"""`flwr-server status`, from a file that the running server keeps fresh."""

import datetime
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from cxrfed.common.errors import InputError
from cxrfed.common.storage import read_record, write_record
from cxrfed.common.terminal import duration, one_line, print_table
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.progress import Progress
from cxrfed.server.transport import certificates
from cxrfed.server.transport.invitations import FederationFolder, Invitation

if TYPE_CHECKING:
    from cxrfed.server.transport.grid import SiteGrid

_RECENT_JOBS = 5


@dataclass(frozen=True)
class LastContact:
    time: float | None = None  # seconds since 1970
    version: str | None = None
    device: str | None = None
    trouble: str | None = None


@dataclass(frozen=True)
class Snapshot:
    job: int | None = None
    run: str | None = None
    finished: bool = False
    activity: str = "starting"
    round: int = 0
    rounds: int = 0
    seconds_left: float | None = None
    connected: list[str] = field(default_factory=list)
    waiting_for: list[str] = field(default_factory=list)
    waiting_until: float | None = None
    short_of_quorum: bool = False
    left_out: dict[str, str] = field(default_factory=dict)
    contacts: dict[str, LastContact] = field(default_factory=dict)
    transfers: dict[str, str] = field(default_factory=dict)


def _read_snapshot(federation: FederationFolder) -> Snapshot:
    return read_record(federation.status, Snapshot, "Delete it.") if federation.status.exists() else Snapshot()


class StatusWriter:
    """What an earlier server knew of the sites and of its last job stands until there is news."""

    def __init__(self, federation: FederationFolder, grid: "SiteGrid") -> None:
        self._federation, self._grid = federation, grid
        self._queue = JobQueue(federation)
        self._written: Snapshot | None = None
        try:
            self._earlier = _read_snapshot(federation)
        except InputError:
            self._earlier = Snapshot()

    def _contacts(self) -> dict[str, LastContact]:
        from cxrfed.server.transport.grid import TROUBLES

        contacts = dict((self._written or self._earlier).contacts)
        for name in self._grid.members():
            heard = self._grid.contact(name)
            if heard.last_seen:
                trouble = TROUBLES[heard.trouble] if heard.trouble else None
                contacts[name] = LastContact(round(heard.last_seen), heard.version, heard.device, trouble)
        return contacts

    def _of_job(self, entry: Entry, progress: Progress) -> Snapshot:
        entry = self._queue.get(entry.number) or entry
        return Snapshot(
            entry.number,
            None if entry.kind == "count" else entry.out,
            entry.state == "finished",
            progress.activity,
            progress.round,
            progress.rounds,
            progress.seconds_left if entry.is_open else None,
            waiting_for=progress.waiting_for,
            waiting_until=progress.waiting_until,
            short_of_quorum=progress.short_of_quorum,
            left_out=progress.left_out,
        )

    def write(self, latest: tuple[Entry, Progress] | None) -> None:
        snapshot = self._of_job(*latest) if latest else self._earlier
        connected = self._grid.connected()
        transfers = {name: str(transfer) for name in connected if (transfer := self._grid.transfer(name))}
        snapshot = replace(snapshot, connected=connected, contacts=self._contacts(), transfers=transfers)
        if snapshot != self._written:
            write_record(self._federation.status, snapshot)
            self._written = snapshot


def _stamp(seconds: float | None) -> str | None:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds") if seconds else None


def _site(invitation: Invitation, last: Snapshot, connected: bool, awaited: bool) -> dict[str, Any]:
    contact, left_out = last.contacts.get(invitation.site, LastContact()), last.left_out.get(invitation.site)
    state = "offline"
    if invitation.revoked:
        state = "revoked"
    elif connected:
        state = "working" if awaited and not left_out else "connected"
    return {
        "state": state,
        "evaluate_only": invitation.evaluate_only,
        "left_out": left_out,
        "last_contact": _stamp(contact.time),
        "version": contact.version,
        "device": contact.device,
        "trouble": contact.trouble,
        "transfer": last.transfers.get(invitation.site) if connected else None,
    }


def _job(entry: Entry, has_server: bool) -> dict[str, Any]:
    state = entry.state
    if state == "running" and not has_server:
        state = "stopped" if entry.alone else "queued"
    return {
        "number": entry.number,
        "kind": entry.kind,
        "out": None if entry.kind == "count" else entry.out,
        "study": entry.settings.get("study", ""),
        "state": state,
        "changed": _stamp(entry.changed),
        "error": " ".join(entry.error) or None,
        "waiting_for": entry.waiting_for,
    }


def read_status(federation: FederationFolder, queue: JobQueue | None = None) -> dict[str, Any]:
    register, queue = federation.register(), queue or JobQueue(federation)
    serving = queue.is_served()
    has_server = queue.has_server()
    last, entries = _read_snapshot(federation), queue.entries()
    latest = next((entry for entry in entries if entry.number == last.job), None)
    running = any(entry.is_open for entry in entries) if serving else has_server
    # For a second after a job starts, the file still tells of the one before.
    current = running and (latest is None or latest.is_open)
    waiting_for = last.waiting_for if current else []
    finished = latest.state == "finished" if latest else last.finished
    state = "running" if running else "idle" if not last.run else "finished" if finished else "stopped"
    return {
        "state": state,
        "serving": serving,
        "run": last.run,
        "activity": last.activity if current else "starting" if running else None,
        "round": last.round,
        "rounds": last.rounds,
        "seconds_left": last.seconds_left if current else None,
        "waiting_for": waiting_for,
        "waiting_until": _stamp(last.waiting_until) if waiting_for else None,
        "short_of_quorum": bool(waiting_for) and last.short_of_quorum,
        "sites": {
            each.site: _site(each, last, has_server and each.site in last.connected, each.site in waiting_for)
            for each in register.invitations
        },
        "jobs": [_job(entry, has_server) for entry in entries],
        "certificate_expires": certificates.expiry(federation.identity.read_bytes()).date().isoformat(),
    }


def ago(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    seconds = max(0.0, time.time() - datetime.datetime.fromisoformat(stamp).timestamp())
    return f"{duration(seconds)} ago" if seconds < 2 * 86400 else f"{seconds / 86400:.0f} days ago"


def is_amiss(site: dict[str, Any]) -> bool:
    return bool(site["state"] == "offline" or site["left_out"] or site["trouble"])


def is_stuck(status: dict[str, Any]) -> bool:
    """Every request is short of its quorum at first. That needs a person only if an awaited site is not at work."""
    awaited = (site for name, site in status["sites"].items() if name in status["waiting_for"])
    return status["short_of_quorum"] and any(map(is_amiss, awaited))


def describe_wait(status: dict[str, Any]) -> str:
    """Whom the job waits for, until when, and what can be done about it."""
    if not status["waiting_for"]:
        return ""
    whom = f"Waiting for {', '.join(status['waiting_for'])}"
    if status["short_of_quorum"]:
        remedy = " Start their clients, invite a replacement, or cancel the job." if is_stuck(status) else ""
        return f"{whom}, until enough have answered.{remedy}"
    if not status["waiting_until"]:
        return f"{whom}."
    until = datetime.datetime.fromisoformat(status["waiting_until"]).astimezone()
    left = until.timestamp() - time.time()
    if left <= 0:
        return f"{whom}, for as long as a transfer is moving."
    return f"{whom}, until {until:%H:%M:%S %Z} at the latest ({duration(left)}). The job then goes on without them."


def print_status(status: dict[str, Any]) -> None:
    facts = ["serving" if status["serving"] else None, status["state"], status["run"]]
    facts += [status["rounds"] and f"round {status['round']}/{status['rounds']}", status["activity"]]
    facts += [status["seconds_left"] and f"about {duration(status['seconds_left'])} left"]
    print(one_line(", ".join(fact for fact in facts if fact)))
    if status["waiting_for"]:
        print(one_line(describe_wait(status)))
    print_table(
        ["site", "role", "state", "last contact", "version", "device", "last left out because"],
        (
            [
                name,
                "test only" if site["evaluate_only"] else "trains",
                f"{site['state']}, {site['transfer']}" if site["transfer"] else site["state"],
                ago(site["last_contact"]),
                site["version"] or "",
                site["device"] or "",
                site["trouble"] or site["left_out"] or "",
            ]
            for name, site in status["sites"].items()
        ),
    )
    recent = status["jobs"][-_RECENT_JOBS:]
    if jobs := [job for job in status["jobs"] if job in recent or job["state"] in ("queued", "running")]:
        print()
        print_table(
            ["job", "kind", "state", "folder", "study"],
            ([job["number"], job["kind"], job["state"], job["out"] or "", job["study"]] for job in jobs),
        )
    if jobs and jobs[-1]["error"]:
        print(one_line(f"Job {jobs[-1]['number']} failed: {jobs[-1]['error']}"))
    print(f"The certificate is valid until {status['certificate_expires']}.")
