"""patients.sqlite: the hospital's id, its folders, and hashes of its patients. They outlast an opt-out."""

import hashlib
import os
import secrets
import sqlite3
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cxrfed.client.database import Database
from cxrfed.client.images.archives import stamp
from cxrfed.client.patients.migrations import remove_imported_files, upgrade_register
from cxrfed.client.state import StateFolder, path_key

_VERSION = 2
_SCHEMA = """
CREATE TABLE IF NOT EXISTS hospital (id TEXT);
CREATE TABLE IF NOT EXISTS folders (
    id TEXT PRIMARY KEY, path BLOB, simulated INTEGER, marks BLOB DEFAULT x'', had_opt_outs INTEGER DEFAULT 0);
CREATE TABLE IF NOT EXISTS splits (
    site TEXT, key INTEGER, split INTEGER, used INTEGER, PRIMARY KEY (site, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS cohorts (
    id BLOB PRIMARY KEY, site TEXT, division TEXT, trains INTEGER, keys BLOB, splits BLOB);
CREATE TABLE IF NOT EXISTS runs (
    run TEXT, cohort BLOB, simulated INTEGER, inferred INTEGER, PRIMARY KEY (run, cohort)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS blocks (split TEXT, label TEXT, of_classes INTEGER, films BLOB, former INTEGER);
CREATE TABLE IF NOT EXISTS labels (site TEXT, split TEXT, label TEXT, few INTEGER, PRIMARY KEY (site, split, label));
CREATE TABLE IF NOT EXISTS listed (site TEXT, key INTEGER, PRIMARY KEY (site, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS aliases (
    hospital TEXT, key INTEGER, listed INTEGER, PRIMARY KEY (hospital, key, listed)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS withheld (site TEXT, key INTEGER, PRIMARY KEY (site, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS forgotten (hospital TEXT PRIMARY KEY, lists BLOB);
"""
_REMEDY = (
    "It says which patients each run used, and which are counted together: restore it from a backup, or remove it to "
    "start without that."
)
_MARKS = 16
_idle = threading.local()


def hashed_key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


@contextmanager
def register(state: StateFolder) -> Iterator[sqlite3.Connection]:
    """One transaction. Each thread keeps its connection for as long as the file stays as it is."""

    def upgrade(database: sqlite3.Connection) -> None:
        database.execute("INSERT INTO hospital VALUES (?)", (secrets.token_hex(16),))
        upgrade_register(database, state)

    file = state.folder.absolute() / "patients.sqlite"
    key = os.getpid(), file, stamp(file)
    # It is taken out while in use, so that a transaction within this one gets its own.
    last_key, database = vars(_idle).pop("register", (None, None))
    if key != last_key:
        database = Database(state.file(file.name), _SCHEMA, _VERSION, _REMEDY, upgrade=upgrade)
        remove_imported_files(state)
    with database.transaction() as connection:
        yield connection
    _idle.register = key, database


@dataclass(frozen=True)
class KnownFolder:
    id: str
    path: Path | None  # where it was last met
    simulated: bool  # only simulations have read it


def known_folders(state: StateFolder) -> list[KnownFolder]:
    with register(state) as database:
        rows = database.execute("SELECT id, path, simulated FROM folders ORDER BY id").fetchall()
    return [KnownFolder(name, path and Path(os.fsdecode(path)), bool(simulated)) for name, path, simulated in rows]


def _files(site: Path) -> Iterator[Path]:
    for parent, folders, names in islice(os.walk(site), 100):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names))


def _marks(site: Path) -> set[int]:
    """Hashes of the first files' names, sizes and times, which a move keeps. No file is opened."""
    files = islice(filter(os.path.isfile, _files(site)), _MARKS)
    return {hashed_key(f"{file.relative_to(site)} {file.stat().st_size} {file.stat().st_mtime_ns}") for file in files}


def note_marks(state: StateFolder, folder_id: str, site: Path) -> None:
    """Nothing may be written into a site's folder, so these are what it is recognised by after a move."""
    if marks := array("q", sorted(_marks(site))).tobytes():
        with register(state) as database:
            database.execute("UPDATE folders SET marks = ?1 WHERE id = ?2 AND marks != ?1", (marks, folder_id))


def _moved_here(database: sqlite3.Connection, site: Path) -> str | None:
    marks = _marks(site)
    for name, path, packed in database.execute("SELECT id, path, marks FROM folders WHERE path NOTNULL").fetchall():
        earlier = set(array("q", packed))
        if 2 * len(earlier & marks) > len(earlier) and not earlier & _marks(Path(os.fsdecode(path))):
            return name
    return None


def identify(state: StateFolder, site: Path, *, simulated: bool) -> str:
    """The folder's id. A folder that is new is entered."""
    path, first = os.fsencode(site.resolve()), path_key(site)
    with register(state) as database:
        database.execute("BEGIN IMMEDIATE")
        query = "SELECT id FROM folders WHERE path = ? OR (path ISNULL AND id = ?)"
        known = database.execute(query, (path, first)).fetchone()
        if not (name := known[0] if known else _moved_here(database, site)):
            is_taken = database.execute("SELECT 1 FROM folders WHERE id = ?", (first,)).fetchone()
            name = secrets.token_hex(16) if is_taken else first
        database.execute(
            "INSERT INTO folders (id, path, simulated) VALUES (?1, ?2, ?3) "
            "ON CONFLICT DO UPDATE SET path = ?2, simulated = simulated AND ?3 WHERE path IS NOT ?2 OR simulated > ?3",
            (name, path, simulated),
        )
    if not known:
        note_marks(state, name, site)
    return name
