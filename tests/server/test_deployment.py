"""Runs with real processes and real TLS."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from flwr.app import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cxrfed.client.answers.app import call, make_client_app
from cxrfed.client.oversight.audit import AuditLog
from cxrfed.client.refusal import Refuse
from cxrfed.client.transport.fleet import Link
from cxrfed.common.errors import InputError
from cxrfed.common.metrics.bins import BINS
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Code, Describe, Refusal, Reply, Train, Update, Weights
from cxrfed.common.terminal import explain
from cxrfed.server.jobs.run_folder import RunFolder
from tests.deployed import free_port
from tests.processes import die_while_writing
from tests.support import PLAN, THREE_ROUNDS, TINY, command, metrics, rounds, simulate, wait_until, weights
from tests.visits import Visit, hospital_at

NAMES = ("east", "north", "west")


def listening_ports(process):
    sockets = set()
    for file in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            sockets.add(os.readlink(file))
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_a_deployed_run_gives_the_simulations_model(deployed, teachers_run, external):
    deployed.invite("east", "north")
    deployed.invite("abroad", evaluate_only=True)
    key, health = deployed.root / "west.key", free_port()
    command("flwr-client", "keygen", key)
    command(
        "flwr-server",
        "invite",
        deployed.folder.path,
        "west",
        "--out",
        deployed.kit("west"),
        "--public-key",
        f"{key}.pub",
    )
    assert "PRIVATE" not in deployed.kit("west").read_text()
    deployed.kit("east").chmod(0o644)
    server = deployed.server(*THREE_ROUNDS, "--health-port", health)
    clients = [deployed.client("east", "--once"), deployed.client("abroad", "--once", site=external / "abroad")]
    staying = deployed.client("north", env=None)

    wait_until(
        lambda: (
            deployed.status()["waiting_for"] == ["west"] and deployed.status()["sites"]["east"]["state"] != "offline"
        )
    )
    status = json.loads(command("flwr-server", "status", deployed.folder.path, "--json").stdout)
    assert (status["state"], status["rounds"], status["sites"]["west"]["state"]) == ("running", 3, "offline")
    assert "Waiting for west" in command("flwr-server", "status", deployed.folder.path).stdout
    with grpc.insecure_channel(f"127.0.0.1:{health}") as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
    assert (listening_ports(server), listening_ports(staying)) == ({deployed.port, health}, set())
    command("flwr-server", "renew", deployed.folder.path)

    clients.append(deployed.client("west", "--once", "--key", key))
    assert [process.wait(120) for process in (server, *clients)] == [0] * 4, deployed.log("server")
    assert np.array_equal(weights(deployed.out), weights(teachers_run))
    assert metrics(deployed.out)["secure_aggregation"]
    for name in ("north", "west"):
        ours, simulated = (metrics(run)["test"]["sites"][name] for run in (deployed.out, teachers_run))
        assert (ours["confusion"], ours["auroc"]) == (simulated["confusion"], simulated["auroc"])
    (held,) = (deployed.root / "west.state/runs").iterdir()
    assert np.array_equal(weights(held), weights(teachers_run))
    assert metrics(held)["test"]["confusion"] == metrics(teachers_run)["test"]["sites"]["west"]["confusion"]
    assert not {"Train", "StartSum", "Update", "Masked"} & {line["kind"] for line in deployed.audit("abroad")}
    east, size = deployed.audit("east"), weights(teachers_run).size
    assert [line["direction"] for line in east[:4]] == ["in", "out"] * 2
    assert not {"Update", "PixelSums"} & {line["kind"] for line in east}
    # The weights come whole once, and then each round's change in 8 bits a number. Each update leaves in 24.
    large = [(line["direction"], round(line["size"] / size)) for line in east if line["size"] > size]
    assert large[:7] == [("in", 4)] + [("out", 3), ("in", 1)] * 3
    # The test's histograms are about as large as a change. At most one later message holds weights.
    histograms = 8 * 2 * 3 * BINS
    others = [line for line in east if line["size"] > size and not 0 < line["size"] - histograms < 10_000]
    assert len(others) <= 8 and len(large) - len(others) <= 5
    assert json.loads(command("flwr-client", "ledger", "--state", deployed.root / "east.state", "--json").stdout)[
        "unbounded"
    ]
    for secret in (
        key,
        deployed.kit("east"),
        deployed.folder.identity,
        deployed.folder.path,
        deployed.root / "east.state",
    ):
        assert secret.stat().st_mode & 0o077 == 0

    for name in ("east", "west", "abroad"):
        deployed.folder.revoke(name)
    deployed.out = deployed.root / "second"
    assert deployed.server("rounds=1").wait(120) == 0
    staying.send_signal(signal.SIGTERM)
    assert staying.wait(30) == 0
    assert len(list((deployed.root / "north.state/runs").iterdir())) == 2


def test_kills_and_stops_change_nothing(deployed, teachers):
    words = [
        "rounds=10",
        "recipe.min_steps=1",
        "recipe.keep_optimizer=true",
        "recipe.fedadam=0.001",
        "hierarchy=hierarchical",
    ]
    deployed.invite(*NAMES)
    clients, chance = {name: deployed.client(name, "--once") for name in NAMES}, random.Random(0)
    for stop in (signal.SIGKILL, signal.SIGTERM, "mid-write", signal.SIGINT):
        done = len(rounds(deployed.out))
        if stop == "mid-write":
            server = deployed.server(*words, prepare=partial(die_while_writing, "checkpoint.safetensors", skip=1))
            assert server.wait(120) == -signal.SIGKILL
            assert (deployed.out / ".checkpoint.safetensors.partial").stat().st_size > 0
            continue
        server = deployed.server(*words)
        wait_until(lambda done=done: len(rounds(deployed.out)) > done)
        time.sleep(chance.uniform(0, 0.3))
        server.send_signal(stop)
        server.wait(30)
    assert deployed.status()["state"] == "stopped"
    refusal = command(
        "flwr-server", "run", deployed.folder.path, f"out={deployed.out}", *TINY, *words, "seed=5", status=2
    )
    assert "seed was 0 and is now 5" in refusal.stderr

    server, done = deployed.server(*words), len(rounds(deployed.out))
    wait_until(lambda: len(rounds(deployed.out)) > done)
    clients["north"].kill()
    clients["north"] = deployed.client("north", "--once")
    assert [process.wait(120) for process in (server, *clients.values())] == [0] * 4
    assert "Traceback" not in deployed.log("server")
    assert [(line["round"], line["missed"]) for line in rounds(deployed.out)] == [(n, {}) for n in range(1, 11)]
    assert np.array_equal(weights(deployed.out), weights(simulate(deployed.root / "sim", *TINY, *words, data=teachers)))


def test_deadline_quorum_and_revocation(deployed, open_page):
    deployed.invite(*NAMES)
    clients = {name: deployed.client(name, "--once") for name in NAMES}
    for name in NAMES:
        deployed.wait_for_log(name, "Not connected")
    server = deployed.server(
        "rounds=5000", "calibrate=false", "recipe.min_steps=1", "deadline=3", "secure_aggregation=false"
    )

    def signal_all(which, *names):
        for name in names:
            clients[name].send_signal(which)

    wait_until(lambda: any(len(line["sites"]) == 3 for line in rounds(deployed.out)))
    signal_all(signal.SIGSTOP, "west")
    wait_until(lambda: "west" not in rounds(deployed.out)[-1]["sites"])
    signal_all(signal.SIGSTOP, "north")
    deployed.wait_for_log("server", "Waiting for north")
    done = len(rounds(deployed.out))
    deployed.wait_for_log("server", "north (past the deadline)", deployed.log("server").count("north (past") + 1)
    assert len(rounds(deployed.out)) == done
    signal_all(signal.SIGCONT, "north", "west")
    wait_until(lambda: any(len(line["sites"]) == 3 for line in rounds(deployed.out)[done:]))

    deployed.folder.revoke("east")
    done = len(rounds(deployed.out))
    wait_until(lambda: len(rounds(deployed.out)) > done + 2)
    assert clients["east"].wait(120) == 1  # while the server is still there to tell it
    command("flwr-server", "cancel", deployed.folder.path, deployed.out)
    assert server.wait(120) == 0
    assert "revoked this key" in deployed.log("east")
    assert {tuple(line["sites"]) for line in rounds(deployed.out)[done + 1 :]} == {("north", "west")}
    assert "did not answer before the deadline" in open_page(deployed.out / "report.html")


def test_a_policy_that_changes_holds_from_the_next_request(sites, tmp_path):
    site = shutil.copytree(sites / "north", tmp_path / "north")
    visit = Visit(site)
    assert visit.answer(Describe(visit.plan)).trains
    (site / "site.yaml").write_text("policy: {require_dp: true}")
    with pytest.raises(Refuse) as caught:
        visit.train()
    assert caught.value.code is Code.NEEDS_DP
    (site / "site.yaml").write_text("policy: {require_dp: [")
    with pytest.raises(InputError, match="not valid YAML"):
        visit.train()
    (site / "site.yaml").write_text("policy: {min_patients: 1000}")
    assert not visit.answer(Describe(visit.plan)).trains


def test_a_finished_runs_model_goes_only_to_its_members(deployed):
    deployed.invite("east")
    client = deployed.client("east", "--once")
    assert [deployed.server("rounds=1", "calibrate=false").wait(120), client.wait(30)] == [0, 0]
    deployed.invite("north")
    deployed.client("north")
    deployed.wait_for_log("north", "Not connected")
    assert deployed.server("rounds=1", "calibrate=false", "deadline=20").wait(120) == 0
    assert deployed.audit("north") == []
    assert "did not collect" not in deployed.log("server")


def test_bad_false_and_repeated_replies_are_left_out(deployed):
    deployed.invite(*NAMES)
    honest, earlier = hospital_at(deployed.sites / "west", deployed.root), []

    def answer(request, message, link):
        reply = honest.answer(request)
        if not isinstance(request, Train):
            return reply
        for stale in earlier:
            link.send(stale)
        earlier.append(Message(wire.encode(reply), reply_to=message))
        vector = reply.weights.vector
        if request.round == 4:
            vars(earlier[-1].metadata)["_src_node_id"] = deployed.folder.register().members["east"].node_id
            link.send(earlier[-1])
            return reply
        spoilt = {1: vector * np.float32("nan"), 2: vector[1:], 3: vector}[request.round]
        claimed = (10**6, *reply.part_weights[1:]) if request.round == 3 else reply.part_weights
        return Update(Weights(reply.weights.layout, spoilt), claimed, 0.0)

    deployed.puppet("west", answer)
    processes = [
        deployed.server("rounds=4", "recipe.min_steps=1", "strategy=median", "secure_aggregation=false"),
        *(deployed.client(name, "--once") for name in NAMES[:2]),
    ]
    assert [process.wait(120) for process in processes] == [0] * 3
    lines = rounds(deployed.out)
    assert [line["sites"] for line in lines] == [["east", "north"]] * 3 + [list(NAMES)]
    for line, cause in zip(lines, ("not finite", "layout", "counts")):
        assert cause in line["missed"]["west"]
        assert line["missed"]["west"] in deployed.log("server")


def test_no_mark_leaves_a_hospital_even_when_a_film_vanishes(deployed, tmp_path):
    site = shutil.copytree(deployed.sites / "north", tmp_path / "MARKfolder")
    for file in list((site / "images").iterdir()):
        file.rename(file.with_name(f"MARKname{file.name}"))
    sheet = (site / "labels.csv").read_text().replace("images/p", "images/MARKnamep").replace(",p0", ",MARKid0")
    (site / "labels.csv").write_text(sheet)
    film, sent = next((site / "images").iterdir()), []
    deployed.invite(site.name.removeprefix("MARK"))
    local = hospital_at(site, deployed.root)

    class Tap(AuditLog):
        """Sees the very bytes that are sent."""

        def record(self, direction, message, content):
            if direction == "out":
                sent.append((wire.kind_of(message), content))
            if direction == "out" and sent[-1][0] == "Update" and len(sent) < 5:
                film.rename(tmp_path / "away")
                local.read_again()  # as a restart would
            elif direction == "out" and sent[-1][0] == "Refusal":
                (tmp_path / "away").rename(film)

    server = deployed.server("rounds=2")
    deployed.converse(Link(deployed.kit("folder"), None), make_client_app(local), Tap(None, ""), once=True)
    assert server.wait(60) == 0
    assert "Refusal" in dict(sent)
    assert "films or labels have problems" in deployed.log("server")
    written = [file.read_bytes() for folder in (deployed.out, deployed.folder.path) for file in folder.rglob("*.*")]
    for content in (*(content for _, content in sent), *written, deployed.log("server").encode()):
        assert not any(mark in content.lower() for mark in (b"markname", b"markid", b"markfolder"))


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "out-of-memory"),
        (OSError(errno.ENOSPC, "No space left on device", "/films/MARK.png"), "disk-full"),
        (KeyError("MARK"), "internal"),
    ],
)
def test_errors_leave_as_codes(error, code, tiny_run):
    class Failing:
        name = "site"

        def answer(self, request):
            raise error

    reply = call(make_client_app(Failing()), Message(wire.encode(Describe(PLAN)), 5, "query"))
    assert wire.decode(reply.content, Reply) == Refusal(code)


def test_a_full_disk_keeps_the_last_checkpoint(sites, tmp_path, monkeypatch):
    save, sync = RunFolder.save_checkpoint, os.fsync

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_up(self, checkpoint):
        monkeypatch.setattr(os, "fsync", full if len(checkpoint.history.rounds) == 2 else sync)
        save(self, checkpoint)

    monkeypatch.setattr(RunFolder, "save_checkpoint", fill_up)
    with pytest.raises(OSError) as caught:
        simulate(tmp_path / "run", *TINY, "rounds=3", data=sites)
    assert "checkpoint.safetensors: the disk is full" in explain(caught.value)
    assert len(rounds(tmp_path / "run")) == 1
    monkeypatch.undo()
    assert len(rounds(simulate(tmp_path / "run", *TINY, "rounds=3", data=sites))) == 3
