"""Comparing two models, putting one in use, and going back."""

import json
import shutil
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.evaluate import evaluate_site
from cxrfed.client.inference.in_use import ModelsInUse
from cxrfed.client.inference.loading import open_model
from cxrfed.client.site.site import open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.models.folder import load_model, save_model
from cxrfed.common.task.catalogue import task_of_findings
from tests.client.fitted import COVID, FINDINGS, fitted_model, phantom_site
from tests.support import command

pytestmark = pytest.mark.usefixtures("own_state")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`eager` ranks as `good` does, but flags everyone. `bad` ranks the wrong way round."""
    root = tmp_path_factory.mktemp("models")
    fitted_model(root / "good", run="good")
    fitted_model(root / "eager", run="eager", shift=9)
    network, record = load_model(fitted_model(root / "bad", run="bad"))
    for tensor in network.stages[0].head.fc3.parameters():
        tensor.data *= -1
    save_model(network, root / "bad", record.facts)
    return root


@pytest.fixture
def site(folder):
    return phantom_site(folder, (24, 0, 16))


def answer(*words, status=0):
    return json.loads(command("flwr-client", *words, "--json", status=status).stdout)


def figures(comparison):
    return {(each["name"], each["finding"]): each for each in comparison["figures"]}


def train_on(site, run, split_of):
    """Records that the run used the site's patients."""
    opened = open_site(Hospital(StateFolder(None), site), COVID, None)
    for film in opened.inventory.films:
        film.split = split_of(int(film.entry.name.removesuffix(".png")))
    opened.history.note_run(run, opened.by_split().division)


def test_models_are_compared_on_the_patients_whom_neither_has_seen(models, site):
    train_on(site, "bad", lambda n: "train" if n % 2 else "test")
    found = answer("evaluate", models / "good", site, "--against", models / "bad")
    assert (found["verdict"], found["patients"]) == ("better", 20)
    alone = evaluate_site(open_model(models / "good", "cpu"), Hospital(StateFolder(None), site), "test").scored
    auroc, own = roc_auc_score(alone.labels[:, 0] > 0, -alone.odds[:, 0]), figures(found)["AUROC", "sick"]
    assert (own["first"], own["difference"]["value"]) == pytest.approx((auroc, auroc - own["second"]))
    assert 0 < own["difference"]["low"] <= own["difference"]["value"] <= own["difference"]["high"]


def test_a_model_of_other_findings_is_compared_on_those_in_common(folder, tmp_path):
    phantom_site(folder, (6, 6, 6), task=FINDINGS)
    first = fitted_model(tmp_path / "first", FINDINGS)
    second = fitted_model(tmp_path / "second", task_of_findings(["mass", "edema"]))
    said = command("flwr-client", "evaluate", first, folder, "--against", second).stdout
    assert said.startswith("These patients show no clear difference")
    assert ("+0.000 (+0.000 to +0.000)" in said, f"only {first} has it: nodule" in said) == (True, True)


def test_use_refuses_a_worse_model_unless_forced_and_goes_back(models, site, tmp_path):
    assert answer("use", site)["in_use"] is None
    own = shutil.copytree(models / "good", tmp_path / "own")
    assert answer("use", site, own)["in_use"]["run"] == "good"
    shutil.rmtree(own)
    assert not answer("use", site, models / "good")["switched"]
    for name in ("bad", "eager"):
        refused = answer("use", site, models / name, status=1)
        assert (refused["comparison"]["verdict"], refused["in_use"]["run"]) == ("worse", "good")
    assert "clearly worse" in command("flwr-client", "use", site, models / "bad", "--force").stdout
    assert (answer("monitor", site)["run"], answer("use", site)["earlier"][0]["run"]) == ("bad", "good")

    back = answer("use", site, "--back")
    assert [(each["run"], each["back"]) for each in back["history"]] == [
        ("good", False),
        ("bad", False),
        ("good", True),
    ]
    assert ModelsInUse(Hospital(StateFolder(None), site)).current() == Path(back["in_use"]["folder"])
    assert "no model was in use before" in command("flwr-client", "use", site, "--back", status=2).stderr


@pytest.mark.parametrize("took_part", [False, True])
def test_use_sets_the_hospitals_target_again(models, site, tmp_path, took_part):
    command("flwr-client", "calibrate", models / "good", site, "--specificity", "0.8", "--out", tmp_path / "ours")
    answer("use", site, tmp_path / "ours")
    if took_part:
        train_on(site, "eager", lambda n: "train" if n % 2 else "test")
    found = answer("use", site, models / "eager")
    (cutoff,) = found["cutoffs"]
    assert cutoff["before"]["specificity"]["value"] == 0
    assert (cutoff["after"]["specificity"]["value"] >= 0.8, cutoff["patients"]) == (True, 12 if took_part else 24)
    record = load_model(Path(found["in_use"]["folder"]))[1]
    assert (record.run, record.thresholds["sick"], record.cutoffs[0].rate) == ("eager", cutoff["threshold"], 0.8)
    assert found["comparison"]["verdict"] == "no clear difference"
    assert ("specificity", "sick") not in figures(found["comparison"])  # it would hold by construction


def test_a_target_that_cannot_be_set_again_stops_the_switch(models, site, tmp_path):
    command("flwr-client", "calibrate", models / "good", site, "--specificity", "0.9", "--out", tmp_path / "ours")
    answer("use", site, tmp_path / "ours")
    train_on(site, "eager", lambda n: "train" if n % 2 else "test")
    said = command("flwr-client", "use", site, models / "eager", status=2).stderr
    assert ("needs 22 patients" in said, answer("use", site)["in_use"]["run"]) == (True, "good")


def test_a_site_without_labels_switches_and_says_that_nothing_was_compared(models, folder):
    phantom_site(folder, (3, 0, 0), task=None)
    answer("use", folder, models / "good")
    found = answer("use", folder, models / "bad")
    assert (found["in_use"]["run"], found["comparison"], "not compared" in found["notes"][0]) == ("bad", None, True)
