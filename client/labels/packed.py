"""The bytes of a sheet or list, which may be compressed or in an archive."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cxrfed.client.images import archives
from cxrfed.client.images.film import Refused, Skipped
from cxrfed.common.errors import InputError

MAX_BYTES = 256_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".xlsm", ".ods")


def plain_name(path: Path) -> Path:
    """labels.csv, for labels.csv.gz and labels.csv.zip."""
    return Path(archives.unpacked_name(path.name))


def is_table(path: Path) -> bool:
    return plain_name(path).suffix.lower() in TABLE_SUFFIXES


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Refused as why:
        raise InputError(f"{path}: {why}") from None
    except (FileNotFoundError, NotADirectoryError, Skipped):
        raise InputError(f"{path}: is missing. Restore it, or correct its name in site.yaml.") from None
    except OSError as error:
        remedy = "Check its permissions." if isinstance(error, PermissionError) else "Check the path and the disk."
        raise InputError(f"{path}: cannot be read ({error.strerror}). {remedy}") from error


@archives.kept_open()
def tables_in(archive: Path, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> list[Path]:
    """Each as a path through the archive."""
    with _explained(archive):
        members = [archive / name for name in archives.list_archive(archive)]
    return [member for member in members if member.suffix.lower() in suffixes and not member.name.startswith(".")]


def located(path: Path) -> Path:
    """An archive stands for the one table in it."""
    if not archives.is_archive(path.name) or not os.path.isfile(path):
        return path
    found = tables_in(path) or tables_in(path, (".txt",))
    if len(found) != 1:
        example = found[0].relative_to(path.parent) if found else f"{path.name}/labels.csv"
        raise InputError(f"{path}: holds {len(found)} tables. Keep one in it, or name the right one as {example}.")
    return found[0]


@archives.kept_open()
def read_bytes(path: Path) -> bytes:
    path = located(path)
    with _explained(path), archives.open_file(path) as file:
        if file.seek(0, os.SEEK_END) > MAX_BYTES:
            raise Refused(f"is over the limit of {MAX_BYTES:,} bytes. Keep only the columns in use.")
        file.seek(0)
        return file.read()
