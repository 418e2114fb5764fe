"""A standing server and its jobs, with real processes and real TLS."""

import json
import signal

import httpx
import numpy as np
import pytest

from cxrfed.server.jobs.queue import JobQueue
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.deployed import Study, free_port
from tests.released.test_0_2_1 import archive, stored  # noqa: F401
from tests.support import TINY, allow_unmasked, command, metrics, rounds, wait_until, weights

pytestmark = pytest.mark.slow


def test_a_study_from_counting_to_a_test_at_a_new_hospital(study, external, open_page):
    first, second, trial = (study.root / name for name in ("first", "second", "trial"))
    server = study.serve()
    study.join("east")
    study.join("north")
    study.wait_for_sites("east", "north")
    counts = json.loads(study.do("count", "--json").stdout)
    assert counts["sites"]["east"]["patients"] == {"normal": 25, "pneumonia": 25, "covid-19": 25}
    assert counts["could_teach"]["covid-19"] == ["east", "north"]

    assert "Test results of round" in study.do("run", "out=first", *TINY, "rounds=2", "calibrate=false").stdout
    assert [line["sites"] for line in rounds(first)] == [["east", "north"]] * 2
    status = wait_until(lambda: (found := study.status())["state"] == "finished" and found)
    assert (status["sites"]["east"]["state"], status["sites"]["east"]["device"]) == ("connected", "cpu")
    assert status["sites"]["east"]["version"] == metrics(first)["version"]

    # The next job is queued, and the server dies before it can take it.
    study.join("west", policy={"approve_studies": True})
    server.send_signal(signal.SIGSTOP)
    words = ["out=second", "init=first/model", "rounds=5000", "secure_aggregation=false", "calibrate=false"]
    study.do("run", *words, "study=Three sites", "--detach")
    server.kill()
    server.wait()
    status = study.status()
    assert (status["serving"], status["sites"]["east"]["state"]) == (False, "offline")
    assert status["sites"]["east"]["last_contact"] and study.states() == ["finished", "finished", "queued"]
    server = study.serve()

    study.wait_for_approval("west")
    assert rounds(second) == [] and "at the latest" in study.do("status").stdout
    assert study.decide("west", "approve")["title"] == "Three sites"
    assert wait_until(lambda: rounds(second))[0]["sites"] == ["east", "north", "west"]
    study.decide("west", "refuse")
    wait_until(lambda: rounds(second)[-1]["sites"] == ["east", "north"])
    printed = study.do("cancel", "second").stdout
    kept = metrics(second)["kept_round"]  # 0 if the rounds did worse than the model that they started from
    assert f"Test results of {f'round {kept}' if kept else 'the model'}," in printed
    assert metrics(second)["cancelled"] and "withdrawn" in metrics(second)["contributions"]["west"]["left"]
    card = (second / "model/MODEL_CARD.md").read_text()
    assert f"| {metrics(first)['run']} |" in card.partition("## Earlier history")[2] and "withdrawn" in card
    assert not list((study.root / "west.state/runs").glob("*/model"))

    study.join("abroad", folder=external / "abroad")
    study.wait_for_sites("abroad")
    study.do("evaluate", "second/model", "out=trial", "sites=[abroad,east]")
    tested = metrics(trial)["test"]
    assert (tested["external"]["abroad"]["n"], tested["sites"]["east"]["n"]) == (18, 15)
    assert tested["sites"]["east"]["confusion"] == metrics(second)["test"]["sites"]["east"]["confusion"]
    asked_for_weights = {"Refusal", "FrozenWeights", "Done"}
    kinds = {"Describe", "Description", "Evaluate", "Scores", *asked_for_weights}
    assert {line["kind"] for line in study.audit("abroad")} == kinds
    assert "abroad (external)" in open_page(trial / "report.html")

    command("flwr-server", "compare", first, second, trial, "--out", study.root / "all.html")
    assert "not tested on the same films" in open_page(study.root / "all.html")
    server.terminate()
    assert server.wait(30) == 0 and "Traceback" not in study.log("server")


@pytest.fixture(scope="module")
def served(tmp_path_factory, teachers, private_state):
    """Three sites that teach, and a small one. Tests leave the queue empty."""
    study = Study(tmp_path_factory.mktemp("served"), teachers)
    study.console_port = free_port()
    study.serve("--console-port", study.console_port)
    for name in ("east", "north", "west"):
        study.join(name)
    study.join("small", folder=write_site(study.root / "source", PhantomSite((12, 3, 0))))
    study.wait_for_sites("east", "north", "west", "small")
    yield study
    study.close()


THREE = (*TINY, "sites=[east,north,west]", "calibrate=false")


