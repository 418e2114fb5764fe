"""What the listening port lets in, and what a hospital is told when it is kept out."""

import datetime
import json
import os
import select
import socket
import ssl
import threading

import httpx
import pytest
from flwr.app import Message
from flwr.supernode import node_auth_http_interceptor

from cxrfed.client.transport import fleet as client_link
from cxrfed.client.transport.causes import LinkDown
from cxrfed.client.transport.fleet import Link, diagnose
from cxrfed.client.transport.proxy import proxy_for
from cxrfed.common.errors import InputError
from cxrfed.common.kit import parse_private
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Done
from cxrfed.server.transport import certificates
from cxrfed.server.transport.invitations import FederationFolder
from tests.relay import Relay
from tests.support import command


def trust(deployed):
    return ssl.create_default_context(cafile=deployed.folder.path / "authority.crt")


def cause(deployed, name="east", **changes):
    kit = deployed.root / "changed.kit"
    kit.write_text(json.dumps(json.loads(deployed.kit(name).read_text()) | changes))
    return diagnose(kit, None)["cause"]


def test_only_fleet_routes_and_only_over_tls(deployed, grid):
    with httpx.Client(base_url=f"https://localhost:{deployed.port}", verify=trust(deployed)) as web:
        for path in ("/v1/control/start-run", "/v1/fleet/register-node", "/v1/fleet/get-fab", "/docs", "/health"):
            assert (web.post(path).status_code, web.get(path).status_code) == (404, 404)
        assert web.post("/v1/fleet/pull-messages").status_code == 401
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://localhost:{deployed.port}/v1/fleet/pull-messages")


