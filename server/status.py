"""`flwr-server status`, from a file that the running server keeps fresh."""

import contextlib
import datetime
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from cxrfed.common.errors import InputError
from cxrfed.common.protocol.messages import Code
from cxrfed.common.storage import read_record, write_record
from cxrfed.common.terminal import duration, one_line, print_table
from cxrfed.server.federation.replies import Cause, explain
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.progress import Progress
from cxrfed.server.transport import certificates
from cxrfed.server.transport.invitations import FederationFolder, Invitation

if TYPE_CHECKING:
    from cxrfed.server.transport.grid import SiteGrid

_RECENT_JOBS = 5
_OFFLINE, _UNAPPROVED = explain(Cause.OFFLINE), explain(Code.AWAITING_APPROVAL)
_REMEDIES = {
    _OFFLINE: "Ask the hospital to start its client.",
    _UNAPPROVED: "Ask the hospital to run `flwr-client approve`.",
    explain(Cause.LATE): "Ask the hospital to read its client's log. If it is only slow, set a longer `deadline`.",
    **dict.fromkeys(map(explain, (Code.STUDY_REFUSED, Code.WITHDRAWN)), "Revoke it, or start a job without it."),
}
_ALL_SET_ASIDE = "every job waits for sites"
_PARTS = {"train": "trains", "evaluate": "test only", "count": "counted"}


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
    stalled: bool = False
    tested_only: list[str] = field(default_factory=list)
    node_ids: dict[str, int] = field(default_factory=dict)  # of the kits that all the above is about


def _read_snapshot(federation: FederationFolder) -> Snapshot:
    """Without what it says of a kit that has been replaced. A damaged file only means that nothing is known."""
    with contextlib.suppress(InputError):
        return _of_present_kits(read_record(federation.status, Snapshot, ""), federation)
    return Snapshot()


def _of_present_kits(snapshot: Snapshot, federation: FederationFolder) -> Snapshot:
    node_ids = {each.site: each.node_id for each in federation.register().invitations}
    same = {name for name, node_id in node_ids.items() if snapshot.node_ids.get(name, node_id) == node_id}
    return replace(
        snapshot,
        node_ids=node_ids,
        connected=[name for name in snapshot.connected if name in same],
        contacts={name: each for name, each in snapshot.contacts.items() if name in same},
        left_out={name: why for name, why in snapshot.left_out.items() if name in same},
    )


class StatusWriter:
    """What an earlier server knew of the sites and of its last job stands until there is news."""

    def __init__(self, federation: FederationFolder, grid: "SiteGrid") -> None:
        self._federation, self._grid = federation, grid
        self._queue = JobQueue(federation)
        self._written: Snapshot | None = None

    def _contacts(self, known: Snapshot) -> dict[str, LastContact]:
        from cxrfed.server.transport.grid import TROUBLES

        contacts = dict(known.contacts)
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
            stalled=progress.stalled,
            tested_only=sorted(progress.tested_only),
        )

    def write(self, latest: tuple[Entry, Progress] | None) -> None:
        before = self._written or _read_snapshot(self._federation)
        known = _of_present_kits(before, self._federation)
        if latest:
            for name, _ in before.node_ids.items() - known.node_ids.items():
                latest[1].take_back(name)
        snapshot = replace(self._of_job(*latest), node_ids=known.node_ids) if latest else known
        connected = self._grid.connected()
        transfers = {name: str(transfer) for name in connected if (transfer := self._grid.transfer(name))}
        snapshot = replace(snapshot, connected=connected, contacts=self._contacts(known), transfers=transfers)
        if snapshot != self._written:
            write_record(self._federation.status, snapshot)
            self._written = snapshot


def _stamp(seconds: float | None) -> str | None:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds") if seconds else None


def _part(invitation: Invitation, job: Entry | None, last: Snapshot, left_out: str | None, absent: bool) -> str:
    """What the site really does in the latest job."""
    if invitation.revoked:
        return ""
    if job and (chosen := job.settings.get("sites")) and invitation.site not in chosen:
        return "not chosen"
    if left_out or absent:
        return "awaits approval" if left_out == _UNAPPROVED else "left out" if left_out else "absent"
    part = _PARTS[job.kind if job else "train"]
    return (
        "test only" if part == "trains" and (invitation.evaluate_only or invitation.site in last.tested_only) else part
    )


def _site(invitation: Invitation, job: Entry | None, last: Snapshot, has_server: bool, current: bool) -> dict[str, Any]:
    name = invitation.site
    contact, left_out = last.contacts.get(name, LastContact()), last.left_out.get(name)
    connected = has_server and name in last.connected
    if current and connected and left_out == _OFFLINE:
        left_out = None
    state = "offline"
    if invitation.revoked:
        state = "revoked"
    elif connected:
        state = "working" if current and name in last.waiting_for and not left_out else "connected"
    return {
        "state": state,
        "evaluate_only": invitation.evaluate_only,
        "part": _part(invitation, job, last, left_out, current and not connected),
        "left_out": left_out,
        "last_contact": _stamp(contact.time),
        "version": contact.version,
        "device": contact.device,
        "trouble": contact.trouble,
        "transfer": last.transfers.get(name) if connected else None,
    }


