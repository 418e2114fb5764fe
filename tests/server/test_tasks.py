"""Runs that predict something other than the default: several findings a film, and other diseases."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from torch import nn

import cxrfed
from cxrfed.common import plugins
from cxrfed.simulation.phantoms import PhantomSite, write_federation
from tests.deployed import free_port
from tests.scripted import Hospitals
from tests.support import APT, command, film, metrics, rounds, simulate, weights

FINDINGS = ("nodule", "edema")
ASKED = "findings=[nodule,edema]"
_RECORDING = {"nodule": ["east", "north", "west"], "edema": ["east", "north"]}
CONTRIBUTORS = {answer: sites for name, sites in _RECORDING.items() for answer in (name, f"no {name}")}


def write_findings(folder, recorded):
    """A dense patch is a nodule, and faint ones are edema. A quarter of the films show both, and a quarter neither."""
    (folder / "images").mkdir(parents=True)
    lines = [",".join(["file", "patient_id", "split", *recorded])]
    for number in range(80):
        shown, seed = {"nodule": number % 2, "edema": number // 2 % 2}, (*folder.name.encode(), number)
        picture = np.maximum(film(seed, shown["nodule"]), film(seed, 2 * shown["edema"]))
        Image.fromarray(picture).save(folder / f"images/{number}.png")
        split = ("train", "test", "train", "val", "train")[number // 4 % 5]
        lines.append(",".join([f"images/{number}.png", f"p{number}", split, *(str(shown[each]) for each in recorded)]))
    (folder / "labels.csv").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """west does not record edema."""
    root = tmp_path_factory.mktemp("findings")
    for name, recorded in {"east": FINDINGS, "north": FINDINGS, "west": FINDINGS[:1]}.items():
        write_findings(root / name, recorded)
    return root


@pytest.fixture(scope="module")
def findings_run(data, tmp_path_factory, private_state):
    return simulate(tmp_path_factory.mktemp("runs") / "findings", *APT, ASKED, "rounds=3", data=data)


def test_findings_are_learnt_each_from_the_sites_that_record_it(findings_run, data, open_page):
    found = metrics(findings_run)
    assert rounds(findings_run)[0]["contributors"] == CONTRIBUTORS
    assert [(each["title"], each["verdict"]) for each in found["distinctions"]] == [(n, "supported") for n in FINDINGS]
    assert min(found["test"]["all"]["pairs"].values()) > 0.85 and found["thresholds"].keys() == set(FINDINGS)
    west = found["test"]["sites"]["west"]
    assert (west["auroc"]["edema"], west["specificity"]["edema"]) == (None, None), "unrecorded is not absent"
    predictions = cxrfed.load_model(findings_run / "model").predict([data / f"west/images/{n}.png" for n in range(80)])
    truth = ["none", "nodule", "edema", "nodule|edema"] * 20
    assert np.mean([each.prediction == right for each, right in zip(predictions, truth)]) > 0.6
    assert all(name in open_page(findings_run / "report.html") for name in FINDINGS)


def test_a_federation_for_findings_counts_trains_evaluates_and_compares(deployed, findings_run, data, open_page):
    fed, task = deployed.root / "findings", deployed.root / "task.yaml"
    task.write_text("findings: [nodule, edema]")
    command("flwr-server", "init", fed, "--host", "localhost", "--port", free_port(), "--task", task)
    deployed.start("server", "flwr-server", "serve", fed)
    for name in ("east", "north", "west"):
        command("flwr-server", "invite", fed, name, "--out", deployed.kit(name))
        deployed.client(name, site=data / name)
    deployed.wait_for_log("server", "Waiting for jobs")
    checked = command("flwr-client", "check", data / "east", "--kit", deployed.kit("east"), "--json")
    assert {name: json.loads(checked.stdout)["classes"][name] for name in FINDINGS} == dict.fromkeys(FINDINGS, 40)

    counts = json.loads(command("flwr-server", "count", fed, "--json").stdout)
    assert counts["sites"]["west"]["patients"] == {"no nodule": 40, "nodule": 40, "no edema": 0, "edema": 0}
    assert counts["distinctions"] == {"nodule": ["east", "north", "west"], "edema": ["east", "north"]}

    command("flwr-server", "run", fed, f"out={deployed.out}", *APT, "rounds=3")
    assert metrics(deployed.out)["secure_aggregation"]
    assert np.array_equal(weights(deployed.out), weights(findings_run))
    assert metrics(deployed.out)["thresholds"] == pytest.approx(metrics(findings_run)["thresholds"])

    tested, page = deployed.root / "tested", deployed.root / "both.html"
    command("flwr-server", "evaluate", fed, deployed.out / "model", f"out={tested}")
    assert metrics(tested)["test"]["sites"] == metrics(deployed.out)["test"]["sites"]
    command("flwr-server", "compare", deployed.out, tested, "--out", page)
    assert all(name in open_page(page) for name in FINDINGS)


@pytest.mark.slow
def test_a_secure_federation_for_findings_is_compared_with_arms_too_small_for_secure_sums(data, tmp_path):
    words = [*APT, ASKED, "rounds=1", "secure_aggregation=true", "leave_one_out=false", f"data={data}"]
    command("flwr-sim", "compare", *words, f"out={tmp_path}")
    arms = ("federation", "pooled", "alone-east")
    assert [metrics(tmp_path / "seed-0" / arm)["secure_aggregation"] for arm in arms] == [True, False, False]
    found = json.loads((tmp_path / "compare.json").read_text())
    own = metrics(tmp_path / "seed-0/federation")["test"]["all"]
    assert found["matrix"]["federation"]["all sites"]["mean_auroc"] == pytest.approx(own["mean_auroc"], abs=0.001)
    assert list(found["joining"]) == ["east", "north", "west"]
    assert [each["verdict"] for each in metrics(tmp_path / "seed-0/alone-west")["distinctions"]][1] == "not learnt"


def test_hospitals_train_findings_privately_in_secure_sums(data, tmp_path):
    folders = sorted(shutil.copytree(data, tmp_path / "data").iterdir())
    for folder in folders:
        (folder / "site.yaml").write_text("policy: {require_dp: true, max_run_epsilon: 100}")
    run = Hospitals(tmp_path, folders).train(ASKED, "rounds=1", "privacy=dp", "privacy.epsilon=100")
    assert rounds(run)[0]["contributors"] == CONTRIBUTORS
    assert metrics(run)["secure_aggregation"] and None not in metrics(run)["test"]["all"]["pairs"].values()


def test_findings_are_trained_privately_on_a_backbone_of_ones_own(data, tmp_path, monkeypatch):
    def pooling():
        return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, 16))

    monkeypatch.setattr(plugins, "_given", {})
    words = ["model.side=32", ASKED, "rounds=1", "privacy=dp", "privacy.epsilon=100", "privacy.train=all"]
    run = cxrfed.simulate(*words, backbone=pooling, data=data, out=tmp_path / "run")
    assert rounds(run.folder)[0]["contributors"] == CONTRIBUTORS
    assert all(90 < spent <= 100 for spent in run.metrics["privacy"]["epsilon"].values())
    assert None not in run.metrics["test"]["all"]["pairs"].values()
    scores = [each.probabilities["nodule"] for each in run.load_model().predict(data / "west")]
    assert np.ptp(scores) > 0


def test_a_disease_that_no_site_holds_beside_another_is_called_with_the_others(teachers, tmp_path):
    data = write_federation(tmp_path / "data", {"clinic": PhantomSite((25, 25, 0))})
    sheet = data / "clinic/labels.csv"
    sheet.write_text(sheet.read_text().replace("pneumonia", "tuberculosis"))
    for name in ("east", "north"):
        shutil.copytree(teachers / name, data / name)
    run = simulate(tmp_path / "run", *APT, "rounds=3", "classes=[normal,pneumonia,covid-19,tuberculosis]", data=data)
    assert {each["title"]: each["verdict"] for each in metrics(run)["distinctions"]} == {
        "normal against pneumonia or covid-19 or tuberculosis": "supported",
        "pneumonia against covid-19": "supported",
        "pneumonia against tuberculosis": "not learnt",
        "covid-19 against tuberculosis": "not learnt",
    }
    calls = {each.prediction for each in cxrfed.load_model(run / "model").predict(data / "north")} - {"normal"}
    assert {"pneumonia or tuberculosis", "covid-19 or tuberculosis"} <= calls
    assert all(call.endswith(" or tuberculosis") for call in calls)


def test_the_place_of_the_healthy_class_in_the_list_changes_nothing(sites, tmp_path):
    sheet = shutil.copytree(sites / "east", tmp_path / "east") / "labels.csv"
    sheet.write_text(sheet.read_text().replace("pneumonia", "tuberculosis"))
    words = [*APT, "rounds=6", "classes=[tuberculosis,normal]"]
    found = metrics(simulate(tmp_path / "run", *words, data=sheet.parent))
    assert (list(found["thresholds"]), found["test"]["all"]["healthy"]) == (["tuberculosis"], "normal")
    asked = metrics(simulate(tmp_path / "asked", *words, "threshold=0.95", data=sheet.parent))
    assert "No threshold is set for tuberculosis: to promise a sensitivity of 0.95" in " ".join(asked["notes"])
