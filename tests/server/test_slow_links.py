"""Large messages over links that are slow or break, two clients with one kit, and a full disk."""

import errno
import logging
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.proto import message_pb2
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.oversight.audit import AuditLog
from cxrfed.client.transport import conversation
from cxrfed.client.transport import fleet as client_link
from cxrfed.client.transport.causes import LinkDown
from cxrfed.client.transport.fleet import Link
from cxrfed.client.transport.session import Session, open_session
from cxrfed.common import transport
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Code, Refusal, Reply
from cxrfed.common.transport import Piece
from cxrfed.server.transport import mailbox
from cxrfed.server.transport.mailbox import Exchange, Sessions
from tests.relay import Relay
from tests.support import wait_until


@pytest.fixture
def said(caplog):
    """All that both ends have logged."""
    logging.getLogger("cxrfed").addHandler(caplog.handler)
    yield lambda: caplog.text
    logging.getLogger("cxrfed").removeHandler(caplog.handler)


def start_site(deployed, name, *, port=None, step=1.0, examples=1):
    """A plain Flower ClientApp, which adds `step` to what it is sent, behind the real client's loop."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays = ArrayRecord({"w": Array(message.content["arrays"]["w"].numpy() + np.float32(step))})
        metrics = MetricRecord({"num-examples": examples})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def run():
        with pytest.raises(LinkDown, match="revoked"):
            deployed.converse(link, app, AuditLog(state / "audit.jsonl", name), once=False)

    state = deployed.root / f"{name}.state"
    state.mkdir()
    link = Link(deployed.kit_through(name, port) if port else deployed.kit(name), None)
    deployed.threads[name] = threading.Thread(target=run, daemon=True)
    deployed.threads[name].start()
    return link


@pytest.fixture(autouse=True)
def end_sites(request, monkeypatch):
    monkeypatch.setattr("cxrfed.server.transport.fleet._HOLD_SECONDS", 0.2)
    if "grid" not in request.fixturenames:
        yield
        return
    request.getfixturevalue("grid")
    deployed = request.getfixturevalue("deployed")
    deployed.threads = {}
    yield
    for name, thread in deployed.threads.items():
        deployed.folder.revoke(name)
        thread.join(10)


def request_of(grid, megabytes):
    values = np.random.default_rng(0).random(int(megabytes * 250_000), np.float32)
    content = RecordDict({"arrays": ArrayRecord({"w": Array(values)})})
    return Message(content, grid.members()["east"].node_id, "train"), values


@pytest.mark.parametrize("silent", [False, True])
def test_a_message_that_outlasts_every_connection_and_timeout_arrives(deployed, grid, said, monkeypatch, silent):
    monkeypatch.setattr(client_link, "_SILENCE_SECONDS", 0.8)
    monkeypatch.setattr(client_link, "_PIECE_SECONDS", 0.05)
    monkeypatch.setattr(transport, "_FIRST_NOTICE_SECONDS", 0.3)
    message, values = request_of(grid, 3)
    relay = deployed.closing.enter_context(Relay(deployed.port, rate=2e6, cut_bytes=1_300_000, silent=silent))
    start_site(deployed, "east", port=relay.port)
    ids, seen, replies = grid.push_messages([message]), [], []
    wait_until(lambda: seen.append(grid.transfer("east")) or replies.extend(grid.pull_messages(ids)) or replies, 60)

    assert np.array_equal(replies[0].content["arrays"]["w"].numpy(), values + np.float32(1))
    assert relay.cuts >= 4
    assert max(relay.carried.values()) < 4e6, "a cut costs a piece, not the message"
    assert [line["direction"] for line in deployed.audit("east")] == ["in", "out"]
    assert min(line["size"] for line in deployed.audit("east")) > 3e6
    for direction in ("download", "upload"):
        done = [each.done for each in seen if each and each.direction == direction]
        assert done == sorted(done) and len(set(done)) > 1
        assert said().count(f"east is {direction}ing") >= 2, "at each end"
    assert grid.transfer("east") is None
    assert "broke or fell silent" in said()
    assert "firewall" not in said()


def test_flowers_own_fedavg_runs_on_the_grid(deployed, grid):
    start_site(deployed, "east", step=1, examples=3)
    start_site(deployed, "west", step=5, examples=1)
    wait_until(lambda: len(grid.connected()) == 2)
    start = ArrayRecord({"w": Array(np.zeros(50_000, np.float32))})
    result = FedAvg(fraction_evaluate=0).start(grid, start, num_rounds=2, timeout=30)
    assert np.array_equal(result.arrays["w"].numpy(), np.full(50_000, 4))


def test_an_unanswered_message_is_taken_back_at_the_timeout(deployed, grid):
    assert grid.send_and_receive([request_of(grid, 0.1)[0]], timeout=0.1) == []
    assert Link(deployed.kit("east"), None).receive() is None


def test_a_reply_that_is_too_large_is_refused_at_its_first_piece(deployed, grid):
    grid.limit_replies(500_000)
    relay = deployed.closing.enter_context(Relay(deployed.port))
    start_site(deployed, "east", port=relay.port)
    (reply,) = grid.send_and_receive([request_of(grid, 2)[0]], timeout=30)
    assert wire.decode(reply.content, Reply) == Refusal(Code.BAD_REQUEST)
    assert relay.carried["up"] < 400_000


def test_a_site_cannot_fetch_or_add_to_the_pieces_of_another(deployed, grid):
    (message_id,) = grid.push_messages([request_of(grid, 1)[0]])
    east, west = (Link(deployed.kit(name), None)._fleet for name in ("east", "west"))
    head = Piece.parse(east.PullMessages(client_link.fleet_pb2.PullMessagesRequest()).message_object_trees[0].object_id)
    piece = str(Piece(message_id, head.size, 0, 10))
    for fleet, allowed in ((west, False), (east, True)):
        assert fleet.PullObject(message_pb2.PullObjectRequest(object_id=piece)).object_found == allowed
        assert (
            fleet.PushObject(message_pb2.PushObjectRequest(object_id=piece, object_content=bytes(10))).stored == allowed
        )


@given(st.binary(min_size=1, max_size=60), st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20)), max_size=30))
def test_pieces_in_any_order_and_repeated_give_a_prefix_of_the_reply(content, spans):
    exchange = Exchange("east", "0" * 32, b"", b"")
    for start, length in spans:
        start, held = min(start, len(content)), len(exchange.reply)
        piece = Piece("0" * 32, len(content), start, min(len(content), start + length))
        assert exchange.write(Piece.parse(str(piece)), content[piece.start : piece.end]) == (start <= held)
        assert exchange.reply == content[: max(held, piece.end) if start <= held else held]


def test_a_transfer_that_stands_still_no_longer_counts(monkeypatch):
    exchange, now = Exchange("east", "0" * 32, b"", bytes(100)), time.monotonic()
    for later, start, counts in ((0, 10, True), (100, 10, True), (200, 10, False), (300, 20, True)):
        monkeypatch.setattr(mailbox, "time", SimpleNamespace(monotonic=lambda later=later: now + later))
        exchange.read(Piece("0" * 32, 100, start, 50))
        assert (exchange.transfer is not None) == counts


def test_the_second_client_with_a_kit_is_refused_at_both_ends(deployed, grid, said, monkeypatch):
    monkeypatch.setattr(mailbox, "_IN_FLIGHT_SECONDS", 0.1)
    start_site(deployed, "east")
    wait_until(grid.connected)
    second = Link(deployed.kit("east"), None)
    assert second.greet(), "`check` works beside a running client"
    with pytest.raises(LinkDown, match="another client is running with this kit"):
        deployed.converse(second, ClientApp(), None, once=False)
    assert "east: a second client with the same kit was refused" in said()
    assert len(grid.send_and_receive([request_of(grid, 0.1)[0]], timeout=30)) == 1
    assert grid.contact("east").trouble == "duplicate"


def test_only_a_client_that_has_ended_is_replaced_at_once(deployed, grid, tmp_path):
    def connect(session):
        link.session = session
        link.heartbeat()

    link = Link(deployed.kit("east"), None)
    with open_session(tmp_path, link.kit) as first:
        connect(first)
        with open_session(tmp_path, link.kit) as beside, pytest.raises(LinkDown, match="a moment ago"):
            connect(beside)
    with open_session(tmp_path, link.kit) as restarted:
        connect(restarted)
    with pytest.raises(LinkDown, match="a moment ago"):
        connect(Session(first.id))


def test_a_client_on_another_machine_takes_over_from_a_silent_one():
    sessions = Sessions()
    steps = [("old", 0), ("new", 1), ("old", 1.5), ("new", 10), ("new", 17), ("old", 18), ("new", 20), ("old", 21)]
    verdicts = [sessions.refusal(name, None, now) for name, now in steps]
    assert verdicts == [None, "contested", None, "contested", None, "contested", None, "duplicate"]


def test_a_client_goes_on_when_its_disk_has_room_again(deployed, grid, said, monkeypatch):
    room, sync = threading.Event(), os.fsync

    def sync_or_fail(descriptor):
        if not room.is_set() and os.readlink(f"/proc/self/fd/{descriptor}").endswith("audit.jsonl"):
            os.ftruncate(descriptor, 0)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_or_fail)
    monkeypatch.setattr(conversation, "_DISK_RETRY_SECONDS", 0.1)
    ids = grid.push_messages([request_of(grid, 0.5)[0]])
    start_site(deployed, "east")
    wait_until(lambda: grid.contact("east").trouble == "disk-full")
    assert grid.pull_messages(ids) == []
    assert grid.silent_for("east") > 0.15, "a site that cannot work does not count as working"
    assert "the disk is full" in said()
    assert "east cannot answer: its disk is full" in said()
    room.set()
    wait_until(lambda: grid.pull_messages(ids))
    assert [line["direction"] for line in deployed.audit("east")] == ["in", "out"]
    assert grid.contact("east").trouble is None


def test_the_grid_knows_a_sites_version_and_device_and_takes_no_other_text(deployed, grid, monkeypatch):
    assert (grid.silent_for("east"), grid.contact("east").last_seen) == (float("inf"), None)
    link = Link(deployed.kit("east"), None)
    link.device = "cuda"
    link.heartbeat()
    contact = grid.contact("east")
    assert (contact.version, contact.device) == (transport.RELEASE, "cuda")
    assert contact.last_seen == pytest.approx(time.time(), abs=10)
    link.device = "MARK"
    monkeypatch.setattr(transport, "RELEASE", "1.2.3+MARK")
    link.heartbeat()
    assert (grid.contact("east").version, grid.contact("east").device) == ("1.2.3", None)


def test_a_mismatch_of_versions_names_both_at_both_ends(deployed, grid, said, monkeypatch):
    ours = f"cxrfed {transport.RELEASE} (protocol {client_link.VERSION})"
    monkeypatch.setattr(client_link, "VERSION", 1)
    monkeypatch.setattr("cxrfed.client.transport.causes.VERSION", 1)
    link = Link(deployed.kit("east"), None)
    intercept = link.intercept

    def as_released(context, call_next):
        def without_release(context):
            del context.request.headers[transport.RELEASE_HEADER]
            return call_next(context)

        return intercept(context, without_release)

    link.intercept = as_released
    with pytest.raises(LinkDown) as caught:
        link.greet()
    assert caught.value.__cause__.response.text == "version", "0.2.1 knows the cause by this word alone"
    assert f"the coordinator runs {ours}, and this is cxrfed {transport.RELEASE} (protocol 1)" in str(caught.value)
    assert f"east is refused: it runs cxrfed 0.2.1 or earlier (protocol 1), and this is {ours}" in said()
    assert grid.contact("east").trouble == "version"
