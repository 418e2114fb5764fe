"""Images that are not the radiograph."""

import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

import cxrfed
from cxrfed.client.images.derived import DERIVED, REJECTED
from cxrfed.client.images.film import PAINTED
from tests.archives import note as note_on
from tests.dicoms import check, item, write_dicom
from tests.support import SHARED, film, needs_shared

ORIGINAL = {"ImageType": ["ORIGINAL", "PRIMARY"]}
PROCESSED = {"ImageType": ["DERIVED", "PRIMARY"]}
LATER = {"ImageType": ["DERIVED", "SECONDARY"]}
CAPTURE = LATER | {"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"}
OF_FIRST = {"SourceImageSequence": [item(ReferencedSOPInstanceUID="2.25.0")]}
RAW = ORIGINAL | {"PresentationIntentType": "FOR PROCESSING"}


def study(tmp_path, *images):
    for number, tags in enumerate(images):
        own = {"PatientID": "1", "StudyInstanceUID": "2.25.99", "SOPInstanceUID": f"2.25.{number}"}
        write_dicom(tmp_path / f"site/normal/{number}", film(number), **own | tags)
    # So that the site is never empty.
    write_dicom(tmp_path / "site/normal/other", film(9), PatientID="2")
    return tmp_path / "site"


def left_out(site):
    return {each["file"].removeprefix("normal/"): each["why"] for each in check(site)["skipped"]}


@pytest.mark.parametrize(
    "images",
    [
        (ORIGINAL, CAPTURE),
        (ORIGINAL, LATER),
        (PROCESSED, PROCESSED | OF_FIRST),
        (ORIGINAL, CAPTURE | OF_FIRST | {"StudyInstanceUID": "2.25.98"}),
        (CAPTURE | {"ConversionType": "DF"}, CAPTURE),
        (CAPTURE, CAPTURE | OF_FIRST),
    ],
)
def test_an_image_made_from_the_radiograph_is_left_out_until_it_is_all_there_is(tmp_path, images):
    site = study(tmp_path, *images)
    assert left_out(site) == {"1": DERIVED}
    (site / "normal/0").unlink()
    assert left_out(site) == {}


@pytest.mark.parametrize(
    "tags",
    [
        PROCESSED | {"SeriesDescription": "Chest PA Soft-Tissue"},
        ORIGINAL | {"SeriesDescription": "PA BoneSuppressed"},
        {"ImageType": ["DERIVED", "PRIMARY", "", "BONE"]},
        LATER | {"DerivationDescription": "Temporal subtraction"},
        PROCESSED | {"DerivationCodeSequence": [item(CodeValue="113062", CodingSchemeDesignator="DCM")]},
        CAPTURE | {"SeriesDescription": "AI_results"},
        CAPTURE | {"SeriesDescription": "Dose Report"},
    ],
)
def test_an_image_that_says_it_was_altered_is_left_out_even_alone(tmp_path, tags):
    assert left_out(study(tmp_path, tags))["0"].startswith("altered image")


@pytest.mark.parametrize(
    "images",
    [
        (ORIGINAL, PROCESSED),
        (CAPTURE, CAPTURE),
        (RAW, PROCESSED | OF_FIRST),
        (ORIGINAL | {"ViewPosition": "LL"}, CAPTURE),
        (ORIGINAL, CAPTURE | {"PatientID": "3", "StudyInstanceUID": "2.25.98"}),
        (ORIGINAL, ORIGINAL | {"SeriesDescription": "Chest PA dual-energy subtraction"}),
        (ORIGINAL, PROCESSED | {"SeriesDescription": "PA, no bone suppression"}),
        (ORIGINAL, PROCESSED | {"SourceImageSequence": [item(ReferencedSOPInstanceUID="2.25.1")]}),
    ],
)
def test_a_true_radiograph_stays_however_it_is_stored(tmp_path, images):
    assert "1" not in left_out(study(tmp_path, *images))


