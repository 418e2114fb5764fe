"""cxrfed's ServerApp and ClientApp under Flower's own runtime."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from cxrfed.client.transport.stock import app as client_app
from cxrfed.common.errors import InputError
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Code, Describe, Description, Refusal, Reply
from cxrfed.server.stock import app as server_app
from cxrfed.server.transport.grid import Member, SiteGrid
from cxrfed.server.transport.stock import StockGrid
from tests.support import PLAN, ROOT, TINY, allow_unmasked, metrics, rounds, simulate, weights

NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


class Nodes(SiteGrid):
    """Stands in for a SuperLink: nodes that are online, and what each answers."""

    def __init__(self, answers):
        super().__init__()
        self.answers, self.online, self.sent = answers, set(answers), []

    def members(self):
        return {}

    def get_node_ids(self):
        return self.online

    def deliver(self, message):
        self.sent.append(message)

    def pull_messages(self, ids):
        asked = [message for message in self.sent if message.metadata.message_id in ids]
        return [self.answers[message.metadata.dst_node_id](message) for message in asked]


def node(**config):
    return lambda message: client_app(message, Context(1, 5, config, RecordDict(), {}))


def describe(**config):
    Nodes({})
    return wire.decode(node(**config)(Message(wire.encode(Describe(PLAN)), 5, "query")).content, Reply)


@pytest.mark.slow
def test_flwr_run_on_a_stock_superlink_gives_the_simulations_model(sites, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*NAMESPACES, "ip", "link", "set", "lo", "up"]).returncode:
        pytest.skip("needs network namespaces")
    # Each message starts a process at each site, so the run has as few as it can: no film is left to score.
    words = [
        *TINY,
        "rounds=1",
        "recipe.validate=false",
        "calibrate=false",
        "threshold=none",
        "secure_aggregation=false",
    ]
    for name in ("east", "north"):
        sheet = allow_unmasked(shutil.copytree(sites / name, tmp_path / "MARKsites" / name)) / "labels.csv"
        sheet.write_text(sheet.read_text().replace(",test", ",train").replace(",val", ",train"))
    done = subprocess.run(
        [
            *NAMESPACES,
            Path(__file__).with_name("stock_daemons.sh"),
            ROOT / "deploy/flower-app",
            f"settings='{' '.join(words)} out={tmp_path / 'run'}'",
            *(tmp_path / "MARKsites").iterdir(),
        ],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (tmp_path / "run/metrics.json").exists(), done.stdout + done.stderr
    assert len(rounds(tmp_path / "run")[0]["sites"]) == 2
    expected = simulate(tmp_path / "simulated", *words, data=tmp_path / "MARKsites")
    assert np.array_equal(weights(tmp_path / "run"), weights(expected))

    (held,) = (tmp_path / "east.state/runs").iterdir()
    assert np.array_equal(weights(held), weights(expected))
    kinds = [json.loads(line)["kind"] for line in (tmp_path / "east.state/audit.jsonl").read_text().splitlines()]
    assert (kinds[:2], kinds[-2:]) == (["Describe", "Description"], ["Finish", "Done"])
    assert "east.state" in (tmp_path / "east.log").read_text(), "the hospital's own log names its paths"
    for text in (done.stdout, done.stderr, (tmp_path / "superlink.log").read_text()):
        assert "MARK" not in text and "east.state" not in text


def test_named_sites_and_one_that_only_tests(teachers, external, tmp_path):
    folders = {7: teachers / "north", 8: external / "abroad"}
    nodes = Nodes({key: node(site=str(folder), **{"evaluate-only": key == 8}) for key, folder in folders.items()})
    config = {"settings": f"{' '.join(TINY)} rounds=1 out={tmp_path}", "sites": "north=7 'far away=8'"}
    server_app(nodes, Context(1, 0, {}, RecordDict(), config | {"evaluate-only": "'far away'"}))
    results = metrics(tmp_path)["test"]
    assert (list(results["sites"]), list(results["external"])) == (["north"], ["far away"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"sites": "a=1 b=2"}, "secure_aggregation=false"),
        ({"sites": "a=1 b=1"}, "repeats"),
        ({"sites": "a"}, "NAME=ID"),
        ({"sites": "a=1", "evaluate-only": "b"}, "not in `sites`"),
        ({"settings": "rounds=1"}, "out=RUN"),
    ],
)
def test_a_run_that_cannot_be_held_is_refused_at_the_start(config, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        server_app(Nodes({}), Context(1, 0, {}, RecordDict(), {"settings": f"out={tmp_path / 'run'}"} | config))
    assert not (tmp_path / "run").exists()


def test_a_site_that_needs_secure_aggregation_refuses_and_no_error_leaves_as_text(sites, tmp_path):
    site = shutil.copytree(sites / "east", tmp_path / "site")
    assert describe(site=str(site), state=str(tmp_path / "state")) == Refusal(Code.UNMASKED_UPDATE)
    allow_unmasked(site)
    assert isinstance(describe(site=str(site), state=str(tmp_path / "state")), Description)
    (tmp_path / "state/ledger.json").write_text("torn")
    assert describe(site=str(site), state=str(tmp_path / "state")) == Refusal(Code.INTERNAL)
    assert describe(site=str(site), state=str(site / "labels.csv")) == Refusal(Code.INTERNAL)
    assert describe() == Refusal(Code.INTERNAL)
    (site / "site.yaml").write_text("policy: {require_secure_aggregation: true}")
    assert describe(site=str(site)) == Refusal(Code.NEEDS_SECURE_SUM)


def test_a_message_waits_for_a_node_that_went_offline(monkeypatch):
    monkeypatch.setattr("cxrfed.server.transport.stock._POLL_SECONDS", 0)
    errors = [Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "/films/MARK.png"), Error(ErrorCode.NODE_UNAVAILABLE)]
    nodes = Nodes({5: lambda message: Message(errors.pop(), reply_to=message)})
    grid = StockGrid(nodes, {"east": Member(5, False)})
    ids = grid.push_messages([Message(wire.encode(Describe(PLAN)), 5, "query")])
    assert grid.pull_messages(ids) == []
    nodes.online = set()
    assert (grid.pull_messages(ids), len(nodes.sent)) == ([], 1)
    nodes.online = {5}
    (reply,) = grid.pull_messages(ids)
    assert (reply.metadata.reply_to_message_id, wire.decode(reply.content, Reply)) == (ids[0], Refusal(Code.INTERNAL))
