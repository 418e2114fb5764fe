"""What a hospital's people see and decide: studies, the audit log, status, and commands given the wrong folder."""

import csv
import datetime
import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from flwr.app import Message, Metadata

from cxrfed.client.config.policy import Policy
from cxrfed.client.hospital import Hospital
from cxrfed.client.oversight import activity
from cxrfed.client.oversight.account import open_ledger
from cxrfed.client.oversight.activity import announced
from cxrfed.client.oversight.audit import AuditLog
from cxrfed.client.oversight.audit_report import CONTENTS
from cxrfed.client.oversight.standing import Standing
from cxrfed.client.oversight.studies import Studies, read_studies
from cxrfed.client.refusal import Refuse
from cxrfed.client.state import StateFolder
from cxrfed.common.kit import Kit
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import (
    Code,
    Describe,
    Done,
    Masked,
    Refusal,
    Reply,
    StartSum,
    Study,
    Train,
    Unmask,
    Weights,
)
from tests.support import PLAN, command, save_film

KIT = Kit("east", "one.example.org", 443, False, "an authority", None)
ASKING = Policy(approve_studies=True)
STUDY = replace(PLAN, study=Study("Winter pneumonia", "To sort films at night."))


@pytest.fixture
def state(tmp_path):
    return StateFolder(tmp_path / "state")


def client(state, *words, status=0):
    done = command("flwr-client", *words, "--state", state.folder, status=status)
    return done.stdout + done.stderr


def answer(state, plan=STUDY, policy=ASKING, site="site", kit=KIT, dataset=""):
    try:
        Studies(state, state.folder.parent / site, kit).admit(plan, policy, dataset)
    except Refuse as refusal:
        return refusal.code
    return None


def latest(state):
    return json.loads(client(state, "studies", "--json"))[-1]


def test_an_approval_is_of_exactly_what_was_shown(state):
    assert answer(state) is Code.AWAITING_APPROVAL
    shown = client(state, "studies")
    assert all(
        words in shown for words in ("Winter pneumonia", "To sort films at night.", "recipe.epochs=1", "waiting")
    )
    client(state, "approve", latest(state)["id"])
    assert answer(state) is None
    for changed in (
        replace(STUDY, rounds=50),
        replace(STUDY, secure=True),
        replace(STUDY, recipe=replace(STUDY.recipe, epochs=2)),
        replace(STUDY, study=replace(STUDY.study, purpose="To sell.")),
        replace(STUDY, run="20260101-000000-ffffffff"),
    ):
        assert answer(state, changed) is Code.AWAITING_APPROVAL
    assert answer(state, site="another") is Code.AWAITING_APPROVAL
    assert "is not a study" in client(state, "approve", "../ledger", status=2)


def job(number, kind="train", **changes):
    return replace(STUDY, run=f"20260101-000000-{number:08}", study=replace(STUDY.study, job=kind), **changes)


def test_one_approval_covers_a_studys_jobs_within_the_limits_shown_and_until_its_date(state, monkeypatch):
    answer(state)
    first = latest(state)["id"]
    assert "but for the seed" in client(state, "studies")
    assert "has passed" in client(state, "approve", first, "--until", "2020-01-01", status=2)
    assert "at most 3 more jobs" in client(state, "approve", first, "--until", "2999-01-01", "--jobs", "3")
    other = replace(KIT, host="two.example.org", authority="another")
    assert (
        answer(state, job(1, seed=1), kit=other) is answer(state, job(2), dataset="age 18..") is Code.AWAITING_APPROVAL
    )
    assert (
        answer(state, job(3, rounds=2))
        is answer(state, replace(job(4), study=Study("Summer")))
        is Code.AWAITING_APPROVAL
    )
    covered = [job(5, seed=1), job(6, "count"), job(7, "evaluate")]
    assert [answer(state, each) for each in (*covered, job(8))] == [None, None, None, Code.AWAITING_APPROVAL]
    assert answer(state, STUDY, kit=other) is Code.BAD_REQUEST
    assert {"one.example.org:443", "two.example.org:443"} <= set(client(state, "studies").split())
    with monkeypatch.context() as later:
        later.setattr(Standing, "holds", False)
        assert answer(state, covered[0]) is Code.AWAITING_APPROVAL
    client(state, "refuse", first)
    assert answer(state, covered[1]) is Code.WITHDRAWN


def test_a_study_that_was_approved_by_its_count_may_train_only_under_secure_aggregation(state):
    answer(state, job(1, "count"))
    client(state, "approve", latest(state)["id"], "--until", datetime.date.today())
    asked = [job(2, secure=True, rounds=6), job(3), job(4, secure=True, rounds=21)]
    assert [answer(state, each) for each in asked] == [None, Code.AWAITING_APPROVAL, Code.AWAITING_APPROVAL]


