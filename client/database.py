"""A versioned SQLite file in the private state folder."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cxrfed.common.errors import InputError


@contextmanager
def transaction(file: Path, schema: str, version: int, remedy: str) -> Iterator[sqlite3.Connection]:
    """Makes the file if there is none. `remedy` says what to do if it is damaged."""
    if not file.exists():
        file.touch(0o600)
    try:
        with closing(sqlite3.connect(file, timeout=600)) as database, database:
            database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
            found = database.execute("PRAGMA user_version").fetchone()[0]
            if found > version:
                raise InputError(f"{file}: has format {found}, and this cxrfed reads up to {version}. Upgrade cxrfed.")
            if not found:
                database.executescript(f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {version}; COMMIT;")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(file)) from error
        raise InputError(f"{file}: is damaged, or cannot be written. {remedy}") from error
