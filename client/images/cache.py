"""Decoded films on disk: one SQLite file a site, so that a kill loses only the last few."""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import MofNCompleteColumn, Progress

from cxrfed.client.database import Database
from cxrfed.client.images import archives, dedup, frontal, lungs
from cxrfed.client.images.decode import NO_HEADER, READERS, peek, prepare, read_film
from cxrfed.client.images.derived import skip_derived
from cxrfed.client.images.film import OPTED_OUT, PAINTED, Entry, Header, Refused, Skipped
from cxrfed.client.images.library_warnings import quiet_decoders
from cxrfed.client.state import State
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.terminal import notices

log = logging.getLogger(__name__)

# Raise this when decoding changes. A cache of another version is emptied and made again.
_VERSION = 4
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE, stamp TEXT, skipped TEXT, refused TEXT, header TEXT,
    width INTEGER, height INTEGER, digest BLOB, signature BLOB, doubt TEXT, thumbnail BLOB);
CREATE TABLE IF NOT EXISTS pixels (
    file INTEGER REFERENCES files ON DELETE CASCADE, form TEXT, pixels BLOB, UNIQUE (file, form));
-- `lost_films` is set from when a picture may have left the cache until the reports that may show it are erased.
CREATE TABLE IF NOT EXISTS site (only INTEGER PRIMARY KEY, folder BLOB, lost_films INTEGER);
CREATE TRIGGER IF NOT EXISTS losing AFTER DELETE ON files WHEN length(old.digest)
    BEGIN UPDATE site SET lost_films = 1; END;