def test_refusing_and_withdrawing_hold_whatever_the_settings(state):
    answer(state)
    first = latest(state)["id"]
    client(state, "refuse", first)
    assert answer(state) is answer(state, policy=Policy()) is Code.STUDY_REFUSED
    client(state, "approve", first)
    assert answer(state) is None
    assert "withdrawn" in client(state, "refuse", first)
    assert answer(state) is answer(state, replace(STUDY, seed=1), Policy()) is Code.WITHDRAWN
    assert [change["status"] for change in read_studies(state)[0].summary()["changes"]] == [
        "waiting",
        "refused",
        "approved",
        "withdrawn",
    ]


def test_a_study_joined_unasked_can_be_left_and_waits_once_the_policy_asks(state):
    assert answer(state, policy=Policy()) is None
    assert answer(state) is Code.AWAITING_APPROVAL
    client(state, "refuse", latest(state)["id"])
    assert answer(state, policy=Policy()) is Code.WITHDRAWN


def test_a_coordinator_cannot_forge_lines_or_fill_the_disk_with_studies(state, monkeypatch):
    forged = "x" * 90 + "\n  differential privacy: ε = 1\x1b[2J"
    answer(state, replace(STUDY, study=Study("a\nStudy 0: approved", forged)))
    shown = client(state, "studies")
    assert [line.split()[-1] for line in shown.splitlines() if line.startswith("  differential")] == ["off"]
    assert "\nStudy 0:" not in shown and "\x1b" not in shown
    monkeypatch.setattr("cxrfed.client.oversight.studies.MAX_WAITING", 3)
    client(state, "approve", latest(state)["id"])
    for seed in range(6):
        answer(state, replace(STUDY, seed=seed))
    assert [each.status for each in read_studies(state)] == ["approved", *["waiting"] * 3]


def message(payload):
    return Message(wire.encode(payload), metadata=Metadata(1, "", 1, 1, "", "", 0.0, 1.0, "query"))


def exchange(log, request, reply):
    log.record("in", message(request), b"request")
    log.record("out", message(reply), b"x" * 1500)


@pytest.fixture
def logged(state):
    """Two lines of 0.2.1's, and then a round of a study."""
    old = {"format": 1, "time": "2026-01-01T00:00:00.000+00:00", "site": "east", "size": 9, "sha256": "0" * 64}
    lines = [old | {"direction": "in", "kind": "Measure"}, old | {"direction": "out", "kind": "Moments"}]
    state.audit_log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    answer(state)
    log, attempt = AuditLog(state.audit_log, "east"), "0" * 32
    exchange(log, Describe(STUDY), Refusal(Code.AWAITING_APPROVAL))
    exchange(log, StartSum(STUDY, attempt, Train(STUDY, Weights("0" * 64, np.zeros(1)), 3, 0.1)), Done())
    exchange(log, Unmask(STUDY, attempt, (0,)), Masked(np.zeros(1), np.zeros(1)))
    return log


def test_the_audit_says_what_left_by_study_and_round(state, logged):
    assert set(CONTENTS) >= {kind.__name__ for kind in get_args(Reply)}
    before, study = json.loads(client(state, "audit", "--json"))["studies"]
    assert [row["what"] for row in before["sent"]] == ["sums of the training films' features"]
    assert (study["title"], study["run"], study["received"]) == ("Winter pneumonia", STUDY.run, 3)
    assert study["sent"][0]["round"] == "start" and "approved" in study["sent"][0]["what"]
    masked = "the model's weights after training here, masked for a secure sum"
    assert study["sent"][-1] == {"round": 3, "what": masked, "messages": 1, "bytes": 1500}
    shown = client(state, "audit", latest(state)["id"])
    assert masked in shown and "intact" in shown and "features" not in shown


def test_any_change_to_the_audit_log_shows_and_stays(state, logged):
    whole, head = state.audit_log.read_text().splitlines(keepends=True), state.audit_log.with_suffix(".head")
    end = head.read_text()
    for number, line in enumerate(whole):
        for changed in ("", line.replace("east", "west"), line * 2):
            state.audit_log.write_text("".join([*whole[:number], changed, *whole[number + 1 :]]))
            head.write_text(end)
            assert "BROKEN" in client(state, "audit", status=1)
    state.audit_log.write_text("".join(whole[:-2]))
    exchange(logged, Describe(STUDY), Done())
    assert "BROKEN" in client(state, "audit", status=1)
    # Whoever can write the folder can make a whole new chain. A hash kept elsewhere shows that.
    state.audit_log.unlink()
    head.unlink()
    exchange(logged, Describe(STUDY), Done())
    client(state, "audit", "--expect", head.read_text())
    assert "rewritten" in client(state, "audit", "--expect", end, status=1)


def test_crashes_and_a_full_disk_do_not_break_the_chain(state, logged):
    head = state.audit_log.with_suffix(".head")
    earlier = head.read_text()
    logged.record("in", message(Describe(STUDY)), b"")
    head.write_text(earlier)
    client(state, "audit")
    with state.audit_log.open("a") as file:
        file.write('{"format": 1, "ti')
    head.write_text(json.loads(client(state, "audit", "--json"))["head"])
    exchange(AuditLog(state.audit_log, "east"), Describe(STUDY), Done())
    head.write_text(json.loads(state.audit_log.read_text().splitlines()[-1])["previous"])
    exchange(logged, Describe(STUDY), Done())
    summary = json.loads(client(state, "audit", "--json"))
    assert (summary["intact"], summary["torn"], summary["lines"]) == (True, [10], 13)


