import csv
import re
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from cxrfed.client.images.decode import read_film
from cxrfed.client.images.film import OPTED_OUT, Refused, Skipped
from cxrfed.client.patients.store import drop_caches
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError
from tests.client.exports import hospital_of, read
from tests.dicoms import table, write_dicom
from tests.support import ROOT, SHARED, film, needs_shared

PICTURE = np.clip((film(0)[:, :110].astype(int) - 30) * 2, 0, 255).astype(np.uint8)
SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless),
    *(uid.DeflatedExplicitVRLittleEndian, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless),
]


def difference(path, expected=PICTURE):
    grey = read_film(path)[1]
    assert isinstance(grey, Image.Image), f"{path.name} {grey}"
    return np.abs(np.asarray(grey) / 255 - expected / 255).mean()


@needs_shared
def test_the_hospital_files_come_out_as_expected():
    folder = SHARED / "hospital-files"
    reference = np.asarray(Image.open(folder / "reference.png"))
    for row in csv.DictReader((folder / "expected.csv").open(encoding="utf-8")):
        if row["expect"] == "same":
            assert difference(folder / row["file"], reference) <= 0.02, row
        else:
            assert isinstance(
                read_film(folder / row["file"])[1], {"skip": Skipped, "refuse": Refused}[row["expect"]]
            ), row


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
@given(
    inverted=st.booleans(),
    signed=st.booleans(),
    rescaled=st.booleans(),
    padded=st.booleans(),
    voi=st.sampled_from(["none", "window", "exact", "table"]),
)
def test_dicom_features_in_combination(tmp_path_factory, syntax, inverted, signed, rescaled, padded, voi):
    low, (slope, intercept) = -900 if signed else 300, (2, 2000) if rescaled else (1, 0)
    stored = (255 - PICTURE if inverted else PICTURE).astype(int) * 4 + low
    expected, start, span = PICTURE.copy(), low * slope + intercept, 1020 * slope
    tags = {"RescaleSlope": slope, "RescaleIntercept": intercept} if rescaled else {}
    if padded:
        stored[:4], expected[:4], tags["PixelPaddingValue"] = 2000, 0, 2000
    if voi in ("window", "exact"):
        tags |= {"WindowCenter": [start + span / 2, 5], "WindowWidth": [span, 9]}
        tags["VOILUTFunction"] = "LINEAR_EXACT" if voi == "exact" else "LINEAR"
    elif voi == "table":
        table = pydicom.Dataset()
        table.add_new("LUTDescriptor", "SS" if signed else "US", [span + 1, start, 12])
        table.add_new("LUTData", "US", np.linspace(0, 4095, span + 1).astype(int).tolist())
        tags["VOILUTSequence"] = [table]
    tags["PhotometricInterpretation"] = "MONOCHROME1" if inverted else "MONOCHROME2"
    path = tmp_path_factory.getbasetemp() / "IM0001"
    assert difference(write_dicom(path, stored.astype("i2" if signed else "u2"), syntax, **tags), expected) < 0.005


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"PhotometricInterpretation": "MONOCHROME1", "RescaleSlope": -0.5, "RescaleIntercept": 7},
        {"WindowCenter": 600, "WindowWidth": 2500, "VOILUTFunction": "SIGMOID"},
        {"ModalityLUTSequence": [table([2048, 0, 16], np.arange(2048) ** 1.2)]},
    ],
)
def test_a_large_film_gets_the_very_grey_levels_of_a_small_one(tmp_path, signed, tags):
    """Only a large one goes through a table of all its possible values."""
    small = (PICTURE.astype(int) * 7 - 300 * signed).astype("i2" if signed else "u2")
    greys = [
        np.asarray(read_film(write_dicom(tmp_path / f"{zoom}.dcm", small.repeat(zoom, 0).repeat(zoom, 1), **tags))[1])
        for zoom in (1, 3)
    ]
    assert np.ptp(greys[0]) > 100 and np.array_equal(greys[0], greys[1][::3, ::3])


def test_twelve_bit_lossy_jpeg(tmp_path):
    assert difference(write_dicom(tmp_path / "a", PICTURE.astype("u2") * 16, uid.JPEGExtended12Bit)) < 0.01