@pytest.mark.parametrize(
    ("header", "status"),
    [("Content-Length: 9999999999", b"413"), ("Transfer-Encoding: chunked", b"411"), ("Content-Length: 999", b"401")],
)
@pytest.mark.parametrize("route", ["push-messages", "push-object"])
def test_requests_are_refused_before_their_body_is_sent(deployed, grid, route, header, status):
    plain = socket.create_connection(("localhost", deployed.port), timeout=10)
    with trust(deployed).wrap_socket(plain, server_hostname="localhost") as connection:
        connection.sendall(f"POST /v1/fleet/{route} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status


def test_a_site_cannot_answer_for_another(deployed, grid):
    message = Message(wire.encode(Done()), grid.members()["east"].node_id, "query")
    ids, reply = grid.push_messages([message]), Message(wire.encode(Done()), reply_to=message)
    Link(deployed.kit("west"), None).send(reply)
    assert grid.pull_messages(ids) == []
    east = Link(deployed.kit("east"), None)
    for expected in (1, 0):
        east.send(reply)
        assert len(grid.pull_messages(ids)) == expected


def test_a_flood_is_turned_away(deployed, grid, monkeypatch):
    monkeypatch.setattr("cxrfed.server.transport.fleet._REQUESTS_A_SECOND", 1)
    link = Link(deployed.kit("east"), None)
    with pytest.raises(LinkDown, match="did not accept"):
        for _ in range(100):
            link.greet()


def test_check_names_the_cause(deployed, grid, monkeypatch):
    assert cause(deployed) is None
    assert cause(deployed, site="west") is None
    assert Link(deployed.root / "changed.kit", None).greet() == grid.members()["east"].node_id

    other = FederationFolder(deployed.root / "other")
    other.create("localhost", deployed.port, None)
    other.invite("stranger", deployed.kit("stranger"), evaluate_only=False, public_key=None)
    assert cause(deployed, "stranger") == "certificate"
    assert cause(deployed, private_key=json.loads(deployed.kit("stranger").read_text())["private_key"]) == "uninvited"
    assert cause(deployed, authority="torn") == "kit"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert cause(deployed, port=closed.getsockname()[1]) == "refused"
        with Relay(closed.getsockname()[1]) as forwarder:
            assert cause(deployed, port=forwarder.port) == "closed"

    def fail_with(error):
        def connect(*args, **options):
            raise error

        return connect

    skewed = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=10)
    for target, name, value, expected in (
        (socket, "create_connection", fail_with(socket.gaierror()), "name"),
        (socket, "create_connection", fail_with(TimeoutError()), "firewall"),
        (node_auth_http_interceptor, "now", lambda: skewed, "clock"),
        (client_link, "VERSION", 99, "version"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            assert cause(deployed) == expected

    command("flwr-server", "revoke", deployed.folder.path, "east")
    done = command("flwr-client", "check", deployed.sites / "east", "--kit", deployed.kit("east"), status=1)
    assert "revoked" in done.stdout


def test_renewing_a_certificate_keeps_the_kits(deployed, grid):
    key_file = deployed.folder.path / "authority.key"
    key = parse_private(key_file.read_bytes(), key_file)
    deployed.folder.identity.write_text(certificates.server_identity("localhost", key, days=-1))
    grid.tls.load_cert_chain(deployed.folder.identity)
    assert cause(deployed) == "expired"
    deployed.folder.renew()
    grid.tls.load_cert_chain(deployed.folder.identity)
    assert cause(deployed) is None


def test_the_client_goes_through_a_proxy(deployed, grid, monkeypatch):
    asked = []

    def tunnel(listener):
        with listener.accept()[0] as near, socket.create_connection(("localhost", deployed.port)) as far:
            asked.append(near.recv(4096).split()[:2])
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while ready := select.select([near, far], [], [], 2)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                (far if ready[0] is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, args=(listener,), daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert cause(deployed) is None
    assert asked == [[b"CONNECT", f"localhost:{deployed.port}".encode()]]
    assert cause(deployed) == "proxy"


@pytest.fixture
def environment(monkeypatch):
    def only(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return only


def test_proxy_variables_that_are_not_needed_do_no_harm(deployed, grid, environment):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{closed.getsockname()[1]}"
        for variables in (
            {"HTTPS_PROXY": f"http://{dead}", "NO_PROXY": "localhost,127.0.0.1,[::1]"},
            {"NO_PROXY": "[::1],fd00::/8,*.example.org,<local>,http://[bad"},
            {"ALL_PROXY": f"socks5://{dead}", "no_proxy": "localhost"},
            {"HTTPS_PROXY": "http://127.0.0.1:port", "NO_PROXY": "127.0.0.1 localhost"},
            {"HTTP_PROXY": f"socks://{dead}", "HTTPS_PROXY": " "},
        ):
            environment(**variables)
            assert cause(deployed) is None, variables

        for proxy in (f"socks://me:hunter2@{dead}", "http://me:hunter2@127.0.0.1:port"):
            environment(HTTPS_PROXY=proxy)
            done = command("flwr-client", "check", deployed.sites / "east", "--kit", deployed.kit("east"), status=1)
            assert "Write it as http://HOST:PORT" in done.stdout and "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("host", "covering", "others"),
    [
        (
            "fl.example.org",
            "* example.org .example.org *.EXAMPLE.org fl.example.org:443 https://fl.example.org/ a;fl.example.org",
            "ample.org fl.example.org:80 http://fl.example.org . 10.0.0.0/8 [::1]",
        ),
        ("10.1.2.3", "10.1.2.3 10.1.2.3:443 10.0.0.0/8 10.1.2.1/24", "10.1.2.30 10.2.0.0/16 ::/0"),
        ("fd00::443", "fd00::443 [fd00::443] [fd00:0::443]:443 fd00::/8", "[fd00::443]:80 fd00::443:443 ::1"),
    ],
)
def test_exceptions_as_people_write_them(environment, host, covering, others):
    for entries, expected in ((covering, None), (others, "http://proxy.invalid:3128")):
        for entry in entries.split():
            environment(ALL_PROXY="proxy.invalid:3128", NO_PROXY=f"localhost, {entry},")
            assert proxy_for(host, 443) == expected, entry


def test_nothing_of_a_federation_is_overwritten(deployed):
    deployed.invite("east")
    with pytest.raises(InputError, match="not empty"):
        deployed.folder.create("localhost", 1, None)
    with pytest.raises(InputError, match="exists"):
        deployed.invite("east")
    with pytest.raises(InputError, match="already invited"):
        deployed.folder.invite("east", deployed.kit("again"), evaluate_only=False, public_key=None)


def test_telemetry_is_off():
    from flwr.supercore import telemetry

    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