def test_a_count_hides_small_groups_spends_nothing_and_heeds_policy(served):
    policy = served.root / "west/site.yaml"
    policy.write_text("policy: {require_dp: true}")
    (served.root / "north/site.yaml").write_text("policy: {approve_studies: true, models: [b5]}")
    try:
        counts = json.loads(served.do("count", "--json", "sites=[east,small,west]").stdout)
        # Its other five healthy patients are in validation and test groups too small to tell of.
        assert counts["sites"]["small"]["patients"] == {"normal": 7, "pneumonia": None, "covid-19": 0}
        assert counts["could_teach"] == {"normal": ["east"], "pneumonia": ["east"], "covid-19": ["east"]}
        assert "differential privacy" in counts["uncounted"]["west"]
        assert "<5" in served.do("count", "sites=[small]").stdout
        # An approval that comes after the deadline holds for the next count.
        wait_until(lambda: "approved" in served.do("count", "sites=[north]", "deadline=1", status=1).stdout)
        served.decide("north", "approve")
        assert "25" in served.do("count", "sites=[north]").stdout
        # Merging two classes must not give the hidden one away.
        merged = json.loads(served.do("count", "--json", "classes=[non-covid,covid-19]", "sites=[small]").stdout)
        assert merged["sites"]["small"]["patients"]["non-covid"] == 7
        assert "No site gave" in served.do("count", "sites=[west]", status=1).stderr
    finally:
        policy.unlink()
        (served.root / "north/site.yaml").unlink()
    ledger = json.loads(command("flwr-client", "ledger", "--state", served.root / "small.state", "--json").stdout)
    assert (ledger["epsilon"], ledger["unbounded"]) == (0, False)
    assert "rounds: is not a setting of count" in served.do("count", "rounds=2", status=2).stderr
    assert "nobody is not invited" in served.do("count", "sites=[nobody]", status=2).stderr


def test_a_secure_run_is_extended_and_loses_nothing_to_an_interruption(served):
    run, whole = served.root / "extended", served.root / "whole"
    words = (*THREE, "recipe.schedule=constant", "recipe.keep_optimizer=false")
    served.do("run", "out=extended", *words, "rounds=1")
    before = {file.name: file.read_bytes() for file in (run / "metrics.json", *(run / "model").iterdir())}
    assert metrics(run)["secure_aggregation"] and "small" not in metrics(run)["data"]
    assert not any(line.get("run") == metrics(run)["run"] for line in served.audit("small"))

    (served.root / "west/site.yaml").write_text("policy: {approve_studies: true}")
    served.do("run", "out=extended", "rounds=9", "--detach")
    served.wait_for_approval("west")
    assert "had made nothing new" in served.do("cancel", "extended").stdout and served.states()[-1] == "cancelled"
    (served.root / "west/site.yaml").unlink()
    assert {name: next(run.glob(f"**/{name}")).read_bytes() for name in before} == before
    assert "rounds: 1\n" in (run / "config.yaml").read_text() and not (run / "checkpoint.safetensors").exists()

    served.do("run", "out=extended", "rounds=2")
    served.do("run", "out=whole", *words, "rounds=2")
    assert [line["train_loss"] for line in rounds(run)] == [line["train_loss"] for line in rounds(whole)]
    assert np.array_equal(weights(run), weights(whole)) and metrics(run)["extended_after"] == [1]
    assert (run / "earlier/rounds-1/model/model.safetensors").read_bytes() == before["model.safetensors"]
    (held,) = (served.root / "east.state/runs").glob(f"{metrics(run)['run']}*")
    assert json.loads((held / "model/model.json").read_text())["provenance"]["rounds"] == 2
    assert "rounds was 2 and is now 1" in served.do("run", "out=extended", "rounds=1", status=2).stderr

    served.do("evaluate", "extended/model", "out=again", "sites=[east,north,west]")
    assert metrics(served.root / "again")["test"] == metrics(run)["test"]
    # With more noise, chance would decide whether so few test patients can give a figure.
    (served.root / "east/site.yaml").write_text("policy: {min_patients: 1, max_run_epsilon: 100}")
    try:
        served.do("evaluate", "extended/model", "out=private", "sites=[east]", "privacy=dp", "privacy.epsilon=100")
    finally:
        allow_unmasked(served.root / "east")
    assert 0 < metrics(served.root / "private")["privacy"]["epsilon"]["east"] <= 100


