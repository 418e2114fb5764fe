"""Every job ends or steps aside. With real processes and real TLS."""

import json
import shlex
import signal
import time
from pathlib import Path

import pytest
from filelock import FileLock

from cxrfed.common.notify import Notifier
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.support import TINY, command, metrics, rounds, wait_until

pytestmark = pytest.mark.slow


def test_a_run_ends_though_only_a_dead_site_could_serve_its_last_phases(study):
    # Only east has both infections, so only east can calibrate the choice between them.
    large = study.join("east")
    study.join("small", folder=write_site(study.root / "source", PhantomSite((25, 25, 0))))
    for name in ("east", "small"):
        study.wait_for_log(name, "Not connected")
    server = study.server("rounds=3", "quorum=1", "deadline=4", "secure_aggregation=false")
    wait_until(lambda: any("east" in line["sites"] for line in rounds(study.out)))
    large.kill()
    assert server.wait(120) == 0, study.log("server")
    assert metrics(study.out)["rounds"] == 3 and list(metrics(study.out)["untested"]) == ["east"]
    assert "east is left out: it is not connected" in study.log("server")


def test_jobs_short_of_their_quorum_let_others_pass_and_go_on_when_they_can(study):
    study.serve()
    study.join("east")
    north = study.join("north")
    study.invite("west")
    study.wait_for_sites("east", "north")
    long, small = study.root / "long", (*TINY, "calibrate=false", "secure_aggregation=false")
    study.do("run", "out=long", *small, "rounds=5000", "sites=[east,north]", "deadline=5", "--detach")
    wait_until(lambda: rounds(long))
    north.kill()
    # While north still counts as connected, the first job would rightly be tried again after the others.
    wait_until(lambda: study.status()["sites"]["north"]["state"] == "offline")
    study.do("run", "out=unstarted", *small, "sites=[west]", "--detach")
    study.do("run", "out=short", *small, "rounds=1", "sites=[east]", "--detach")

    wait_until(lambda: study.states() == ["queued", "queued", "finished"])
    done, offline = rounds(long), "it is not connected"
    assert [job["waiting_for"] for job in study.status()["jobs"]] == [{"north": offline}, {"west": offline}, {}]
    assert "east" in json.loads(study.do("count", "--json", "sites=[east]").stdout)["sites"]
    assert "has stopped" in study.do("cancel", "unstarted").stdout
    assert [study.log("server").count(f"Starting job {number}") for number in (1, 2)] == [1, 1]

    study.client("north", site=study.root / "north")
    wait_until(lambda: len(rounds(long)) > len(done))
    assert rounds(long)[: len(done)] == done and rounds(long)[-1]["sites"] == ["east", "north"]
    assert "no round to cut short" not in study.do("cancel", "long").stdout and metrics(long)["cancelled"]
    assert study.states()[0] == "cancelled" and study.status()["jobs"][0]["has_results"]


