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

from cxrfed.client.activity import OTHER_STATE
from cxrfed.client.config.policy import Policy
from cxrfed.client.privacy.refusal import Refuse
from cxrfed.client.state import State
from cxrfed.common.errors import InputError
from cxrfed.common.protocol.messages import Code, Plan
from cxrfed.common.storage import private_folder, read_record, to_plain, write_record
from cxrfed.common.terminal import one_line

log = logging.getLogger(__name__)

# "joined": taken part in unasked, since `policy.approve_studies` was off.
Status = Literal["waiting", "joined", "approved", "refused", "withdrawn"]

_CODES = {"refused": Code.STUDY_REFUSED, "withdrawn": Code.WITHDRAWN}
_ID_LENGTH = 10
# Far more than people would leave unanswered. Past it the oldest are forgotten, so a coordinator cannot fill the disk.
MAX_WAITING = 100
_REMEDY = "Restore it, or remove it to be asked again."


@dataclass(frozen=True)
class Change:
    time: str
    status: Status
    by: str = ""  # the user of this machine who decided


@dataclass(frozen=True)
class StudyRecord:
    """One job with exactly these settings, at one site."""

    id: str
    site: str  # its folder
    plan: dict[str, Any]
    changes: list[Change] = field(default_factory=list)

    @property
    def status(self) -> Status:
        return self.changes[-1].status

    @property
    def run(self) -> str:
        return self.plan["run"]

    def change(self, status: Status, by: str = "") -> None:
        self.changes.append(Change(datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"), status, by))

    def summary(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.plan.items() if key not in ("run", "study")}
        about = {"id": self.id, "status": self.status, "run": self.run, "site": self.site}
        return about | self.plan["study"] | {"settings": settings, "changes": to_plain(self)["changes"]}


class AwaitsApproval(Refuse):
    def __init__(self, study: StudyRecord) -> None:
        super().__init__(Code.AWAITING_APPROVAL, f"`flwr-client studies` shows it as {study.id}.")
        self.study = study


def _folder(state: State) -> Path:
    return state.folder / "studies"


def _lock(state: State) -> FileLock:
    private_folder(state.folder)
    return FileLock(private_folder(_folder(state)) / "lock")


def _file(state: State, identifier: str) -> Path:
    return _folder(state) / f"{identifier}.json"


def _save(state: State, record: StudyRecord) -> None:
    write_record(_file(state, record.id), record, private=True)


def read_studies(state: State) -> list[StudyRecord]:
    """The oldest first."""
    records = [read_record(file, StudyRecord, _REMEDY) for file in _folder(state).glob("[0-9a-f]*.json")]
    return sorted(records, key=lambda record: record.changes[0].time)


class Studies:
    def __init__(self, state: State, site: Path) -> None:
        self._state = state
        self._site = str(site.resolve())

    def admit(self, plan: Plan, policy: Policy) -> None:
        """Refuses unless the hospital takes part in exactly this plan. Decisions are read anew each time."""
        settings = to_plain(plan)
        digest = hashlib.sha256(json.dumps([self._site, settings], sort_keys=True).encode()).hexdigest()
        asked = StudyRecord(digest[:_ID_LENGTH], self._site, settings)
        with _lock(self._state):
            file = _file(self._state, asked.id)
            record = read_record(file, StudyRecord, _REMEDY) if file.exists() else asked
            if (record.site, record.plan) != (asked.site, asked.plan):
                raise Refuse(Code.STUDY_REFUSED, f"its id, {asked.id}, is that of a study with other settings")
            if not record.changes or record.status in ("waiting", "joined"):
                self._follow_policy(record, policy)
        if record.status == "waiting":
            raise AwaitsApproval(record)
        if record.status in _CODES:
            raise Refuse(_CODES[record.status], f"`flwr-client studies` shows it as {record.id}.")

    def _follow_policy(self, record: StudyRecord, policy: Policy) -> None:
        status: Status = "waiting" if policy.approve_studies else "joined"
        if not record.changes:
            others = read_studies(self._state)
            # Changing a setting must not bring back a job that the hospital has left.
            for other in others:
                if (other.site, other.run) == (record.site, record.run) and other.status in ("refused", "withdrawn"):
                    status = "waiting" if policy.approve_studies else other.status
            unanswered = [each for each in others if len(each.changes) == 1 and each.status != "joined"]
            for other in unanswered[: 1 - MAX_WAITING]:
                _file(self._state, other.id).unlink()
        if not record.changes or record.status != status:
            record.change(status)
            _save(self._state, record)
            if status == "waiting":
                title = one_line(record.plan["study"]["title"])
                log.info(f'The study "{title}" waits for a decision. Read it with `flwr-client studies {record.id}`.')


def find_study(state: State, identifier: str) -> StudyRecord:
    for record in read_studies(state):
        if record.id == identifier.strip().lower():
            return record
    folder = state.folder.absolute()
    raise InputError(f"{identifier}: is not a study in {folder}. `flwr-client studies` lists their ids. {OTHER_STATE}")


def decide(state: State, identifier: str, *, approve: bool) -> StudyRecord:
    """Refusing a study that the site has taken part in withdraws from it."""
    find_study(state, identifier)
    if os.name == "posix" and state.folder.stat().st_uid != os.getuid():
        raise InputError(
            f"{state.folder}: belongs to another user, whose client could not read your decision. "
            f"Run this with `sudo -u {state.folder.owner()}`."
        )
    user = os.environ.get("SUDO_USER") or getpass.getuser()
    with _lock(state):
        chosen = find_study(state, identifier)
        same_job = [each for each in read_studies(state) if (each.site, each.run) == (chosen.site, chosen.run)]
        took_part = any(change.status in ("joined", "approved") for each in same_job for change in each.changes)
        status: Status = "approved" if approve else "withdrawn" if took_part else "refused"
        # An approval is of these settings alone. Leaving is of the job, whatever its settings.
        for record in [chosen] if approve else same_job:
            if record.status != status:
                record.change(status, user)
                _save(state, record)
        return find_study(state, identifier)
