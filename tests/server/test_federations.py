"""One client that serves two federations."""

import datetime
import json
import shutil

import pytest

from tests.deployed import Deployed
from tests.support import command, metrics, wait_until


@pytest.fixture
def other(tmp_path, teachers):
    (tmp_path / "other").mkdir()
    federation = Deployed(tmp_path / "other", teachers)
    yield federation
    federation.close()


def test_one_client_serves_two_coordinators_and_one_approval_covers_a_study(deployed, other, teachers, tmp_path):
    site, state = shutil.copytree(teachers / "east", tmp_path / "east"), tmp_path / "east.state"
    (site / "site.yaml").write_text(
        "{policy: {approve_studies: true, allow_unmasked_updates: true}, datasets: {all: {}}}"
    )

    def client(*words):
        return json.loads(command("flwr-client", *words, "--state", state, "--json").stdout)

    for federation in (deployed, other):
        federation.invite("east")
    servers = [each.server("rounds=1", "study=Winter", "dataset=all") for each in (deployed, other)]
    hospital = deployed.client("east", "--kit", other.kit("east"), site=site)
    deployed.wait_for_log("east", "waits for a decision", 2)
    studies = client("studies")
    ports = [json.loads(each.kit("east").read_text())["port"] for each in (deployed, other)]
    assert sorted(study["coordinator"].rpartition(":")[2] for study in studies) == sorted(map(str, ports))
    for study in studies:
        command("flwr-client", "approve", study["id"], "--until", datetime.date.today(), "--state", state)
    assert [server.wait(120) for server in servers] == [0, 0]

    counting = ["count", deployed.folder.path, "study=Winter", "dataset=all"]
    assert deployed.start("count", "flwr-server", *counting).wait(120) == 0
    assert "east offers the data sets all" in deployed.log("count")
    assert client("ledger")["runs"].keys() == {metrics(each.out)["run"] for each in (deployed, other)}
    assert {study["coordinator"] for study in client("audit")["studies"]} == {study["coordinator"] for study in studies}

    command("flwr-server", "revoke", other.folder.path, "east")
    other.start("serving", "flwr-server", "serve", other.folder.path)
    wait_until(lambda: "goes on with its other federations" in deployed.log("east"))
    assert hospital.poll() is None
