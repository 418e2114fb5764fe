"""What `listen` keeps: films that wait to be scored, results that wait to be sent, and a journal of all that came.

A file is written while the journal is locked, and counts only once its row is committed. It is done with when it is
removed, which a full disk cannot prevent.
"""

import errno
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

from cxrfed.client.database import transaction
from cxrfed.client.images.film import Header
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.state import StateFolder
from cxrfed.common.storage import private_folder, write_whole

_VERSION = 1
# `called` is NULL while a film waits.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS films (
    id INTEGER PRIMARY KEY AUTOINCREMENT, patient TEXT, study TEXT, uid TEXT, generation INTEGER, called INTEGER,
    UNIQUE (study, uid, patient));
CREATE INDEX IF NOT EXISTS waiting ON films (id) WHERE called ISNULL;
CREATE TABLE IF NOT EXISTS outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, film INTEGER REFERENCES films ON DELETE CASCADE, recipient TEXT, due REAL,
    refusals INTEGER DEFAULT 0);
CREATE INDEX IF NOT EXISTS by_turn ON outbox (recipient, due);
CREATE INDEX IF NOT EXISTS by_film ON outbox (film);
CREATE TABLE IF NOT EXISTS scores (
    film INTEGER PRIMARY KEY REFERENCES films ON DELETE CASCADE, model TEXT, score TEXT);
