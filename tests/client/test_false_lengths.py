"""Archives and pictures that lie about themselves are dealt with quickly, and in little memory."""

import gzip
import io
import lzma
import re
import resource
import signal
import struct
import tarfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from cxrfed.client.images import archives
from cxrfed.client.images.decode import read_film
from cxrfed.client.images.file_tree import list_files
from cxrfed.client.images.film import Refused, Skipped
from tests.client.test_archives import PACKERS, put, tarred, zipped
from tests.dicoms import item, write_dicom

PICTURE = np.arange(1024, dtype="u2").reshape(32, 32)
SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian),
    *(uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless),
]
LENGTHS = [b"\xff\xff\xff\xff", b"\xf0\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\0\0\0\x70", b"\xff" * 8]
FUZZ = settings(max_examples=200)


class TooSlow(BaseException):
    pass


@contextmanager
def capped(seconds=5, memory=800_000_000):
    def stop(*_):
        raise TooSlow

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, stop)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + memory, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def outcomes(folder, name, content):
    put(folder, {name: content})
    with capped():
        found = {
            each: read_film(folder / each)[1] for each in list_files(folder).names if archives.stamp(folder / each)
        }
    archives.close_archives()
    (folder / name).unlink()
    return found


def is_explained(found):
    return all(
        isinstance(each, Image.Image | Skipped) or re.search(r"\. [A-Z].*\.$", str(each)) for each in found.values()
    )


def header(kind, size, name="a.png"):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


def block(kind, content):
    return header(kind, len(content)) + content + bytes(-len(content) % 512)


def record(key, value):
    text = f" {key}={value}\n".encode()
    return b"%05d" % (len(text) + 5) + text


def greedy_xz():
    content = bytearray(lzma.compress(tarred({"a.png": b"1"})))
    content[16] = 40  # a dictionary of 4 GB
    content[20:24] = struct.pack("<I", zlib.crc32(content[12:20]))
    return bytes(content)


ONE = tarred({"a.png": b"1"})


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("folders", ["a.zip/" * 30, "a.tgz/" * 160, "a/" * 490])
def test_folders_named_like_archives_are_only_folders(tmp_path, pack, folders):
    Image.fromarray(PICTURE).save(picture := io.BytesIO(), "PNG")
    found = outcomes(tmp_path, "x.zip", pack({f"{folders}1.png": picture.getvalue()}))
    assert isinstance(found[f"x.zip/{folders}1.png"], Image.Image)


LIES = {
    "long name": lambda: header(b"L", 8_000_000_000) + ONE,
    "long link": lambda: header(b"K", 2**62) + ONE,
    "pax length": lambda: header(b"x", 8_000_000_000) + ONE,
    "file length": lambda: header(b"0", 2**80) + ONE,
    "sparse file that leads back": lambda: ONE[:1024] + header(b"S", -512, ".a/b") + ONE,
    "endless number": lambda: block(b"x", record("a", "1" * 90_000)) + ONE,
    "overlapping records": lambda: block(b"x", b"2 " * 90_000 + b"=") + ONE,
    "shared fields": lambda: block(b"g", b"".join(record(n, "") for n in range(10_000))) + ONE,
    "NUL in a name": lambda: block(b"x", record("path", "a\0/b.png")) + ONE,
    "file and folder": lambda: tarred({"b.zip": zipped({"1.png": b"1"}), "b.zip/1.png": b"2"}),
    "many that are too large": lambda: tarred(dict.fromkeys(map("{}.tgz".format, range(100)), _bomb())),
}


def _bomb():
    return gzip.compress(bytes(20_000_000))[:-9]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
@pytest.mark.parametrize("lie", LIES)
def test_a_tar_file_that_lies_is_refused(tmp_path, lie, name):
    found = outcomes(tmp_path, name, LIES[lie]() if name == "a.tar" else gzip.compress(LIES[lie](), 1))
    assert list(found) == [name] and isinstance(found[name], Refused) and is_explained(found)


def test_an_xz_file_that_asks_for_gigabytes_is_refused(tmp_path):
    assert "more memory" in str(outcomes(tmp_path, "a.txz", greedy_xz())["a.txz"])


