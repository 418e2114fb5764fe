"""Calls that leave a question open, and findings, through every way of using a model."""

import csv
import json
import re

import numpy as np
import pytest

import cxrfed
from tests.client.fitted import FINDINGS, fitted_model, phantom_site
from tests.support import command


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


@pytest.mark.slow
def test_findings_are_predicted_and_drawn(findings_site, tmp_path):
    model = fitted_model(tmp_path / "model", FINDINGS)
    rows = predicted(model, findings_site, "--heatmaps", tmp_path / "maps")
    chances = np.array([[float(row[name]) for name in FINDINGS.names] for row in rows])
    called = [[name for name, chance in zip(FINDINGS.names, each) if chance > 0.5] for each in chances]
    assert [row["prediction"] for row in rows] == ["|".join(names) or "none" for names in called]
    assert {len(names) for names in called} == {0, 1, 2}
    films = [row["file"].rpartition("/")[2] for row in rows]
    maps = {".".join([film, *name, "png"]) for film, names in zip(films, called) for name in [(), *zip(names)]}
    assert {file.name for file in (tmp_path / "maps").iterdir()} == maps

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