CREATE TABLE IF NOT EXISTS polled (only INTEGER PRIMARY KEY, since TEXT);
"""
_REMEDY = "Restore it, or remove its folder and have the films of the last days sent again."
# With less room than this beside two copies of a film, the films that wait could not be scored, and would never leave.
_RESERVE_BYTES = 32_000_000

Recipient = Literal["viewer", "notify"]


@dataclass(frozen=True)
class Waiting:
    """A film, or a result."""

    id: int
    patient: str
    file: Path
    refusals: int = 0


@dataclass(frozen=True)
class SpooledScore:
    """What `monitor` needs of a film that is not kept."""

    model: str  # as `monitor` knows it
    picture: str  # the hash of its pixels, in hexadecimal
    day: str
    is_study_date: bool  # and not the day on which it came
    scanner: str
    scores: list[float]  # log-probabilities by class
    looks: list[float]


class Spool:
    def __init__(self, state: StateFolder, folder_id: str) -> None:
        self._state = state
        self.folder = state.folder / "listen" / folder_id
        self._files = self.folder / "waiting"
        self._journal = self.folder / "journal.sqlite"

    @property
    def lock_file(self) -> Path:
        for folder in (self._state.subfolder("listen"), self.folder, self._files):
            private_folder(folder)
        return self.folder / "lock"

    def _rows(self, query: str, *values: object) -> list[tuple]:
        if not self._journal.exists():
            return []
        with transaction(self._journal, _SCHEMA, _VERSION, _REMEDY) as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        with transaction(self._journal, _SCHEMA, _VERSION, _REMEDY) as database:
            database.execute("PRAGMA synchronous = EXTRA")  # or a power cut could undo the last commit
            database.execute("BEGIN IMMEDIATE")
            yield database

    def _film(self, number: int | None) -> Path:
        return self._files / f"{number}.film"

    def _result(self, number: int | None) -> Path:
        return self._files / f"{number}.result"

    def has(self, patient: str, study: str, uid: str) -> bool:
        return bool(self._rows("SELECT 1 FROM films WHERE patient = ? AND study = ? AND uid = ?", patient, study, uid))

    def add(self, patient: str, study: str, uid: str, generation: int, content: bytes) -> bool:
        """When it returns, the film is safe on disk. False if it came before."""
        if self.has(patient, study, uid):
            return False
        if shutil.disk_usage(self._files).free < 2 * len(content) + _RESERVE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.folder))
        with self._locked() as database:
            added = database.execute(
                "INSERT OR IGNORE INTO films VALUES (NULL, ?, ?, ?, ?, NULL)",
                (patient, study, uid, generation),
            )
            if added.rowcount:
                write_whole(self._film(added.lastrowid), content, private=True)
            return bool(added.rowcount)

    def films(self, count: int) -> list[Waiting]:
        """Those that have waited longest."""
        rows = self._rows("SELECT id, patient FROM films WHERE called ISNULL ORDER BY id LIMIT ?", count)
        return [Waiting(number, patient, self._film(number)) for number, patient in rows]

    def has_called_original(self, patient: str, header: Header) -> bool:
        """Whether an image of its study that is nearer to the exposure has a call."""
        query = "SELECT 1 FROM films WHERE patient = ? AND study = ? AND generation < ? AND called"
        return bool(self._rows(query, patient, header.study_uid, header.generation))

    def settle(
        self,
        film: Waiting,
        results: Iterable[tuple[Recipient, bytes]] = (),
        score: SpooledScore | None = None,
        *,
        called: bool,
    ) -> None:
        """The film gives way to its results in one step, unless its patient was forgotten meanwhile."""
        with self._locked() as database:
            if database.execute(
                "UPDATE films SET called = ? WHERE id = ? AND called ISNULL", (called, film.id)
            ).rowcount:
                if score:
                    database.execute(
                        "INSERT INTO scores VALUES (?, ?, ?)", (film.id, score.model, json.dumps(vars(score)))
                    )
                for recipient, content in results:
                    row = database.execute(
                        "INSERT INTO outbox (film, recipient, due) VALUES (?, ?, ?)", (film.id, recipient, time.time())
                    )
                    write_whole(self._result(row.lastrowid), content, private=True)
        film.file.unlink(missing_ok=True)

    def scores(self, model: str) -> list[tuple[str, SpooledScore]]:
        """Each with its patient's id."""
        query = "SELECT patient, score FROM scores JOIN films ON film = id WHERE model = ? ORDER BY id"
        return [(patient, SpooledScore(**json.loads(score))) for patient, score in self._rows(query, model)]

    def next_result(self, recipient: Recipient) -> Waiting | None:
        """Its file is gone if it was sent."""
        for number, patient, refusals in self._rows(
            "SELECT outbox.id, patient, refusals FROM outbox JOIN films ON film = films.id "
            "WHERE recipient = ? AND due <= ? ORDER BY due LIMIT 1",
            recipient,
            time.time(),
        ):
            return Waiting(number, patient, self._result(number), refusals)
        return None

    def note_sent(self, result: Waiting) -> None:
        result.file.unlink(missing_ok=True)
        with self._locked() as database:
            database.execute("DELETE FROM outbox WHERE id = ?", (result.id,))

    def postpone(self, result: Waiting, seconds: float = 0) -> None:
        """Behind the others. A wait counts as a refusal."""
        query = "UPDATE outbox SET due = ?, refusals = refusals + ? WHERE id = ?"
        self._rows(query, time.time() + seconds, seconds > 0, result.id)

    def count_waiting(self) -> tuple[int, int]:
        """Films, and results."""
        query = "SELECT (SELECT count(*) FROM films WHERE called ISNULL), (SELECT count(*) FROM outbox)"
        return next(iter(self._rows(query)), (0, 0))

    def polled_since(self) -> date | None:
        """The first day for which the PACS must still be asked."""
        return next((date.fromisoformat(day) for (day,) in self._rows("SELECT since FROM polled")), None)

    def note_polled(self, since: date) -> None:
        self._rows("REPLACE INTO polled VALUES (1, ?)", since.isoformat())

    def resume(self) -> None:
        """At a start, with `lock_file` held. What was refused is tried again at once."""
        with self._locked() as database:
            database.execute("UPDATE outbox SET due = 0, refusals = 0 WHERE refusals OR due > ?", (time.time(),))
            self._sweep(database)

    def forget(self, is_theirs: Callable[[str], bool], studies: Collection[str]) -> None:
        """For `PatientStore.forget`: the patients with such an id, and these studies."""
        if not self._journal.exists():
            return
        with self._locked() as database:
            rows = database.execute("SELECT patient, study FROM films").fetchall()
            theirs = {
                study
                for patient, study in rows
                if study in studies or is_theirs(patient) or is_theirs(normal_id(patient))
            }
            database.executemany("DELETE FROM films WHERE study = ?", ((study,) for study in theirs))
            self._sweep(database)

    def _sweep(self, database: sqlite3.Connection) -> None:
        """Removes each file that no row accounts for."""
        kept = {self._film(number) for (number,) in database.execute("SELECT id FROM films WHERE called ISNULL")}
        kept |= {self._result(number) for (number,) in database.execute("SELECT id FROM outbox")}
        for file in set(self._files.iterdir()) - kept:
            file.unlink(missing_ok=True)
