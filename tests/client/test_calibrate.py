"""A hospital's own cut-off, and the promise that it makes."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from scipy.stats import norm

import cxrfed
from cxrfed.client.inference.cutoffs import RatePromise
from cxrfed.client.inference.targets import find_target
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.metrics.thresholds import cuts_for_sensitivity, patients_needed, rank_for, threshold_at
from cxrfed.common.models.folder import load_model
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import task_of_findings
from cxrfed.common.verdict import of_sites
from tests.client.fitted import COVID, FINDINGS, fitted_model, phantom_site
from tests.support import command


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It calls nearly every film sick, as at a new hospital."""
    return fitted_model(tmp_path_factory.mktemp("shifted") / "model", shift=6)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return phantom_site(tmp_path_factory.mktemp("site"), (30, 15, 15))


def calibrated(model, site, out, *words):
    return json.loads(command("flwr-client", "calibrate", model, site, "--out", out, "--json", *words).stdout)


def refusal(model, site, out, *words):
    said = command("flwr-client", "calibrate", model, site, "--out", out, *words, status=2).stderr
    assert not out.exists()
    return said


def calls(model, films, **how):
    """In the order of the films' numbers."""
    rows = cxrfed.load_model(model).predict(sorted(films.glob("*.png"), key=lambda file: int(file.stem)), **how)
    return np.array([row.prediction for row in rows])


@pytest.mark.parametrize(
    ("kind", "rate", "confidence", "patients", "answers"),
    [
        ("sensitivity", 0.9, 0.9, 60, 1),
        ("sensitivity", 0.8, 0.9, 60, 2),
        ("specificity", 0.8, 0.9, 30, 1),
        ("specificity", 0.95, 0.5, 100, 1),
        ("flag rate", 0.1, 0.99, 200, 1),
    ],
)
def test_the_promise_is_kept_as_often_as_it_says_and_no_stricter_cut_is_needed(
    kind, rate, confidence, patients, answers
):
    random, promise, kept = np.random.default_rng(0), RatePromise(kind, rate, confidence), []
    for odds in random.normal(size=(1000, patients, answers)):
        cuts = np.array(promise.thresholds(None, find_target(COVID, None, ""), odds))
        flagged = norm.sf(np.log(cuts / (1 - cuts))).prod()
        kept.append({"sensitivity": flagged >= rate, "specificity": 1 - flagged >= rate}.get(kind, flagged <= rate))
    assert confidence - 0.02 <= np.mean(kept) <= confidence + 0.13


@pytest.mark.parametrize(("rate", "rank", "needed"), [(0.9, 1, 22), (0.95, 1, 45), (0.8, 1, 11), (0.95, 5, 158)])
def test_the_patients_needed_are_just_enough(rate, rank, needed):
    assert patients_needed(rate, 0.9, rank) == needed
    assert (rank_for(needed - 1, rate, 0.9), rank_for(needed, rate, 0.9)) == (rank - 1, rank)


def test_a_sites_cut_for_the_federation_keeps_the_promise_and_never_lies_under_every_film():
    random, kept = np.random.default_rng(0), []

    def cut(odds):
        scores, labels = -np.logaddexp(0, np.stack([odds, -odds], axis=1)), np.ones((len(odds), 1), int)
        films = ScoredFilms(Calls(task_of_findings(["mass"])), labels, np.arange(len(odds)), scores, labels)
        return cuts_for_sensitivity(films, 5, 0.9)[1]

    assert cut(random.normal(size=77)) is cut(random.normal(size=500) * 1e-5 + 1) is None
    for odds in random.normal(size=(100, 78)):
        threshold = threshold_at(cut(odds))
        edge = np.log(threshold / (1 - threshold))
        assert odds.min() - 0.01 < edge <= np.sort(odds)[4]
        kept.append(norm.sf(edge) >= 0.9)
    assert np.mean(kept) >= 0.9


