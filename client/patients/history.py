"""What a hospital remembers of its patients: the split each has, and the runs that used them.

Only hashes are stored, in the private state folder, and none of it is ever sent.
"""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cxrfed.client.labels.inventory import Film
from cxrfed.client.patients.register import hashed_key, register
from cxrfed.client.state import StateFolder
from cxrfed.common.fields import SPLITS


def patient_key(patient: str) -> int:
    return hashed_key(f"id {patient}")


def name_key(name: str) -> int:
    return hashed_key(f"file {name}")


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
    def __init__(self, state: StateFolder, folder_id: str, *, simulated: bool) -> None:
        self._state, self._site, self._simulated = state, folder_id, simulated

    def splits(self) -> tuple[dict[int, int], dict[int, int]]:
        """By key: the splits that a run has used, and those that were only drawn.

        A split that was used at another of the hospital's folders holds here too, unless this one has used its own.
        """
        own = "SELECT key, split FROM splits WHERE site = ? AND used = ?"
        elsewhere = (
            "SELECT key, min(split) FROM splits WHERE used AND site != ?1 AND site IN "
            "(SELECT site FROM runs JOIN cohorts ON cohort = id WHERE NOT simulated AND site != ?1) GROUP BY key"
        )
        with register(self._state) as database:
            used = {} if self._simulated else dict(database.execute(elsewhere, (self._site,)))
            used.update(database.execute(own, (self._site, 1)))
            return used, dict(database.execute(own, (self._site, 0)))

    def note_drawn(self, splits: dict[int, int]) -> None:
        with register(self._state) as database:
            rows = ((self._site, key, split) for key, split in sorted(splits.items()))
            database.executemany("INSERT OR IGNORE INTO splits VALUES (?, ?, ?, 0)", rows)

    def offer(self, division: str, splits: dict[int, int], *, trains: bool) -> None:
        """Keep a cohort, for `note_run` to find by its division."""
        keys = sorted(splits)
        packed = array("q", keys).tobytes(), bytes(splits[key] for key in keys)
        name = hashlib.sha256(f"{self._site} {division} {trains}".encode() + b"".join(packed)).digest()
        with register(self._state) as database:
            database.execute(
                "INSERT OR IGNORE INTO cohorts VALUES (?, ?, ?, ?, ?, ?)", (name, self._site, division, trains, *packed)
            )

    def note_run(self, run: str, division: str, *, inferred: bool = False) -> None:
        """Record that the run uses these patients, who keep their splits from now on.

        `division` is that of the site's `SiteFilms`, or of a pool that holds them.
        """
        with register(self._state) as database:
            cohorts = database.execute(
                "SELECT id, trains, keys, splits FROM cohorts WHERE site = ? AND instr(?, division) "
                "AND id NOT IN (SELECT cohort FROM runs WHERE run = ?)",
                (self._site, division, run),
            )
            for name, trains, keys, splits in cohorts.fetchall():
                database.execute(
                    "INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", (run, name, self._simulated, inferred)
                )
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
        with register(self._state) as database:
            query = "SELECT run FROM runs JOIN cohorts ON cohort = id WHERE site = ?"
            return {run for (run,) in database.execute(query, (self._site,))}

    def cohorts(self, run: str | None = None) -> Iterator[Cohort]:
        """Of one run or of all, at any of the folders that this state folder has served."""
        with register(self._state) as database:
            rows = database.execute(
                "SELECT run, site, simulated, inferred, trains, cohort FROM runs JOIN cohorts ON cohort = id "
                "WHERE ?1 IS NULL OR run = ?1 ORDER BY cohort",
                (run,),
            ).fetchall()
        loaded, splits = b"", {}
        for name, site, simulated, inferred, trains, cohort in rows:
            if cohort != loaded:
                with register(self._state) as database:
                    keys, places = database.execute(
                        "SELECT keys, splits FROM cohorts WHERE id = ?", (cohort,)
                    ).fetchone()
                loaded, splits = cohort, dict(zip(array("q", keys), places))
            yield Cohort(name, site == self._site, bool(simulated), bool(inferred), bool(trains), splits)


def cohort_splits(films: Iterable[tuple[Film, str]]) -> dict[int, int]:
    """By key. A key in several splits counts for the one in which the model saw most of it."""
    splits: dict[int, int] = {}
    for film, split in films:
        place = SPLITS.index(split)
        for key in film_keys(film):
            splits[key] = min(place, splits.get(key, place))
    return splits
