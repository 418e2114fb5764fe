"""`init=` never throws a good model away."""

import csv
import shutil

import numpy as np
import pytest

import cxrfed
from tests.support import APT, metrics, simulate, weights


@pytest.fixture(scope="module")
def good_run(teachers, tmp_path_factory, private_state):
    return simulate(tmp_path_factory.mktemp("runs") / "good", *APT, "rounds=3", data=teachers)


def relabelled(site, folder, change):
    """`change` gives a row's new label, if it gets one."""
    sheet = shutil.copytree(site, folder) / "labels.csv"
    rows = [row | {"label": change(row) or row["label"]} for row in csv.DictReader(sheet.read_text().splitlines())]
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder


def test_the_starting_model_is_kept_when_the_rounds_are_worse(good_run, teachers, tmp_path):
    wrong = {"normal": "pneumonia", "pneumonia": "covid-19", "covid-19": "normal"}
    data = relabelled(
        teachers / "north", tmp_path / "north", lambda row: row["split"] == "train" and wrong[row["label"]]
    )
    run = simulate(
        tmp_path / "run", "rounds=1", "recipe.learning_rate=0.01", "recipe.epochs=2", init=good_run / "model", data=data
    )
    assert metrics(run)["kept_round"] == 0 and np.array_equal(weights(run), weights(good_run))
    assert [each["verdict"] for each in metrics(run)["distinctions"]] == ["supported"] * 2
    card = (run / "model/MODEL_CARD.md").read_text()
    assert "The model that the run started from was kept, since the later rounds did worse" in card


def test_a_small_validation_set_that_cannot_confirm_the_model_leaves_it_its_answers(good_run, teachers, tmp_path):
    wrong = {"p00013": "covid-19", "p20003": "normal"}  # two of the fifteen validation patients
    data = relabelled(teachers / "north", tmp_path / "north", lambda row: wrong.get(row["patient_id"]))
    run = simulate(tmp_path / "run", "rounds=1", init=good_run / "model", data=data)
    illness = metrics(run)["distinctions"][0]
    assert illness["validation_auroc"]["value"] < 0.85 and illness["verdict"] == "unconfirmed"
    assert metrics(run)["test"]["all"]["healthy_against_sick"] > 0.9
    model = cxrfed.load_model(run / "model")
    assert {each.prediction for each in model.predict(teachers / "east")} == set(model.classes)
