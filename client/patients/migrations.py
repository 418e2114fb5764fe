"""State folders up to 0.4.0, which knew a site by its path and kept blocks and opt-out marks in files of their own."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cxrfed.client.database import read_only, transaction
from cxrfed.client.state import StateFolder, path_key

_BLOCKS_REMEDY = (
    "It keeps counts from singling patients out: restore it from a backup, or remove it to start without that."
)
_BLOCKS_SCHEMA = """
CREATE TABLE blocks (split TEXT, kind TEXT, films BLOB, former INTEGER);
CREATE TABLE labels (site TEXT, split TEXT, label TEXT, few INTEGER);
"""


def _paths(state: StateFolder) -> Iterator[Path]:
    """Of the sites. Only these files name them."""
    for file in (state.folder / "cache").glob("*.films"):
        yield from (Path(os.fsdecode(path)) for (path,) in read_only(file, 4, "SELECT folder FROM site"))
    for folder, key in (("status", "folder"), ("studies", "site")):
        for file in (state.folder / folder).glob("*.json"):
            with suppress(ValueError, KeyError, TypeError):
                yield Path(json.loads(file.read_bytes())[key])


def _import_folders(database: sqlite3.Connection, state: StateFolder) -> None:
    """A folder's id is the hash of its path then, so every row and file keeps its name."""
    paths = {path_key(path): os.fsencode(path.resolve()) for path in _paths(state)}
    marked = {file.name for file in (state.folder / "opt-out").glob("?" * 32)}
    simulated = dict(
        database.execute("SELECT site, min(simulated) FROM runs JOIN cohorts ON cohort = id GROUP BY site")
    )
    database.executemany(
        "INSERT INTO folders (id, path, simulated, had_opt_outs) VALUES (?, ?, ?, ?)",
        ((key, paths.get(key), simulated.get(key, 0), key in marked) for key in {*paths, *marked, *simulated}),
    )


def _import_blocks(database: sqlite3.Connection, file: Path) -> None:
    with transaction(file, _BLOCKS_SCHEMA, 1, _BLOCKS_REMEDY) as old:
        blocks = old.execute("SELECT * FROM blocks ORDER BY rowid").fetchall()
        database.executemany("INSERT INTO labels VALUES (?, ?, ?, ?)", old.execute("SELECT * FROM labels"))
    absences = {label for _, label, _, _ in blocks if label.startswith("no ")}
    of_findings = absences | {label.removeprefix("no ") for label in absences}
    rows = ((split, label, label not in of_findings, films, former) for split, label, films, former in blocks)
    database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)", rows)


def upgrade_register(database: sqlite3.Connection, state: StateFolder) -> None:
    """Within the transaction that raises its format, so a kill leaves the earlier one."""
    _import_folders(database, state)
    if (blocks := state.folder / "blocks.sqlite").exists():
        _import_blocks(database, blocks)


def remove_imported_files(state: StateFolder) -> None:
    (state.folder / "blocks.sqlite").unlink(missing_ok=True)
    shutil.rmtree(state.folder / "opt-out", ignore_errors=True)
