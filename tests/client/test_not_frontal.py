"""Pictures that are no frontal chest films are known by their tags, or by their look."""

import csv

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from cxrfed.client.images import frontal, lungs
from cxrfed.client.images.cache import FilmCache
from cxrfed.client.images.contact_sheet import write_contact_sheet
from cxrfed.client.images.decode import read_film
from cxrfed.client.images.film import Skipped, why_not_frontal
from cxrfed.client.inference.listing import written
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.predict import predict
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.models.folder import save_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.simulation.phantoms import EXTERNAL, SITES, draw
from tests.dicoms import item, write_dicom
from tests.support import SHARED, film, needs_shared

_Y, _X = np.mgrid[:128, :128]
SPOILT = {
    "looks inverted": 255 - film(1),
    "looks turned": np.rot90(film(2)),
    "looks like a mask": (5 * (abs(_X - 64) - 25) ** 2 + (_Y - 60) ** 2 < 1500).astype(np.uint8) * 255,
    "looks like no chest film": np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8),
}


def code(value, scheme="SCT", meaning="in the site's language"):
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def doubts(pictures):
    return frontal.doubts(np.array([lungs.shrink(picture) for picture in pictures]))


@pytest.mark.parametrize(
    ("tags", "why"),
    [
        ({"ViewPosition": "RL"}, "lateral view"),
        ({"SeriesDescription": "Chest LAT"}, "lateral view"),
        ({"PatientOrientation": ["A", "F"]}, "lateral view"),
        ({"PatientOrientation": ["F", "P"], "SeriesDescription": "PA AND LAT"}, "lateral view"),
        ({"ViewCodeSequence": code("399173006")}, "lateral view"),
        ({"ViewCodeSequence": code("R-10232", "SRT"), "ViewPosition": "UNKNOWN"}, "lateral view"),
        ({"ViewCodeSequence": code("7", "99OWN", "Thorax seitlich")}, "lateral view"),
        ({"Modality": "MR"}, "another modality"),
        ({"BodyPartExamined": "KNEE"}, "another body part"),
        ({"AnatomicRegionSequence": code("122496007")}, "another body part"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "raw image (FOR PROCESSING)"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "raw image (FOR PROCESSING)"),
        ({"QualityControlImage": "YES"}, "quality-control image"),
        ({"SeriesDescription": "CHEST PA AND LATERAL", "BodyPartExamined": "TORAX"}, None),
        ({"ViewCodeSequence": code("272479007"), "SeriesDescription": "LAT"}, None),
        ({"ViewPosition": "AP", "PatientOrientation": ["A", "F"], "QualityControlImage": "NO"}, None),
        ({"AnatomicRegionSequence": code("416550000")}, None),  # chest and abdomen
    ],
)
def test_tags_rule_out_other_pictures(tmp_path, tags, why):
    outcome = read_film(write_dicom(tmp_path / "a", film(0), **tags))[1]
    assert (None if isinstance(outcome, Image.Image) else str(outcome)) == why


@pytest.mark.parametrize(
    ("view", "modality", "why"),
    [
        *(("AP Supine", "X-ray", ""), ("AP axial", "Röntgen", ""), ("", "", ""), ("L", "CR", "lateral view")),
        *(("Axial", "", "another modality"), ("Coronal", "", "another modality"), ("PA", "ct", "another modality")),
    ],
)
def test_a_sheets_columns_rule_out_other_pictures(view, modality, why):
    assert why_not_frontal(view, modality) == why


@needs_shared
@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("for-processing-in-folders", "raw image (FOR PROCESSING)"),
        ("lateral-no-view-by-accession", "lateral view"),
        ("lateral-no-view-in-folders", "lateral view"),
    ],
)
def test_a_field_case_has_three_films_and_three_others(case, why):
    outcomes = [read_film(path)[1] for path in (SHARED / "field-cases" / case).rglob("*.dcm")]
    assert [str(outcome) for outcome in outcomes if isinstance(outcome, Skipped)] == [why] * 3
    assert doubts(outcome for outcome in outcomes if isinstance(outcome, Image.Image)) == [""] * 3