def catches_sigterm(process):
    caught = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def events(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def test_a_job_that_awaits_approval_steps_aside_and_both_sides_are_told(study):
    told, asked, title = study.root / "server.jsonl", study.root / "east.jsonl", f"$(touch {study.root}/ran)"
    study.serve("--notify", f"cat >> {shlex.quote(str(told))}; exit 3")
    study.join("east", "--notify", f"cat >> {shlex.quote(str(asked))}; sleep 3", policy={"approve_studies": True})
    study.join("north")
    study.wait_for_sites("east", "north")
    study.do("run", "out=asked", *TINY, "rounds=1", "sites=[east]", "calibrate=false", f"study={title}", "--detach")
    study.wait_for_approval("east")
    printed = study.do("status").stdout
    assert "flwr-client approve" in printed and "start its client" not in printed and "not chosen" in printed
    wait_until(lambda: events(told))
    assert "25" in study.do("count", "sites=[north]").stdout
    decided = study.decide("east", "approve")
    wait_until(lambda: study.states() == ["finished", "finished"])

    wait_until(lambda: len(events(told)) >= 3)
    assert [(each["event"], each["job"]) for each in events(told)] == [
        ("waiting", 1),
        ("finished", 2),
        ("finished", 1),
    ]
    assert events(told)[0]["study"] == title and "approved" in events(told)[0]["waiting_for"]["east"]
    (event,) = events(asked)
    assert (event["event"], event["id"], event["title"]) == ("awaiting-approval", decided["id"], title)
    assert "the command failed with status 3" in study.log("server") and not (study.root / "ran").exists()


def test_a_failed_job_is_notified_and_sigterm_is_a_clean_stop(study):
    study.invite("east")
    alone = study.server("rounds=1")
    wait_until(lambda: study.status()["stalled"])
    assert "another command's job is running" in study.do("count", status=2).stderr
    study.do("run", "out=spoilt", *TINY, "--detach")
    (study.root / "spoilt").mkdir()
    (study.root / "spoilt/thesis.txt").write_text("mine")
    server = study.serve("--notify", f"cat >> {shlex.quote(str(study.root / 'told'))}")
    study.wait_for_log("server", "Another command has the port")
    alone.terminate()
    assert alone.wait(30) == -signal.SIGTERM
    (failed,) = wait_until(lambda: events(study.root / "told"))
    assert (failed["event"], failed["job"]) == ("failed", 2) and "already holds other files" in failed["error"]
    server.terminate()
    assert server.wait(30) == 0


def test_sigterm_ends_any_command_by_that_signal(study):
    with FileLock(study.folder.path / "register.lock"):
        blocked = study.start("revoke", "flwr-server", "revoke", study.folder.path, "east", env=None)
        wait_until(lambda: catches_sigterm(blocked))
        blocked.terminate()
        assert blocked.wait(30) == -signal.SIGTERM and "Traceback" not in study.log("revoke")


def test_a_command_given_while_serve_starts_is_carried_out_and_serve_stays_up(study):
    study.join("east")
    server = study.start("server", "flwr-server", "serve", study.folder.path, env=None)
    for _ in range(2):
        assert "25" in study.do("count").stdout
        wait_until(lambda: study.status()["serving"])
    assert server.poll() is None and study.states() == ["finished", "finished"]


def test_cancel_does_not_wait_long_for_clients_that_are_gone(study, monkeypatch):
    monkeypatch.setattr("cxrfed.server.worker.OFFLINE_SECONDS", 3)
    monkeypatch.setattr("cxrfed.server.federation.queries._FIRST_REMINDER_SECONDS", 0)
    client = study.join("east")
    server = study.server("rounds=5000")
    wait_until(lambda: rounds(study.out))
    for process in (server, client):
        process.kill()
        process.wait()
    began = time.monotonic()
    done = study.do("cancel", study.out)
    assert time.monotonic() - began < 60 and "Waiting for east (not connected), for at most" in done.stderr
    assert metrics(study.out)["cancelled"]


def test_a_slow_command_holds_up_nobody_and_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("cxrfed.common.notify._TIMEOUT_SECONDS", 1)
    notifier, began = Notifier(f"cat >> {shlex.quote(str(tmp_path / 'told'))}; sleep 600"), time.monotonic()
    for name in ("first", "second"):
        notifier.send(name, "")
    assert time.monotonic() - began < 1
    wait_until(lambda: [each["event"] for each in events(tmp_path / "told")] == ["first", "second"])
    time.sleep(1.5)  # until the second is stopped too


def test_a_site_that_stays_connected_and_never_answers_holds_the_queue_only_until_the_deadline(study):
    study.serve()
    study.join("north")
    study.invite("hung")
    study.puppet("hung", lambda request, message, link: None)
    study.wait_for_sites("north", "hung")
    study.do("run", "out=held", *TINY, "sites=[hung]", "deadline=1", "--detach")
    study.do("run", "out=next", *TINY, "rounds=1", "calibrate=false", "sites=[north]", "--detach")
    wait_until(lambda: study.states()[1] == "finished")
    late = {"hung": "it did not answer before the deadline"}
    wait_until(lambda: study.status()["jobs"][0]["waiting_for"] == late)
    assert "longer `deadline`" in study.do("status").stdout
    pause, resume = map(shlex.split, study.status()["jobs"][0]["remedies"][1]["commands"])
    assert "has stopped" in command(*pause).stdout and "deadline=4" in resume
    command(*resume, "--detach")
    wait_until(lambda: (status := study.status())["job"] == 3 and status["waiting_for"] == ["hung"])