"""
_BATCH = 128
_CHUNK = 8  # files that a thread takes at once, since handing over a small one costs as much as decoding it

Withhold = Callable[[str, Header], bool]


@dataclass(frozen=True, slots=True)
class _Reading:
    """What is kept of a file once its full-size picture is gone."""

    header: Header
    skipped: str = ""
    refused: str = ""
    size: tuple[int, int] = (0, 0)
    digest: bytes = b""
    small: np.ndarray | None = None
    pixels: bytes = b""
    doubt: str = ""


def _no_film(header: Header, why: Skipped | Refused) -> _Reading:
    return _Reading(header, skipped=str(why)) if isinstance(why, Skipped) else _Reading(header, refused=str(why))


class FilmCache:
    def __init__(self, state: State, site: Path, preprocessing: Preprocessing | None) -> None:
        """Without `preprocessing`, films are examined but their pixels are not kept."""
        self.preprocessing = preprocessing
        self._form = f"{preprocessing.side} {preprocessing.crop} {preprocessing.lungs}" if preprocessing else ""
        self._state, self._site = state, Path(os.path.abspath(site))
        self._file = state.cache_file(site)
        self._open()

    def _open(self) -> None:
        database = Database(self._file, _SCHEMA, _VERSION, "Run `flwr-client erase-cache`.", disposable=True)
        self._transaction = database.transaction

    def refresh(self, root: Path, names: Sequence[str], withhold: Withhold | None = None) -> list[Entry]:
        """Make the cache hold exactly these files, as they are now.

        Nothing is decoded or kept of a file for whose name and header `withhold` is true. It is listed as skipped.
        """
        try:
            try:
                entries = self._update(root, names, withhold)
            except InputError:
                if self._file.exists():
                    raise
                self._open()  # erased meanwhile, by `erase-cache` or for another site's opt-out
                entries = self._update(root, names, withhold)
            if withhold:
                self._erase_elsewhere(withhold, {entry.digest for entry in entries if entry.signature})
        finally:
            archives.close_archives()
        return skip_derived(entries)

    def _erase_elsewhere(self, withhold: Withhold, digests: set[bytes]) -> None:
        """Make an opt-out reach the rest of the state folder. All that this erases can be made again."""
        others = [file for file in self._state.cache_files() if file != self._file]
        doubtful = [file for file in others if not _is_unrelated(file, withhold, digests)]
        with self._transaction() as database:
            if doubtful or database.execute("SELECT lost_films FROM site").fetchone()[0]:
                self._state.erase_pages()
                database.execute("UPDATE site SET lost_films = 0")
        for file in doubtful:
            # A process that is training from it keeps its open file.
            file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
            file.unlink(missing_ok=True)
        for pulled in self._state.pulled_elsewhere(self._site):
            _erase_pulled(pulled, withhold)

    def _update(self, root: Path, names: Sequence[str], withhold: Withhold | None) -> list[Entry]:
        stamps = {name: archives.stamp(os.path.join(root, name)) for name in names}
        fresh, outdated = set(), []
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO site VALUES (1, ?, 1)", (os.fsencode(self._site),))
        with self._transaction() as database:
            for number, path, stamp, refused, header, waits in database.execute(
                "SELECT id, path, stamp, refused, header, skipped = '' AND ?1 != '' "
                "AND NOT EXISTS (SELECT 1 FROM pixels WHERE file = id AND form = ?1) FROM files",
                (self._form,),
            ):
                name = os.fsdecode(path)
                # A refusal may have come from a passing fault, such as a network share that was away.
                if stamps.get(name) != stamp or refused or (withhold and withhold(name, _header(header))):
                    outdated.append((number,))
                elif not waits:
                    fresh.add(name)
            database.executemany("DELETE FROM files WHERE id = ?", outdated)
        new = {name: stamp for name, stamp in stamps.items() if name not in fresh}
        unstored = self._decode(root, new, withhold)
        with self._transaction() as database:
            rows = database.execute(
                "SELECT id, path, skipped, refused, header, width, height, digest, signature, doubt "
                "FROM files ORDER BY path"
            )
            entries = [
                Entry(number, os.fsdecode(path), skipped, refused, _header(header), (width, height), *picture)
                for number, path, skipped, refused, header, width, height, *picture in rows
                if not unstored or os.fsdecode(path) not in unstored
            ]
        for number, (name, each) in enumerate(unstored.items(), 1):
            entries.append(Entry(-number, name, each.skipped, each.refused, each.header, each.size, each.digest, b""))
        return sorted(entries, key=lambda entry: os.fsencode(entry.name)) if unstored else entries

    def _decode(self, root: Path, stamps: dict[str, str], withhold: Withhold | None) -> dict[str, _Reading]:
        """Read and store the files. Those withheld are returned instead."""
        names, withheld = list(stamps), {}
        if len(names) > _BATCH and not notices.is_terminal:
            log.info(f"Reading {len(names):,} files")

        def read(chunk: list[str]) -> dict[str, _Reading]:
            return {name: self._read(root / name, partial(withhold, name) if withhold else None) for name in chunk}

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        shown = bool(names) and notices.is_terminal
        with (
            Progress(*columns, console=notices, transient=True, disable=not shown) as progress,
            quiet_decoders(),
            ThreadPoolExecutor(READERS) as pool,
        ):
            task = progress.add_task("Reading films", total=len(names))
            for start in range(0, len(names), _BATCH):
                batch, readings = names[start : start + _BATCH], {}
                for chunk in pool.map(read, [batch[first : first + _CHUNK] for first in range(0, len(batch), _CHUNK)]):
                    readings.update(chunk)
                    progress.advance(task, len(chunk))
                withheld.update({name: each for name, each in readings.items() if each.skipped == OPTED_OUT})
                self._store({name: each for name, each in readings.items() if name not in withheld}, stamps)
        return withheld

    def _read(self, path: Path, withhold: Callable[[Header], bool] | None) -> _Reading:
        header, grey = read_film(path, withhold)
        if not isinstance(grey, Image.Image):
            return _no_film(header, grey)
        digest = hashlib.sha256(repr(grey.size).encode())
        digest.update(grey.tobytes())
        small = lungs.shrink(grey)
        pixels = prepare(grey, self.preprocessing, small).tobytes() if self.preprocessing else b""
        doubt = PAINTED if grey.info.get(PAINTED) else ""
        return _Reading(header, size=grey.size, digest=digest.digest()[:16], small=small, pixels=pixels, doubt=doubt)

    def _store(self, readings: dict[str, _Reading], stamps: dict[str, str]) -> None:
        smalls = {name: reading.small for name, reading in readings.items() if reading.small is not None}
        looks = {}
        if smalls:
            stacked = np.stack(list(smalls.values()))
            thumbnails = dedup.thumbnails(stacked)
            doubts = [doubt or readings[name].doubt for name, doubt in zip(smalls, frontal.doubts(stacked))]
            described = zip(dedup.signatures(thumbnails), doubts, map(np.ndarray.tobytes, thumbnails))
            looks = dict(zip(smalls, described))
        with self._transaction() as database:
            for name, reading in readings.items():
                path, look = os.fsencode(name), looks.get(name, (b"", "", b""))
                header = "" if reading.header is NO_HEADER else json.dumps(dataclasses.astuple(reading.header))
                database.execute(
                    "INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (
                        path,
                        stamps[name],
                        reading.skipped,
                        reading.refused,
                        header,
                        *reading.size,
                        reading.digest,
                        *look,
                    ),
                )
                if reading.pixels:
                    database.execute(
                        "INSERT OR IGNORE INTO pixels SELECT id, ?, ? FROM files WHERE path = ?",
                        (self._form, reading.pixels, path),
                    )

    def _blob(self, query: str, *values: object) -> bytes:
        with self._transaction() as database:
            row = database.execute(query, values).fetchone()
        if row is None:
            raise InputError(f"{self._file}: a film was changed or removed while in use. Run the command again.")
        return row[0]

    def thumbnail(self, entry_id: int) -> bytes:
        return self._blob("SELECT thumbnail FROM files WHERE id = ?", entry_id)

    def pixels(self, entry_id: int) -> np.ndarray:
        assert self.preprocessing
        blob = self._blob("SELECT pixels FROM pixels WHERE file = ? AND form = ?", entry_id, self._form)
        return np.frombuffer(blob, np.uint8).reshape(self.preprocessing.side, -1)


def _header(fields: str) -> Header:
    return Header(*json.loads(fields)) if fields else NO_HEADER


def _is_unrelated(file: Path, withhold: Withhold, digests: set[bytes]) -> bool:
    """Whether a cache is surely another site's, and holds nothing of a withheld patient.

    That of a folder since moved, or of a copy of this one, may hold them under names that nothing knows any more.
    """
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True, timeout=600)) as database:
            folder = database.execute("SELECT folder FROM site").fetchone()
            return bool(folder and os.path.isdir(folder[0])) and not any(
                digest in digests or withhold(os.fsdecode(path), _header(header))
                for path, header, digest in database.execute("SELECT path, header, digest FROM files")
            )
    except (sqlite3.DatabaseError, TypeError):
        return False  # damaged, or of another release


def _erase_pulled(pulled: Path, withhold: Withhold) -> None:
    """What was pulled for another path of the site, in `films/PATIENT/STUDY/`. A pull rebuilds the files beside it."""
    films = pulled / "films"
    for study in list(films.glob("*/*")):
        film = next(study.iterdir(), None)
        if film and withhold(film.relative_to(films).as_posix(), peek(film)[0]):
            for file in filter(Path.is_file, list(pulled.iterdir())):
                file.unlink()
            shutil.rmtree(study)
            if not any(study.parent.iterdir()):
                study.parent.rmdir()
