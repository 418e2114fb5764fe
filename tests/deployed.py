"""A federation of real processes on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
from dataclasses import replace

from flwr.app import Message

from cxrfed.client.oversight.activity import announced
from cxrfed.client.state import StateFolder
from cxrfed.client.transport.causes import LinkDown
from cxrfed.client.transport.conversation import converse
from cxrfed.client.transport.fleet import Link
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Request
from cxrfed.common.storage import to_plain
from cxrfed.server import events, worker
from cxrfed.server.federation import queries
from cxrfed.server.jobs import start
from cxrfed.server.jobs.queue import JobQueue
from cxrfed.server.status import read_status
from cxrfed.server.transport.invitations import FederationFolder
from tests.processes import Forked, program
from tests.support import TINY, allow_unmasked, command, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def hurry():
    """Shortens the pauses of a server that suit a real network and real people."""
    queries._ASK_AGAIN_SECONDS = start._POLL_SECONDS = 0.5
    worker._GRACE_SECONDS = events._DIAL_SECONDS = 2


class Deployed:
    def __init__(self, root, sites):
        self.root, self.sites, self.port, self.out = root, sites, free_port(), root / "run"
        self.folder = FederationFolder(root / "fed")
        self.folder.create("localhost", self.port, None)
        self.processes, self.over = [], threading.Event()
        self.closing = contextlib.ExitStack()

    def invite(self, *names, evaluate_only=False):
        for name in names:
            self.folder.invite(name, self.kit(name), evaluate_only=evaluate_only, public_key=None)

    def kit(self, name):
        return self.root / f"{name}.kit"

    def kit_through(self, name, port):
        """The site's kit, changed to dial a relay's port."""
        self.kit(name).write_text(json.dumps(json.loads(self.kit(name).read_text()) | {"port": port}))
        return self.kit(name)

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def status(self):
        return to_plain(read_status(JobQueue(self.folder)))

    def audit(self, name):
        file = self.root / f"{name}.state/audit.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def start(self, log, name, *words, prepare=None, **options):
        """Forked from a preloaded process. With any option of Popen's, such as env=None, the installed program."""
        log = self.root / f"{log}.log"
        with log.open("a") as file:
            if options:
                process = subprocess.Popen([program(name), *map(str, words)], stdout=file, stderr=file, **options)
            else:
                process = Forked(name, *words, log=log, prepare=prepare or (hurry if name == "flwr-server" else None))
        self.processes.append(process)
        return process

    def server(self, *words, **options):
        return self.start("server", "flwr-server", "run", self.folder.path, f"out={self.out}", *TINY, *words, **options)

    def client(self, name, *words, site=None, **options):
        places = ["--kit", self.kit(name), "--state", self.root / f"{name}.state"]
        return self.start(name, "flwr-client", "run", site or self.sites / name, *places, *words, **options)

    def wait_for_log(self, name, text, times=1):
        wait_until(lambda: self.log(name).count(text) >= times)

    def converse(self, link, app, audit, *, once=False):
        """The client's own loop, in this thread."""
        with announced(
            StateFolder(self.root / "here"), self.root, replace(link.kit, authority=link.session.id), "cpu"
        ) as activity:
            converse(link, app, audit, activity, once=once)

    def puppet(self, name, answer):
        """A site in this process. `answer(request, message, link)` gives a reply, or None for silence."""
        link = Link(self.kit(name), None)

        def serve():
            while not self.over.wait(0.05):
                try:
                    if (message := link.receive()) and (
                        reply := answer(wire.decode(message.content, Request), message, link)
                    ):
                        link.send(Message(wire.encode(reply), reply_to=message))
                except LinkDown:
                    pass

        threading.Thread(target=serve, daemon=True).start()

    def close(self):
        self.over.set()
        self.closing.close()
        for process in self.processes:
            process.kill()
            process.wait()


class Study(Deployed):
    def serve(self, *words):
        server = self.start("server", "flwr-server", "serve", self.folder.path, *words)
        wait_until(lambda: self.status()["serving"])
        return server

    def do(self, name, *words, status=0):
        return command("flwr-server", name, self.folder.path, *words, status=status, cwd=self.root)

    def join(self, name, *words, policy=None, folder=None):
        site = shutil.copytree(folder or self.sites / name, self.root / name)
        allow_unmasked(site, **policy or {})
        self.invite(name)
        return self.client(name, *words, site=site)

    def wait_for_sites(self, *names):
        wait_until(lambda: all(self.status()["sites"][name]["state"] != "offline" for name in names))

    def decide(self, name, decision):
        """On the study that the site was asked last."""
        state = ("--state", self.root / f"{name}.state")
        study = json.loads(command("flwr-client", "studies", "--json", *state).stdout)[-1]
        command("flwr-client", decision, study["id"], *state)
        return study

    def wait_for_approval(self, name):
        def waits():
            status = self.status()
            return status["waiting_for"] == [name] and "approved" in (status["sites"][name]["left_out"] or "")

        wait_until(waits)

    def states(self):
        return [job["state"] for job in self.status()["jobs"]]