@pytest.mark.parametrize("syntax", [*SYNTAXES, uid.JPEGExtended12Bit], ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_dicom_file_cut_short_is_refused(tmp_path, syntax, share):
    path = write_dicom(tmp_path / "a.dcm", PICTURE.astype("u2") * 16, syntax)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    assert isinstance(read_film(path)[1], Refused)


def test_deep_pictures_in_colour_inverted_and_on_their_side(tmp_path):
    deep = PICTURE.astype("u2") * 16
    (tmp_path / "colour.png").write_bytes(imagecodecs.png_encode(np.dstack([deep] * 3)))
    (tmp_path / "white.tif").write_bytes(imagecodecs.tiff_encode(4095 - deep, photometric="miniswhite"))
    turned = Image.Exif()
    turned[0x112] = 6
    for name, pixels in {
        "turned.png": deep,
        "turned.tif": deep,
        "turned8.tif": PICTURE,
        "turned8.png": PICTURE,
    }.items():
        Image.fromarray(np.rot90(pixels)).save(tmp_path / name, exif=turned)
    assert {path.name: difference(path) < 0.005 for path in tmp_path.iterdir()} == dict.fromkeys(
        [path.name for path in tmp_path.iterdir()], True
    )


def test_a_huge_picture_is_refused_from_its_header(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    write_dicom(tmp_path / "a.dcm", PICTURE, Rows=60_000, Columns=60_000)
    assert all("64,000,000" in str(read_film(path)[1]) for path in tmp_path.iterdir())


@given(st.sampled_from(SYNTAXES), st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=5))
def test_damage_never_raises(tmp_path_factory, syntax, damage):
    path = write_dicom(tmp_path_factory.getbasetemp() / "damaged.dcm", PICTURE.astype("u2") * 16, syntax)
    content = bytearray(path.read_bytes())
    for place, value in damage:
        content[place] = value
    path.write_bytes(content)
    outcome = read_film(path)[1]
    assert isinstance(outcome, Image.Image | Skipped) or re.search(r"\. Export it \w+\.$", str(outcome))


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_a_stream_larger_than_its_header_says_is_not_decoded(tmp_path, syntax):
    encode = {uid.JPEGBaseline8Bit: imagecodecs.jpeg8_encode, uid.JPEGLSLossless: imagecodecs.jpegls_encode}
    stream = encode.get(syntax, imagecodecs.jpeg2k_encode)(np.zeros((500, 500), np.uint8))
    assert "another size" in str(read_film(write_dicom(tmp_path / "a", PICTURE, syntax, stream))[1])


def test_importing_and_reading_leave_the_process_as_it_was(tmp_path):
    path = write_dicom(tmp_path / "a", PICTURE.astype("u2") * 16, uid.JPEGLSLossless, StudyInstanceUID=b"Jane Doe")
    script = """
import logging, sys, warnings, pathlib, imagecodecs, scipy.fft, PIL.Image, pydicom.pixels
logging.basicConfig()
def state():
    logger = logging.getLogger("pydicom")
    plugins = pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless).available_plugins
    return PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters), logger.disabled, logger.level, plugins
before = state()
import cxrfed.client.images.examination
assert state() == before
assert isinstance(cxrfed.client.images.examination.read_film(pathlib.Path(sys.argv[1]))[1], PIL.Image.Image)
assert state() == before and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")


def test_nothing_is_decoded_or_kept_of_a_withheld_file(folder):
    for name in "ab":
        write_dicom(folder / name, PICTURE, PatientID=name)
    write_dicom(folder / "c", PICTURE, PatientID="c", Rows=1000)  # refused, if it were decoded
    earlier = read(folder)
    (folder / "out.csv").write_text("MRN\na\nc\n")
    entries = read(folder, settings="opt_out: out.csv").entries
    found = [(entry.header.patient, entry.skipped, bool(entry.digest)) for entry in entries]
    assert found == [("a", OPTED_OUT, False), ("b", "", True), ("c", OPTED_OUT, False)]
    with pytest.raises(InputError):
        earlier.cache.pixels(earlier.entries[0].id)


def test_a_cache_that_is_erased_while_open_is_made_again(folder):
    write_dicom(folder / "a", PICTURE)
    hospital = hospital_of(folder)
    cache = hospital.store.cache(Preprocessing(32))
    drop_caches(hospital.state)
    (entry,) = cache.refresh(folder, {"a": "a stamp"})
    assert cache.pixels(entry.id).shape == (32, 32) and hospital.store.cache_file.exists()
