"""The coordinator's console and the queue behind it."""

import contextlib
import dataclasses
import datetime
import json
import time

import httpx
import pytest

from cxrfed.common.errors import Failure
from cxrfed.common.protocol.messages import Code
from cxrfed.common.storage import held, write_record, write_whole
from cxrfed.server.console.app import console
from cxrfed.server.federation.replies import Cause, explain
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.progress import Progress
from cxrfed.server.scheduler import Scheduler
from cxrfed.server.status import LastContact, Snapshot, StatusWriter, read_status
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
        self.queue.close(self.queue.add(Entry("train", str(root / "done"), {}))[0], "finished")
        self.queue.add(Entry("train", str(self.run), {"study": MARKUP}, state="running"))
        self.queue.add(Entry("evaluate", str(root / "next"), {}))
        contacts = {name: LastContact(time.time(), "0.3.0", "cuda") for name in names[1:]}
        self.names = names
        self.snapshot = Snapshot(
            2, str(self.run), activity="training", rounds=8, connected=names[1:], contacts=contacts
        )
        self.advance(2, waiting_for=names[:1], waiting_until=time.time() + 600)

    def advance(self, done, **changes):
        sites = self.names[4:]
        lines = [
            {"round": n, "train_loss": 1 / n, "val_auroc": 1 - 0.4 / n, "sites": sites} for n in range(1, done + 1)
        ]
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
        assert page.locator("#sites tbody tr").count() == count
        assert page.locator("img").count() == page.locator("img[src^='data:image/']").count() == 1  # the chart
        assert page.inner_text("#sites tbody tr >> nth=0").split()[:4] == ["zurich", "offline,", "awaited", "absent"]
        assert MARKUP in page.inner_text("#sites") and MARKUP in page.inner_text("#jobs")
        assert "Waiting for zurich, until" in page.inner_text("#wait") and "(10 min)" in page.inner_text("#wait")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        staged.advance(4, short_of_quorum=True)
        page.wait_for_selector("text=0.900 in round 4, the latest")
        assert "until enough have answered" in page.inner_text("#wait")
        if count == 40:
            page.click("#report-1")
            assert page.inner_text("body") == "Results"
    if count == 3:
        page.wait_for_selector("#lost")
        with staged.served(port):
            page.wait_for_selector("#lost", state="hidden")
    assert not errors and all(url.startswith((f"http://127.0.0.1:{port}/", "data:")) for url in requests)
    page.close()


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def twenty_sites(root):
    """Of the first four, one is offline, one has not approved, one has refused and one was late."""
    staged = Staged(root, [f"Hospital Universitario {letter}" for letter in "ABCDEFGHIJKLMNOPQRST"])
    reasons = map(explain, (Code.AWAITING_APPROVAL, Code.STUDY_REFUSED, Cause.LATE))
    waiting = {"waiting_for": staged.names[:2], "waiting_until": time.time() + 3 * 86400}
    staged.advance(5, left_out=dict(zip(staged.names[1:], reasons)), seconds_left=4, **waiting)
    return staged


def fetched(staged, path=""):
    with staged.served(free_port()) as address:
        return httpx.get(address.replace("/?", f"/{path}?"), trust_env=False)


def test_the_console_says_who_takes_part_and_what_to_do_also_on_a_phone(tmp_path, page):
    staged = twenty_sites(tmp_path)
    with staged.served(free_port()) as address:
        page.goto(address)
        cells = page.locator("#sites tbody tr td:nth-child(3)").all_inner_texts()
        assert cells == ["absent", "awaits approval", "left out", "left out", *["trains"] * 16]
        assert page.locator("#sites tbody td:nth-child(4)").all_inner_texts() == ["0 of 5"] * 4 + ["5 of 5"] * 16
        colour = "cells => cells.map(cell => getComputedStyle(cell, '::before').color)"
        colours = page.locator("#sites .state").evaluate_all(colour)
        assert colours[-1] not in colours[:4]
        deadline = datetime.datetime.fromtimestamp(staged.snapshot.waiting_until)
        wait, start, approve = page.locator("#wait p").all_inner_texts()
        assert f"until {deadline:%Y-%m-%d}" in wait and "(3 days)" in wait
        assert start.startswith(staged.names[0]) and "start its client" in start
        assert approve.startswith(staged.names[1]) and "flwr-client approve" in approve and "start" not in approve
        assert "`" not in page.inner_text("body") and "left" not in page.inner_text("#progress")
        page.set_viewport_size({"width": 360, "height": 740})
        beyond = "all => all.filter(each => each.getBoundingClientRect().right > innerWidth).length"
        assert page.locator("main *").evaluate_all(beyond) == 0 and page.is_visible("#report-1")


def test_a_refresh_keeps_the_selection_the_focus_and_a_click(tmp_path, page):
    staged = twenty_sites(tmp_path)
    with staged.served(free_port()) as address:
        page.goto(address)
        page.focus("#report-1")
        page.locator("#sites tbody th").last.evaluate("cell => getSelection().selectAllChildren(cell)")
        staged.queue.add(Entry("count", "counted", {}))
        staged.advance(6, connected=staged.names[1:-1])
        page.wait_for_selector("text=in round 6")
        assert page.inner_text("#sites tbody th >> nth=4") == page.evaluate("String(getSelection())").strip()
        assert page.evaluate("document.activeElement.id") == "report-1"
        assert page.locator("#jobs tbody th").all_inner_texts() == ["2", "3", "4", "1"]
        page.hover("#report-1")
        page.mouse.down()
        staged.advance(7)
        page.wait_for_selector("text=in round 7")
        page.mouse.up()
        page.wait_for_url("**/report/1?*")