@needs_shared
def test_the_field_cases_drawings_pass_and_their_masks_do_not():
    paths = [path for path in (SHARED / "field-cases").rglob("*") if "cohen-ct-slices" not in path.parts]
    greys = {path: grey for path in paths if isinstance(grey := read_film(path)[1], Image.Image)}
    doubted = {path: doubt for path, doubt in zip(greys, doubts(greys.values())) if doubt}
    assert len(greys) > 100
    assert doubted == {path: "looks like a mask" for path in greys if path.parent.name == "masks"}


def test_every_phantom_passes():
    random = np.random.default_rng(0)
    scanners = [site.scanner for site in (SITES | EXTERNAL).values()]
    drawn = [Image.fromarray(draw(label, scanner, random)[0]) for scanner in scanners for label in (0, 1, 2) * 8]
    assert not any(doubts(drawn + [picture.resize((32, 40)) for picture in drawn]))


def test_a_verdict_does_not_depend_on_the_batch():
    smalls = np.array([lungs.shrink(Image.fromarray(film(seed))) for seed in range(20)])
    assert np.array_equal(frontal.logits(smalls), np.concatenate([frontal.logits(small[None]) for small in smalls]))


@needs_shared
def test_real_films_pass_unless_they_are_spoilt():
    for site in (SHARED / "cxr/sites").iterdir():
        with (site / "labels.csv").open() as sheet:
            names = [row["file"] for row in csv.DictReader(sheet) if row["split"] == "val"]
        smalls = np.array([lungs.shrink(Image.open(site / name)) for name in names])
        assert np.mean([bool(doubt) for doubt in frontal.doubts(smalls)]) < 0.01
        for spoilt in (255 - smalls, *(np.rot90(smalls, quarters, (1, 2)) for quarters in (1, 2, 3))):
            assert np.mean([bool(doubt) for doubt in frontal.doubts(spoilt)]) >= 0.9
    assert np.mean([bool(doubt) for doubt in doubts(map(Image.open, (SHARED / "lungs/not-frontal").iterdir()))]) >= 0.9


def test_reading_and_predicting_doubt_the_same_pictures(tmp_path):
    site = tmp_path / "site"
    write_dicom(site / "film", film(0), AccessionNumber="=A1", SOPInstanceUID="1.2.3")
    for doubt, pixels in SPOILT.items():
        Image.fromarray(pixels).save(site / f"{doubt}.png")
    names = sorted(path.name for path in site.iterdir())
    entries = FilmCache(tmp_path / "cache", None).refresh(site, dict.fromkeys(names, ""))
    assert [entry.doubt for entry in entries] == ["", *(name.removesuffix(".png") for name in names[1:])]

    model = Classifier(ModelSpec("test_efficientnet", preprocessing=Preprocessing(32, lungs=1)))
    save_model(model, tmp_path / "model", ModelMetadata())
    predictions = predict(open_model(tmp_path / "model", "cpu"), [str(site)])
    rows = list(written(predictions, model.spec.task.names, tmp_path / "rows.csv"))
    assert all(row.prediction for row in rows)
    assert [row.warning.removeprefix("unlike the training films: it ") for row in rows] == [e.doubt for e in entries]
    assert (tmp_path / "rows.csv").read_text().splitlines()[1].endswith(",'=A1,1.2.3")

    write_contact_sheet(site, [(entry.name, entry.doubt) for entry in entries[1:]], tmp_path / "sheet.png")
    first = Image.open(tmp_path / "sheet.png").crop((10, 35, 230, 255)).resize((128, 128))
    assert np.abs(np.asarray(first, float) - SPOILT["looks inverted"]).mean() < 5
