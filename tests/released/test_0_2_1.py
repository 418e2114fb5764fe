"""What users stored with 0.2.1 opens whole. make_0_2_1.py made the archive with that release."""

from pathlib import Path

import pytest
import yaml

from tests.released.archives import (
    answer,
    assert_holds,
    decompressed,
    expected,
    move_to_a_free_port,
    predicted_again,
    unpacked,
)
from tests.support import TINY, command, metrics, rounds

SITES = ("east", "north", "west")
PRIVATE = ("privacy=dp", "privacy.steps=2")


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    return decompressed("0.2.1", tmp_path_factory)


@pytest.fixture
def stored(archive, tmp_path, monkeypatch):
    return unpacked(archive, tmp_path, monkeypatch)


@pytest.mark.parametrize("run", ["flat", "hierarchical", "dp"])
def test_a_model_predicts_as_it_did(stored, run):
    before, now = predicted_again(run, ("normal", "pneumonia", "covid-19"))
    assert now == before


def test_a_site_that_trained_a_model_is_tested_on_its_test_films_as_in_the_run(stored):
    found = answer("flwr-client", "evaluate", "runs/flat/model", "sites/north", "--state", "states/plain/north")
    assert (found["split"], found["confusion"]) == (
        "test",
        metrics(stored / "runs/flat")["test"]["sites"]["north"]["confusion"],
    )


def test_a_site_file_means_what_it_did(stored):
    from cxrfed.client.config.site_file import read_site_file

    before = expected("check")
    counts = {key: before[key] for key in ("usable", "classes", "patients", "splits", "problems")}
    assert_holds(answer("flwr-client", "check", "sites/north"), counts)
    policy = read_site_file(Path("sites/north")).policy
    assert (policy.min_patients, policy.models, policy.max_side, policy.max_epochs) == (3, ("b0", "test_*"), 300, 2)


@pytest.mark.parametrize("kind", ["plain", "dp"])
def test_a_ledger_shows_what_was_spent(stored, kind):
    assert_holds(answer("flwr-client", "ledger", "--state", f"states/{kind}/north"), expected(f"ledger-{kind}"))


def test_a_federation_folder_keeps_its_sites_and_its_last_run(stored):
    assert_holds(answer("flwr-server", "status", "fed"), expected("status"))


def test_a_finished_run_is_known_and_kept(stored):
    before = {file: file.read_bytes() for file in Path("runs/hierarchical").rglob("*.*")}
    words = ["data=sites", "state=states/simulation", "out=runs/hierarchical", "rounds=1", "hierarchy=hierarchical"]
    assert "finished run" in command("flwr-sim", "run", *TINY, *words, status=2).stderr
    assert {file: file.read_bytes() for file in before} == before


def assert_went_on(run, first, config):
    lines = rounds(run)
    assert [line["round"] for line in lines] == [1, 2, 3]
    assert_holds(lines[0], first)
    assert list(metrics(run)["test"]["sites"]) == list(SITES)
    if privacy := metrics(run)["privacy"]:
        # The sites had answered round 2 when the server died. Its steps may be lost, but not paid for twice.
        assert max(privacy["epsilon"].values()) <= config["privacy"]["epsilon"]
        assert any(line["sites"] == list(SITES) for line in lines[1:])
    else:
        assert all(line["sites"] == list(SITES) for line in lines)
    now = yaml.safe_load((run / "config.yaml").read_text())
    assert now["recipe"]["learning_rate"] == config["recipe"]["learning_rate"]
    assert not now["recipe"].get("within_site") and not now["recipe"].get("lung_crop")


@pytest.mark.parametrize(("name", "words"), [("unfinished", ()), ("unfinished-dp", PRIVATE)])
def test_an_unfinished_simulation_goes_on_with_the_same_command(stored, name, words):
    run = stored / "runs" / name
    (first,), config = rounds(run), yaml.safe_load((run / "config.yaml").read_text())
    same = ["data=sites", "state=states/simulation", f"out=runs/{name}", "rounds=3", *words]
    said = command("flwr-sim", "run", *TINY, *same).stderr
    assert "Resuming after round 1" in said and "films have changed" not in said
    assert_went_on(run, first, config)
    if not words:
        assert metrics(run)["test"]["all"]["balanced_accuracy"] > 0.8, "what round 1 learnt is kept"


def test_an_unfinished_private_deployment_goes_on_with_its_kits_ledgers_and_audit_logs(stored, deployed):
    move_to_a_free_port(stored)
    run, audit = stored / "runs/deployed-dp", stored / "states/dp/north/audit.jsonl"
    (first,), config, logged = rounds(run), yaml.safe_load((run / "config.yaml").read_text()), audit.read_bytes()

    def client(name, site):
        places = ["--kit", f"kits/{name}.kit", "--state", f"states/dp/{name}"]
        return deployed.start(name, "flwr-client", "run", f"sites/{site}", *places, "--once")

    server = deployed.start("server", "flwr-server", "run", "fed", "out=runs/deployed-dp", *TINY, "rounds=3", *PRIVATE)
    assert client("gone", "east").wait(120) == 1
    assert "revoked" in deployed.log("gone")
    clients = [client(name, name) for name in SITES]
    assert [process.wait(180) for process in (server, *clients)] == [0] * 4, deployed.log("server")
    assert_went_on(run, first, config)
    assert len(list(stored.glob("states/dp/*/runs/*/model/model.json"))) == 3

    before, now = expected("ledger-dp"), answer("flwr-client", "ledger", "--state", "states/dp/north")
    assert_holds(now["releases"][: len(before["releases"])], before["releases"])
    assert before["epsilon"] < now["epsilon"] <= 8
    assert audit.read_bytes().startswith(logged) and len(audit.read_bytes()) > len(logged)
    command("flwr-client", "audit", "--state", "states/dp/north")
