"""Files and folders that are whole or absent, whenever the process dies and whoever else writes them."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from cxrfed.common.complaints import complaints
from cxrfed.common.errors import InputError

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")
PARTIAL = ".partial"
_STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")
type_adapter: Callable[[type], TypeAdapter] = cache(TypeAdapter)  # building one takes longer than most uses


def _draft(path: Path, mark: str = "") -> Path:
    """The name is cut, so that a file whose own name just fits can be written."""
    return path.with_name(f".{path.name[:50]}{mark}{PARTIAL}")


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if not os.path.samestat(os.fstat(file.fileno()), path.lstat()):
        raise BlockingIOError


def _claim(draft: Path, mode: int) -> BinaryIO | None:
    """A new file, locked until it is closed. None if a living writer has the name; a dead one's file is removed."""
    with suppress(OSError), draft.open("r+b") as left:
        _lock(left, draft)
        draft.unlink()
    try:
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    except FileExistsError:
        return None
    try:
        _lock(file, draft)
    except (BlockingIOError, FileNotFoundError):  # another writer took it for a dead one's
        file.close()
        return None
    except OSError:
        pass  # on a disk without locks, nobody can take it for that
    return file


def _release(file: BinaryIO, draft: Path, target: Path | None = None) -> None:
    """Give a claimed file its name, or remove it, before the lock ends."""
    with suppress(OSError):
        if sys.platform == "win32":  # where an open file cannot be moved
            file.close()
    if target:
        draft.replace(target)
    with suppress(OSError), file:
        if not target:
            draft.unlink()


def _sync(folder: Path) -> None:
    if sys.platform != "win32":
        with suppress(PermissionError):  # a folder may be open to writing only
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """An error names the output, and not its draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None or PARTIAL not in str(error.filename or PARTIAL):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which must be written to and never replaced."""
    return path.is_fifo() or path.is_char_device() or (str(path.parent) in _STREAM_FOLDERS and path.exists())


@contextmanager
def whole_file(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """What the block writes appears at `path` when it ends without an error. Of several writers, the last one wins."""
    with _naming(path):
        if is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        if path.is_dir():  # said before the work, and not after it
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        for number in count():
            draft = _draft(path, f".{number}" if number else "")
            if file := _claim(draft, 0o600 if private else 0o666):
                break
        assert file
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            _release(file, draft, path)
        finally:
            if not file.closed:
                _release(file, draft)
        _sync(path.parent)


def write_whole(path: Path, content: bytes | str, *, private: bool = False) -> None:
    with whole_file(path, private=private) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def is_vacant(folder: Path) -> bool:
    """Absent or empty, but for drafts."""
    return not folder.exists() or (folder.is_dir() and all(each.suffix == PARTIAL for each in folder.iterdir()))


@contextmanager
def whole_folder(path: Path, *, replace: bool = False, private: bool = False) -> Iterator[Path]:
    """What the block puts into the yielded folder appears at `path` when it ends without an error.

    `path` must be vacant, unless its files of the same names are to be replaced.
    """
    target = path.resolve()
    # A folder that exists may be a mount point, or hold the user's own files. So it stays, and the files move in.
    beside = target / "folder" if (exists := target.is_dir()) else target
    draft, mark = _draft(beside), _draft(beside, ".lock")
    with _naming(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        if not (lock := _claim(mark, 0o600)):
            raise InputError(f"{path}: is being written by another command. If none is running, delete {mark}.")
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(0o700 if private else 0o777)
            yield draft
            if not (replace or is_vacant(target)):
                raise InputError(f"{path}: already exists, and was not changed. Choose another folder.")
            if exists and private:
                target.chmod(0o700)
            for source in sorted(draft.iterdir()) if exists else [draft]:
                source.replace(target / source.relative_to(draft))
            _sync(draft.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            _release(lock, mark)


@contextmanager
def removed_on_error(path: Path) -> Iterator[None]:
    """For a new file that is of no use unless the block succeeds, and would stand in the way of another try."""
    try:
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def to_plain(value: object) -> Any:
    return type_adapter(type(value)).dump_python(value, mode="json")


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
        return type_adapter(kind).validate_python(upgrade(fields))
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
