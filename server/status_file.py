"""status.json: what the running server knows of its sites and its job, for other processes to read."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cxrfed.common.errors import InputError
from cxrfed.common.storage import read_record, write_record
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.replies import explain
from cxrfed.server.federation.waiting import Wait
from cxrfed.server.jobs.queue import JobEntry, JobQueue
from cxrfed.server.transport.invitations import FederationFolder

if TYPE_CHECKING:
    from cxrfed.server.transport.grid import SiteGrid


@dataclass(frozen=True)
class LastContact:
    time: float | None = None  # seconds since 1970
    version: str | None = None
    device: str | None = None
    trouble: str | None = None


@dataclass(frozen=True, kw_only=True)
class StatusRecord:
    job: int | None = None
    run: str | None = None
    finished: bool = False
    activity: str = "starting"
    round: int = 0
    rounds: int = 0
    seconds_left: float | None = None
    wait: Wait | None = None
    waiting_until: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    tested_only: list[str] = field(default_factory=list)
    connected: list[str] = field(default_factory=list)
    contacts: dict[str, LastContact] = field(default_factory=dict)
    transfers: dict[str, str] = field(default_factory=dict)
    node_ids: dict[str, int] = field(default_factory=dict)  # of the kits that all the above is about


def read_status_record(federation: FederationFolder) -> StatusRecord:
    """Without what it says of a kit that has been replaced. A damaged file only means that nothing is known."""
    with contextlib.suppress(InputError):
        return _of_present_kits(read_record(federation.status, StatusRecord, ""), federation)
    return StatusRecord()


def _of_present_kits(record: StatusRecord, federation: FederationFolder) -> StatusRecord:
    node_ids = {each.site: each.node_id for each in federation.register().invitations}
    same = {name for name, node_id in node_ids.items() if record.node_ids.get(name, node_id) == node_id}
    return replace(
        record,
        node_ids=node_ids,
        connected=[name for name in record.connected if name in same],
        contacts={name: each for name, each in record.contacts.items() if name in same},
        left_out={name: why for name, why in record.left_out.items() if name in same},
    )


class StatusWriter:
    """What an earlier server knew of the sites and of its last job stands until there is news."""

    def __init__(self, federation: FederationFolder, grid: "SiteGrid") -> None:
        self._federation, self._grid = federation, grid
        self._queue = JobQueue(federation)
        self._written: StatusRecord | None = None

    def _contacts(self, known: StatusRecord) -> dict[str, LastContact]:
        from cxrfed.server.transport.grid import TROUBLES

        contacts = dict(known.contacts)
        for name in self._grid.members():
            heard = self._grid.contact(name)
            if heard.last_seen:
                trouble = TROUBLES[heard.trouble] if heard.trouble else None
                contacts[name] = LastContact(round(heard.last_seen), heard.version, heard.device, trouble)
        return contacts

    def _of_job(self, entry: JobEntry, progress: Progress) -> StatusRecord:
        entry = self._queue.get(entry.number) or entry
        wait, until = progress.waiting
        return StatusRecord(
            job=entry.number,
            run=None if entry.kind == "count" else entry.out,
            finished=entry.state == "finished",
            activity=progress.activity,
            round=progress.round,
            rounds=progress.rounds,
            seconds_left=progress.seconds_left if entry.is_open else None,
            wait=wait,
            waiting_until=until,
            left_out={name: explain(why) for name, why in progress.left_out.items()},
            tested_only=sorted(progress.tested_only),
        )

    def write(self, latest: tuple[JobEntry, Progress] | None) -> None:
        before = self._written or read_status_record(self._federation)
        known = _of_present_kits(before, self._federation)
        if latest:
            for name, _ in before.node_ids.items() - known.node_ids.items():
                latest[1].take_back(name)
        record = replace(self._of_job(*latest), node_ids=known.node_ids) if latest else known
        connected = self._grid.connected()
        transfers = {name: str(transfer) for name in connected if (transfer := self._grid.transfer(name))}
        record = replace(record, connected=connected, contacts=self._contacts(known), transfers=transfers)
        if record != self._written:
            write_record(self._federation.status, record)
            self._written = record
