import csv
import json
import shutil
from dataclasses import astuple, replace

import numpy as np
import pytest

import cxrfed
from cxrfed.client.inference.paired import paired_difference
from cxrfed.client.training.loop import train_stage
from cxrfed.common.metrics.paired import Difference
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import default_task
from cxrfed.server.report.results import read_results
from cxrfed.simulation.experiments.scoreboard import Outcome, Paired
from cxrfed.simulation.experiments.seeds import notes_on_answers
from cxrfed.simulation.experiments.summaries import mean_summary
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.pages import fits_a_phone
from tests.support import APT, TINY, command, metrics, save_film


def table(out, name):
    return list(csv.DictReader((out / f"tables/{name}.csv").read_text("utf-8").splitlines()))


def test_compare_reports_every_arm_and_resumes(sites, external, tmp_path, open_page, browser):
    words = ["compare", *APT, "rounds=1", "calibrate=false", f"data={sites}", f"external={external}", f"out={tmp_path}"]
    command("flwr-sim", *words)
    found = json.loads((tmp_path / "compare.json").read_text())
    assert (len(found["matrix"]), found["cannot_train_alone"]) == (7, ["west"])
    assert list(found["matrix"]["without west"]) == ["all sites", "east", "north", "west", "abroad"]

    words += ["seeds=[0,1]", "leave_one_out=false"]
    said = command("flwr-sim", *words).stdout
    found = json.loads((tmp_path / "compare.json").read_text())
    matrix, own = found["matrix"], [metrics(tmp_path / f"seed-{seed}/federation")["test"]["all"] for seed in (0, 1)]
    # The federation leaves the two infections open and north alone does not, so both are scored on three answers.
    assert matrix["federation"]["all sites"]["confusion_columns"] == ["normal", "pneumonia", "covid-19"]
    confusions = np.array([each["confusion"] for each in own])
    guessed = (confusions / confusions.sum(axis=2, keepdims=True))[:, [0, 1, 2], [0, 1, 1]] @ [1 / 3, 1 / 6, 1 / 6]
    assert matrix["federation"]["all sites"]["balanced_accuracy_by_seed"] == pytest.approx(guessed)
    within = np.mean([each["healthy_against_sick"] for each in own])
    assert matrix["federation"]["all sites"]["healthy_against_sick"] == pytest.approx(within)
    for paired, place, others in (
        (found["joining"]["east"], "east", ["east alone"]),
        (found["elsewhere"]["abroad"], "abroad", ["east alone", "north alone"]),
        (found["against_pooled"], "all sites", ["pooled"]),
    ):
        for key, gap in (("healthy_against_sick", paired["healthy_against_sick"]), ("balanced_accuracy", paired)):
            expected = matrix["federation"][place][key] - np.mean([matrix[other][place][key] for other in others])
            assert gap["low"] < gap["difference"] == pytest.approx(expected) and gap["high"] > gap["difference"]
    assert metrics(tmp_path / "seed-0/pooled")["data"]["pooled"]["patients"]["train"] == 93
    assert list(found["joining"]) == ["east", "north"]

    text = open_page(tmp_path / "report.html")
    assert "did joining help?" in text and found["answer"] in text[:600] and said.startswith(found["answer"])
    for row in (*table(tmp_path, "at-home"), *table(tmp_path, "elsewhere"), *table(tmp_path, "against-pooled")):
        numbers = [float(cell.lstrip("'").split()[0]) for cell in list(row.values())[1:7]]
        assert [numbers[0] - numbers[1], numbers[3] - numbers[4]] == pytest.approx(numbers[2::3])
    assert {file.name for file in (tmp_path / "figures").iterdir()} == {"differences.svg", "flow.svg"}
    assert fits_a_phone(browser, tmp_path / "report.html")

    shutil.rmtree(tmp_path / "seed-1/pooled")
    assert command("flwr-sim", *words).stderr.count(": done") == 7
    assert json.loads((tmp_path / "compare.json").read_text()) == found


