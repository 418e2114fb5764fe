"""A federation's status. The terminal, the console and the notifications all show this one record."""

import datetime
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cxrfed.common.protocol.messages import Code
from cxrfed.common.terminal import duration, one_line, print_table
from cxrfed.server import advice
from cxrfed.server.advice import Obstacle, Remedy
from cxrfed.server.federation.replies import Cause, explain
from cxrfed.server.federation.waiting import Wait
from cxrfed.server.jobs.queue import JobEntry, JobKind, JobQueue, JobState
from cxrfed.server.status_file import LastContact, StatusRecord, read_status_record
from cxrfed.server.transport import certificates
from cxrfed.server.transport.invitations import Invitation

_RECENT_JOBS = 5
_FAILURE_IS_NEWS_SECONDS = 86400
_ALL_SET_ASIDE = "every job waits for sites"
_PARTS = {"train": "trains", "evaluate": "test only", "count": "counted"}
# Only a site that the job is waiting for is asked often enough to say more.
_WAS_UNAPPROVED = "it had not approved the study when it was last asked"


@dataclass(frozen=True, kw_only=True)
class SiteStatus:
    state: str
    evaluate_only: bool
    part: str  # what it really does in the latest job
    left_out: str | None
    last_contact: str | None
    version: str | None
    device: str | None
    trouble: str | None
    transfer: str | None

    @property
    def is_amiss(self) -> bool:
        return self.state != "revoked" and bool(self.state == "offline" or self.left_out or self.trouble)


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    number: int
    kind: JobKind
    out: str | None
    study: str
    state: JobState
    changed: str | None
    error: str | None
    has_results: bool
    waiting_for: dict[str, str] = field(default_factory=dict)  # the awaited sites that need a person, and why
    summary: str = ""  # its wait or its end
    remedies: list[Remedy] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def lines(self) -> list[str]:
        lines = [f"{self.summary} {self.error or ''}".strip()]
        for remedy in self.remedies:
            lines += [remedy.text, *(f"    {command}" for command in remedy.commands)]
        return lines


@dataclass(frozen=True, kw_only=True)
class FederationStatus:
    state: str
    serving: bool
    job: int | None
    run: str | None
    activity: str | None
    round: int
    rounds: int
    seconds_left: float | None
    waiting_for: list[str]
    waiting_until: str | None
    short_of_quorum: bool
    stalled: bool
    sites: dict[str, SiteStatus]
    jobs: list[JobStatus]
    news: list[int]  # the jobs that have stepped aside, the one that ended last, and those that failed lately
    certificate_expires: str


def _stamp(seconds: float | None) -> str | None:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds") if seconds else None


def _site(
    invitation: Invitation, job: JobEntry | None, last: StatusRecord, wait: Wait, connected: bool, current: bool
) -> SiteStatus:
    name = invitation.site
    contact, left_out = last.contacts.get(name, LastContact()), last.left_out.get(name)
    awaits_approval = wait.blocked.get(name) is Code.AWAITING_APPROVAL
    if current and connected and left_out == explain(Cause.OFFLINE):
        left_out = None
    elif left_out == explain(Code.AWAITING_APPROVAL) and not awaits_approval:
        left_out = _WAS_UNAPPROVED
    state = "offline" if not connected else "working" if name in wait.working and not left_out else "connected"
    part = _PARTS[job.kind if job else "train"]
    if invitation.revoked:
        state, part = "revoked", ""
    elif job and name not in (job.settings.get("sites") or [name]):
        part = "not chosen"
    elif left_out:
        part = "awaits approval" if awaits_approval else "left out"
    elif current and not connected:
        part = "absent"
    elif part == "trains" and (invitation.evaluate_only or name in last.tested_only):
        part = "test only"
    return SiteStatus(
        state=state,
        evaluate_only=invitation.evaluate_only,
        part=part,
        left_out=left_out,
        last_contact=_stamp(contact.time),
        version=contact.version,
        device=contact.device,
        trouble=contact.trouble,
        transfer=last.transfers.get(name) if connected else None,
    )


def _obstacles(wait: Wait, sites: Mapping[str, SiteStatus], *, is_live: bool) -> dict[str, Obstacle]:
    """Sites may have come or gone since the job stepped aside."""
    found = {}
    for name in filter(sites.__contains__, wait.sites):
        site, reason = sites[name], wait.blocked.get(name)
        if site.state == "offline":
            found[name] = Obstacle(Cause.OFFLINE, site.trouble or explain(Cause.OFFLINE), bool(site.trouble))
        elif site.state != "revoked" and reason and reason is not Cause.OFFLINE:
            is_stale = reason is Code.AWAITING_APPROVAL and not is_live
            found[name] = Obstacle(reason, _WAS_UNAPPROVED if is_stale else explain(reason))
    return found


