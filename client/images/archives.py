"""Archives read as folders, and compressed files as what they hold. A film in one is `study.zip/DICOM/IM1`."""

import bz2
import errno
import gzip
import io
import lzma
import os
import re
import stat
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from cxrfed.client.images.clamped import Clamped
from cxrfed.client.images.film import MAX_FILE_BYTES, STRAY, TOO_LARGE_FILE, Refused, Skipped

MAX_NESTING = 3
MAX_MEMBERS = 1_000_000
MAX_NAME = 1000
# An archive may unpack to this many times its size, and this many bytes more.
MAX_RATIO, SPARE_BYTES = 100, 100_000_000
# Past either, the archives that were used longest ago are closed.
_MOST_OPEN, _MOST_COPIED = 16, 2_000_000_000
_IN_MEMORY = 16_000_000  # a copy of more bytes goes to a temporary file
_TAR_HEADERS, _TAR_GLOBALS = 200_000, 100  # bytes before one member, and fields that all members share
_ZIP_TAIL = 22 + 0x10000  # the end record, and the longest comment

_ARCHIVE = re.compile(r"\.(zip|tar|tar\.(gz|bz2|xz)|tgz|tbz2?|txz)(?=[/\\]|$)", re.IGNORECASE)
_ARCHIVE_NAME = re.compile(rf"{_ARCHIVE.pattern}\Z", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"\.(7z|rar|iso|dmg|cab|zipx|z|z\d\d|zst|tzst|lz4|lz|lzma|lzh|arj|cpio)$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,  # with its first block's mark, since a list of ids may start with BZh
    rb"\xfd7z": lzma.open,
}
# Zip and its split form, 7z, RAR and Zstandard; or tar.
_SIGNATURE = re.compile(rb"PK\x03\x04|PK\x07\x08|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar", re.DOTALL)
_PAX_KINDS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_PAX_RECORD = re.compile(rb"(\d{1,9}) [^=]+=")
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{256}")
# What the standard library's readers raise on damage.
_READ_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, ValueError, RuntimeError, OverflowError, LookupError),
)
_UNPACK = "Unpack it, and move the archive out of the site."
_DAMAGED = "is a damaged or incomplete archive. Copy or export it again."
_TOO_MANY = f"has over {MAX_MEMBERS:,} files, or a path of over {MAX_NAME:,} characters. {_UNPACK}"
_TOO_LARGE = f"unpacks to over {MAX_RATIO} times its size, which is the limit. If you trust it, unpack it yourself."


def is_archive(name: str) -> bool:
    """By its name, so that listing a folder opens no other file."""
    return _ARCHIVE_NAME.search(name) is not None


def _archives_above(path: str, separator: str) -> Iterator[str]:
    """Each start of the path that is named like an archive, the shortest first."""
    return (path[: found.end()] for found in _ARCHIVE.finditer(path) if path.startswith(separator, found.end()))


def unpacked_name(name: str) -> str:
    """The path that a file would have if each archive were unpacked into a folder of its name."""
    return _COMPRESSED.sub("", _ARCHIVE.sub("", name))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise Refused(f"does not fit into {tempfile.gettempdir()}. Set TMPDIR, or unpack it yourself.") from None
        # A decompressor's complaint, or an offset outside the file.
        if error.errno in (None, errno.EINVAL, errno.EOVERFLOW):
            raise Refused(_DAMAGED) from None
        raise
    except MemoryError:  # an xz header may ask for a dictionary of 4 GB
        raise Refused("needs more memory to unpack than there is, and may be damaged. Unpack it yourself.") from None
    except _READ_ERRORS:
        raise Refused(_DAMAGED) from None


def _start(file: BinaryIO) -> bytes:
    start = file.read(262)
    file.seek(0)
    return start


def _decompressor(start: bytes) -> Callable[..., BinaryIO] | None:
    return next((opener for signature, opener in _DECOMPRESSORS.items() if re.match(signature, start)), None)


def _copy(source: BinaryIO, target: BinaryIO, limit: int, too_large: str) -> None:
    while block := source.read(1 << 20):
        target.write(block)
        if target.tell() > limit:
            raise Refused(too_large)


def _in_memory(source: BinaryIO) -> BinaryIO:
    target = io.BytesIO()
    _copy(source, target, MAX_FILE_BYTES, TOO_LARGE_FILE)
    target.seek(0)
    return target


@dataclass(frozen=True, slots=True)
class _Member:
    size: int
    open: Callable[[], Any]