def test_healthy_films_alone_set_a_specificity(model, site, tmp_path):
    healthy, out = phantom_site(tmp_path / "the <ward>", (30, 0, 0), first=200), tmp_path / "new"
    with (healthy / "labels.csv").open("a") as sheet:
        sheet.write(f"{shutil.copy(site / '59.png', healthy / '99.png').name},,not read yet\n")
    found = calibrated(model, healthy, out, "--specificity", 0.8)
    # Of 30, the third highest is the first that is passed.
    assert (found["patients"], found["cost"], (calls(out, healthy)[1:] != "normal").sum()) == (30, None, 2)
    assert (out / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()
    before, after = (calls(each, site) == "normal" for each in (model, out))
    assert before[:30].mean() < 0.2 < 0.8 <= after[:30].mean()
    assert after[30:].mean() < 0.5
    assert ((calls(out, site, prevalence={"normal": 0.99}) == "normal") == after).all()
    one, other = (cxrfed.load_model(each).predict(site / "0.png")[0] for each in (model, out))
    assert one.probabilities == other.probabilities
    card = (out / "MODEL_CARD.md").read_text()
    assert f"The cut-off for sick was set at the \\<ward\\> on {found['date']},** from 30 patients" in card
    (phantom_site(healthy, (30, 0, 0), first=200) / "99.png").unlink()
    assert "set on all its patients" in command("flwr-client", "evaluate", out, healthy, status=2).stderr


def test_a_sensitivity_shows_its_cost_and_evaluate_leaves_out_its_patients(model, site, tmp_path):
    found = calibrated(model, site, tmp_path / "new", "--sensitivity", 0.8)
    passed = calls(tmp_path / "new", site) == "normal"
    assert (found["patients"], passed[30:].sum()) == (30, 2)
    assert found["cost"]["low"] < found["cost"]["value"] == pytest.approx(passed[:30].mean()) != 0
    assert json.loads(command("flwr-client", "evaluate", tmp_path / "new", site, "--json").stdout)["n"] == 30


@pytest.mark.parametrize("task", [COVID, FINDINGS])
def test_the_verdict_shows_the_one_side_that_can_be_measured(tmp_path, task):
    model = fitted_model(tmp_path / "model", task, shift=60)
    site = phantom_site(tmp_path / "site", (12, 0, 0))
    if task.findings:
        (site / "labels.csv").write_text("file,mass,nodule\n" + "".join(f"{n}.png,0,{n % 2}\n" for n in range(12)))
    said = command("flwr-client", "evaluate", model, site).stdout
    name = "mass" if task.findings else "sick"
    assert re.search(rf"{name} +not measured +0 \(0 to \d+\)", said)
    assert f"Only one side could be measured for {name}" in said

    summary = json.loads(command("flwr-client", "evaluate", model, site, "--json").stdout)
    for inside, external, title in (({"a": summary}, {}, name), ({}, {"b": summary}, f"{name}, at b")):
        row = of_sites(task, summary, inside, external, []).rates[0]
        assert row[:2] == (title, "not measured") and row[2].startswith("0 (")


@pytest.mark.parametrize("name", ["calibrate", "adapt"])
def test_test_patients_are_kept_for_the_test_unless_asked(model, site, tmp_path, name):
    own = shutil.copytree(site, tmp_path / "site")
    header, *rows = (own / "labels.csv").read_text().splitlines()

    def used(splits, *words, status=0):
        lines = (f"{row},{split}" for row, split in zip(rows, itertools.cycle(splits)))
        (own / "labels.csv").write_text("\n".join([f"{header},split", *lines]))
        out = tmp_path / f"{len(splits)}-{len(words)}"
        words = (*words, "--sensitivity", 0.5, "--out", out, "--json", "--state", f"{out}.state")
        done = command("flwr-client", name, model, own, *words, status=status)
        assert out.exists() == (not status)
        return done.stderr if status else json.loads(done.stdout)["patients"]

    assert "--include-test" in used(["test"], status=2)
    everyone = 30 if name == "calibrate" else 60
    assert used(["train", "train", "test"]) == everyone * 2 // 3
    if name == "calibrate":  # adapt chooses its patients by the same code, and is slow
        assert used(["train", "train", "test"], "--include-test") == used(["test"], "--include-test") == everyone


@pytest.mark.parametrize("sheet", [None, "file,label,patient_id\n"])
def test_a_flag_rate_needs_no_label_and_counts_each_patient_once(tmp_path, sheet):
    model = fitted_model(tmp_path / "model", shift=6, synthetic=False)
    films = phantom_site(tmp_path / "films", (20, 5, 5), task=None)
    if sheet:
        (films / "labels.csv").write_text("file,patient_id\n0.png,p0")
        assert "column may be empty" in refusal(model, films, tmp_path / "new", "--flag-rate", 0.3)
        (films / "labels.csv").write_text(sheet + "".join(f"{n}.png,,p{n // 2}\n" for n in range(30)))
    found = calibrated(model, films, tmp_path / "new", "--flag-rate", 0.3)
    assert (found["patients"], found["after"]["flagged"]["value"]) == ((15, 1 / 15) if sheet else (30, 5 / 30))
    assert sheet or (calls(tmp_path / "new", films) != "normal").sum() == 5


def test_each_finding_gets_its_own_cut_off(tmp_path):
    model, site = (
        fitted_model(tmp_path / "0", FINDINGS, shift=6),
        phantom_site(tmp_path / "site", (15, 15, 15), 0, FINDINGS),
    )
    assert "Name mass or nodule" in refusal(model, site, tmp_path / "1", "--sensitivity", 0.8)
    calibrated(model, site, tmp_path / "1", "--sensitivity", 0.7, "--finding", "Mass")
    calibrated(tmp_path / "1", site, tmp_path / "2", "--specificity", 0.8, "--finding", "nodule")
    said = calls(tmp_path / "2", site)
    assert sum("mass" not in each for each in said[15:30]) == 1
    assert sum("nodule" in each for each in said[:30]) == 2
    assert [each.finding for each in load_model(tmp_path / "2")[1].cutoffs] == ["mass", "nodule"]


def test_a_cut_off_among_the_sick_never_overrules_healthy(model, site, tmp_path):
    words = ["--sensitivity", 0.7, "--finding", "covid"]
    blind = fitted_model(tmp_path / "blind", shift=-20)
    assert "First run calibrate with --finding sick" in refusal(blind, site, tmp_path / "1", *words)
    calibrated(model, site, tmp_path / "1", *words)
    assert (calls(tmp_path / "1", site)[45:] != "covid-19").sum() == 1
    # A stricter cut-off for sick could break that promise, so it does not stay on the card.
    calibrated(tmp_path / "1", site, tmp_path / "2", "--specificity", 0.8)
    record = load_model(tmp_path / "2")[1]
    assert list(record.thresholds) == [each.finding for each in record.cutoffs] == ["sick"]


def test_an_open_question_gets_a_cut_off_only_if_local_films_confirm_it(site, tmp_path):
    model, out = fitted_model(tmp_path / "model", unsupported=[1]), tmp_path / "new"
    words = ["--specificity", 0.7, "--finding", "covid-19"]
    assert "too few to confirm" in refusal(model, phantom_site(tmp_path / "few", (10, 10, 0)), out, *words)
    mixed = shutil.copytree(site, tmp_path / "mixed")
    rows = (f"{n}.png,{('pneumonia', 'covid-19')[n % 2]}\n" for n in range(30, 60))
    (mixed / "labels.csv").write_text("file,label\n" + "".join(rows))
    assert "do not show it either" in refusal(model, mixed, out, *words)
    assert calibrated(model, site, out, *words)["confirmed"]
    assert set(calls(out, site)) == set(COVID.classes)
    assert "Only that hospital's films have shown" in (out / "MODEL_CARD.md").read_text()


def test_only_unseen_patients_set_a_cut_off(teachers_run, teachers, tmp_path):
    model, words = teachers_run / "model", ["--specificity", 0.9]
    assert "kept for `evaluate`" in refusal(model, teachers / "east", tmp_path / "new", *words)
    said = refusal(model, teachers / "east", tmp_path / "new", *words, "--include-test")
    assert "needs 22 patients known not to be sick, and 5 can be used" in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give exactly one of --sensitivity, --specificity and --flag-rate"),
        (["--sensitivity", 0.9, "--flag-rate", 0.1], "Give exactly one of --sensitivity"),
        (["--sensitivity", 95], "--sensitivity 95: must be above 0 and below 1"),
        (["--sensitivity", "nan"], "must be above 0 and below 1"),
        (["--sensitivity", 0.9, "--confidence", 1], "--confidence 1: must be above 0 and below 1"),
        (["--sensitivity", 0.95], "needs 45 patients labelled sick, and 30 can be used"),
        (["--sensitivity", 0.8, "--finding", "normal"], "Name sick, pneumonia or covid-19"),
    ],
)
def test_what_cannot_be_promised_is_refused_by_cause(model, site, tmp_path, words, cause):
    assert cause in refusal(model, site, tmp_path / "new", *words)


