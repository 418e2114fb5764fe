"""Decoded films on disk: one SQLite file a site, so that a kill loses only the last few."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cxrfed.client.database import Database, read_only
from cxrfed.client.images import archives
from cxrfed.client.images.film import NO_HEADER, Entry, Header
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError

if TYPE_CHECKING:
    from cxrfed.client.images.examination import Examined

# Raise this when decoding changes. A cache of another version is emptied and made again.
_VERSION = 6
_SCHEMA = """
CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE, stamp TEXT, skipped TEXT, refused TEXT, header TEXT,
    width INTEGER, height INTEGER, digest BLOB, signature BLOB, doubt TEXT);
CREATE TABLE thumbnails (file INTEGER PRIMARY KEY REFERENCES files ON DELETE CASCADE, thumbnail BLOB);
CREATE TABLE pixels (file INTEGER REFERENCES files ON DELETE CASCADE, form TEXT, pixels BLOB, UNIQUE (file, form));
CREATE TABLE owners (file INTEGER PRIMARY KEY REFERENCES files ON DELETE CASCADE, owner TEXT);
CREATE TABLE sheets (only INTEGER PRIMARY KEY, stamp BLOB);
CREATE TABLE backbones (id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE);
CREATE TABLE features (
    file INTEGER REFERENCES files ON DELETE CASCADE, backbone INTEGER REFERENCES backbones ON DELETE CASCADE,
    features BLOB, UNIQUE (file, backbone));
"""
_BACKBONES = 8  # the latest, whose features are kept; films with the lungs blanked count as one more


class Owner(NamedTuple):
    """Whose a file is. It is kept beside the picture, so that an opt-out finds that without the site's folder."""

    ids: Sequence[str]
    perhaps: Sequence[str]  # ids that may be another patient's too
    study: str


