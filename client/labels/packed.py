"""The bytes of a sheet or list, which may be compressed or in an archive. Nothing is unpacked to disk."""

import bz2
import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cxrfed.common.errors import InputError

MAX_BYTES = 256_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".xlsm", ".ods")
_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVE = re.compile(r".*\.(zip|tgz|tar(\.gz|\.bz2|\.xz)?)", re.IGNORECASE | re.DOTALL)
# RuntimeError is zipfile's for a password or a method that it lacks.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error, EOFError, RuntimeError, ValueError)


def plain_name(path: Path) -> Path:
    """labels.csv, for labels.csv.gz and labels.csv.zip."""
    return Path(re.sub(r"(?<=.)\.(zip|tgz|tar|(tar\.)?(gz|bz2|xz))$", "", path.name, flags=re.IGNORECASE))


def is_table(path: Path) -> bool:
    return plain_name(path).suffix.lower() in TABLE_SUFFIXES


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, *_DAMAGE) as error:
        if isinstance(error, OSError) and error.errno:
            remedy = "Check its permissions." if isinstance(error, PermissionError) else "Check the path and the disk."
            raise InputError(f"{path}: cannot be read ({error.strerror}). {remedy}") from error
        raise InputError(f"{path}: is damaged, or packed with a password. Unpack it, or export it again.") from error


def tables_in(archive: Path, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> list[Path]:
    """Each as a path through the archive."""
    with _explained(archive):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as packed:
                names = packed.namelist()
        else:
            with tarfile.open(archive) as tar:
                names = tar.getnames()
    inner = (PurePosixPath(name.lstrip("/")) for name in sorted(names))
    return [archive / name for name in inner if name.suffix.lower() in suffixes and not name.name.startswith(".")]


def located(path: Path) -> Path:
    """An archive stands for the one table in it."""
    if not _ARCHIVE.fullmatch(path.name) or not os.path.isfile(path):
        return path
    found = tables_in(path) or tables_in(path, (".txt",))
    if len(found) != 1:
        example = found[0].relative_to(path.parent) if found else f"{path.name}/labels.csv"
        raise InputError(f"{path}: holds {len(found)} tables. Keep one in it, or name the right one as {example}.")
    return found[0]


def _limited(path: Path, stream: IO[bytes]) -> bytes:
    content = bytearray()
    with stream:
        while piece := stream.read(1 << 20):
            content += piece
            if len(content) > MAX_BYTES:
                raise InputError(f"{path}: is over the limit of {MAX_BYTES:,} bytes. Keep only the columns in use.")
    return bytes(content)


def read_bytes(path: Path) -> bytes:
    path = located(path)
    archive = next((each for each in path.parents if _ARCHIVE.fullmatch(each.name) and os.path.isfile(each)), None)
    with _explained(archive or path):
        if os.path.isfile(path):
            return _limited(path, _COMPRESSED.get(path.suffix.lower(), open)(path, "rb"))
        if archive and archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as packed:
                for name in packed.namelist():
                    if archive / name.lstrip("/") == path:
                        return _limited(path, packed.open(name))
        elif archive:
            with tarfile.open(archive) as tar:
                for member in tar:
                    if (
                        archive / member.name.lstrip("/") == path
                        and member.isfile()
                        and (file := tar.extractfile(member))
                    ):
                        return _limited(path, file)
        else:
            path.exists()  # raises if a folder on the way is closed
    raise InputError(f"{path}: is missing. Restore it, or correct its name in site.yaml.")
