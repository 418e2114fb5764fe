"""Files whose tags are wrong, malformed or unusual give the picture all the same."""

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from cxrfed.client.images.decode import read_film
from tests.dicoms import item, table, write_dicom
from tests.support import SHARED, film, needs_shared

_DRAWN = film(0, 1)[:, 4:124].astype(float)
PICTURE = np.rint((_DRAWN - _DRAWN.min()) / np.ptp(_DRAWN) * 255).astype(np.uint8)
DEEP = np.rint(PICTURE * (4095 / 255)).astype("u2")
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}


def difference(path, expected=PICTURE):
    """In grey levels."""
    grey = read_film(path)[1]
    assert isinstance(grey, Image.Image), f"{path.name} {grey}"
    return np.abs(np.asarray(grey, float) - expected).mean()


@needs_shared
@pytest.mark.parametrize(
    "case",
    [
        *("burnt-in-marker-16bit", "high-bit-15", "htj2k", "mono2-shape-inverse", "voi-lut-narrower"),
        *("voi-lut-no-data", "window-8bit-on-12bit", "window-decimal-comma", "window-outside-pixels"),
    ],
)
def test_a_field_case_gives_its_picture(case):
    folder = SHARED / "field-cases" / case
    assert difference(next(folder.glob("site/film.*")), np.asarray(Image.open(folder / "expected.png"))) < 2


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": 127, "WindowWidth": 255},
        {"WindowCenter": 512, "WindowWidth": 1024},
        {"WindowCenter": 32768, "WindowWidth": 65536},
        {"WindowCenter": 8192, "WindowWidth": 16384},
        {"WindowCenter": 2048, "WindowWidth": 65536},
        {"WindowCenter": 9000, "WindowWidth": 500},
        {"WindowCenter": 2000, "WindowWidth": 1},
        {"WindowCenter": 100, "WindowWidth": 100, "VOILUTFunction": "SIGMOID"},
        {**WINDOW, "RescaleIntercept": -4000, "RescaleSlope": 1},
        {**WINDOW, "RescaleIntercept": 0, "RescaleSlope": 0.01},
        {"VOILUTSequence": [table([4096, 0, 16], range(4096))]},
        {"VOILUTSequence": [table([256, 0, 8], range(256))]},
        {"VOILUTSequence": [table([4096, 8000, 12], range(4096))]},
        {"VOILUTSequence": [table([4096, 0, 12], [0] * 4096)], **WINDOW},
        {"VOILUTSequence": [item(LUTExplanation="NORMAL")]},
        {"VOILUTSequence": [], "ModalityLUTSequence": [item()], "ViewCodeSequence": [item()]},
        {"ModalityLUTSequence": [table([256, 0, 16], range(256))]},
        {"WindowCenter": b"NaN ", "WindowWidth": b"NaN ", "RescaleSlope": b"inf "},
        {"WindowCenter": 2048},
        {"NumberOfFrames": b"one ", "PixelPaddingRangeLimit": b"\1\2\3"},
        {"ShutterShape": "RECTANGULAR", "ShutterLeftVerticalEdge": 30},
        {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [0, 0], "RadiusOfCircularShutter": 0},
    ],
    ids=lambda tags: "-".join(tags),
)
def test_tags_that_do_not_fit_the_pixels_give_way(tmp_path, tags, inverted):
    photometric = "MONOCHROME1" if inverted else "MONOCHROME2"
    path = write_dicom(tmp_path / "a", 4095 - DEEP if inverted else DEEP, PhotometricInterpretation=photometric, **tags)
    assert difference(path) < 1