@pytest.mark.parametrize("title", ["113001", "113037", "113038", "113039", "113000", "113010"])
@pytest.mark.parametrize("listed_in", ["ContentSequence", "CurrentRequestedProcedureEvidenceSequence"])
def test_a_note_rejects_a_film_that_is_cached_already_and_its_capture(tmp_path, title, listed_in):
    site = study(tmp_path, ORIGINAL, ORIGINAL, CAPTURE | OF_FIRST)
    assert left_out(site) == {"2": DERIVED}
    named = item(ReferencedSOPSequence=[item(ReferencedSOPInstanceUID="2.25.0")])
    note = item(SOPClassUID=uid.KeyObjectSelectionDocumentStorage, SOPInstanceUID="2.25.7", Modality="KO")
    note.ConceptNameCodeSequence = [item(CodeValue=title, CodingSchemeDesignator="DCM")]
    setattr(note, listed_in, [named if listed_in == "ContentSequence" else item(ReferencedSeriesSequence=[named])])
    note.save_as(site / "note", implicit_vr=True, enforce_file_format=True)
    only_marks = title in ("113000", "113010")  # of interest, and a quality issue
    expected = {"2": DERIVED} if only_marks else {"0": REJECTED, "2": REJECTED}
    assert left_out(site) == expected | {"note": "DICOM file without a picture"}


def test_a_note_with_a_makers_own_code_rejects_nothing(tmp_path):
    site = study(tmp_path, ORIGINAL)
    note = note_on(pydicom.dcmread(site / "normal/0"), "113001")
    note.ConceptNameCodeSequence[0].CodingSchemeDesignator = "99LOCAL"
    note.save_as(site / "normal/note", enforce_file_format=True)
    assert left_out(site) == {"note": "DICOM file without a picture"}


def test_a_damaged_note_is_reported(tmp_path):
    site = study(tmp_path, ORIGINAL)
    note_on(pydicom.dcmread(site / "normal/0"), "113001").save_as(
        file := site / "normal/note", enforce_file_format=True
    )
    file.write_bytes(file.read_bytes().replace(b"\x55\x11UI", b"\x55\x11ZZ"))
    (problem,) = check(site, 2)["problems"]
    assert problem["file"] == "normal/note" and "damaged rejection note" in problem["why"]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ((ORIGINAL, PROCESSED | OF_FIRST), {}),
        ((ORIGINAL, LATER | OF_FIRST), {}),
        ((ORIGINAL, LATER), {}),
        ((ORIGINAL, ORIGINAL | OF_FIRST | {"StudyInstanceUID": "2.25.98", "PatientID": "3"}), {}),
        ((ORIGINAL, LATER | OF_FIRST, ORIGINAL), {"1": DERIVED}),
        ((ORIGINAL, CAPTURE | OF_FIRST), {"1": REJECTED}),
        ((RAW, PROCESSED | OF_FIRST), {"1": REJECTED}),
    ],
)
def test_the_replacement_of_a_rejected_film_stays(tmp_path, images, expected):
    site = study(tmp_path, *images)
    note_on(pydicom.dcmread(site / "normal/0"), "113037").save_as(site / "note", enforce_file_format=True)
    found = left_out(site)
    assert found.pop("0") and found.pop("note") and found == expected


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".dcm"])
def test_a_heatmap_is_left_out_by_its_colour_and_a_tinted_film_stays(tmp_path, suffix, tiny_run):
    rows, columns = np.mgrid[:128, :128]
    heat = 0.5 * np.exp(-((rows - 70) ** 2 + (columns - 40) ** 2) / 200)[..., None]
    pictures = {
        "heatmap": film(0)[..., None] * (1 - heat) + heat * [255, 0, 0],
        "grey": film(1)[..., None] * [1, 1, 1],
        "tinted": 255 * (film(2)[..., None] / 255) ** [1.4, 1, 0.7],
    }
    (tmp_path / "site/normal").mkdir(parents=True)
    for name, colours in pictures.items():
        path, colours = tmp_path / f"site/normal/{name}{suffix}", colours.astype(np.uint8)
        write_dicom(path, colours) if suffix == ".dcm" else Image.fromarray(colours).save(path)
    assert left_out(tmp_path / "site") == {f"heatmap{suffix}": PAINTED}
    rows = cxrfed.load_model(tiny_run / "model").predict(tmp_path / "site")
    assert [row.file.endswith(f"heatmap{suffix}") for row in rows] == [PAINTED in row.warning for row in rows]
    (tmp_path / "site/site.yaml").write_text(f"keep: [heatmap{suffix}]")
    assert left_out(tmp_path / "site") == {}


@needs_shared
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("ai-heatmap-capture", {"ST0/IM2.dcm", "ST1/IM2.dcm", "ST2/IM2.dcm"}),
        ("rejection-note", {"ST0/IM1.dcm", "ST0/KO1.dcm", "ST1/IM1.dcm", "ST1/KO1.dcm"}),
    ],
)
def test_the_field_cases(tmp_path, case, expected):
    site = shutil.copytree(SHARED / "field-cases-2" / case / "site", tmp_path / "site")
    assert (check(site)["usable"], set(left_out(site))) == (3, expected)