def _job(entry: JobEntry, has_server: bool) -> JobStatus:
    return JobStatus(
        number=entry.number,
        kind=entry.kind,
        out=None if entry.kind == "count" else entry.out,
        study=entry.settings.get("study", ""),
        state="queued" if entry.state == "running" and not has_server else entry.state,
        changed=_stamp(entry.changed),
        error=" ".join(entry.error) or None,
        has_results=entry.has_results,
        summary="" if entry.is_open else advice.describe_end(entry),
    )


def _news(entries: list[JobEntry]) -> list[int]:
    """A later job in the same folder takes the place of one that failed."""
    latest = {entry.out: entry for entry in entries}.values()
    last = max((entry for entry in latest if not entry.is_open), key=lambda entry: entry.changed, default=None)
    since = time.time() - _FAILURE_IS_NEWS_SECONDS
    return sorted(
        entry.number for entry in latest if entry.wait or entry is last or (entry.error and entry.changed > since)
    )


def read_status(queue: JobQueue) -> FederationStatus:
    federation = queue.federation
    register, serving, has_server = federation.register(), queue.is_served(), queue.has_server()
    last, entries = read_status_record(federation), queue.entries()
    latest = next((entry for entry in entries if entry.number == last.job), None)
    running = any(entry.is_open for entry in entries) if serving else has_server
    # For a second after a job starts, the file still tells of the one before.
    current = running and has_server and (latest is None or latest.state == "running")
    live = last.wait if current and last.wait else Wait(seconds=0)
    sites = {
        each.site: _site(each, latest, last, live, has_server and each.site in last.connected, current)
        for each in register.invitations
    }
    jobs, news = [], _news(entries)
    for entry in entries:
        job, is_live = _job(entry, has_server), entry is latest and bool(live.sites)
        if wait := live if is_live else entry.wait:
            obstacles = _obstacles(wait, sites, is_live=is_live)
            remedies = advice.remedies_for_sites(obstacles)
            if wait.stalled and obstacles:
                remedies += advice.remedies_for_stall(entry, wait, federation.path)
            aside = f"Job {entry.number} has too few sites, and lets other jobs go first. It resumes by itself."
            summary = advice.describe_wait(wait, last.waiting_until) if is_live else aside
            waiting_for = {name: each.why for name, each in obstacles.items()}
            job = replace(job, waiting_for=waiting_for, summary=summary, remedies=remedies)
        elif entry.number in news and entry.state in ("failed", "stopped"):
            job = replace(job, remedies=advice.remedies_for_end(entry, federation.path))
        jobs.append(job)
    ending = latest.state if latest else "finished" if last.finished else "stopped"
    state = ending if ending in ("finished", "cancelled") else "stopped"
    starts = any(entry.is_open and not entry.wait for entry in entries) or not serving
    return FederationStatus(
        state="running" if running else state if last.run else "idle",
        serving=serving,
        job=last.job,
        run=last.run,
        activity=last.activity if current else None if not running else "starting" if starts else _ALL_SET_ASIDE,
        round=last.round,
        rounds=last.rounds,
        seconds_left=last.seconds_left if current and not live.blocked else None,
        waiting_for=live.sites,
        waiting_until=_stamp(last.waiting_until) if live.sites else None,
        short_of_quorum=live.short_of_quorum,
        stalled=live.stalled,
        sites=sites,
        jobs=jobs,
        news=news,
        certificate_expires=certificates.expiry(federation.identity.read_bytes()).date().isoformat(),
    )


def ago(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    return f"{duration(max(0.0, time.time() - datetime.datetime.fromisoformat(stamp).timestamp()))} ago"


def print_status(status: FederationStatus) -> None:
    facts = ["serving" if status.serving else None]
    if status.activity != _ALL_SET_ASIDE:
        facts += [status.state, status.run, f"round {status.round}/{status.rounds}" if status.rounds else None]
    facts += [status.activity, f"about {duration(status.seconds_left)} left" if status.seconds_left else None]
    print(one_line(", ".join(fact for fact in facts if fact)))
    for job in sorted(status.jobs, key=lambda job: (job.state != "running", not job.is_open)):
        if job.summary and (job.is_open or job.number in status.news):
            print(*map(one_line, job.lines), sep="\n")
    print_table(
        ["site", "part", "state", "last contact", "version", "device", "why"],
        (
            [
                name,
                site.part,
                f"{site.state}, {site.transfer}" if site.transfer else site.state,
                ago(site.last_contact),
                site.version or "",
                site.device or "",
                site.trouble or site.left_out or "",
            ]
            for name, site in status.sites.items()
        ),
    )
    if jobs := [job for job in status.jobs if job.is_open or job in status.jobs[-_RECENT_JOBS:]]:
        print()
        print_table(
            ["job", "kind", "state", "folder", "study"],
            ([job.number, job.kind, job.state, job.out or "", job.study] for job in jobs),
        )
    print(f"The certificate is valid until {status.certificate_expires}.")
