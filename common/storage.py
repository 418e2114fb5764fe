"""Files that are whole or absent, whenever the process dies."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from cxrfed.common.complaints import complaints
from cxrfed.common.errors import InputError

T = TypeVar("T")
PARTIAL = ".partial"
_adapter: Callable[[type], TypeAdapter] = cache(TypeAdapter)  # building one takes longer than most uses


def write_whole(path: Path, content: bytes | str, *, private: bool = False) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def to_plain(value: object) -> Any:
    return _adapter(type(value)).dump_python(value, mode="json")


def write_record(path: Path, record: object, *, version: int = 1, private: bool = False) -> None:
    """Store a dataclass as JSON with its format's version."""
    write_whole(path, json.dumps({"format": version, **to_plain(record)}, indent=2) + "\n", private=private)


def read_record(
    path: Path, kind: type[T], remedy: str, *, version: int = 1, upgrade: Callable[[dict], dict] = dict
) -> T:
    try:
        fields = json.loads(path.read_bytes())
        found = fields.pop("format")
        if found > version:
            raise InputError(f"{path}: has format {found}, and this cxrfed reads up to {version}. Upgrade cxrfed.")
        return _adapter(kind).validate_python(upgrade(fields))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {remedy}") from error
    except ValidationError as error:
        raise InputError(f"{path}: is damaged, or is the wrong file: {complaints(error)[0]} {remedy}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: is damaged, or is another kind of file. {remedy}") from error


@contextmanager
def held(lock_file: Path, when_taken: str) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies."""
    try:
        lock = FileLock(lock_file).acquire(timeout=0.5)  # `status` holds it for an instant
    except Timeout:
        raise InputError(when_taken) from None
    with lock:
        yield