def _zip_members(file: BinaryIO) -> Iterator[tuple[str, _Member]]:
    try:
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")  # which macOS and Linux write without saying so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(file)
    # zipfile stops wherever a damaged length ends the directory, and does not compare with the count at its end.
    file.seek(max(0, file.seek(0, os.SEEK_END) - _ZIP_TAIL))
    count = int.from_bytes(file.read().rpartition(b"PK\x05\x06")[2][6:8], "little")
    if count not in (len(archive.infolist()) % 0x10000, 0xFFFF):  # larger counts wrap, or stand in the Zip64 record
        raise Refused(_DAMAGED)
    for info in archive.infolist():
        if info.flag_bits & 1:
            raise Refused(f"is an archive with a password. {_UNPACK}")
        # zipfile lacks Deflate64, and puts no bound on what bzip2 and LZMA unpack at once.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Refused(f"is a zip file with another compression than Deflate. {_UNPACK}")
        if info.filename[-1:] in ("/", "\\", ""):
            archive.open(info).close()  # raises if this is a film whose name was damaged
        else:
            yield info.filename, _Member(info.file_size, partial(archive.open, info))


def _is_tar_header(block: bytes) -> bool:
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(block, "latin-1", "strict"))
    return False


class _TarHeaders(Clamped):
    """A tar file while it is listed. tarfile believes any length, and takes quadratic time over a false pax record."""

    room, _is_pax = _TAR_HEADERS, False

    def read(self, size: int = -1) -> bytes:
        self.room -= size
        if size < 0 or self.room < 0:
            raise Refused(_DAMAGED)
        block, start = super().read(size), 0
        while self._is_pax and block[start : start + 1].strip(b"\0"):
            record = _PAX_RECORD.match(block, start)
            if not record or record.end() >= (start := start + int(record[1])) or block[start - 1 : start] != b"\n":
                raise Refused(_DAMAGED)
        if self._is_pax and _LONG_NUMBER.search(block):
            raise Refused(_DAMAGED)
        self._is_pax = block[156:157] in _PAX_KINDS and _is_tar_header(block)
        return block


def _tar_members(file: BinaryIO) -> Iterator[tuple[str, _Member]]:
    headers = _TarHeaders(file)
    archive = tarfile.TarFile(fileobj=cast(BinaryIO, headers))
    for number, info in enumerate(archive):
        headers.room = _TAR_HEADERS
        if number >= 2 * MAX_MEMBERS:  # with a folder for each file
            raise Refused(_TOO_MANY)
        if info.issym() or info.islnk():
            raise Refused(f"holds a link, {info.name}, in place of a file. {_UNPACK}")
        # A negative length would lead back to an earlier header, for ever.
        if info.size < 0 or archive.offset < info.offset_data or len(archive.pax_headers) > _TAR_GLOBALS:
            raise Refused(_DAMAGED)
        if info.isfile():
            yield info.name, _Member(info.size, partial(archive.extractfile, info))
    archive.fileobj = file
    # tarfile takes a damaged or missing header for the end, and does not look past the first end.
    file.seek(archive.offset)
    rest = file.read(1 << 20)
    if not rest or any(rest):
        raise Refused(_DAMAGED)


class _Archive:
    """One open archive, which may unpack to `room` bytes. `fault` says why it has no members."""

    def __init__(self, source: Callable[[], BinaryIO], room: int, depth: int) -> None:
        self.members: dict[str, _Member] = {}
        self.room, self.depth = room, depth
        self.fault, self.copied, self.files = "", 0, ExitStack()
        try:
            with _explained():
                file = self.files.enter_context(source())
                file = self._copied(file) if depth > 1 else file
                if decompress := _decompressor(_start(file)):
                    file = self._copied(decompress(file))
                self._list(file)
        except Refused as why:
            self.files.close()
            self.members, self.fault = {}, str(why)

    def _copied(self, stream: BinaryIO) -> BinaryIO:
        """Seeking back in a compressed stream starts it again, so it is copied once, to a file without a name."""
        file: Any = self.files.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))  # noqa: SIM115
        try:
            _copy(stream, file, self.room, _TOO_LARGE)
        finally:
            self.copied += file.tell()
        file.seek(0)
        return file

    def _list(self, file: BinaryIO) -> None:
        start = _start(file)
        is_zip = start.startswith(b"PK") and start[257:] != b"ustar"
        for given, member in _zip_members(file) if is_zip else _tar_members(file):
            # Without `..`, since previews and heatmaps are written under these names.
            parts = [part for part in re.split(r"[/\\]", given) if part not in ("", ".", "..")]
            if not parts or any(folder.startswith(".") for folder in parts[:-1]):
                continue
            name = "/".join(parts)
            if len(self.members) >= MAX_MEMBERS or len(name) > MAX_NAME:
                raise Refused(_TOO_MANY)
            if "\0" in name:
                raise Refused(_DAMAGED)
            if name in self.members:
                raise Refused(f"holds two files called {name}. Export it again, with a folder for each study.")
            self.members[name] = member
        for name in self.members:
            if inner := next((start for start in _archives_above(name, "/") if start in self.members), None):
                raise Refused(f"holds both a file and a folder called {inner}. {_UNPACK}")


_open: dict[tuple[int, Path, str], _Archive] = {}  # the one used last comes last
_lock = threading.RLock()
_keepers = 0


