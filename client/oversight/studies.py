"""The jobs that a hospital has been asked to join, and what its people decided about each."""

import datetime
import getpass
import hashlib
import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from cxrfed.client.config.policy import Policy
from cxrfed.client.oversight.standing import Standing, is_within
from cxrfed.client.refusal import Refuse
from cxrfed.client.state import OTHER_STATE, StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.kit import Kit
from cxrfed.common.protocol.messages import Code, Plan
from cxrfed.common.storage import read_record, to_plain, write_record
from cxrfed.common.terminal import one_line

log = logging.getLogger(__name__)

# "joined": taken part in unasked, since `policy.approve_studies` was off.
Status = Literal["waiting", "joined", "approved", "refused", "withdrawn"]

_CODES = {"refused": Code.STUDY_REFUSED, "withdrawn": Code.WITHDRAWN}
_FORMAT = 2
_ID_LENGTH = 10
# Far more than people would leave unanswered. Past it the oldest are forgotten, so a coordinator cannot fill the disk.
MAX_WAITING = 100
_REMEDY = "Restore it, or remove it to be asked again."


@dataclass(frozen=True)
class Decision:
    time: str
    status: Status
    by: str = ""  # the user of this machine who decided


@dataclass
class StudyRecord:
    """One job with exactly these settings, at one site."""

    id: str
    site: str  # its folder
    plan: dict[str, Any]
    changes: list[Decision] = field(default_factory=list)
    # Records of format 1 lack the rest.
    coordinator: str = ""
    federation: str = ""
    filter: str = ""  # of the plan's data set
    standing: Standing | None = None  # if its approval is for the study's later jobs too
    under: str = ""  # the id of the record whose standing approval admitted it

    @property
    def status(self) -> Status:
        return self.changes[-1].status

    @property
    def run(self) -> str:
        return self.plan["run"]

    def change(self, status: Status, by: str = "") -> None:
        self.changes.append(
            Decision(datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"), status, by)
        )

    def summary(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.plan.items() if key not in ("run", "study")}
        about = {"id": self.id, "status": self.status, "run": self.run, "site": self.site}
        more = {key: to_plain(self)[key] for key in ("coordinator", "filter", "standing", "under", "changes")}
        return about | self.plan["study"] | {"settings": settings} | more

    def is_same_job(self, other: "StudyRecord") -> bool:
        """Whatever its settings, and even if the site's folder has moved."""
        return self.run == other.run and (self.site == other.site or not os.path.isdir(other.site))

    def covers(self, asked: "StudyRecord") -> bool:
        return (
            self.standing is not None
            and self.standing.holds
            and (self.site, self.federation, self.filter) == (asked.site, asked.federation, asked.filter)
            and is_within(self.plan, asked.plan)
        )


class AwaitsApproval(Refuse):
    def __init__(self, study: StudyRecord) -> None:
        super().__init__(Code.AWAITING_APPROVAL, f"`flwr-client studies` shows it as {study.id}.")
        self.study = study


def _folder(state: StateFolder) -> Path:
    return state.folder / "studies"


def _lock(state: StateFolder) -> FileLock:
    return FileLock(state.subfolder("studies") / "lock")


def _file(state: StateFolder, identifier: str) -> Path:
    return _folder(state) / f"{identifier}.json"


def _save(state: StateFolder, record: StudyRecord) -> None:
    write_record(_file(state, record.id), record, version=_FORMAT, private=True)


def _read(file: Path) -> StudyRecord:
    return read_record(file, StudyRecord, _REMEDY, version=_FORMAT)


def read_studies(state: StateFolder) -> list[StudyRecord]:
    """The oldest first."""
    records = [_read(file) for file in _folder(state).glob("[0-9a-f]*.json")]
    return sorted(records, key=lambda record: record.changes[0].time)


class Studies:
    def __init__(self, state: StateFolder, site: Path, kit: Kit | None = None) -> None:
        self._state = state
        self._site = str(site.resolve())
        self._coordinator, self._federation = (kit.coordinator, kit.federation) if kit else ("", "")

    def admit(self, plan: Plan, policy: Policy, dataset_filter: str = "") -> None:
        """Refuses unless the hospital takes part in exactly this plan. Decisions are read anew each time."""
        subject = [self._site, to_plain(plan), self._federation, dataset_filter]
        identifier = hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()[:_ID_LENGTH]
        with _lock(self._state):
            if (file := _file(self._state, identifier)).exists():
                record = _read(file)
            else:
                record = StudyRecord(
                    identifier, self._site, to_plain(plan), [], self._coordinator, self._federation, dataset_filter
                )
            if [record.site, record.plan, record.federation, record.filter] != subject:
                raise Refuse(Code.STUDY_REFUSED, f"its id, {identifier}, is that of a study with other settings")
            self._update(record, policy)
        if record.status == "waiting":
            raise AwaitsApproval(record)
        if record.status in _CODES:
            raise Refuse(_CODES[record.status], f"`flwr-client studies` shows it as {record.id}.")

    def _update(self, record: StudyRecord, policy: Policy) -> None:
        status: Status = "waiting" if policy.approve_studies else "joined"
        by = ""
        if not record.changes:
            status, by = self._first_status(record, status)
        elif record.status == "approved" and record.under:
            if (file := _file(self._state, record.under)).exists() and _read(file).covers(record):
                return
        elif record.status not in ("waiting", "joined"):
            return
        if not record.changes or record.status != status:
            record.change(status, by)
            _save(self._state, record)
            if status == "waiting":
                title = one_line(record.plan["study"]["title"])
                log.info(f'The study "{title}" waits for a decision. Read it with `flwr-client studies {record.id}`.')

    def _first_status(self, record: StudyRecord, by_policy: Status) -> tuple[Status, str]:
        """With the user whose decision it follows from."""
        others = read_studies(self._state)
        # A run's id names its folder here, and its entries in the ledger.
        if any(each.run == record.run and each.federation not in ("", record.federation) for each in others):
            raise Refuse(Code.BAD_REQUEST, "its run has the id of another coordinator's")
        own = [each for each in others if each.federation in ("", record.federation)]
        unanswered = [each for each in own if len(each.changes) == 1 and each.status not in ("joined", "approved")]
        for other in unanswered[: 1 - MAX_WAITING]:
            _file(self._state, other.id).unlink()
        # Changing a setting must not bring back a job that the hospital has left.
        if left := next((each for each in own if record.is_same_job(each) and each.status in _CODES), None):
            return left.status if by_policy == "joined" else by_policy, ""
        for approved in (each for each in own if each.covers(record)):
            assert approved.standing
            runs = {each.run for each in own if each.under == approved.id} | {record.run}
            if len(runs - {approved.run}) <= approved.standing.jobs:
                record.under = approved.id
                return "approved", approved.changes[-1].by
        return by_policy, ""


def find_study(state: StateFolder, identifier: str) -> StudyRecord:
    for record in read_studies(state):
        if record.id == identifier.strip().lower():
            return record
    folder = state.folder.absolute()
    raise InputError(f"{identifier}: is not a study in {folder}. `flwr-client studies` lists their ids. {OTHER_STATE}")


def record_decision(
    state: StateFolder, identifier: str, *, approve: bool, standing: Standing | None = None
) -> StudyRecord:
    """Refusing a study that the site has taken part in withdraws from it, and from each job that it admitted."""
    if standing and not find_study(state, identifier).plan["study"]["title"]:
        raise InputError(f"{identifier}: has no title to know its later jobs by. Ask the coordinator to set `study=`.")
    find_study(state, identifier)
    if os.name == "posix" and state.folder.stat().st_uid != os.getuid():
        raise InputError(
            f"{state.folder}: belongs to another user, whose client could not read your decision. "
            f"Run this with `sudo -u {state.folder.owner()}`."
        )
    user = os.environ.get("SUDO_USER") or getpass.getuser()
    with _lock(state):
        chosen = find_study(state, identifier)
        same_job = [each for each in read_studies(state) if chosen.is_same_job(each) or each.under == chosen.id]
        took_part = any(change.status in ("joined", "approved") for each in same_job for change in each.changes)
        status: Status = "approved" if approve else "withdrawn" if took_part else "refused"
        # An approval is of these settings alone. Leaving is of the job, whatever its settings.
        for record in [chosen] if approve else same_job:
            if (record.status, record.standing) != (status, standing) or record.under:
                record.standing, record.under = standing, record.id if standing else ""
                record.change(status, user)
                _save(state, record)
        return find_study(state, identifier)
