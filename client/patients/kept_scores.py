"""What `monitor` keeps of each film, and its alarms, in the private state folder. None of it is ever sent."""

import datetime
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, fields
from typing import Any

from cxrfed.client.database import Database
from cxrfed.client.patients.history import name_key
from cxrfed.client.state import StateFolder

_VERSION = 2
_SCHEMA = """
CREATE TABLE films (
    site TEXT, model TEXT, picture BLOB, batch INTEGER, seen TEXT, day TEXT, is_study_date INTEGER, scanner TEXT,
    scores TEXT, looks TEXT, name INTEGER, patient INTEGER, ids TEXT, labels TEXT, trained INTEGER, left_out TEXT,
    spare INTEGER, PRIMARY KEY (site, picture, model));
CREATE TABLE alarms (
    site TEXT, cause TEXT, scanner TEXT, subject TEXT, since TEXT, text TEXT, raised TEXT, accepted TEXT,
    batch INTEGER);
"""
_AS_JSON = ("scores", "looks", "ids", "labels", "trained", "spare")
NO_MODEL = ""  # has the rows of the files that were left out


@dataclass(frozen=True)
class KeptScore:
    picture: bytes  # the hash of its pixels, or else of its name and UID
    batch: int  # the run of `monitor` that first met it, from 1
    seen: str  # the day of that run
    day: str
    is_study_date: bool  # and not the file's date
    scanner: str
    scores: Sequence[float] = ()  # log-probabilities by class
    looks: Sequence[float] = ()  # see `inference.shift`
    name: int = 0  # a hash, as is the next
    patient: int = 0
    ids: Sequence[str] = ()  # all that its patient goes by, so that an opt-out finds it after the file has gone
    labels: Sequence[int] = ()
    trained: bool = False  # the model has seen its patient
    left_out: str = ""  # why it has no scores
    spare: bool = False  # left out, but another film of its study was scored


@dataclass(frozen=True)
class Alarm:
    """It is about a scanner, and names no patient."""

    cause: str
    scanner: str  # empty for the whole site
    subject: str  # tells one scanner's alarms of one cause apart
    since: str  # the day of the first film that shows it
    text: str
    raised: str = ""  # a day, as is the next
    accepted: str = ""
    batch: int = 0  # the last one when it was accepted

    @property
    def key(self) -> tuple[str, str, str]:
        return self.cause, self.scanner, self.subject


def _converted(values: Iterable[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [convert(value) if each.name in _AS_JSON else value for each, value in zip(fields(KeptScore), values)]


def _from_format_1(database: sqlite3.Connection) -> None:
    """It had no day of the run, and marked rows where there are now alarms. Batch 0 is before any comparison."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'scores'").fetchone():
        return
    today = datetime.date.today().isoformat()
    database.execute(
        "INSERT INTO films SELECT site, model, picture, batch * (accepted != 'true'), ?, day, is_study_date, scanner, "
        "scores, looks, name, patient, ids, labels, trained, '', 'false' FROM scores",
        (today,),
    )
    database.execute(
        "INSERT INTO alarms SELECT site, 'scores shifted', scanner, '', min(day), 'The scores or pictures of ' || "
        "scanner || ' had shifted before cxrfed was upgraded. Find the cause.', ?, '', 0 FROM scores "
        "WHERE shifted = 'true' AND accepted != 'true' GROUP BY site, scanner",
        (today,),
    )
    database.execute("DROP TABLE scores")


class KeptScores:
    def __init__(self, state: StateFolder, folder_id: str) -> None:
        self._file, self._site = state.file("monitor.sqlite"), folder_id

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        remedy = "Restore it, or remove it to start the trial again."
        with (
            closing(Database(self._file, _SCHEMA, _VERSION, remedy, upgrade=_from_format_1)) as database,
            database.transaction() as connection,
        ):
            yield connection

    def read(self) -> dict[str, dict[bytes, KeptScore]]:
        """By model and picture."""
        found: dict[str, dict[bytes, KeptScore]] = defaultdict(dict)
        with self._open() as database:
            for _, model, *row in database.execute("SELECT * FROM films WHERE site = ?", (self._site,)):
                found[model][row[0]] = KeptScore(*_converted(row, json.loads))
        return found

    def alarms(self) -> list[Alarm]:
        """Also those that were accepted."""
        with self._open() as database:
            rows = database.execute("SELECT * FROM alarms WHERE site = ? ORDER BY rowid", (self._site,))
            return [Alarm(*row[1:]) for row in rows]

    def write(self, films: Iterable[tuple[str, KeptScore]], alarms: Iterable[Alarm]) -> None:
        """Films with their models, and all the alarms, at once: a film counts as met only if its alarm is kept."""
        rows = ((self._site, model, *_converted(vars(film).values(), json.dumps)) for model, film in films)
        with self._open() as database:
            database.executemany(f"REPLACE INTO films VALUES (?, ?{', ?' * len(fields(KeptScore))})", rows)
            database.execute("DELETE FROM alarms WHERE site = ?", (self._site,))
            database.executemany(
                f"INSERT INTO alarms VALUES (?{', ?' * len(fields(Alarm))})",
                ((self._site, *astuple(alarm)) for alarm in alarms),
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
            query = "SELECT site, patient, name, picture, ids FROM films WHERE ? OR site = ?"
            rows = database.execute(query, (everywhere, self._site)).fetchall()
            theirs = [
                (site, patient, picture)
                for site, patient, name, picture, ids in rows
                if (site, name) in keys or picture in pictures or any(map(is_theirs, json.loads(ids)))
            ]
            patients, pictures = {row[:2] for row in theirs}, {row[2] for row in theirs}
            database.executemany(
                "DELETE FROM films WHERE site = ? AND patient = ? AND picture = ?",
                (
                    (site, patient, picture)
                    for site, patient, _, picture, _ in rows
                    if (site, patient) in patients or picture in pictures
                ),
            )