def test_what_real_tar_programs_write_is_read(tmp_path):
    name = f"{'é' * 200}/{'1' * 255}"
    sparse = record("GNU.sparse.size", 2000) + record("GNU.sparse.map", "1000,1")
    notes = block(b"g", record("comment", "abc")) + block(b"x", record("SCHILY.xattr.a", "=\n" * 30_000))
    content = notes + tarred({name: b"1"})[:2560] + block(b"x", sparse) + ONE
    assert list(outcomes(tmp_path, "a.tar", content)) == ["a.tar/a.png", f"a.tar/{name}"]


def overwritten(content, changes):
    content = bytearray(content)
    for place, value in changes:
        start = place % len(content)
        content[start : start + len(value)] = value
    return bytes(content)


def changes(low, high):
    values = st.sampled_from(LENGTHS) | st.binary(min_size=1, max_size=2)
    return st.lists(st.tuples(st.integers(low, high), values), min_size=1, max_size=3)


NAMES = st.lists(st.sampled_from(["a.zip", "b.tar", "c.gz", "..", ".", "", "\\", "1.png", "\0", "é"]), max_size=40)
NUMBERS = st.sampled_from([0, 1, 511, 512, 513, -1, -512, -1024, 2**31, 2**33, 2**63, 2**80])
FIELDS = [
    "size",
    "path",
    "hdrcharset",
    *(f"GNU.sparse.{each}" for each in ("map", "size", "realsize", "major", "minor")),
]
RECORDS = st.builds(record, st.sampled_from(FIELDS), NUMBERS | st.lists(NUMBERS.map(str), max_size=4).map(",".join))
BLOCKS = (
    st.builds(header, st.sampled_from([bytes([kind]) for kind in b"0125LKSxgX7V"]), NUMBERS, NAMES.map("/".join))
    | st.builds(block, st.sampled_from([b"x", b"g", b"L", b"0"]), st.lists(RECORDS, max_size=4).map(b"".join))
    | st.just(ONE[:1024])
)


@FUZZ
@given(st.lists(BLOCKS, max_size=6))
def test_any_run_of_tar_headers(tmp_path_factory, blocks):
    assert is_explained(outcomes(tmp_path_factory.getbasetemp() / "fuzz", "a.tar", b"".join(blocks) + ONE))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@FUZZ
@given(st.sampled_from(list(PACKERS)), st.lists(NAMES.map("/".join), max_size=3), changes(-200, 200) | st.just([]))
def test_any_names_and_lengths_in_an_archive(tmp_path_factory, kind, names, changes):
    members = dict.fromkeys([*filter(lambda name: name[:1].strip("\0"), names), "z"], zipped({"1.png": b"1"}))
    content = overwritten(PACKERS[kind](members), changes)
    assert is_explained(outcomes(tmp_path_factory.getbasetemp() / "fuzz", kind, content))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    file, tags = tmp_path_factory.mktemp("pictures") / "a", {"ViewCodeSequence": [item(CodeMeaning="PA")]}
    found = [write_dicom(file, PICTURE, syntax, SOPInstanceUID="1.2", **tags).read_bytes() for syntax in SYNTAXES]
    for kind in ("PNG", "TIFF"):
        Image.fromarray(PICTURE).save(file, kind)
        found.append(file.read_bytes())
    return found


@pytest.mark.parametrize("kind", [0, 1])
def test_no_length_in_a_dicom_header_is_believed(tmp_path, pictures, kind):
    for place in range(132, len(pictures[kind]) - PICTURE.nbytes, 2):
        assert is_explained(outcomes(tmp_path, "a.dcm", overwritten(pictures[kind], [(place, LENGTHS[1])])))


def test_a_small_stream_does_not_unpack_to_gigabytes(tmp_path):
    tags = {"Rows": 8000, "Columns": 8000, "BitsAllocated": 64, "SamplesPerPixel": 3}
    content = write_dicom(tmp_path / "a.dcm", PICTURE, uid.RLELossless, **tags).read_bytes()
    assert "over the limit" in str(outcomes(tmp_path, "a.dcm", content)["a.dcm"])


@FUZZ
@given(st.integers(0, len(SYNTAXES) + 1), changes(4, 700))
def test_any_lengths_in_a_picture(tmp_path_factory, pictures, kind, changes):
    content = overwritten(pictures[kind], changes)
    assert is_explained(outcomes(tmp_path_factory.getbasetemp() / "fuzz", "a.dcm", content))