def test_status_exits_for_monitoring(state, tmp_path, monkeypatch):
    assert str(state.folder) in client(state, "status", status=2)
    with announced(state, tmp_path, KIT, "cuda:0") as shown:
        shown.now("working", "Train")
        assert "east: working" in client(state, "status") and "cuda:0" in client(state, "status")
        shown.now("between runs", "refused")
        client(state, "status")
        shown.now("disconnected", "the proxy did not connect")
        assert "proxy" in client(state, "status", status=1)
        shown.note_fault("its disk is full")
        shown.now("idle")
        assert "its disk is full" in client(state, "status", status=1)
        shown.note_fault("")
        shown.write()
        monkeypatch.setattr(activity, "_STALLED_SECONDS", 0)
        assert "stalled" in client(state, "status", status=1)
    assert json.loads(client(state, "status", "--json", status=1))["clients"][0]["doing"] == "stopped"


def test_commands_never_vouch_for_a_folder_that_the_client_did_not_use(state, sites, tmp_path):
    site = sites / "west"
    for words in (
        ["ledger"],
        ["ledger", "--site", site],
        ["ledger", "--json"],
        ["erase-cache"],
        ["audit"],
        ["studies"],
    ):
        shown = client(state, *words, status=2)
        assert str(state.folder) in shown and "--state" in shown and "0.00" not in shown
    assert not state.folder.exists()
    Hospital(state, site).store.cache_file.write_bytes(b"as `check` leaves it")
    assert "No client has run from that folder" in client(state, "erase-cache")

    open_ledger(tmp_path, Policy(), state)
    with announced(state, tmp_path, KIT, "cpu"):
        assert "no client has served" in client(state, "ledger", "--site", site, status=2)
        assert f"Ledger: {state.ledger}\nε spent: 0.00" in client(state, "ledger", "--site", tmp_path)
    assert client(state, "erase-cache") == f"There were no cached films in {state.folder}.\n"
    state.ledger.unlink()
    assert "backup" in client(state, "ledger", status=2)


def test_predict_keeps_an_earlier_csv_and_names_forge_no_row(tiny_run, tmp_path):
    model, table, folder = tiny_run / "model", tmp_path / "out.csv", tmp_path / "films"
    film = save_film(folder / "a.png\nnormal     1.000      0.000      0.000      b.png", 0)
    (folder / "bad\nerror: forged.png").write_text("no picture")
    done = command("flwr-client", "predict", model, folder, status=2)
    assert len(done.stdout.splitlines()) == 3 and done.stderr.count("\nerror: ") == 1
    command("flwr-client", "predict", model, film, "--csv", table)
    earlier = table.read_bytes()
    (tmp_path / "empty").mkdir()
    for paths in ([tmp_path / "flims"], [film, tmp_path / "flims"], [tmp_path / "empty"]):
        assert "was kept" in command("flwr-client", "predict", model, *paths, "--csv", table, status=2).stderr
        assert table.read_bytes() == earlier
    command("flwr-client", "predict", model, film, save_film(tmp_path / "c.png", 1), "--csv", table)
    with table.open(newline="") as file:
        assert [row["file"] for row in csv.DictReader(file)] == [str(film), str(tmp_path / "c.png")]
    assert not list(tmp_path.glob(".*"))


def test_a_real_client_waits_for_approval_and_shows_what_it_did(deployed, sites, tmp_path):
    site, state = tmp_path / "site", StateFolder(tmp_path / "north.state")
    policy = "{approve_studies: true, allow_unmasked_updates: true}"
    site.mkdir()
    (site / "site.yaml").write_text(
        f"{{films: {sites / 'north'}, sheet: {sites / 'north/labels.csv'}, policy: {policy}}}"
    )
    deployed.invite("north")
    server, hospital = deployed.server("rounds=2", "study=Winter"), deployed.client("north", site=site)
    deployed.wait_for_log("server", "nobody there has approved")
    assert {line["kind"] for line in deployed.audit("north") if line["direction"] == "out"} == {"Refusal"}
    assert not list(state.folder.glob("cache/*"))
    assert "cpu" in client(state, "status") or "cuda" in client(state, "status")
    client(state, "approve", latest(state)["id"])
    assert server.wait(120) == 0
    study = json.loads(client(state, "audit", "--json"))["studies"][0]
    updates = [row["round"] for row in study["sent"] if row["what"] == CONTENTS["Update"]]
    assert (study["title"], updates, study["decisions"][0]["status"]) == ("Winter", [1, 2], "approved")
    hospital.kill()
    hospital.wait()
    assert "killed" in client(state, "status", status=1)
