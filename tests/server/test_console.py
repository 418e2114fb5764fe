"""The coordinator's console and the queue behind it."""

import contextlib
import dataclasses
import datetime
import json
import shlex
import time

import httpx
import pytest

from cxrfed.common.errors import Failure
from cxrfed.common.protocol.messages import Code
from cxrfed.common.storage import held, write_record, write_whole
from cxrfed.server.console.app import console
from cxrfed.server.events import Events
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.replies import Cause, explain
from cxrfed.server.federation.waiting import Wait
from cxrfed.server.jobs.queue import JobEntry, JobQueue
from cxrfed.server.scheduler import Scheduler
from cxrfed.server.status import read_status
from cxrfed.server.status_file import LastContact, StatusRecord, StatusWriter
from cxrfed.server.transport.fleet import FleetGrid
from cxrfed.server.transport.invitations import FederationFolder
from tests.deployed import free_port
from tests.support import command

MARKUP = "<img src=x onerror=alert(1)>"


class Staged:
    """A federation's folder as a server leaves it in the middle of a run."""

    def __init__(self, root, names, **settings):
        self.folder = FederationFolder(root / "fed")
        self.folder.create("localhost", 1, None)
        self.queue, self.run = JobQueue(self.folder), root / "run"
        for index, name in enumerate(names):
            self.folder.invite(name, root / f"{index}.kit", evaluate_only=False, public_key=None)
        (root / "done").mkdir()
        (root / "done/report.html").write_text("<h1>Results</h1><script>document.write('ran')</script>")
        self.run.mkdir()
        self.queue.close(self.queue.add(JobEntry("train", str(root / "done"), {}))[0], "finished")
        self.queue.add(
            JobEntry("train", str(self.run), {"study": MARKUP, "deadline": 600.0} | settings, state="running")
        )
        self.queue.add(JobEntry("evaluate", str(root / "next"), {}))
        contacts = {name: LastContact(time.time(), "0.3.0", "cuda") for name in names[1:]}
        self.names = names
        self.record = StatusRecord(
            job=2, run=str(self.run), activity="training", rounds=8, connected=names[1:], contacts=contacts
        )
        wait = Wait(working=tuple(names[1:]), blocked={names[0]: Cause.OFFLINE}, seconds=600, goes_on=True)
        self.advance(2, wait=wait, waiting_until=time.time() + 600)

    def advance(self, done, **changes):
        sites = self.names[4:]
        lines = [
            {"round": n, "train_loss": 1 / n, "val_auroc": 1 - 0.4 / n, "sites": sites} for n in range(1, done + 1)
        ]
        write_whole(self.run / "rounds.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
        self.record = dataclasses.replace(self.record, round=done + 1, **changes)
        write_record(self.folder.status, self.record)

    @contextlib.contextmanager
    def served(self, port):
        with held(self.queue.serve_lock, ""), held(self.folder.run_lock, ""), console(self.folder, port) as address:
            yield address


def test_the_console_wants_its_token_and_host_and_changes_nothing(tmp_path):
    staged, port = Staged(tmp_path, ["east"]), free_port()
    with staged.served(port) as address, httpx.Client(trust_env=False) as client:
        base, _, query = address.partition("?")
        assert base == f"http://127.0.0.1:{port}/" and client.get(address).status_code == 200
        for path in ("", "report/1", "log/1", "settings/1", "?token=", "?token=é", f"?{query}x", "nothing"):
            refused = client.get(base + path)
            assert refused.status_code == 403 and "east" not in refused.text
        for host, status in (("localhost:8000", 200), ("example.org", 400), (f"localhost.example.org:{port}", 400)):
            assert client.get(address, headers={"host": host}).status_code == status
        assert {client.request(method, address).status_code for method in ("POST", "PUT", "DELETE")} == {405}
        for path in (
            "report/2",
            "log/3",
            "card/1",
            "lock/1",
            "report/" + "9" * 400,
            "report/1/..%2f..%2fauthority.key",
            "authority.key",
        ):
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
        assert page.locator("img").count() == page.locator("img[src^='data:image/']").count() == 2  # the charts
        assert page.inner_text("#sites tbody tr >> nth=0").split()[:4] == ["zurich", "offline,", "awaited", "absent"]
        assert MARKUP in page.inner_text("#sites") and MARKUP in page.inner_text("#jobs")
        assert "Waiting for zurich, until" in page.inner_text("#wait") and "(10 min)" in page.inner_text("#wait")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        staged.advance(4, wait=Wait(working=("site 0",), seconds=0, short_of_quorum=True), waiting_until=time.time())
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
    blocked = dict(zip(staged.names, (Cause.OFFLINE, Code.AWAITING_APPROVAL)))
    wait = Wait(working=tuple(staged.names[4:]), blocked=blocked, seconds=3 * 86400, goes_on=True)
    waiting = {"wait": wait, "waiting_until": time.time() + wait.seconds}
    staged.advance(5, left_out=dict(zip(staged.names[1:], reasons)), seconds_left=4, **waiting)
    return staged


def commands(page):
    return page.locator(".command code").all_inner_texts()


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
        deadline = datetime.datetime.fromtimestamp(staged.record.waiting_until)
        wait, start, approve = page.locator("#wait p:not(.where)").all_inner_texts()
        assert wait.startswith(f"Waiting for {staged.names[0]} and {staged.names[1]}, until {deadline:%Y-%m-%d}")
        assert wait.endswith("(3 days). The job then goes on without them.")
        assert start.startswith(staged.names[0]) and "start its client" in start
        assert approve.startswith(staged.names[1]) and "approve it" in approve and "start" not in approve
        assert commands(page) == ["flwr-client run SITE --kit KIT", "flwr-client studies", "flwr-client approve ID"]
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
        staged.queue.add(JobEntry("count", "counted", {}))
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
        entry, _ = queue.add(JobEntry("train", str(done), {}))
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
    assert [entry.number for entry in queue.entries() if queue.results_of(entry)] == [extended]


def test_the_curves_are_the_last_runs_and_name_their_round_or_why_there_are_none(tmp_path):
    staged = Staged(tmp_path, ["east"])
    staged.advance(4)
    write_record(staged.run / "metrics.json", {"kept_round": 2})
    staged.queue.close(staged.queue.get(2), "finished")
    staged.queue.add(JobEntry("train", str(tmp_path / "never"), {}))
    staged.queue.cancel(str(tmp_path / "never"), "keep")
    text = fetched(staged).text
    assert "Learning curves of job 2" in text and "0.800 in round 2, which was kept" in text
    staged.queue.add(JobEntry("train", str(staged.run), {"privacy": {"mode": "dp"}}, state="running"))
    (staged.run / "rounds.jsonl").write_text('{"round": 1, "train_loss": null, "val_auroc": null}')
    assert "uses differential privacy, so it has no curves" in fetched(staged).text


def test_a_site_that_is_invited_again_starts_with_a_clean_record(tmp_path):
    staged, progress = Staged(tmp_path, ["east"]), Progress(8)
    writer, latest = StatusWriter(staged.folder, FleetGrid(staged.folder)), (staged.queue.get(2), progress)
    staged.advance(1, contacts={"east": LastContact(1.0, trouble="a second client with its kit was refused")})
    progress.leave_out("east", Code.STUDY_REFUSED)
    writer.write(latest)

    def record():
        site = read_status(staged.queue).sites["east"]
        return [bool(getattr(site, key)) for key in ("left_out", "trouble", "last_contact")]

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
    progress.finished([100.0])
    assert progress.seconds_left == pytest.approx(400, abs=5)
    progress.wait_until(["east"], None)
    assert progress.seconds_left is None
    progress.note_wait(Wait(working=("east",), seconds=60, short_of_quorum=True))
    assert progress.seconds_left


def test_the_queue_passes_over_a_damaged_job_and_resumes_an_interrupted_one(tmp_path):
    staged = Staged(tmp_path, ["east"])
    (staged.folder.path / "jobs/000001.json").write_text("{")
    as_in_0_3_0 = {"format": 1, "kind": "evaluate", "out": "next", "settings": {}, "number": 3, "state": "queued"}
    (staged.folder.path / "jobs/000003.json").write_text(json.dumps(as_in_0_3_0))
    status = json.loads(command("flwr-server", "status", staged.folder.path, "--json").stdout)
    assert [(job["number"], job["state"]) for job in status["jobs"]] == [(2, "queued"), (3, "queued")]
    queue = JobQueue(staged.folder)
    assert queue.add(JobEntry("train", str(staged.run), {})) == (queue.get(2), False)
    scheduler = Scheduler(queue, FleetGrid(staged.folder), None)
    queue.close(scheduler.take_next(), "finished")
    assert scheduler.take_next().number == 3 and queue.add(JobEntry("train", "other", {}))[0].number == 4
    assert queue.take(4).state == "running" and queue.get(3).state == "queued", "job 3's server has died"


def test_a_job_whose_command_died_under_an_earlier_release_stays_stopped(tmp_path):
    staged = Staged(tmp_path, ["east"])
    file = staged.folder.path / "jobs/000002.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"alone": True, "waiting_for": {}}))
    assert [job.state for job in read_status(staged.queue).jobs] == ["finished", "stopped", "queued"]


@pytest.mark.parametrize("chosen", [None, ["east", "west"]])
def test_a_stalled_job_gets_only_remedies_that_can_help_it_each_ready_to_copy(tmp_path, page, chosen):
    root = tmp_path / "it's $HOME"
    root.mkdir()
    staged = Staged(root, ["far", "east", "west"], sites=chosen)
    wait = Wait(blocked={"west": Code.STUDY_REFUSED}, short_of_quorum=True, lower_quorum=1, invitations=2)
    staged.advance(2, wait=wait, waiting_until=None, left_out={"west": explain(Code.STUDY_REFUSED)})
    fed, run = str(staged.folder.path), str(staged.run)
    expected = [["cancel", fed, run, "--pause"], ["run", fed, f"out={run}", "deadline=600", "quorum=1"]]
    expected += [] if chosen else [["invite", fed, "NAME", "--out", "NAME.kit"]]
    with staged.served(free_port()) as address:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto(address)
        shown, text = commands(page), page.inner_text("#wait")
        assert [shlex.split(each)[1:] for each in shown[2:]] == [*expected, ["cancel", fed, run]]
        assert "no deadline ends this wait" in text and "evoke" not in text
        assert ("invite 2 more sites" in text) == (not chosen)
        page.click(".command button >> nth=3")
        page.wait_for_selector("text=Copied")
        assert page.evaluate("navigator.clipboard.readText()") == shown[3]
        printed = command("flwr-server", "status", fed).stdout
        assert all(f"    {each}\n" in printed for each in shown)
        staged.queue.set_aside(staged.queue.get(2), wait)
        page.reload()
        assert "lets other jobs go first" in page.inner_text("#news-2") and commands(page) == shown


def test_a_site_awaits_approval_only_while_a_job_waits_for_it(tmp_path):
    staged = Staged(tmp_path, ["far", "east"])
    wait = Wait(blocked={"east": Code.AWAITING_APPROVAL}, seconds=60)

    def told():
        status = read_status(staged.queue)
        return status.sites["east"].part, "when it was last asked" in status.sites["east"].left_out

    with staged.served(free_port()):
        staged.advance(1, wait=wait, left_out={"east": explain(Code.AWAITING_APPROVAL)})
        assert told() == ("awaits approval", False)
        assert "goes on without" not in read_status(staged.queue).jobs[1].summary, "no site would be left"
        staged.advance(1, wait=Wait(working=("far",), seconds=60))
        assert told() == ("left out", True)
        staged.advance(1, wait=wait)
        staged.queue.close(staged.queue.get(2), "stopped")
        assert told() == ("left out", True)


class Told(list):
    def send(self, event, message, **facts):
        self.append((event, message, facts))


def test_the_first_message_of_a_wait_names_only_the_missing_site_and_its_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("cxrfed.server.events._DIAL_SECONDS", 0)
    staged, told = Staged(tmp_path, ["far", "east", "west"]), Told()
    with staged.served(free_port()):
        events = Events(staged.queue, told)
        events.look()
        events.look()
    ((event, message, facts),) = told
    assert (event, list(facts["waiting_for"])) == ("waiting", ["far"]) and "east" not in message
    assert "at the latest (10 min). The job then goes on without it." in message and "flwr-client run" in message


def test_cancelled_and_failed_jobs_are_shown_and_told_as_what_they_are(tmp_path, page):
    staged, told = Staged(tmp_path, ["east"]), Told()
    queue, events = staged.queue, Events(staged.queue, told)
    queue.close(queue.get(3), "failed", (f"{MARKUP} holds no model.",), 2)
    queue.close(dataclasses.replace(queue.get(2), cancelled_after=2), "cancelled")
    events.look()
    assert [(event, facts["has_results"]) for event, _, facts in told] == [("cancelled", True), ("failed", False)]
    with staged.served(free_port()) as address:
        page.goto(address)
        assert page.inner_text("#news-2").startswith(told[0][1]) and "cancelled after round 2" in told[0][1]
        assert page.inner_text("#news-3").startswith("Job 3 has failed.") and MARKUP in page.inner_text("#news-3")
        assert page.inner_text("#job-2 .state") == "cancelled, model kept"
        colour = "cell => getComputedStyle(cell, '::before').color"
        assert page.locator("#job-2 .state").evaluate(colour) != page.locator("#job-1 .state").evaluate(colour)
        queue.add(JobEntry("evaluate", queue.get(3).out, {}))
        page.reload()
        assert page.locator("#news-3").count() == 0, "it has been given again"


def counted(staged, normal):
    (folder := staged.folder.path / "counts").mkdir(exist_ok=True)
    entry, _ = staged.queue.add(JobEntry("count", str(folder), {}))
    time.sleep(0.02)  # the file system's clock is coarse
    site = {"patients": {"normal": normal, "covid-19": None}, "min_patients": 5, "evaluate_only": False}
    counts = {"classes": ["normal", "pneumonia", "covid-19"], "sites": {MARKUP: site}}
    counts |= {"distinctions": {"normal or sick": []}, "uncounted": {"far": "it is not connected"}}
    write_record(folder / "metrics.json", counts)
    return staged.queue.close(entry, "finished").number


def test_counts_settings_logs_and_cards_are_shown_as_text(tmp_path, page):
    staged = Staged(tmp_path, ["east"])
    first, _ = counted(staged, 70), counted(staged, 1200)
    (staged.run / "model").mkdir()
    (staged.run / "model/MODEL_CARD.md").write_text(f"# Card\n\n| site | ε |\n|---|---|\n| {MARKUP} | 8 |\n")
    staged.queue.log_file(2).write_text(f"round 1/8: {MARKUP}\n")
    staged.queue.close(staged.queue.get(2), "finished")
    (staged.run / "model/MODEL_CARD.md").write_text("A later job's")
    with staged.served(free_port()) as address:
        page.goto(address)
        assert page.locator("#counts tbody tr > *").all_inner_texts() == [MARKUP, "1,200", "0", "<5"]
        assert "far was not counted: it is not connected" in page.inner_text("#count")
        assert page.inner_text("#job-3 .links").split() == ["settings"]
        places = {f"counts-{first}": ("tbody", "70"), "settings-2": ("pre", "deadline: 600"), "card-2": ("tbody", "8")}
        for link, (place, text) in (places | {"log-2": ("pre", "round 1/8")}).items():
            page.goto(address)
            page.click(f"#{link}")
            assert text in page.inner_text(place) and MARKUP in page.inner_text(place)
            assert page.locator("img").count() == 0
