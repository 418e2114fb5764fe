"""Pulled films in the state folder, and the journal by which a pull resumes and fetches only what is new.

A film is at `films/PATIENT/STUDY/SOPInstanceUID.dcm`. The folders are hashes, so erasing a patient needs no journal.
"""

import csv
import hashlib
import io
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from cxrfed.client.database import transaction
from cxrfed.client.images.cache import Owner
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.labels.identifiers import loose_id, normal_id
from cxrfed.client.state import StateFolder
from cxrfed.common.storage import private_folder, write_whole

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS studies (
    uid TEXT PRIMARY KEY, patient TEXT, source TEXT, signature TEXT, instances TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS studies_by_patient ON studies (patient);
CREATE TABLE IF NOT EXISTS asked (
    key TEXT, study TEXT REFERENCES studies ON DELETE CASCADE, PRIMARY KEY (key, study)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS asked_by_study ON asked (study);
CREATE TABLE IF NOT EXISTS absent (key TEXT PRIMARY KEY, why TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS settled (question TEXT PRIMARY KEY, time REAL, outcome TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS last_pull (only INTEGER PRIMARY KEY, finished INTEGER, failures INTEGER);
"""
# An interrupted pull that is resumed later than this asks everything again, since the PACS has moved on.
_RESUME_SECONDS = 3 * 24 * 3600
NOT_PULLED_COLUMNS = ("outcome", "why", "row", "patient_id", "accession_or_uid", "study_uid")
_PATIENT_COLUMN = NOT_PULLED_COLUMNS.index("patient_id")


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def patient_folder(patient_id: str) -> str:
    """Spelt as loosely as the opt-out list compares."""
    return hashed(loose_id(patient_id))


def number_key(number: str) -> str:
    """Stands for an accession number or a UID of the sheet."""
    return f"n{hashed(normal_id(number))}"


@dataclass
class PulledStudy:
    uid: str
    patient: str  # the folder
    source: str  # the PACS
    signature: str  # up to a colon: the hash of the issuer against which its headers were checked
    instances: dict[str, str]  # by UID: why it was passed over, or nothing if it is stored


class PulledFilms:
    def __init__(self, state: StateFolder, folder_id: str) -> None:
        self._state = state
        self.folder = state.folder / "pulled" / folder_id
        self.report_file = self.folder / "not-pulled.csv"
        self._films = self.folder / "films"
        self._incoming = self.folder / "incoming"
        self._unasked = self.folder / "incoming-unasked"  # `listen` writes while a pull does
        self._journal = self.folder / "journal.sqlite"

    def _make_folders(self) -> None:
        for folder in (self._state.folder, self.folder.parent, self.folder, self._films):
            private_folder(folder)

    @property
    def root(self) -> Path:
        """The folder that is read like an export."""
        self._make_folders()
        return self._films

    @property
    def lock_file(self) -> Path:
        return self.root.parent.with_suffix(".lock")

    @property
    def port_lock_file(self) -> Path:
        """Held by whoever has C-MOVE's port open."""
        return self.root.parent.with_suffix(".port.lock")

    def _open(self) -> AbstractContextManager[sqlite3.Connection]:
        if not self._journal.exists():
            self._make_folders()
        remedy = "Remove it and run `flwr-client pull` again; the films are kept."
        return transaction(self._journal, _SCHEMA, _VERSION, remedy)

    def _rows(self, query: str, *values: object) -> list[tuple]:
        if not self._journal.exists():
            return []
        with self._open() as database:
            return database.execute(query, values).fetchall()

    def _path(self, study: PulledStudy, instance: str) -> Path:
        return self._films / study.patient / hashed(study.uid) / f"{instance}.dcm"

    def has_film(self, study: PulledStudy, instance: str) -> bool:
        return self._path(study, instance).exists()

    def save_film(self, study: PulledStudy, instance: str, content: bytes, *, unasked: bool = False) -> None:
        """Written elsewhere first, so that a client that reads the films meanwhile never meets part of one."""
        self._make_folders()
        path = self._path(study, instance)
        arriving = private_folder(self._unasked if unasked else self._incoming) / "film"
        write_whole(arriving, content, private=True)
        private_folder(path.parent)
        arriving.replace(path)

    def films_of(self, study: PulledStudy) -> list[str]:
        return [file.stem for file in (self._films / study.patient / hashed(study.uid)).glob("*.dcm")]

    def count_films(self) -> int:
        return sum(len(names) for _, _, names in os.walk(self._films))

    def study(self, uid: str) -> PulledStudy | None:
        for patient, source, signature, instances in self._rows(
            "SELECT patient, source, signature, instances FROM studies WHERE uid = ?", uid
        ):
            return PulledStudy(uid, patient, source, signature, json.loads(instances))
        return None

    def note_study(self, study: PulledStudy, key: str) -> None:
        """`key` stands for the patient or number by which the sheet asked for it."""
        with self._open() as database:
            database.execute(
                "INSERT INTO studies VALUES (?1, ?2, ?3, ?4, ?5) "
                "ON CONFLICT DO UPDATE SET patient = ?2, source = ?3, signature = ?4, instances = ?5",
                (study.uid, study.patient, study.source, study.signature, json.dumps(study.instances)),
            )
            database.execute("INSERT OR IGNORE INTO asked VALUES (?, ?)", (key, study.uid))

    def studies_asked_by(self, key: str, source: str) -> set[str]:
        query = "SELECT uid FROM asked JOIN studies ON study = uid WHERE key = ? AND source = ?"
        return {uid for (uid,) in self._rows(query, key, source)}

    def some_studies(self, source: str, count: int) -> list[str]:
        return [uid for (uid,) in self._rows("SELECT uid FROM studies WHERE source = ? LIMIT ?", source, count)]

    def begin_pull(self) -> None:
        _remove(self._incoming)
        with self._open() as database:
            database.execute("INSERT OR REPLACE INTO last_pull VALUES (1, 0, 0)")

    def settled(self, question: str) -> str | None:
        """What an interrupted pull found, if it got this far."""
        query = "SELECT outcome FROM settled WHERE question = ? AND time > ?"
        return next((outcome for (outcome,) in self._rows(query, question, time.time() - _RESUME_SECONDS)), None)

    def note_settled(self, question: str, outcome: str, key: str, why_absent: str) -> None:
        with self._open() as database:
            database.execute("INSERT OR REPLACE INTO settled VALUES (?, ?, ?)", (question, time.time(), outcome))
            database.execute("DELETE FROM absent WHERE key = ?", (key,))
            if why_absent:
                database.execute("INSERT INTO absent VALUES (?, ?)", (key, why_absent))

    def end_pull(self, failures: int) -> None:
        with self._open() as database:
            database.execute("DELETE FROM settled")
            database.execute("INSERT OR REPLACE INTO last_pull VALUES (1, 1, ?)", (failures,))

    def why_absent(self) -> Callable[[str], str]:
        """For a row's UID or accession number: why the pull rightly holds no film of it, if that is so."""
        reasons = dict(self._rows("SELECT key, why FROM absent"))
        return lambda number: reasons.get(number_key(number), "") if reasons else ""

    def warnings(self) -> list[str]:
        """For `check`: whether films may be lacking."""
        for finished, failures in self._rows("SELECT finished, failures FROM last_pull"):
            if not finished:
                return ["The last pull has not finished, so films may be lacking. Run `flwr-client pull` again."]
            if failures:
                return [f"The last pull had {failures:,} failures, so films may be lacking. See {self.report_file}."]
            return []
        return [f"Nothing has been pulled into {self._state.folder}. Run `flwr-client pull` with that state folder."]

    def owners(self, besides: Collection[str]) -> dict[str, Owner]:
        """Of one film of each patient, by its header, unless one of these files is theirs."""
        from cxrfed.client.images.decode import peek  # slow to load

        known, found = {name.partition("/")[0] for name in besides} - {patient_folder("")}, {}
        for patient in set(os.listdir(self.root)) - known:
            for file in islice((self._films / patient).glob("*/*"), None if patient == patient_folder("") else 1):
                header = peek(file)[0]
                found[file.relative_to(self._films).as_posix()] = Owner((), (header.patient,), header.study_uid)
        return found

    def forget(self, ids: Iterable[str], names: Iterable[str], is_theirs: Callable[[str], bool]) -> int:
        """For `PatientStore.forget`: the patients with these ids or files. Returns how many films that was."""
        with suppress(FileNotFoundError), self.report_file.open(encoding="utf-8", newline="") as file:
            rows, text = list(csv.reader(file)), io.StringIO()
            kept = [row for row in rows[1:] if not any(map(is_theirs, row[_PATIENT_COLUMN : _PATIENT_COLUMN + 1]))]
            csv.writer(text).writerows([*rows[:1], *kept])
            write_whole(self.report_file, text.getvalue(), private=True)
        wanted = {tuple(name.split("/")[:2]) for name in names}
        nameless = patient_folder("")
        erased = self._erase_folders({*map(patient_folder, ids), *(parts[0] for parts in wanted)} - {nameless})
        if any(parts[0] == nameless for parts in wanted):
            for (uid,) in self._rows("SELECT uid FROM studies WHERE patient = ?", nameless):
                if (nameless, hashed(uid)) in wanted:
                    self._forget_opted_out([uid])
                    erased += _remove(self._films / nameless / hashed(uid))
        return erased

    def _erase_folders(self, patients: set[str]) -> int:
        if not patients:
            return 0
        # A killed pull may have left a film on its way in, and nothing says whose.
        with suppress(Timeout), FileLock(self.lock_file, timeout=0):
            _remove(self._incoming)
        _remove(self._unasked)
        erased = sum(_remove(self._films / patient) for patient in patients.intersection(os.listdir(self.root)))
        held = patients.intersection(patient for (patient,) in self._rows("SELECT DISTINCT patient FROM studies"))
        for patient in held:
            self._forget_opted_out([uid for (uid,) in self._rows("SELECT uid FROM studies WHERE patient = ?", patient)])
        return erased

    def _forget_opted_out(self, studies: list[str]) -> None:
        with self._open() as database:
            for uid in studies:
                database.execute(
                    "INSERT OR REPLACE INTO absent SELECT key, ? FROM asked WHERE study = ? AND key LIKE 'n%'",
                    (OPTED_OUT, uid),
                )
                database.execute("DELETE FROM studies WHERE uid = ?", (uid,))
            # They may be taken off the list again before an interrupted pull is resumed.
            database.execute("DELETE FROM settled")

    def drop_study(self, study: PulledStudy) -> int:
        erased = _remove(self._films / study.patient / hashed(study.uid))
        with self._open() as database:
            database.execute("DELETE FROM studies WHERE uid = ?", (study.uid,))
        return erased

    def drop_film(self, study: PulledStudy, instance: str) -> int:
        held = self.has_film(study, instance)
        self._path(study, instance).unlink(missing_ok=True)
        return int(held)

    def drop(self) -> int:
        films = self.count_films()
        _remove(self.folder)
        return films


def _remove(folder: Path) -> int:
    """Returns how many files it held."""
    files = sum(len(names) for _, _, names in os.walk(folder))
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
    return files