def test_two_recipes_are_paired_and_seeds_give_means(tmp_path, open_page, monkeypatch):
    data, out = write_site(tmp_path / "one", PhantomSite((25, 25, 0))), tmp_path / "out"
    (data / "torn.png").write_bytes(b"torn")
    save_film(data / "unlabelled.png", 1000)
    words = [*TINY, "rounds=1", "calibrate=false", "classes=[normal,pneumonia]", f"data={data}"]
    said = command("flwr-sim", "compare", *words, "recipes=[default,fedavg]", f"out={out}").stdout
    first, second = (metrics(out / f"recipe-{name}/seed-0")["test"]["all"] for name in ("default", "fedavg"))
    gaps = {row["figure"]: float(row["mean"]) for row in table(out, "differences") if row["site"] == "all sites"}
    assert gaps == {
        key: pytest.approx(first[key] - second[key]) for key in ("healthy_against_sick", "balanced_accuracy")
    }
    assert said.startswith("Recipe default ") and "better than fedavg?" in open_page(out / "report.html")
    assert "has no effect" in command("flwr-sim", "compare", "recipes=[a,b]", "recipe=paper", status=2).stderr

    def diverging(stage, optimizer, films, loss, request, seed, methods):
        return float("nan") if request.plan.seed == 2 else train_stage(stage, optimizer, films, loss, request, seed)

    monkeypatch.setattr("cxrfed.client.answers.plain_handler.train_stage", diverging)
    out = out / "recipe-fedavg"
    run = cxrfed.simulate(*words, "recipe=fedavg", seeds=[0, 1, 2], out=out)
    values = [each.metrics["test"]["all"]["healthy_against_sick"] for each in run.runs]
    rows = {(row["site"], row["figure"]): row for row in table(out, "results")}
    row = rows["all sites", "healthy_against_sick"]
    assert list(row) == ["site", "figure", "mean", "sd", "low", "high"] and len(values) == 2
    assert (float(row["mean"]), float(row["sd"])) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    assert "Seed 2 is left out of every figure" in open_page(run.report)
    assert "Seed 2 is left out" in command("flwr-sim", "run", "seeds=[0,1,2]", f"out={out}").stdout
    flow = (out / "figures/flow.svg").read_text("utf-8")
    for line in (
        "52 files at 1 site",
        "1: unreadable file",
        "1: film without a label",
        "50 usable",
        "training: 30 films",
    ):
        assert line in flow
    assert "(unreadable file)" in (out / "seed-0/model/MODEL_CARD.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("auroc", "balanced", "outcome"),
    [
        ((0.1, 0.05), (0.02, 0.1), Outcome.BETTER),
        ((0.0, 0.05), (-0.43, 0.1), Outcome.WORSE),
        ((0.0, 0.05), (-0.43, 0.5), Outcome.MAYBE_WORSE),
        ((0.03, 0.01), (-0.43, 0.5), Outcome.MIXED),
        (None, (0.2, 0.3), Outcome.MAYBE_BETTER),
        ((0.01, 0.05), (-0.02, 0.1), Outcome.SIMILAR),
        (None, None, Outcome.UNMEASURED),
    ],
)
def test_an_outcome_never_passes_over_a_loss(auroc, balanced, outcome):
    gaps = (each and Difference(np.array([0.5 + each[0]]), np.array([0.5]), each[1]) for each in (auroc, balanced))
    assert Paired(*gaps).outcome is outcome


def test_a_seed_that_failed_is_named_and_no_mean_passes_over_it(tiny_run):
    good = read_results(tiny_run)
    failed = good.test.all | {"confusion_columns": ["undecided"], "balanced_accuracy": None}
    mean = mean_summary([good.test.all, failed])
    assert (mean["balanced_accuracy"], mean["healthy_against_sick"]) == (None, failed["healthy_against_sick"])
    (note,) = notes_on_answers("east alone", {0: good, 7: replace(good, test=replace(good.test, all=failed))})
    assert note.startswith("With seed 7, east alone failed")


def test_the_paired_interval_counts_patients_not_films():
    def interval(repeats):
        labels, patients = np.repeat(np.arange(40) % 2, repeats), np.repeat(np.arange(40), repeats)
        worse = np.where(patients < 10, 2, labels)
        one, other = (
            ScoredFilms(Calls(default_task()), labels[:, None], patients, np.eye(3)[calls] - 2, calls[:, None])
            for calls in (labels, worse)
        )
        return paired_difference([one], [other])[2]

    assert astuple(interval(1)) == pytest.approx(astuple(interval(9)))
    assert 0 < interval(1).low < interval(1).value == 0.25 < interval(1).high