class FilmCache:
    def __init__(self, file: Path, preprocessing: Preprocessing | None) -> None:
        """Without `preprocessing`, films are examined but their pixels are not kept."""
        self.preprocessing = preprocessing
        self._form = f"{preprocessing.side} {preprocessing.crop} {preprocessing.lungs}" if preprocessing else ""
        self._file = file
        self._open()

    def _open(self) -> None:
        database = Database(self._file, _SCHEMA, _VERSION, "Run `flwr-client erase-cache`.", disposable=True)
        self._transaction = database.transaction

    def entries(self, stamps: Mapping[str, str]) -> dict[str, Entry]:
        """By name, in the order of their bytes: those of these files that are held as they are now."""
        with self._transaction() as database:
            return {
                name: Entry(number, name, skipped, refused, _header(header), (width, height), *picture)
                for number, path, stamp, skipped, refused, header, width, height, *picture in database.execute(
                    "SELECT * FROM files ORDER BY path"
                )
                if stamps.get(name := os.fsdecode(path)) == stamp
            }

    @archives.kept_open()
    def refresh(self, root: Path, stamps: Mapping[str, str]) -> list[Entry]:
        """Make the cache hold exactly these files, by name, as their `archives.stamp` says that they are now."""
        try:
            self._update(root, stamps)
        except InputError:
            if self._file.exists():
                raise
            self._open()  # `erase-cache` has run meanwhile
            self._update(root, stamps)
        return list(self.entries(stamps).values())

    def _update(self, root: Path, stamps: Mapping[str, str]) -> None:
        fresh, outdated = set(), []
        with self._transaction() as database:
            for number, path, stamp, refused, waits in database.execute(
                "SELECT id, path, stamp, refused, skipped = '' AND ?1 != '' "
                "AND NOT EXISTS (SELECT 1 FROM pixels WHERE file = id AND form = ?1) FROM files",
                (self._form,),
            ):
                name = os.fsdecode(path)
                # A refusal may have come from a passing fault, such as a network share that was away.
                if stamps.get(name) != stamp or refused:
                    outdated.append((number,))
                elif not waits:
                    fresh.add(name)
            database.executemany("DELETE FROM files WHERE id = ?", outdated)
        if unread := {name: stamp for name, stamp in stamps.items() if name not in fresh}:
            self._decode(root, unread)

    def note_owners(self, sheets: str, find: Callable[[], Mapping[str, Owner]]) -> None:
        """`find` gives them by name. It is called only if a file is new, or the stamp of the `sheets` is."""
        with self._transaction() as database:
            missing = database.execute("SELECT 1 FROM files WHERE id NOT IN (SELECT file FROM owners)").fetchone()
        if self._has_read(sheets) and not missing:
            return
        owners = find()
        with self._transaction() as database:
            stored = database.execute("SELECT id, path, owner FROM files LEFT JOIN owners ON file = id").fetchall()
            now = ((number, owners.get(os.fsdecode(path)), old) for number, path, old in stored)
            # A picture whose row has been deleted is still that patient's.
            written = ((number, json.dumps(own), old) for number, own, old in now if own and (own.ids or not old))
            database.executemany("REPLACE INTO owners VALUES (?, ?)", (row[:2] for row in written if row[1] != row[2]))
            database.execute("REPLACE INTO sheets VALUES (1, ?)", (_hashed(sheets),))

    def _has_read(self, sheets: str) -> bool:
        with self._transaction() as database:
            return database.execute("SELECT stamp FROM sheets").fetchone() == (_hashed(sheets),)

    def owner(self, name: str, stamp: str, sheets: str) -> Owner | None:
        """None unless neither the file nor the sheets have changed since it was noted."""
        query = "SELECT owner FROM files JOIN owners ON file = id WHERE path = ? AND stamp = ?"
        with self._transaction() as database:
            row = database.execute(query, (os.fsencode(name), stamp)).fetchone()
        return Owner(*json.loads(row[0])) if row and self._has_read(sheets) else None

    def owners(self) -> dict[str, Owner]:
        with self._transaction() as database:
            rows = database.execute("SELECT path, owner FROM files JOIN owners ON file = id").fetchall()
        owners = json.loads(f"[{','.join(owner for _, owner in rows)}]")
        return {os.fsdecode(path): Owner(*owner) for (path, _), owner in zip(rows, owners)}

    def digests(self, names: Iterable[str]) -> set[bytes]:
        with self._transaction() as database:
            found = (
                database.execute("SELECT digest FROM files WHERE path = ?", (os.fsencode(name),)) for name in names
            )
            return {digest for rows in found for (digest,) in rows if digest}

    def names_of(self, digests: Collection[bytes]) -> set[str]:
        with self._transaction() as database:
            rows = database.execute("SELECT path, digest FROM files") if digests else ()
            return {os.fsdecode(path) for path, digest in rows if digest in digests}

    def forget(self, names: Iterable[str]) -> None:
        """For `PatientStore.forget`: these files, and those of a reading that ended before it knew whose they are."""
        with self._transaction() as database:
            database.executemany("DELETE FROM files WHERE path = ?", ((os.fsencode(name),) for name in names))
            database.execute("DELETE FROM files WHERE id NOT IN (SELECT file FROM owners)")

    def _decode(self, root: Path, stamps: dict[str, str]) -> None:
        from cxrfed.client.images.examination import examine  # slow to load

        with closing(examine(root, list(stamps), self.preprocessing)) as batches:
            for batch in batches:
                self._store(batch, stamps)

    def _store(self, batch: list["Examined"], stamps: dict[str, str]) -> None:
        files = [(os.fsencode(each.name), each) for each in batch]
        with self._transaction() as database:
            database.executemany(
                "INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                ((path, stamps[each.name], *_columns(each)) for path, each in files),
            )
            database.executemany(
                "INSERT OR IGNORE INTO thumbnails SELECT id, ? FROM files WHERE path = ?",
                ((each.thumbnail, path) for path, each in files),
            )
            database.executemany(
                "INSERT OR IGNORE INTO pixels SELECT id, ?, ? FROM files WHERE path = ?",
                ((self._form, each.pixels, path) for path, each in files if each.pixels),
            )

    def _blob(self, query: str, *values: object) -> bytes:
        with self._transaction() as database:
            row = database.execute(query, values).fetchone()
        if row is None:
            raise InputError(f"{self._file}: a film was changed or removed while in use. Run the command again.")
        return row[0]

    def thumbnail(self, entry_id: int) -> bytes:
        return self._blob("SELECT thumbnail FROM thumbnails WHERE file = ?", entry_id)

    def pixels(self, entry_id: int) -> np.ndarray:
        assert self.preprocessing
        blob = self._blob("SELECT pixels FROM pixels WHERE file = ? AND form = ?", entry_id, self._form)
        return np.frombuffer(blob, np.uint8).reshape(self.preprocessing.side, -1)

    def features(self, key: str, entry_ids: Iterable[int]) -> dict[int, np.ndarray]:
        """Of those that have them from the backbone with this key."""
        query = "SELECT file, features FROM features JOIN backbones ON backbone = id WHERE key = ? AND file = ?"
        with self._transaction() as database:
            rows = (database.execute(query, (f"{self._form} {key}", each)).fetchone() for each in entry_ids)
            return {row[0]: np.frombuffer(row[1], np.float32) for row in rows if row}

    def keep_features(self, key: str, features: Mapping[int, np.ndarray]) -> None:
        key = f"{self._form} {key}"
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO backbones (key) VALUES (?)", (key,))
            latest = "SELECT id FROM backbones ORDER BY id DESC LIMIT ?"
            database.execute(f"DELETE FROM backbones WHERE id NOT IN ({latest})", (_BACKBONES,))
            database.executemany(
                "REPLACE INTO features SELECT files.id, backbones.id, ? FROM files, backbones "
                "WHERE files.id = ? AND key = ?",
                ((each.tobytes(), number, key) for number, each in features.items()),
            )


def _hashed(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _columns(file: "Examined") -> tuple[object, ...]:
    header = "" if file.header is NO_HEADER else json.dumps(dataclasses.astuple(file.header))
    return file.skipped, file.refused, header, *file.size, file.digest, file.signature, file.doubt


def _header(fields: str) -> Header:
    return Header(*json.loads(fields)) if fields else NO_HEADER


def is_current_cache(file: Path) -> bool:
    return bool(read_only(file, _VERSION, "SELECT count(*) FROM files"))
