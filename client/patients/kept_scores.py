"""What `monitor` keeps of each film, in the private state folder. None of it is ever sent."""

import json
import sqlite3
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any

from cxrfed.client.database import transaction
from cxrfed.client.patients.history import name_key
from cxrfed.client.state import StateFolder

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS scores (
    site TEXT, model TEXT, picture BLOB, batch INTEGER, day TEXT, is_study_date INTEGER, scanner TEXT, scores TEXT,
    looks TEXT, name INTEGER, patient INTEGER, ids TEXT, labels TEXT, trained INTEGER, accepted INTEGER,
    shifted INTEGER, PRIMARY KEY (site, picture, model));
"""
_AS_JSON = ("scores", "looks", "ids", "labels", "trained", "accepted", "shifted")


@dataclass(frozen=True)
class KeptScore:
    picture: bytes  # the hash of its pixels
    batch: int  # the run of `monitor` that first scored it
    day: str
    is_study_date: bool  # and not the file's date
    scanner: str
    scores: list[float]  # log-probabilities by class
    looks: list[float]  # see `inference.shift`
    name: int = 0  # a hash, as is the next
    patient: int = 0
    ids: Sequence[str] = ()  # all that its patient goes by, so that an opt-out finds it after the file has gone
    labels: Sequence[int] = ()
    trained: bool = False  # the model has seen its patient
    accepted: bool = False  # from before a change that was accepted
    shifted: bool = False  # among the latest films when a shift was found


def _converted(values: Iterable[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [convert(value) if each.name in _AS_JSON else value for each, value in zip(fields(KeptScore), values)]


class KeptScores:
    def __init__(self, state: StateFolder, folder_id: str) -> None:
        self._file, self._site = state.file("monitor.sqlite"), folder_id

    def _open(self) -> AbstractContextManager[sqlite3.Connection]:
        return transaction(self._file, _SCHEMA, _VERSION, "Restore it, or remove it to start the trial again.")

    def read(self, model: str) -> list[KeptScore]:
        with self._open() as database:
            rows = database.execute("SELECT * FROM scores WHERE site = ? AND model = ?", (self._site, model))
            return [KeptScore(*_converted(row[2:], json.loads)) for row in rows]

    def scanners(self) -> set[str]:
        """Those that any model has met here."""
        with self._open() as database:
            return {name for (name,) in database.execute("SELECT scanner FROM scores WHERE site = ?", (self._site,))}

    def write(self, model: str, films: Iterable[KeptScore]) -> None:
        rows = ((self._site, model, *_converted(vars(film).values(), json.dumps)) for film in films)
        with self._open() as database:
            database.executemany(
                f"INSERT OR REPLACE INTO scores VALUES ({', '.join('?' * (2 + len(fields(KeptScore))))})", rows
            )

    def forget(
        self,
        is_theirs: Callable[[str], bool],
        names: Mapping[str, Collection[str]],
        pictures: set[bytes],
        *,
        everywhere: bool,
    ) -> None:
        """For `PatientStore.forget`: the patients with such an id, these files by folder, or these pictures."""
        if not self._file.exists():
            return
        keys = {(site, name_key(name)) for site, own in names.items() for name in own}
        with self._open() as database:
            query = "SELECT site, patient, name, picture, ids FROM scores WHERE ? OR site = ?"
            rows = database.execute(query, (everywhere, self._site)).fetchall()
            theirs = [
                (site, patient, picture)
                for site, patient, name, picture, ids in rows
                if (site, name) in keys or picture in pictures or any(map(is_theirs, json.loads(ids)))
            ]
            patients, pictures = {row[:2] for row in theirs}, {row[2] for row in theirs}
            database.executemany(
                "DELETE FROM scores WHERE site = ? AND patient = ? AND picture = ?",
                (
                    (site, patient, picture)
                    for site, patient, _, picture, _ in rows
                    if (site, patient) in patients or picture in pictures
                ),
            )