def _obstacles(awaited: Mapping[str, str | None], sites: Mapping[str, Any]) -> dict[str, str]:
    """Of the awaited sites, each with the reason that the job last had from it, those that need a person now."""
    found = {}
    for name in sorted(awaited.keys() & sites.keys()):
        if sites[name]["state"] == "offline":
            found[name] = sites[name]["trouble"] or _OFFLINE
        elif sites[name]["state"] != "revoked" and (why := awaited[name]) and why != _OFFLINE:
            found[name] = why
    return found


def _job(entry: Entry, has_server: bool, waiting_for: dict[str, str]) -> dict[str, Any]:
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
        "waiting_for": waiting_for,
    }


def read_status(federation: FederationFolder, queue: JobQueue | None = None) -> dict[str, Any]:
    register, queue = federation.register(), queue or JobQueue(federation)
    serving, has_server = queue.is_served(), queue.has_server()
    last, entries = _read_snapshot(federation), queue.entries()
    latest = next((entry for entry in entries if entry.number == last.job), None)
    running = any(entry.is_open for entry in entries) if serving else has_server
    # For a second after a job starts, the file still tells of the one before.
    current = running and has_server and (latest is None or latest.state == "running")
    sites = {each.site: _site(each, latest, last, has_server, current) for each in register.invitations}
    waiting_for = last.waiting_for if current else []
    obstacles = _obstacles({name: last.left_out.get(name) for name in waiting_for}, sites)
    jobs = [
        _job(each, has_server, obstacles if current and each is latest else _obstacles(each.waiting_for, sites))
        for each in entries
    ]
    finished = latest.state == "finished" if latest else last.finished
    state = "running" if running else "idle" if not last.run else "finished" if finished else "stopped"
    starts = any(entry.is_open and not entry.waiting_for for entry in entries) or not serving
    return {
        "state": state,
        "serving": serving,
        "job": last.job,
        "run": last.run,
        "activity": last.activity if current else None if not running else "starting" if starts else _ALL_SET_ASIDE,
        "round": last.round,
        "rounds": last.rounds,
        "seconds_left": last.seconds_left if current and not obstacles else None,
        "waiting_for": waiting_for,
        "waiting_until": _stamp(last.waiting_until) if waiting_for else None,
        "short_of_quorum": bool(waiting_for) and last.short_of_quorum,
        "stalled": bool(waiting_for) and last.stalled,
        "sites": sites,
        "jobs": jobs,
        "certificate_expires": certificates.expiry(federation.identity.read_bytes()).date().isoformat(),
    }


def ago(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    return f"{duration(max(0.0, time.time() - datetime.datetime.fromisoformat(stamp).timestamp()))} ago"


def is_amiss(site: dict[str, Any]) -> bool:
    return site["state"] != "revoked" and bool(site["state"] == "offline" or site["left_out"] or site["trouble"])


def describe_causes(obstacles: Mapping[str, str]) -> list[str]:
    """A line for each cause, with its sites and its remedy. Most reasons name their own."""
    lines = []
    for why in dict.fromkeys(obstacles.values()):
        names = ", ".join(name for name, each in obstacles.items() if each == why)
        lines.append(f"{names}: {why}. {_REMEDIES.get(why, '')}".strip())
    return lines


def describe_wait(status: dict[str, Any]) -> list[str]:
    """Whom the running job waits for, until when, and what can be done about it."""
    if not status["waiting_for"]:
        return []
    whom = f"Waiting for {', '.join(status['waiting_for'])}"
    causes = describe_causes(next((job["waiting_for"] for job in status["jobs"] if job["number"] == status["job"]), {}))
    if status["stalled"]:
        otherwise = "Or invite another site, revoke one that will not come back, or cancel the job."
        return [f"{whom}. The job has too few sites to go on, so no deadline ends this wait.", *causes, otherwise]
    if status["short_of_quorum"] or not status["waiting_until"]:
        return [f"{whom}, until enough have answered.", *causes]
    until = datetime.datetime.fromisoformat(status["waiting_until"]).astimezone()
    left = until.timestamp() - time.time()
    if left <= 0:
        return [f"{whom}, for as long as a transfer is moving.", *causes]
    when = f"{until:%Y-%m-%d %H:%M %Z} at the latest ({duration(left)})"
    return [f"{whom}, until {when}. The job then goes on without them.", *causes]


def print_status(status: dict[str, Any]) -> None:
    facts = ["serving" if status["serving"] else None]
    if status["activity"] != _ALL_SET_ASIDE:
        facts += [status["state"], status["run"], status["rounds"] and f"round {status['round']}/{status['rounds']}"]
    facts += [status["activity"], status["seconds_left"] and f"about {duration(status['seconds_left'])} left"]
    print(one_line(", ".join(fact for fact in facts if fact)))
    lines = describe_wait(status)
    for job in status["jobs"]:
        if job["state"] == "queued" and job["waiting_for"]:
            lines += [f"Job {job['number']} has too few sites, and lets other jobs go first. It resumes by itself."]
            lines += describe_causes(job["waiting_for"])
    for line in lines:
        print(one_line(line))
    print_table(
        ["site", "part", "state", "last contact", "version", "device", "why"],
        (
            [
                name,
                site["part"],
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
