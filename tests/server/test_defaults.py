"""What a deployment hides, withholds and refuses when nobody has changed a setting, and what changes that."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch

import cxrfed
from cxrfed.client.answers.responder import Responder
from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.hospital import Hospital
from cxrfed.client.oversight.studies import read_studies, record_decision
from cxrfed.client.refusal import Refuse
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.protocol.held_weights import weights_of
from cxrfed.common.protocol.messages import Code, CountPatients, Describe, Finish, StartSum, Study
from tests.scripted import Hospitals
from tests.support import APT, SHARED, TINY, command, metrics, needs_shared, rounds, simulate, weights
from tests.visits import Visit


def with_policy(site, root, policy):
    copy = shutil.copytree(site, root / site.name)
    (copy / "site.yaml").write_text(f"policy: {{{policy}}}")
    return copy


def card(run):
    return (run / "model/MODEL_CARD.md").read_text()


def verdicts(run):
    return [each["verdict"] for each in metrics(run)["distinctions"]]


def test_two_sites_are_masked_and_told_and_a_simulation_withholds_the_same(deployed, sites):
    deployed.invite("east", "north")
    processes = [
        deployed.server(*APT, "rounds=3"),
        *(deployed.client(n, "--once", site=sites / n) for n in ("east", "north")),
    ]
    assert [process.wait(120) for process in processes] == [0] * 3, deployed.log("server")
    for name in ("east", "north"):
        sent = {line["kind"] for line in deployed.audit(name) if line["direction"] == "out"}
        assert "Masked" in sent and not sent & {"Update", "Histograms", "Placements"}
        assert "each of you can work out the other's update" in deployed.log(name).partition("StartSum")[0]
    notice = 'Just east and north contribute to "normal against pneumonia or covid-19", so each can work out'
    assert notice in deployed.log("server").partition("round 1/")[0] and notice in card(deployed.out)
    state = ["--state", deployed.root / "east.state"]
    (study,) = json.loads(command("flwr-client", "studies", *state, "--json").stdout)
    shown = " ".join(command("flwr-client", "studies", study["id"], *state).stdout.split())
    assert "Where just two hospitals contribute, each can work out the other's update" in shown

    simulation = simulate(deployed.root / "simulation", *APT, "rounds=3", "sites=[east,north]", data=sites)
    assert np.array_equal(weights(deployed.out), weights(simulation))
    for run in (deployed.out, simulation):
        assert verdicts(run)[1] == "withheld"
        assert "too few sites had enough patients of both for a secure sum to hide their updates" in card(run)
        assert metrics(run)["test"]["all"]["confusion_columns"] == ["normal", "pneumonia or covid-19"]
    ours, simulated = (metrics(run)["test"]["sites"]["north"] for run in (deployed.out, simulation))
    assert (ours["confusion"], ours["auroc"]) == (simulated["confusion"], simulated["auroc"])


def test_a_site_that_demands_three_stays_out_of_a_part_with_two(sites, teachers, tmp_path):
    folders = [sites / "east", with_policy(teachers / "north", tmp_path, "min_contributors: 3"), teachers / "west"]
    run = Hospitals(tmp_path, folders).train("rounds=1")
    assert [rounds(run)[0]["contributors"][answer] for answer in ("sick", "covid-19")] == [
        ["east", "north", "west"],
        [],
    ]
    assert verdicts(run)[1] == "withheld" and not metrics(run)["exposures"]


@pytest.mark.parametrize(
    ("policy", "words", "remedy"),
    [
        ("min_contributors: 3", [], "the policy at north demands 3 contributors. Ask them to lower it"),
        ("require_secure_aggregation: true", [], "the policy at north demands 3 contributors"),
        ("", ["secure_aggregation=true"], "secure_aggregation=true demands 3 contributors. Leave that setting out"),
    ],
)
def test_a_demand_that_two_contributors_cannot_meet_is_named(sites, tmp_path, policy, words, remedy):
    grid = Hospitals(tmp_path, [sites / "east", with_policy(sites / "north", tmp_path, policy), sites / "west"])
    with pytest.raises(InputError, match=remedy):
        grid.train(*words)
    assert {type(request) for requests in grid.received.values() for request in requests} == {Describe}


@pytest.mark.parametrize(
    ("word", "remedy"),
    [
        ("quorum=1", "Set quorum=2, or add secure_aggregation=false"),
        ("secure_aggregation=true", "needs 3 training sites, and this run has 2. Add sites, or leave the setting out"),
    ],
)
def test_a_command_that_two_masked_sites_cannot_serve_is_refused_at_its_start(deployed, word, remedy):
    deployed.invite("east", "north")
    done = command("flwr-server", "run", deployed.folder.path, f"out={deployed.out}", *TINY, word, status=2)
    assert remedy in done.stderr and not deployed.out.exists()


def test_a_run_that_can_learn_nothing_ends_before_round_1_and_its_remedy_works(deployed, sites):
    deployed.invite("east", "west")
    east = shutil.copytree(sites / "east", deployed.root / "east")
    deployed.client("east", site=east)
    deployed.client("west", site=sites / "west")
    assert deployed.server("rounds=1").wait(120) == 2
    said = " ".join(deployed.log("server").split())
    assert "only east has enough patients of both" in said and "`allow_unhidden_parts: true`" in said
    assert not (deployed.out / "model").exists() and not rounds(deployed.out)
    assert {line["kind"] for line in deployed.audit("east")} == {"Describe", "Description"}
    (east / "site.yaml").write_text("policy: {allow_unhidden_parts: true}")
    assert deployed.server("rounds=1").wait(120) == 0, deployed.log("server")
    assert rounds(deployed.out)[0]["sites"] == ["east"]


@pytest.mark.parametrize("word", ["sites=[north]", "secure_aggregation=false"])
def test_no_unmasked_update_leaves_until_the_sites_own_file_allows_it(deployed, sites, word):
    deployed.invite("east", "north")
    folders = {name: shutil.copytree(sites / name, deployed.root / name) for name in ("east", "north")}
    for name, folder in folders.items():
        deployed.client(name, site=folder)
    server, line = deployed.server("rounds=1", word), "allow_unmasked_updates: true"
    deployed.wait_for_log("server", "north is left out")
    assert f"`{line}` under `policy:`" in deployed.log("server") and line in deployed.log("north")
    for name in folders:
        assert {each["kind"] for each in deployed.audit(name)} <= {"Describe", "Refusal"}
    for folder in folders.values():
        (folder / "site.yaml").write_text(f"policy:\n  {line}")
    assert server.wait(120) == 0, deployed.log("server")
    assert "Update" in {each["kind"] for each in deployed.audit("north")}


@pytest.mark.parametrize(
    ("policy", "secure", "promise", "enforced"),
    [
        ("", True, "only in a sum of 2 or more. Where just two", 2),
        ("min_contributors: 3", True, "only in a sum of 3 or more.", 3),
        ("require_secure_aggregation: true", True, "only in a sum of 3 or more.", 3),
        ("allow_unhidden_parts: true", True, "wherever no other contributes", 1),
        ("allow_unmasked_updates: true", False, "will also see this site's own update", 1),
        ("", False, "The client will refuse", Code.UNMASKED_UPDATE),
        ("allow_unhidden_parts: true", False, "The client will refuse", Code.UNMASKED_UPDATE),
        ("allow_unmasked_updates: true, min_contributors: 2", False, "The client will refuse", Code.NEEDS_SECURE_SUM),
    ],
)
def test_the_approval_screen_and_the_log_say_what_is_enforced(
    sites, tmp_path, caplog, policy, secure, promise, enforced
):
    site, state = with_policy(sites / "east", tmp_path, policy), StateFolder(tmp_path / "state")
    plan = dataclasses.replace(Visit(site).plan, secure=secure, min_contributors=1 + secure)
    with caplog.at_level("INFO", "cxrfed"):
        try:
            found = Responder("east", HospitalContext(Hospital(state, site)), torch.device("cpu")).answer(
                Describe(plan)
            )
            found, logged = found.min_contributors, caplog.text
        except Refuse as refusal:
            found, logged = refusal.code, str(refusal)
    (study,) = read_studies(state)
    shown = " ".join(command("flwr-client", "studies", study.id, "--state", state.folder).stdout.split())
    assert found == enforced and promise in shown and promise in logged
    assert ("set `min_contributors: 3`" in shown) == (enforced == 2)


def test_a_site_without_patient_ids_refuses_and_a_simulation_says_so(sites, tmp_path, open_page):
    site = shutil.copytree(sites / "east", tmp_path / "east")
    rows = list(csv.reader((site / "labels.csv").read_text().splitlines()))
    (site / "labels.csv").write_text("".join(f"{file},{label},{split}\n" for file, label, _, split in rows))
    visit = Visit(site)
    requests = Describe(visit.plan), CountPatients(dataclasses.replace(visit.plan, study=Study(job="count")))
    for request in requests:
        with pytest.raises(Refuse, match="one_film_per_patient") as caught:
            visit.answer(request)
        assert caught.value.code is Code.NO_PATIENT_IDS
    run, note = simulate(tmp_path / "run", *TINY, "rounds=1", data=site), "films at east have no patient id"
    assert note in card(run) and note in open_page(run / "report.html")
    (site / "site.yaml").write_text("one_film_per_patient: true")
    assert all(visit.answer(request).patients for request in requests)


def test_a_private_run_that_could_report_nothing_stops_after_the_counts(sites, tmp_path):
    folders = [shutil.copytree(sites / "east", tmp_path / name) for name in ("east", "north")]
    for folder in folders:
        sheet = folder / "labels.csv"
        sheet.write_text(sheet.read_text().replace(",val", ",train").replace(",test", ",train"))
        (folder / "site.yaml").write_text("policy: {max_run_epsilon: 100}")
    grid = Hospitals(tmp_path, folders)
    with pytest.raises(InputError, match="too few test patients for any result to stand out from the noise"):
        grid.train("privacy=dp", "privacy.epsilon=100", "classes=[normal,pneumonia]")
    assert [type(request) for request in grid.received["east"]] == [Describe]
    ledger = command("flwr-client", "ledger", "--state", grid.state("east").folder, "--json")
    assert 0 < json.loads(ledger.stdout)["epsilon"] < 20
    assert not (tmp_path / "run/model").exists()


def test_the_card_says_why_an_early_round_was_kept(teachers, tmp_path):
    """Only north has validation films, and it dies in round 2."""
    folders = [shutil.copytree(teachers / "east", tmp_path / "east"), teachers / "north"]
    sheet = folders[0] / "labels.csv"
    sheet.write_text(sheet.read_text().replace(",val", ",train"))

    def is_dead(name, request):
        return name == "north" and (getattr(request, "round", 0) > 1 or len(rounds(tmp_path / "run")) == 1)

    words = ["rounds=2", "quorum=1", "secure_aggregation=false", "recipe.schedule=constant"]
    run = Hospitals(tmp_path, folders, is_dead).train(*words)
    assert metrics(run)["kept_round"] == 1
    assert "Round 1 was kept, since the later rounds could not be validated without north." in card(run)


@pytest.mark.parametrize("refuses", [True, False])
def test_no_weights_go_to_a_site_that_refused_or_never_approved(teachers, tmp_path, refuses):
    def decides(name, request):
        for study in read_studies(grid.state("west")) if refuses else ():
            record_decision(grid.state("west"), study.id, approve=False)

    west = with_policy(teachers / "west", tmp_path, "approve_studies: true")
    grid = Hospitals(tmp_path, [teachers / "east", teachers / "north", west], decides)
    grid.train("rounds=1")
    assert {StartSum, Finish} <= set(map(type, grid.received["east"]))
    assert grid.received["west"] and not any(map(weights_of, grid.received["west"]))
    assert [study.status for study in read_studies(grid.state("west"))] == ["refused" if refuses else "waiting"]


def cut_down(site, folder, step):
    header, *rows = csv.reader((site / "labels.csv").read_text().splitlines())
    (folder / "images").mkdir(parents=True)
    for row in rows[::step]:
        shutil.copyfile(site / row[0], folder / row[0])
    with (folder / "labels.csv").open("w", newline="") as sheet:
        csv.writer(sheet).writerows([header, *rows[::step]])
    return folder


@needs_shared
def test_the_deployed_default_learns_from_real_films(deployed, tmp_path):
    """hannover holds COVID-19 alone, and no other site holds any."""
    steps = {"bethesda": 4, "guangzhou": 3, "hannover": 3}
    deployed.invite(*steps)
    words = [deployed.folder.path, f"out={deployed.out}", "model.side=64", "rounds=2"]
    processes = [deployed.start("server", "flwr-server", "run", *words)]
    for name, step in steps.items():
        processes.append(
            deployed.client(name, "--once", site=cut_down(SHARED / "cxr/sites" / name, tmp_path / name, step))
        )
    assert [process.wait(600) for process in processes] == [0] * 4, deployed.log("server")
    found = metrics(deployed.out)
    assert found["secure_aggregation"] and rounds(deployed.out)[0]["sites"] == ["bethesda", "guangzhou"]
    assert verdicts(deployed.out) == ["supported", "not learnt"]
    assert found["test"]["within"]["healthy_against_sick"]["value"] > 0.75
    (held,) = (deployed.root / "hannover.state/runs").iterdir()
    predictions = cxrfed.load_model(held / "model").predict(SHARED / "cxr/external/castellon/images")
    assert {"pneumonia or covid-19"} <= {each.prediction for each in predictions} <= {"normal", "pneumonia or covid-19"}
