"""Calls that leave a question open, and findings, through every way of using a model."""

import csv
import json
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import cxrfed
from tests.client.fitted import FINDINGS, fitted_model, phantom_site
from tests.support import ROOT, command


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return phantom_site(tmp_path_factory.mktemp("site"), (8, 8, 8))


@pytest.fixture(scope="module")
def findings_site(tmp_path_factory):
    return phantom_site(tmp_path_factory.mktemp("findings"), (15, 15, 15), task=FINDINGS)


def predicted(model, films, *words):
    table = model.parent / "out.csv"
    command("flwr-client", "predict", model, films, "--csv", table, *words)
    return list(csv.DictReader(table.open()))


def evaluated(model, site, *words):
    return json.loads(command("flwr-client", "evaluate", model, site, "--json", *words).stdout)


def exported(model, rows):
    """The names that the ONNX file numbers, its probabilities, and its predictions."""
    command("flwr-client", "export", model, "--onnx", model.parent / "model.onnx")
    session = onnxruntime.InferenceSession(model.parent / "model.onnx")
    films = [np.asarray(Image.open(row["file"]).resize((32, 32), Image.Resampling.BOX), "f4") / 255 for row in rows]
    names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    return names, *session.run(None, {"films": np.array(films)[:, None]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unsupported", "calls"), [((1,), {"normal", "pneumonia or covid-19"}), ((0, 1), {"undecided"})]
)
def test_what_a_model_cannot_tell_is_asserted_nowhere(site, tmp_path, unsupported, calls):
    model = fitted_model(tmp_path / "model", unsupported=unsupported)
    rows = predicted(model, site, "--heatmaps", tmp_path / "maps")
    said = [row["prediction"] for row in rows]
    assert set(said) == calls
    assert np.ptp([float(row["covid-19"]) for row in rows]) > 0.3
    assert [row.prediction for row in cxrfed.load_model(model).predict(site)] == said

    found = evaluated(model, site)
    assert dict(zip(found["confusion_columns"], np.sum(found["confusion"], axis=0))) == {
        c: said.count(c) for c in calls
    }
    is_healthy = [int(re.search(r"(\d+)\.png", row["file"])[1]) < 8 for row in rows]
    right = np.mean([(call == "normal") == healthy for call, healthy in zip(said, is_healthy)])
    assert found["accuracy"] == (pytest.approx(right) if "normal" in calls else None)

    names, _, chosen = exported(model, rows)
    assert names[chosen].tolist() == said
    sick = said.index(max(calls))
    Image.open(rows[sick]["file"]).save(tmp_path / "film.png")
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/model.md").read_text(), re.DOTALL)[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"{max(calls)} [")


@pytest.mark.slow
def test_findings_are_predicted_drawn_and_exported(findings_site, tmp_path):
    model = fitted_model(tmp_path / "model", FINDINGS)
    rows = predicted(model, findings_site, "--heatmaps", tmp_path / "maps")
    chances = np.array([[float(row[name]) for name in FINDINGS.names] for row in rows])
    called = [[name for name, chance in zip(FINDINGS.names, each) if chance > 0.5] for each in chances]
    assert [row["prediction"] for row in rows] == ["|".join(names) or "none" for names in called]
    assert {len(names) for names in called} == {0, 1, 2}
    films = [row["file"].rpartition("/")[2] for row in rows]
    maps = {".".join([film, *name, "png"]) for film, names in zip(films, called) for name in [(), *zip(names)]}
    assert {file.name for file in (tmp_path / "maps").iterdir()} == maps

    names, probabilities, chosen = exported(model, rows)
    assert probabilities == pytest.approx(chances, abs=1e-4)
    assert [[name for name in each if name in FINDINGS.names] for each in names[chosen]] == called

    rare = predicted(model, findings_site, "--prevalence", "mass=10%")
    odds = [[float(row[name]) / (1 - float(row[name])) for name in FINDINGS.names] for row in (rows[0], rare[0])]
    assert np.divide(odds[1], odds[0]) == pytest.approx([1 / 9, 1], rel=1e-3)


def test_a_finding_that_is_not_supported_is_neither_called_nor_scored(findings_site, tmp_path):
    model = fitted_model(tmp_path / "model", FINDINGS, unsupported=[0])
    assert {row["prediction"] for row in predicted(model, findings_site)} == {"none", "nodule"}
    found = evaluated(model, findings_site)
    assert (found["sensitivity"]["mass"], found["sensitivity"]["nodule"] > 0.8) == (None, True)


@pytest.mark.slow
def test_findings_are_adapted_and_evaluated(findings_site, tmp_path):
    model = fitted_model(tmp_path / "model", FINDINGS, shift=9)
    command("flwr-client", "adapt", model, findings_site, "--out", tmp_path / "new")
    others = phantom_site(tmp_path / "others", (10, 10, 10), first=100, task=FINDINGS)
    before, after = (evaluated(each, others, "--split", "all") for each in (model, tmp_path / "new"))
    assert before["specificity"] == {"mass": 0, "nodule": 0}
    assert (before["balanced_accuracy"], after["balanced_accuracy"] > 0.7) == (0.5, True)
