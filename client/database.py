"""A versioned SQLite file in the private state folder."""

import errno
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cxrfed.common.errors import InputError
from cxrfed.common.terminal import duration

log = logging.getLogger(__name__)

LOCK_SECONDS = 600.0
_TRY_SECONDS = 2.0
_LOCKED = "is locked by another program, and is not damaged. Let that finish, or close it, and try again."
_CAUSES = {
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL), _LOCKED),
    **dict.fromkeys(
        (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
        "cannot be opened for writing. Check the owner and permissions of the file and its folder.",
    ),
    sqlite3.SQLITE_IOERR: "cannot be read or written. Check the disk, its free space and any quota, and try again.",
}


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF  # without the detail of an extended code


def _version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


class _Connection(sqlite3.Connection):
    """Waits for a lock in short tries, since SQLite's own wait is silent and deaf to signals."""

    file: Path

    def _waiting(self, step: Callable[..., Any], *arguments: Any) -> Any:
        deadline, has_said = time.monotonic() + LOCK_SECONDS, False
        while True:
            began = time.monotonic()
            try:
                return step(*arguments)
            except sqlite3.OperationalError as error:
                # SQLite gives up at once where two programs would wait for each other.
                if _code(error) != sqlite3.SQLITE_BUSY or not began + _TRY_SECONDS / 2 < time.monotonic() < deadline:
                    raise
            if not has_said:
                log.info(f"Waiting up to {duration(LOCK_SECONDS)} for another program to finish with {self.file}.")
                has_said = True

    def execute(self, statement: str, values: Any = (), /) -> sqlite3.Cursor:
        return self._waiting(super().execute, statement, values)

    def executemany(self, statement: str, rows: Iterable[Any], /) -> sqlite3.Cursor:
        return self._waiting(super().executemany, statement, list(rows))

    def commit(self) -> None:
        self._waiting(super().commit)


class Database:
    def __init__(
        self,
        file: Path,
        schema: str,
        version: int,
        remedy: str,
        *,
        disposable: bool = False,
        upgrade: Callable[[sqlite3.Connection], None] | None = None,
    ) -> None:
        """Makes the file if there is none. `remedy` says what to do if it is damaged.

        A disposable file of another version is emptied. Any other of an earlier one gets what `schema` adds, and then
        `upgrade`, in one transaction.
        """
        self._file, self._remedy = file, remedy
        if not file.exists():
            file.touch(0o600)
        with self._explained():
            self._connection = database = sqlite3.connect(file, timeout=_TRY_SECONDS, factory=_Connection)
            database.file = file
            database.execute("PRAGMA secure_delete = ON")
            if _version(database) != version:
                with self.transaction():
                    database.execute("BEGIN IMMEDIATE")
                    found = _version(database)  # another process may have been first
                    if found > version and not disposable:
                        raise InputError(
                            f"{file}: has format {found}, and this cxrfed reads up to {version}. Upgrade cxrfed."
                        )
                    if found != version:
                        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
                        drops = [f"DROP TABLE {name}" for (name,) in database.execute(tables) if disposable]
                        for statement in (*drops, *schema.split(";"), f"PRAGMA user_version = {version}"):
                            database.execute(statement)
                        if upgrade:
                            upgrade(database)
            database.execute("PRAGMA foreign_keys = ON")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if _code(error) == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._file)) from error
            cause = _CAUSES.get(_code(error), f"is damaged. {self._remedy}")
            raise InputError(f"{self._file}: {cause}") from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._connection:
            yield self._connection
            self._connection.commit()

    def close(self) -> None:
        self._connection.close()


@contextmanager
def transaction(file: Path, schema: str, version: int, remedy: str) -> Iterator[sqlite3.Connection]:
    with closing(Database(file, schema, version, remedy)) as database, database.transaction() as connection:
        yield connection


def read_only(file: Path, version: int, query: str) -> list[Any]:
    """Rows of a disposable file, which is not remade. It has none if it is missing, damaged or of another version."""
    try:
        with closing(
            sqlite3.connect(f"{file.absolute().as_uri()}?mode=rw", uri=True, timeout=LOCK_SECONDS)
        ) as database:
            return database.execute(query).fetchall() if _version(database) == version else []
    except sqlite3.DatabaseError as error:
        if _code(error) == sqlite3.SQLITE_BUSY:
            raise InputError(f"{file}: {_LOCKED}") from error
        return []
