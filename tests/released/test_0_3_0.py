"""What users stored with 0.3.0 opens whole. make.py made the archive with that release."""

from pathlib import Path

import pytest

from cxrfed.common.models.folder import load_model
from tests.released.archives import (
    answer,
    assert_holds,
    decompressed,
    expected,
    move_to_a_free_port,
    predicted_again,
    unpacked,
)
from tests.support import APT, allow_unmasked, command, metrics, rounds, simulate, wait_until

SITES = ["east", "north", "west"]
CLASSES = ("normal", "pneumonia", "covid-19")


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    return decompressed("0.3.0", tmp_path_factory)


@pytest.fixture
def stored(archive, tmp_path, monkeypatch):
    return unpacked(archive, tmp_path, monkeypatch)


@pytest.mark.parametrize(("run", "classes"), [("finished", CLASSES), ("tb", ("tuberculosis", "negative"))])
def test_a_model_predicts_as_it_did(stored, run, classes):
    before, now = predicted_again(run, classes)
    assert now == before and set(now) == set(classes)


def test_a_model_that_never_saw_a_class_keeps_its_probabilities_and_leaves_that_class_open(stored):
    before, now = predicted_again("no-covid", CLASSES)
    assert set(zip(before, now)) == {("normal", "normal"), ("pneumonia", "pneumonia or covid-19")}


def test_studies_and_the_queue_are_listed_as_they_were(stored):
    before = expected("studies")
    assert_holds(answer("flwr-client", "studies", "--state", "states/north"), before)
    shown = command("flwr-client", "studies", before[0]["id"], "--state", "states/north").stdout
    assert "approved" in shown and ", ".join(CLASSES) in shown
    assert_holds(answer("flwr-server", "status", "fed"), expected("status"))


def test_an_unfinished_simulation_goes_on_with_the_same_command(stored):
    run = stored / "runs/plain"
    (first,) = rounds(run)
    said = command(
        "flwr-sim", "run", *APT, "state=states/simulation", "data=sites", "out=runs/plain", "rounds=3"
    ).stderr
    assert "Resuming after round 1" in said and "films have changed" not in said
    assert_holds(rounds(run)[0], first)
    assert [line["sites"] for line in rounds(run)] == [SITES] * 3
    assert metrics(run)["test"]["all"]["balanced_accuracy"] > 0.8


@pytest.mark.slow
def test_a_run_with_the_disease_first_is_extended_continued_and_compared(stored, open_page):
    run = stored / "runs/tb"
    before = rounds(run)
    simulate(run, "rounds=4")
    assert_holds(rounds(run)[:-1], before)
    continued = simulate(stored / "continued", "rounds=1", init=run / "model", data=stored / "tb")
    for each in (run, continued):
        found = metrics(each)["test"]["all"]
        assert (found["healthy"], found["focus"]) == ("negative", ["tuberculosis"])
        assert found["auroc"]["tuberculosis"] > 0.9
    assert [each.run for each in load_model(continued / "model")[1].earlier] == [metrics(run)["run"]]
    command("flwr-server", "compare", run / "earlier/rounds-3", continued, "--out", "both.html")
    assert "tuberculosis" in open_page(stored / "both.html")


def test_a_served_federation_goes_on_with_its_queue_kits_and_state_folders(stored, deployed, open_page):
    move_to_a_free_port(stored)
    secure, audit = stored / "runs/secure", stored / "states/north/audit.jsonl"
    (first,), logged = rounds(secure), audit.read_bytes()
    same = ["run", "fed", "out=runs/secure", *APT, "rounds=3", "study=Second", "--detach"]
    assert "already job 2" in command("flwr-server", *same).stderr
    allow_unmasked(stored / "sites/east")  # the upgrade step for the queued run, which is of east alone
    deployed.start("server", "flwr-server", "serve", "fed")
    for name in SITES:
        places = ["--kit", f"kits/{name}.kit", "--state", f"states/{name}"]
        deployed.start(name, "flwr-client", "run", f"sites/{name}", *places)

    def approve_what_waits():
        """An approval is of exactly the plan that was read, and a plan now says more."""
        listed = answer("flwr-client", "studies", "--state", "states/north")
        waiting = [study for study in listed if study["status"] == "waiting"]
        for study in waiting:
            command("flwr-client", "approve", study["id"], "--state", "states/north")
        return waiting

    deployed.wait_for_log("north", "waits for a decision")
    (study,) = approve_what_waits()
    assert (study["title"], study["settings"]["min_contributors"]) == ("Second", 3), "it began with a promise of three"
    wait_until(Path("runs/queued/metrics.json").exists)
    wait_until((secure / "metrics.json").exists)
    assert_holds(rounds(secure)[0], first)
    assert [line["sites"] for line in rounds(secure)] == [SITES] * 3 and metrics(secure)["secure_aggregation"]
    assert metrics(secure)["test"]["all"]["balanced_accuracy"] > 0.8

    extension = deployed.start("extension", "flwr-server", "run", "fed", "out=runs/finished", "rounds=4")
    deployed.wait_for_log("north", "waits for a decision", 2)
    approve_what_waits()
    assert extension.wait(120) == 0, deployed.log("extension")
    assert (rounds(stored / "runs/finished")[3]["sites"], metrics(stored / "runs/finished")["rounds"]) == (SITES, 4)
    assert "films have changed" not in deployed.log("server")
    assert audit.read_bytes().startswith(logged)
    command("flwr-client", "audit", "--state", "states/north")
    command("flwr-server", "compare", "runs/finished/earlier/rounds-3", secure, "--out", "both.html")
    assert "balanced accuracy" in open_page(stored / "both.html")
