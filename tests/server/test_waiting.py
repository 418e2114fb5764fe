"""Every job ends or steps aside. With real processes and real TLS."""

import json
import time

import pytest

from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.deployed import Study
from tests.support import TINY, metrics, rounds, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def study(tmp_path, teachers):
    federation = Study(tmp_path, teachers)
    yield federation
    federation.close()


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
    assert "Waiting for east" in study.log("server")


def test_jobs_short_of_their_quorum_let_others_pass_and_go_on_when_they_can(study):
    study.serve()
    study.join("east")
    north = study.join("north")
    study.invite("west")
    study.wait_for_sites("east", "north")
    long, small = study.root / "long", (*TINY, "calibrate=false", "secure_aggregation=false")
    study.do("run", "out=long", *small, "rounds=5000", "sites=[east,north]", "deadline=5", "--detach")
    study.do("run", "out=unstarted", *small, "sites=[west]", "--detach")
    study.do("run", "out=short", *small, "rounds=1", "sites=[east]", "--detach")
    wait_until(lambda: rounds(long))
    north.kill()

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


def test_a_job_that_awaits_approval_steps_aside_and_is_asked_again(study):
    study.serve()
    study.join("east", policy={"approve_studies": True})
    study.join("north")
    study.do("run", "out=asked", *TINY, "rounds=1", "sites=[east]", "calibrate=false", "--detach")
    study.wait_for_approval("east")
    assert "25" in study.do("count", "sites=[north]").stdout
    study.decide("east", "approve")
    wait_until(lambda: study.states() == ["finished", "finished"])


def test_a_command_given_while_serve_starts_is_carried_out_and_serve_stays_up(study):
    study.join("east")
    server = study.start("server", "flwr-server", "serve", study.folder.path, env=None)
    for _ in range(2):
        assert "25" in study.do("count").stdout
        wait_until(lambda: study.status()["serving"])
    assert server.poll() is None and study.states() == ["finished", "finished"]


def test_cancel_does_not_wait_long_for_clients_that_are_gone(study):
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
