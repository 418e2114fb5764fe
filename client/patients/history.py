"""What a hospital remembers of its patients: the split each has, and the runs that used them.

Only hashes are stored, in the private state folder, and none of it is ever sent.
"""

import hashlib
import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from cxrfed.client.database import transaction
from cxrfed.client.labels.inventory import Film
from cxrfed.client.state import State, site_key
from cxrfed.common.config.fields import SPLITS

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS splits (
    site TEXT, key INTEGER, split INTEGER, used INTEGER, PRIMARY KEY (site, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS cohorts (
    id BLOB PRIMARY KEY, site TEXT, division TEXT, trains INTEGER, keys BLOB, splits BLOB);
CREATE TABLE IF NOT EXISTS runs (
    run TEXT, cohort BLOB, simulated INTEGER, inferred INTEGER, PRIMARY KEY (run, cohort)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS withheld (site TEXT, key INTEGER, PRIMARY KEY (site, key)) WITHOUT ROWID;
"""


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def patient_key(patient: str) -> int:
    return _hashed(f"id {patient}")


def name_key(name: str) -> int:
    return _hashed(f"file {name}")


def picture_key(film: Film) -> int:
    return int.from_bytes(film.entry.digest[:8], signed=True)


def film_keys(film: Film) -> tuple[int, int]:
    """Either finds the film again if the other changes: who or which file it is, and its picture."""
    return patient_key(film.patient) if film.patient else name_key(film.entry.name), picture_key(film)


@dataclass(frozen=True)
class Cohort:
    """The patients and pictures of one site in one run."""

    run: str
    is_here: bool  # of the folder that is being read
    simulated: bool
    inferred: bool  # worked out afterwards, from a folder that may have changed since
    trains: bool
    splits: dict[int, int]  # by key: a place in SPLITS

    def keys_in(self, *splits: str) -> set[int]:
        return {key for key, place in self.splits.items() if SPLITS[place] in splits}


class History:
    def __init__(self, state: State, site: Path) -> None:
        self._file, self._site = state.history_file, site_key(site)

    def _open(self) -> AbstractContextManager[sqlite3.Connection]:
        remedy = "It says which patients each run used: restore it from a backup, or remove it to start without that."
        return transaction(self._file, _SCHEMA, _VERSION, remedy)

    def splits(self) -> tuple[dict[int, int], dict[int, int]]:
        """By key: the splits that a run has used, and those that were only drawn."""
        with self._open() as database:
            query = "SELECT key, split FROM splits WHERE site = ? AND used = ?"
            return dict(database.execute(query, (self._site, 1))), dict(database.execute(query, (self._site, 0)))

    def note_drawn(self, splits: dict[int, int]) -> None:
        with self._open() as database:
            rows = ((self._site, key, split) for key, split in sorted(splits.items()))
            database.executemany("INSERT OR IGNORE INTO splits VALUES (?, ?, ?, 0)", rows)

    def offer(self, division: str, splits: dict[int, int], *, trains: bool) -> None:
        """Keep a cohort, for `note_run` to find by its division."""
        keys = sorted(splits)
        packed = array("q", keys).tobytes(), bytes(splits[key] for key in keys)
        name = hashlib.sha256(f"{self._site} {division} {trains}".encode() + b"".join(packed)).digest()
        with self._open() as database:
            database.execute(
                "INSERT OR IGNORE INTO cohorts VALUES (?, ?, ?, ?, ?, ?)", (name, self._site, division, trains, *packed)
            )

    def note_run(self, run: str, division: str, *, simulated: bool = False, inferred: bool = False) -> None:
        """Record that the run uses these patients, who keep their splits from now on.

        `division` is that of the site's `SiteFilms`, or of a pool that holds them.
        """
        with self._open() as database:
            cohorts = database.execute(
                "SELECT id, trains, keys, splits FROM cohorts WHERE site = ? AND instr(?, division) "
                "AND id NOT IN (SELECT cohort FROM runs WHERE run = ?)",
                (self._site, division, run),
            )
            for name, trains, keys, splits in cohorts.fetchall():
                database.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", (run, name, simulated, inferred))
                if trains:
                    database.executemany(
                        "INSERT INTO splits VALUES (?, ?, ?, 1) ON CONFLICT DO UPDATE SET split = excluded.split, "
                        "used = 1 WHERE split != excluded.split OR NOT used",
                        ((self._site, key, split) for key, split in zip(array("q", keys), splits)),
                    )

    def note_adaptation(self, run: str, films: Sequence[Film], *, inferred: bool = False) -> None:
        """Record that the adapted model was fitted to these films. Their patients keep the splits they have."""
        self.offer(run, {key: 0 for film in films for key in film_keys(film)}, trains=False)
        self.note_run(run, run, inferred=inferred)

    def runs(self) -> set[str]:
        """Those that are recorded for this folder."""
        with self._open() as database:
            query = "SELECT run FROM runs JOIN cohorts ON cohort = id WHERE site = ?"
            return {run for (run,) in database.execute(query, (self._site,))}

    def cohorts(self, run: str | None = None) -> Iterator[Cohort]:
        """Of one run or of all, at any of the folders that this state folder has served."""
        with self._open() as database:
            rows = database.execute(
                "SELECT run, site, simulated, inferred, trains, cohort FROM runs JOIN cohorts ON cohort = id "
                "WHERE ?1 IS NULL OR run = ?1 ORDER BY cohort",
                (run,),
            ).fetchall()
        loaded, splits = b"", {}
        for name, site, simulated, inferred, trains, cohort in rows:
            if cohort != loaded:
                with self._open() as database:
                    keys, places = database.execute(
                        "SELECT keys, splits FROM cohorts WHERE id = ?", (cohort,)
                    ).fetchone()
                loaded, splits = cohort, dict(zip(array("q", keys), places))
            yield Cohort(name, site == self._site, bool(simulated), bool(inferred), bool(trains), splits)

    def withheld(self) -> set[int]:
        """The keys of the file names that were last found to be of patients who opted out."""
        with self._open() as database:
            return {key for (key,) in database.execute("SELECT key FROM withheld WHERE site = ?", (self._site,))}

    def note_withheld(self, keys: Iterable[int]) -> None:
        with self._open() as database:
            database.execute("DELETE FROM withheld WHERE site = ?", (self._site,))
            database.executemany("INSERT INTO withheld VALUES (?, ?)", ((self._site, key) for key in keys))


def cohort_splits(films: Iterable[tuple[Film, str]]) -> dict[int, int]:
    """By key. A key in several splits counts for the one in which the model saw most of it."""
    splits: dict[int, int] = {}
    for film, split in films:
        place = SPLITS.index(split)
        for key in film_keys(film):
            splits[key] = min(place, splits.get(key, place))
    return splits