@pytest.mark.parametrize(("centre", "width"), [(2048, 2600), (1500, 3000), (2048, 8192), (3000, 6000)])
def test_a_window_that_shows_the_film_is_kept(tmp_path, centre, width):
    """Also where a small child leaves most of the plate black."""
    for pixels in (DEEP, np.pad(DEEP, 120)):
        expected = ((pixels - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1) * 255
        assert difference(write_dicom(tmp_path / "a", pixels, WindowCenter=centre, WindowWidth=width), expected) < 0.5


def test_a_decimal_comma_is_read_as_a_point(tmp_path):
    written = write_dicom(tmp_path / "a", DEEP, WindowCenter=b"1999,5", WindowWidth=b"3000,0\\80 ")
    meant = write_dicom(tmp_path / "b", DEEP, WindowCenter=1999.5, WindowWidth=3000)
    assert difference(written, np.asarray(read_film(meant)[1])) == 0


@given(
    st.dictionaries(
        st.sampled_from(
            [
                *("WindowCenter", "WindowWidth", "RescaleSlope", "RescaleIntercept", "VOILUTFunction", "PatientAge"),
                *("PatientBirthDate", "StudyDate", "PatientOrientation", "PresentationLUTShape", "ShutterShape"),
                *("NumberOfFrames", "PixelPaddingRangeLimit", "SeriesInstanceUID", "SpecificCharacterSet"),
            ]
        ),
        st.sampled_from([b"", b"NaN ", b"-inf", b"0 ", b"1,0 ", b"\\ ", b"?", b"\xff\xfe\xfd", b"1e999 ", b"-1e-99"]),
        max_size=4,
    )
)
def test_no_malformed_optional_tag_loses_the_film(tmp_path_factory, tags):
    assert difference(write_dicom(tmp_path_factory.getbasetemp() / "malformed", DEEP, **tags)) < 1


@pytest.mark.parametrize("marked", [np.s_[2:4, 2:6], np.s_[:12]])
def test_a_bright_mark_does_not_set_the_range(tmp_path, marked):
    pixels, expected = DEEP.copy(), PICTURE.copy()
    pixels[marked], expected[marked] = 65535, 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    write_dicom(tmp_path / "a", DEEP, PixelData=pixels.tobytes(), BitsStored=16, HighBit=15)
    assert max(difference(path, expected) for path in tmp_path.iterdir()) < 5


def test_a_picture_saved_nearly_black_is_stretched(tmp_path):
    Image.fromarray(PICTURE // 16).save(tmp_path / "a.png")
    assert difference(tmp_path / "a.png") < 6


@pytest.mark.parametrize(
    ("cells", "tags"),
    [
        (DEEP << 4, {"HighBit": 15, **WINDOW}),
        (DEEP << 2, {"HighBit": 13, **WINDOW}),
        (DEEP, {"HighBit": 15, **WINDOW}),
        ((DEEP.astype("i2") - 2048) << 4, {"HighBit": 15, "PixelRepresentation": 1}),
        (DEEP << 4, {}),
        (DEEP | (np.indices(DEEP.shape)[0] < 30).astype("u2") << 15, {}),
    ],
    ids=["high", "between", "only said to be high", "signed", "more bits than said", "overlay"],
)
def test_the_stored_bits_are_found(tmp_path, cells, tags):
    assert difference(write_dicom(tmp_path / "a", DEEP, PixelData=cells.tobytes(), **tags)) < 1


_JP2 = imagecodecs.jpeg2k_encode(DEEP, codecformat="jp2", reversible=True, bitspersample=12)
_LOSSLESS = imagecodecs.jpeg8_encode(DEEP, lossless=True, predictor=1, bitspersample=12)
STREAMS = {
    "HTJ2K": (uid.HTJ2KLossless, imagecodecs.htj2k_encode(DEEP, reversible=True)),
    "HTJ2K in colour": (uid.HTJ2K, imagecodecs.htj2k_encode(np.dstack([PICTURE] * 3), reversible=True)),
    "JP2": (uid.JPEG2000Lossless, _JP2),
    "JP2 with a box of no length": (uid.JPEG2000Lossless, _JP2[:12] + bytes(4) + _JP2[16:]),
    "JPEG 2000 without its end": (uid.JPEG2000Lossless, _JP2[:-2]),
    "lossless": (uid.JPEGLosslessSV1, _LOSSLESS),
    "lossless with fill bytes": (uid.JPEGLosslessSV1, _LOSSLESS[:2] + b"\xff" * 5 + _LOSSLESS[2:]),
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode(DEEP)),
    "baseline": (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(PICTURE, level=99)),
}


@pytest.mark.parametrize("padding", [b"", bytes(500), b"\xff" * 500], ids=["bare", "zeros", "ones"])
@pytest.mark.parametrize("kind", STREAMS)
def test_wrapped_and_padded_streams(tmp_path, kind, padding):
    (syntax, stream), pixels, tags = STREAMS[kind], PICTURE if kind == "baseline" else DEEP, {}
    if "colour" in kind:
        pixels, tags = PICTURE, {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_RCT"}
    stream += b"" if "without" in kind else padding
    assert difference(write_dicom(tmp_path / "a", pixels, syntax, stream, **tags)) < 1


@pytest.mark.parametrize("kind", ["HTJ2K", "JP2", "lossless", "JPEG-LS", "baseline"])
def test_a_stream_that_was_cut_and_then_padded_is_refused(tmp_path, kind):
    (syntax, stream), pixels = STREAMS[kind], PICTURE if kind == "baseline" else DEEP
    path = write_dicom(tmp_path / "a", pixels, syntax, stream[: len(stream) // 2] + bytes(20))
    assert "cut short" in str(read_film(path)[1])


_ROW, _COLUMN = np.indices(PICTURE.shape) + 1
_EDGES = {"LeftVertical": 5, "RightVertical": 110, "UpperHorizontal": 9, "LowerHorizontal": 120}
_RECTANGLE = (_COLUMN >= 5) & (_COLUMN <= 110) & (_ROW >= 9) & (_ROW <= 120)
_CIRCLE = (_ROW - 66) ** 2 + (_COLUMN - 58) ** 2 <= 60**2


@pytest.mark.parametrize(
    ("shape", "shown"),
    [
        ("RECTANGULAR", _RECTANGLE),
        ("POLYGONAL", _RECTANGLE),
        ("CIRCULAR", _CIRCLE),
        (["RECTANGULAR", "CIRCULAR"], _RECTANGLE & _CIRCLE),
    ],
)
def test_what_a_shutter_hides_is_black(tmp_path, shape, shown):
    tags = {f"Shutter{edge}Edge": place for edge, place in _EDGES.items()}
    tags |= {"CenterOfCircularShutter": [66, 58], "RadiusOfCircularShutter": 60}
    tags["VerticesOfThePolygonalShutter"] = [9, 5, 9, 110, 120, 110, 120, 5]
    path = write_dicom(tmp_path / "a", np.where(shown, DEEP, 4095).astype("u2"), ShutterShape=shape, **tags, **WINDOW)
    assert difference(path, PICTURE * shown) < 0.1


@pytest.mark.parametrize("orientation", ["LF", "RF", "LH", "RH", "FL", "FR", "HL", "HR"])
def test_a_film_is_hung_by_its_patient_orientation(tmp_path, orientation):
    stored = DEEP[:: -1 if "H" in orientation else 1, :: -1 if "R" in orientation else 1]
    stored = stored.T if orientation[0] in "FH" else stored
    assert difference(write_dicom(tmp_path / "a", stored.copy(), PatientOrientation=list(orientation))) < 1


def test_an_orientation_that_would_lay_an_upright_film_on_its_side_is_ignored(tmp_path):
    assert difference(write_dicom(tmp_path / "a", DEEP, PatientOrientation=["F", "R"])) < 1


@pytest.mark.parametrize("pixels", [DEEP, 4095 - DEEP], ids=["bone high", "bone low"])
@pytest.mark.parametrize(("photometric", "shape"), [("MONOCHROME2", "INVERSE"), ("MONOCHROME1", "IDENTITY")])
def test_the_picture_settles_contradictory_inversion_tags(tmp_path, pixels, photometric, shape):
    path = write_dicom(tmp_path / "a", pixels, PhotometricInterpretation=photometric, PresentationLUTShape=shape)
    assert difference(path) < 1