def test_a_stale_page_says_so_in_view_and_tells_a_new_token_from_a_dead_server(tmp_path, page):
    staged, port = twenty_sites(tmp_path), free_port()
    with staged.served(port) as address:
        page.goto(address)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.wait_for_selector("text=The server does not answer")
    assert page.evaluate("scrollY") > 200 and 0 <= page.locator("#lost").bounding_box()["y"] < 50
    assert page.locator("main").evaluate("main => getComputedStyle(main).filter") == "grayscale(1)"
    (staged.folder.path / "console.token").unlink()
    with staged.served(port):
        page.wait_for_selector("text=The console has a new token")


@pytest.mark.parametrize(
    "damage", ["{", "[]", '{"round": "1"}', '{"round": 1, "val_auroc": "x"}', "[" * 10**5], ids=range(5)
)
def test_damaged_files_cost_the_console_only_what_they_held(tmp_path, damage):
    staged = Staged(tmp_path, ["east"])
    for file in (staged.run / "rounds.jsonl", staged.folder.status):
        file.write_text(damage)
    answer = fetched(staged)
    assert answer.status_code == 200 and "rounds.jsonl: is damaged" in answer.text and "site-east" in answer.text


def test_each_job_links_to_the_report_that_it_wrote(tmp_path):
    staged = Staged(tmp_path, ["east"])
    queue, done = staged.queue, tmp_path / "done"

    def job(state, report=None):
        entry, _ = queue.add(Entry("train", str(done), {}))
        if report:
            time.sleep(0.02)  # the file system's clock is coarse
            (done / "report.html").write_text(report)
        return queue.close(entry, state).number

    cancelled, extended, abandoned = job("cancelled"), job("finished", "Extended"), job("finished")
    assert "Results" in fetched(staged, "report/1").text and fetched(staged, f"report/{extended}").text == "Extended"
    assert [fetched(staged, f"report/{number}").status_code for number in (cancelled, abandoned)] == [404, 404]
    # Release 0.3.0 kept no copies, so only the report in the folder is left, and it is one job's.
    for copy in (staged.folder.path / "jobs").glob("*.html"):
        copy.unlink()
    assert [entry.number for entry in queue.entries() if queue.report_of(entry)] == [extended]


def test_the_curves_are_the_last_runs_and_name_their_round_or_why_there_are_none(tmp_path):
    staged = Staged(tmp_path, ["east"])
    staged.advance(4)
    write_record(staged.run / "metrics.json", {"kept_round": 2})
    staged.queue.close(staged.queue.get(2), "finished")
    staged.queue.add(Entry("train", str(tmp_path / "never"), {}))
    staged.queue.cancel(str(tmp_path / "never"), "keep")
    text = fetched(staged).text
    assert "Learning curves of job 2" in text and "0.800 in round 2, which was kept" in text
    staged.queue.add(Entry("train", str(staged.run), {"privacy": {"mode": "dp"}}, state="running"))
    (staged.run / "rounds.jsonl").write_text('{"round": 1, "train_loss": null, "val_auroc": null}')
    assert "uses differential privacy, so it has no curves" in fetched(staged).text


def test_a_site_that_is_invited_again_starts_with_a_clean_record(tmp_path):
    staged, progress = Staged(tmp_path, ["east"]), Progress(8)
    writer, latest = StatusWriter(staged.folder, FleetGrid(staged.folder)), (staged.queue.get(2), progress)
    staged.advance(1, contacts={"east": LastContact(1.0, trouble="a second client with its kit was refused")})
    progress.leave_out("east", Code.STUDY_REFUSED)
    writer.write(latest)

    def record():
        site = read_status(staged.folder)["sites"]["east"]
        return [bool(site[key]) for key in ("left_out", "trouble", "last_contact")]

    assert record() == [True] * 3
    staged.folder.revoke("east")
    staged.folder.invite("east", tmp_path / "new.kit", evaluate_only=False, public_key=None)
    assert record() == [False] * 3
    writer.write(latest)
    progress.leave_out("east", Cause.REVOKED)
    writer.write(latest)
    assert record() == [False] * 3


def test_no_time_left_is_promised_while_the_job_is_stalled():
    progress = Progress(5)
    progress.begin_round(1)
    progress.finished([100.0], {})
    assert progress.seconds_left == pytest.approx(400, abs=5)
    progress.wait_until(["east"], None)
    assert progress.seconds_left is None
    progress.wait_until(["east"], None, at_work=True)
    assert progress.seconds_left


def test_the_queue_passes_over_a_damaged_job_and_resumes_an_interrupted_one(tmp_path):
    staged = Staged(tmp_path, ["east"])
    (staged.folder.path / "jobs/000001.json").write_text("{")
    as_in_0_3_0 = {"format": 1, "kind": "evaluate", "out": "next", "settings": {}, "number": 3, "state": "queued"}
    (staged.folder.path / "jobs/000003.json").write_text(json.dumps(as_in_0_3_0))
    status = json.loads(command("flwr-server", "status", staged.folder.path, "--json").stdout)
    assert [(job["number"], job["state"]) for job in status["jobs"]] == [(2, "queued"), (3, "queued")]
    queue = JobQueue(staged.folder)
    assert queue.add(Entry("train", str(staged.run), {})) == (queue.get(2), False)
    scheduler = Scheduler(queue, FleetGrid(staged.folder), None)
    queue.close(scheduler.take_next(), "finished")
    assert scheduler.take_next().number == 3 and queue.add(Entry("train", "other", {}))[0].number == 4