def test_scores_that_cannot_be_divided_are_refused(site, tmp_path):
    model = fitted_model(tmp_path / "model", shift=60)
    assert "the same probability of sick" in refusal(model, site, tmp_path / "new", "--specificity", 0.8)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 9])
def test_adapt_keeps_a_sensitivity_with_or_without_a_gain(site, tmp_path, shift):
    model, out = fitted_model(tmp_path / "model", unsupported=[] if shift == 0 else [1], shift=shift), tmp_path / "new"
    found = json.loads(
        command("flwr-client", "adapt", model, site, "--out", out, "--sensitivity", 0.7, "--json").stdout
    )
    record = load_model(out)[1]
    assert (found["kept"], found["gain"]["low"] > 0, bool(record.adaptation)) == (True, bool(shift), bool(shift))
    assert [(each.finding, each.rate, each.patients) for each in record.cutoffs] == [("covid-19", 0.7, 15)]
    assert (calls(out, phantom_site(tmp_path / "others", (0, 0, 40), first=300)) == "covid-19").mean() >= 0.7


def test_a_threshold_can_be_tried_without_writing_a_model(site, tmp_path):
    model, table = fitted_model(tmp_path / "model", unsupported=[1]), tmp_path / "out.csv"
    command("flwr-client", "predict", model, site, "--threshold", 0.9, "--csv", table)
    rows = [line.split(",") for line in table.read_text().splitlines()[1:]]
    passed = [row[1] == "normal" for row in rows]
    assert passed == [float(row[2]) > 0.1 for row in rows] != [float(row[2]) > 0.5 for row in rows]
    found = json.loads(command("flwr-client", "evaluate", model, site, "--threshold", "sick=90%", "--json").stdout)
    assert (found["thresholds"], np.sum(found["confusion"], axis=0)[0]) == ({"sick": 0.9}, sum(passed))
    for text, cause in (("covid=0.2", "not shown to recognise"), ("1", "not a probability"), ("0,3", "not a number")):
        assert cause in command("flwr-client", "predict", model, site, "--threshold", text, status=2).stderr
