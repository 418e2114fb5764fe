"""What `monitor` keeps of each film, in the private state folder. None of it is ever sent."""

import json
import sqlite3
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from pathlib import Path

from cxrfed.client.database import transaction
from cxrfed.client.patients.history import name_key
from cxrfed.client.state import State, site_key

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS scores (
    site TEXT, model TEXT, picture BLOB, name INTEGER, patient INTEGER, batch INTEGER, day TEXT, is_study_date INTEGER,
    scanner TEXT, trained INTEGER, accepted INTEGER, ids TEXT, labels TEXT, scores TEXT, looks TEXT,
    PRIMARY KEY (site, picture, model));
"""
_LISTS = 4  # the last columns hold JSON


@dataclass(slots=True)
class KeptScore:
    picture: bytes  # the hash of its pixels
    name: int  # a hash, as is the next
    patient: int
    batch: int  # the run of `monitor` that first scored it
    day: str
    is_study_date: bool  # and not the file's date
    scanner: str
    trained: bool  # the model has seen its patient
    accepted: bool  # from before a change that was accepted
    ids: list[str]  # all that its patient goes by, so that an opt-out finds it after the file has gone
    labels: list[int]
    scores: list[float]  # log-probabilities by class
    looks: list[float]  # see `inference.shift`


class KeptScores:
    def __init__(self, state: State, site: Path) -> None:
        self._file, self._site = state.history_file.with_name("monitor.sqlite"), site_key(site)

    def _open(self) -> AbstractContextManager[sqlite3.Connection]:
        return transaction(self._file, _SCHEMA, _VERSION, "Restore it, or remove it to start the trial again.")

    def read(self, model: str) -> list[KeptScore]:
        with self._open() as database:
            rows = database.execute("SELECT * FROM scores WHERE site = ? AND model = ?", (self._site, model))
            return [KeptScore(*row[2:-_LISTS], *map(json.loads, row[-_LISTS:])) for row in rows]

    def scanners(self) -> set[str]:
        """Those that any model has met here."""
        with self._open() as database:
            return {name for (name,) in database.execute("SELECT scanner FROM scores WHERE site = ?", (self._site,))}

    def write(self, model: str, films: Iterable[KeptScore]) -> None:
        rows = ((self._site, model, *row[:-_LISTS], *map(json.dumps, row[-_LISTS:])) for row in map(astuple, films))
        with self._open() as database:
            database.executemany(f"INSERT OR REPLACE INTO scores VALUES ({', '.join('?' * 15)})", rows)

    def erase(self, listed: Container[str], names: Iterable[str] = (), aliases: Container[str] = ()) -> None:
        """The patients with these ids, under every model and every path that the site has had; and these files'."""
        if not self._file.exists():
            return
        keys = set(map(name_key, names))
        with self._open() as database:
            rows = database.execute("SELECT site, patient, name, picture, ids FROM scores").fetchall()
            theirs = [
                (site, patient, picture)
                for site, patient, name, picture, ids in rows
                if (site == self._site and name in keys)
                or any(each in listed or each in aliases for each in json.loads(ids))
            ]
            patients, pictures = {row[:2] for row in theirs}, {row[2] for row in theirs}
            database.executemany(
                "DELETE FROM scores WHERE site = ? AND patient = ? AND picture = ?",
                ((site, patient, picture) for site, patient, _, picture, _ in rows if (site, patient) in patients or picture in pictures),
            )
