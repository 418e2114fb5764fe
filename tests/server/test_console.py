"""The coordinator's console and the queue behind it."""

import contextlib
import dataclasses
import json
import time

import httpx
import pytest

from cxrfed.common.errors import Failure
from cxrfed.common.storage import held, write_record, write_whole
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.report.console import console
from cxrfed.server.scheduler import Scheduler
from cxrfed.server.status import LastContact, Snapshot
from cxrfed.server.transport.fleet import FleetGrid
from cxrfed.server.transport.invitations import FederationFolder
from tests.deployed import free_port
from tests.support import command

MARKUP = "<img src=x onerror=alert(1)>"


class Staged:
    """A federation's folder as a server leaves it in the middle of a run."""

    def __init__(self, root, names):
        self.folder = FederationFolder(root / "fed")
        self.folder.create("localhost", 1, None)
        self.queue, self.run = JobQueue(self.folder), root / "run"
        for index, name in enumerate(names):
            self.folder.invite(name, root / f"{index}.kit", evaluate_only=False, public_key=None)
        (root / "done").mkdir()
        (root / "done/report.html").write_text("<h1>Results</h1><script>document.write('ran')</script>")
        self.run.mkdir()
        self.queue.add(Entry("train", str(root / "done"), {}, state="finished"))
        self.queue.add(Entry("train", str(self.run), {"study": MARKUP}, state="running"))
        self.queue.add(Entry("evaluate", str(root / "next"), {}))
        contacts = {name: LastContact(time.time(), "0.3.0", "cuda") for name in names[1:]}
        self.snapshot = Snapshot(
            2, str(self.run), activity="training", rounds=8, connected=names[1:], contacts=contacts
        )
        self.advance(2, waiting_for=names[:1], waiting_until=time.time() + 600)

    def advance(self, done, **changes):
        lines = [{"round": n, "train_loss": 1 / n, "val_auroc": 1 - 0.4 / n} for n in range(1, done + 1)]
        write_whole(self.run / "rounds.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
        self.snapshot = dataclasses.replace(self.snapshot, round=done + 1, **changes)
        write_record(self.folder.status, self.snapshot)

    @contextlib.contextmanager
    def served(self, port):
        with held(self.queue.serve_lock, ""), held(self.folder.run_lock, ""), console(self.folder, port) as address:
            yield address


def test_the_console_wants_its_token_and_host_and_changes_nothing(tmp_path):
    staged, port = Staged(tmp_path, ["east"]), free_port()
    with staged.served(port) as address, httpx.Client(trust_env=False) as client:
        base, _, query = address.partition("?")
        assert base == f"http://127.0.0.1:{port}/" and client.get(address).status_code == 200
        for path in ("", "report/1", "?token=", "?token=é", f"?{query}x", "nothing"):
            refused = client.get(base + path)
            assert refused.status_code == 403 and "east" not in refused.text
        for host, status in (("localhost:8000", 200), ("example.org", 400), (f"localhost.example.org:{port}", 400)):
            assert client.get(address, headers={"host": host}).status_code == status
        assert {client.request(method, address).status_code for method in ("POST", "PUT", "DELETE")} == {405}
        for path in ("report/2", "report/" + "9" * 400, "report/1/..%2f..%2fauthority.key", "authority.key"):
            assert client.get(f"{base}{path}?{query}").status_code == 404
        with pytest.raises(Failure, match="Choose a free port"), console(staged.folder, port):
            pass
    assert (staged.folder.path / "console.token").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("count", [3, 40])
def test_the_console_is_live_offline_and_keeps_text_as_text(count, tmp_path, browser):
    staged = Staged(tmp_path, ["zurich", MARKUP, *(f"site {number}" for number in range(count - 2))])
    page, requests, errors, port = browser.new_page(), [], [], free_port()
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with staged.served(port) as address:
        page.goto(address)
        assert page.locator("#sites tbody tr").count() == count and page.locator("img").count() == 0
        assert page.inner_text("#sites tbody tr >> nth=0").split()[:4] == ["zurich", "trains", "offline,", "awaited"]
        assert MARKUP in page.inner_text("#sites") and MARKUP in page.inner_text("#jobs")
        assert "Waiting for zurich, until" in page.inner_text("#wait") and "(10 min)" in page.inner_text("#wait")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        staged.advance(4, short_of_quorum=True)
        page.wait_for_selector("text=Training loss: 0.250")
        assert "until enough have answered" in page.inner_text("#wait")
        if count == 40:
            page.click("text=report")
            assert page.inner_text("body") == "Results"
    if count == 3:
        page.wait_for_selector("#lost")
        with staged.served(port):
            page.wait_for_selector("#lost", state="hidden")
    assert not errors and all(url.startswith((f"http://127.0.0.1:{port}/", "data:")) for url in requests)
    page.close()


def test_the_queue_passes_over_a_damaged_job_and_resumes_an_interrupted_one(tmp_path):
    staged = Staged(tmp_path, ["east"])
    (staged.folder.path / "jobs/000001.json").write_text("{")
    status = json.loads(command("flwr-server", "status", staged.folder.path, "--json").stdout)
    assert [(job["number"], job["state"]) for job in status["jobs"]] == [(2, "queued"), (3, "queued")]
    queue = JobQueue(staged.folder)
    assert queue.add(Entry("train", str(staged.run), {})) == (queue.get(2), False)
    scheduler = Scheduler(queue, FleetGrid(staged.folder), None)
    queue.close(scheduler.take_next(), "finished")
    assert scheduler.take_next().number == 3 and queue.add(Entry("train", "other", {}))[0].number == 4
