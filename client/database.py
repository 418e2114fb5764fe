"""A versioned SQLite file in the private state folder."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cxrfed.common.errors import InputError


class Database:
    def __init__(self, file: Path, schema: str, version: int, remedy: str, *, disposable: bool = False) -> None:
        """Makes the file if there is none. `remedy` says what to do if it is damaged.

        A disposable file of another version is emptied, where any other would be refused.
        """
        self._file, self._remedy = file, remedy
        if not file.exists():
            file.touch(0o600)
        with self._explained():
            self._connection = database = sqlite3.connect(file, timeout=600)
            database.execute("PRAGMA secure_delete = ON")
            found = database.execute("PRAGMA user_version").fetchone()[0]
            if found > version and not disposable:
                raise InputError(f"{file}: has format {found}, and this cxrfed reads up to {version}. Upgrade cxrfed.")
            if not found or (disposable and found != version):
                tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
                drops = "".join(f"DROP TABLE IF EXISTS {name};" for (name,) in database.execute(tables) if found)
                database.executescript(f"BEGIN IMMEDIATE; {drops} {schema} PRAGMA user_version = {version}; COMMIT;")
            database.execute("PRAGMA foreign_keys = ON")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._file)) from error
            raise InputError(f"{self._file}: is damaged, or cannot be written. {self._remedy}") from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._connection:
            yield self._connection

    def close(self) -> None:
        self._connection.close()


@contextmanager
def transaction(file: Path, schema: str, version: int, remedy: str) -> Iterator[sqlite3.Connection]:
    with closing(Database(file, schema, version, remedy)) as database, database.transaction() as connection:
        yield connection