def close_archives() -> None:
    with _lock:
        while _open:
            _open.popitem()[1].files.close()


@contextmanager
def kept_open() -> Iterator[None]:
    """Archives stay unpacked until the outermost of these ends."""
    global _keepers
    with _lock:
        _keepers += 1
    try:
        yield
    finally:
        with _lock:
            _keepers -= 1
            if not _keepers:
                close_archives()


def _holder(path: Path) -> Path | None:
    """The innermost archive that a path leads through. A real folder may have an archive's name."""
    if not _ARCHIVE.search(os.path.dirname(path)) or os.path.isdir(path.parent):
        return None
    holder, archive = "", None
    for start in _archives_above(str(path), os.sep):
        if start[len(holder) + 1 :].replace(os.sep, "/") in archive.members if archive else os.path.isfile(start):
            holder, archive = start, _archive(Path(start))
            if archive.depth > MAX_NESTING:
                break
    return Path(holder) if holder else None


def stamp(path: str | Path) -> str:
    """Changes whenever the file does, or the archive that holds it."""
    try:
        status = os.stat(path)
    except OSError:
        return next(map(stamp, filter(os.path.isfile, _archives_above(os.fspath(path), os.sep))), "")
    # The change time catches a file replaced by one of the same size and date.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _member(path: Path, holder: Path) -> _Member:
    archive = _archive(holder)
    if member := archive.members.get(path.relative_to(holder).as_posix()):
        return member
    raise Refused(archive.fault) if archive.fault else FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def _archive(path: Path) -> _Archive:
    key = os.getpid(), path, stamp(path)  # a forked process must not share a file's position
    if key in _open:
        archive = _open.pop(key)
    elif holder := _holder(path):
        outer = _archive(holder)
        archive = _Archive(_member(path, holder).open, outer.room, outer.depth + 1)
    elif not stat.S_ISREG(path.stat().st_mode):
        raise Refused(_DAMAGED)
    else:
        archive = _Archive(lambda: path.open("rb"), MAX_RATIO * path.stat().st_size + SPARE_BYTES, 1)
    _open[key] = archive
    while len(_open) > _MOST_OPEN or sum(each.copied for each in [*_open.values()][:-MAX_NESTING]) > _MOST_COPIED:
        _open.pop(next(iter(_open))).files.close()
    return archive


def list_archive(path: Path) -> list[str]:
    """Its files in order, with those of the archives in it. One of those that cannot be read is listed itself."""
    names: list[str] = []
    with _lock:
        outermost = _archive(path)
        room = outermost.room

        def walk(archive: _Archive, prefix: str) -> None:
            nonlocal room
            room -= max(archive.copied, sum(member.size for member in archive.members.values()))
            if room < 0:
                raise Refused(_TOO_LARGE)
            if archive.depth > MAX_NESTING:
                raise Refused(f"has archives within archives, over the limit of {MAX_NESTING} deep. {_UNPACK}")
            for name in sorted(archive.members):
                inner = _archive(path / prefix / name) if is_archive(name) else None
                if inner and not inner.fault:
                    walk(inner, f"{prefix}{name}/")
                else:
                    names.append(prefix + name)
                    # Finding the fault was work too.
                    if inner and (room := room - inner.copied) < 0:
                        raise Refused(_TOO_LARGE)
                if len(names) > MAX_MEMBERS:
                    raise Refused(_TOO_MANY)

        if outermost.fault:
            raise Refused(outermost.fault)
        walk(outermost, "")
    return names


def has_same_bytes(member_path: Path, file: Path) -> bool:
    """Whether a file is a member unpacked: of the same size, and the same throughout or, in DICOM, at the start."""
    with _lock, suppress(OSError, Refused), _explained():
        if (holder := _holder(member_path)) and (member := _member(member_path, holder)).size == file.stat().st_size:
            with member.open() as packed, file.open("rb") as unpacked:
                while (block := packed.read(1 << 16)) == unpacked.read(1 << 16):
                    if not block or block[128:132] == b"DICM":  # its UIDs tell it from any other
                        return True
    return False


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """A file or a member of an archive, decompressed if it is compressed."""
    with ExitStack() as files:
        if is_archive(path.name):
            list_archive(path)
            raise Refused("is an archive. Give the folder that holds it.")
        if _UNSUPPORTED.search(path.name):
            raise Refused(f"is a kind of archive that cannot be read ({path.suffix}). {_UNPACK} Or make it a zip file.")
        with _lock, _explained():
            if holder := _holder(path):
                file = _in_memory(files.enter_context(_member(path, holder).open()))
        if not holder:
            if not stat.S_ISREG(path.stat().st_mode):
                raise Skipped(STRAY)
            file = files.enter_context(path.open("rb"))
        if decompress := _decompressor(_start(file)):
            with _explained():
                file = _in_memory(decompress(file))
        yield file


def looks_packed(start: bytes) -> bool:
    return bool(_SIGNATURE.match(start) or _decompressor(start))