def test_a_secure_run_goes_on_at_its_deadline_and_shows_who_is_left_out_to_its_end(served):
    policy = served.root / "small/site.yaml"
    policy.write_text("policy: {approve_studies: true}")
    served.do("run", "out=without", *TINY, "rounds=5000", "deadline=12", "calibrate=false", "--detach")
    wait_until(lambda: rounds(served.root / "without"))
    assert "not approved the study when it was last asked" in served.status()["sites"]["small"]["left_out"]
    served.decide("small", "refuse")
    wait_until(lambda: "refused" in served.status()["sites"]["small"]["left_out"])
    done, seen = len(rounds(served.root / "without")), set()

    def look():
        status = served.status()
        seen.add(
            (status["sites"]["small"]["part"], "small" in status["waiting_for"], bool(status["jobs"][-1]["remedies"]))
        )

    wait_until(lambda: look() or len(rounds(served.root / "without")) > done + 1)
    served.do("cancel", "without")
    policy.unlink()
    parts = {name: site["part"] for name, site in served.status()["sites"].items()}
    assert parts == {"east": "trains", "north": "trains", "west": "trains", "small": "left out"}
    assert seen == {("left out", False, False)} and metrics(served.root / "without")["secure_aggregation"]


def test_jobs_take_turns_and_one_that_fails_holds_up_none(served):
    served.do("run", "out=long", *THREE, "rounds=5000", "--detach")
    for name in ("dropped", "spoilt", "last"):
        served.do("run", f"out={name}", *TINY, "sites=[east]", "rounds=1", "--detach")
    assert "already job" in served.do("run", "out=long", *THREE, "rounds=5000", "--detach").stderr
    assert "with other settings" in served.do("run", "out=last", *TINY, "seed=3", status=2).stderr
    assert "left the queue" in served.do("cancel", "dropped").stdout
    (served.root / "spoilt").mkdir()
    (served.root / "spoilt/thesis.txt").write_text("mine")
    wait_until(lambda: rounds(served.root / "long"))
    assert served.states()[-4:] == ["running", "cancelled", "queued", "queued"]

    token = (served.folder.path / "console.token").read_text().strip()
    page = httpx.get(f"http://127.0.0.1:{served.console_port}/?token={token}", trust_env=False).text
    assert "of 5000" in page and "data:image/svg+xml" in page and f"/?token={token}" in served.log("server")

    served.do("cancel", "long", "--pause")
    wait_until(lambda: served.states()[-4:] == ["stopped", "cancelled", "failed", "finished"])
    assert "already holds other files" in served.status()["jobs"][-2]["error"]
    assert not (served.root / "dropped").exists() and not (served.root / "long/model").exists()
    served.do("cancel", "long")
    assert metrics(served.root / "long")["rounds"] == len(rounds(served.root / "long"))
    assert "already finished" in served.do("cancel", "long", status=2).stderr
    assert "another server uses it" in served.do("serve", status=2).stderr


def test_ctrl_c_resumes_by_default_and_can_keep_the_best_round(study):
    study.join("east")
    words = ("rounds=5000", "calibrate=false")
    server = study.server(*words)
    wait_until(lambda: rounds(study.out))
    server.send_signal(signal.SIGINT)
    assert server.wait(30) == 1 and "flwr-server cancel" in study.log("server")
    assert study.states() == ["stopped"] and not (study.out / "model").exists()

    done = len(rounds(study.out))
    server = study.server(*words, "--keep-best")
    wait_until(lambda: len(rounds(study.out)) > done)
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == 0, study.log("server")
    assert metrics(study.out)["test"]["all"]["n"] == 15 and study.status()["state"] == "cancelled"
    assert f"cancelled after round {metrics(study.out)['rounds']}," in study.status()["jobs"][-1]["summary"]


def test_a_run_whose_sites_are_gone_can_still_be_cancelled_into_a_model(study, open_page):
    client = study.join("east")
    server = study.server("rounds=5000", "deadline=1")
    wait_until(lambda: rounds(study.out))
    client.kill()
    wait_until(lambda: study.status()["stalled"])
    server.kill()
    server.wait()
    assert study.states() == ["queued"]
    assert "east was not tested" in study.do("cancel", study.out).stdout
    assert "It has not been checked on validation films" in open_page(study.out / "report.html")
    assert weights(study.out).size and not any(entry.is_open for entry in JobQueue(study.folder).entries())


def test_a_model_of_0_2_1_is_tested_at_a_site_that_never_saw_it(served, stored, open_page):  # noqa: F811
    printed = served.do("evaluate", stored / "runs/flat/model", "out=old", "sites=[small]").stdout
    test = metrics(served.root / "old")["test"]
    assert (test["sites"], test["external"]["small"]["n"], test["external"]["small"]["withheld"]) == (
        {},
        12,
        ["pneumonia"],
    )
    assert "small (external)" in printed and "all sites" not in printed
    assert "took no part in making the model" in open_page(served.root / "old/report.html")
