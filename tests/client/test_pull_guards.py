"""What `flwr-client pull` does with archives, settings and headers that Orthanc does not give."""

import ast
import json
import re
import subprocess
import sys
import threading
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.datadict import keyword_dict
from pynetdicom import AE
from pynetdicom.association import Association

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.decode import read_film
from cxrfed.client.pacs import dimse, pacing, pull
from cxrfed.client.pacs.archive import RETURN_KEYS, UNIQUE_KEYS, FindReply, NotServed
from cxrfed.client.pacs.dicomweb import WebArchive
from cxrfed.client.pacs.questions import PacsQuery
from cxrfed.client.pacs.search import Search
from cxrfed.client.pacs.stripping import KEPT, stripped
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from tests.dicoms import write_dicom
from tests.orthanc import PROTOCOLS, instance, write_site
from tests.support import ROOT, command, film

SHEET = "MRN,date,result\nP1,2021-03-10,normal\nP2,2021-03-10,normal\n"


class PlainArchive:
    """Does the least that PS3.4 asks: no counts, and replies that are cut without a word."""

    def __init__(self, datasets, cap=100):
        self.datasets, self.cap, self.retrieved = datasets, cap, []

    def find(self, level, keys, most_rows=None):
        matches = {}
        for dataset in self.datasets:
            if all(self._fits(keyword, key, dataset.get(keyword, "")) for keyword, key in keys.items()):
                match = {keyword: dataset.get(keyword, "") for keyword in RETURN_KEYS[level]}
                matches[match[UNIQUE_KEYS[level]]] = match
        return FindReply(list(matches.values())[: self.cap])

    @staticmethod
    def _fits(keyword, key, value):
        if keyword in ("StudyDate", "StudyTime") and "-" in key:
            first, last = key.split("-")
            return first <= value <= (last or value)
        if isinstance(key, list):
            return value in key
        return re.fullmatch(re.escape(key).replace(r"\?", ".").replace(r"\*", ".*"), value)

    def retrieve(self, place, take):
        self.retrieved.append(place)
        for dataset in self.datasets:
            if tuple(dataset.get(keyword) for keyword in UNIQUE_KEYS.values())[: len(place)] == place:
                file = BytesIO()
                dataset.save_as(file, enforce_file_format=True)
                take(pydicom.dcmread(BytesIO(file.getvalue())))

    def close(self):
        pass


@pytest.fixture
def pull_from(tmp_path, monkeypatch):
    def pulling(archive, sheet=SHEET, **settings):
        monkeypatch.setattr(pull, "_connect", lambda *args: archive)
        site = write_site(tmp_path / "site", sheet, PROTOCOLS["c-get"] | settings)
        return pull.pull(Hospital(StateFolder(tmp_path / "state"), site))

    return pulling


@given(
    st.lists(st.tuples(st.sampled_from(["P1", "P2"]), st.integers(1, 9), st.integers(0, 3)), max_size=14, unique=True),
    st.integers(1, 5),
)
def test_every_study_is_found_whatever_the_cap(studies, cap):
    datasets = [
        {
            "PatientID": patient,
            "StudyDate": f"2021030{day}",
            "StudyTime": f"08000{second}",
            "StudyInstanceUID": str(uid),
        }
        for uid, (patient, day, second) in enumerate(studies)
    ]
    search = Search(PlainArchive(datasets, cap), pacing.Pacer(PacsSettings(**PROTOCOLS["c-get"])), ("DX",), [])
    windows = (date(2021, 3, 2), date(2021, 3, 4)), (date(2021, 3, 7), date(2021, 3, 8))
    for patient in ("P1", "P2"):
        found = search.studies(PacsQuery("", (patient,), windows))
        wanted = [uid for uid, (own, day, _) in enumerate(studies) if own == patient and day in (2, 3, 4, 7, 8)]
        assert set(found.matches) == set(map(str, wanted))
        assert cap == 1 or not found.may_be_more


def test_a_cap_that_cannot_be_got_round_is_a_failure(pull_from):
    datasets = [instance(film(1), "P1", "20210310", study, StudyTime="080000") for study in (1, 2, 3)]
    summary = pull_from(PlainArchive([*datasets, instance(film(1), "P1", "20210311", 4)], cap=2))
    assert summary.tally.new == 3
    assert [(failure.patient_id, "caps its replies" in failure.why) for failure in summary.failures] == [("P1", True)]


def test_an_archive_without_counts_gives_everything_once(pull_from):
    places = [(series, number) for series in (1, 2, 3) for number in (1, 2, 3)]
    datasets = [instance(film(1), "P1", "20210310", 1, *place) for place in places]
    archive = PlainArchive([*datasets, instance(film(1), "P2", "20210310", 2)], cap=2)
    assert pull_from(archive).tally.new == 10
    archive.retrieved.clear()
    again = pull_from(archive)
    # Only what may have been cut from a list comes again, since nothing else would show a change in it.
    assert (again.failures, again.tally.new, archive.retrieved) == ([], 0, [("2.25.1",), ("2.25.2", "2.25.2.1")])
    archive.datasets[8] = instance(film(1), "P1", "20210310", 1, 3, 4)
    tally = pull_from(archive).tally
    assert (tally.new, tally.erased) == (1, 1)


def test_empty_replies_are_not_believed_without_a_control(pull_from):
    archive = PlainArchive([instance(film(1), "P1", "20210310", 1)])
    assert not pull_from(archive).failures
    summary = pull_from(PlainArchive([]))
    assert (len(summary.failures), summary.store.count_films()) == (2, 1)

    find, calls = archive.find, []
    archive.find = lambda *args: find(*args) if calls or calls.append(1) else FindReply([])
    assert pull_from(archive).outcomes == {"with films": 1, "not in the PACS": 1}


def test_a_study_that_moves_to_another_patient_is_erased(pull_from):
    archive = PlainArchive(
        [instance(film(1), patient, "20210310", study) for study, patient in enumerate(["P1", "P2"])]
    )
    pull_from(archive)
    archive.datasets[0].PatientID = "P9"
    summary = pull_from(archive)
    assert (summary.tally.erased, summary.store.count_films()) == (1, 1)


def test_one_id_of_two_issuers_is_not_guessed(pull_from):
    issuers = enumerate(["EAST", "WEST"])
    archive = PlainArchive([instance(film(1), "P1", "20210310", study, IssuerOfPatientID=by) for study, by in issuers])
    assert "pacs.issuer" in pull_from(archive).failures[0].why
    assert [file.stem for file in pull_from(archive, issuer="WEST").store.root.rglob("*.dcm")] == ["2.25.1.1.1"]


def test_a_uid_is_never_a_path(pull_from):
    summary = pull_from(PlainArchive([instance(film(1), "P1", "20210310", 1, SOPInstanceUID="../../../x")]))
    assert (summary.store.count_films(), "refused" in summary.failures[0].why) == (0, True)


def test_every_tag_that_the_reader_names_is_kept():
    named = set()
    for file in (ROOT / "client" / "images").glob("*.py"):
        if "pydicom" in (source := file.read_text()):
            nodes = list(ast.walk(ast.parse(source)))
            named |= {node.value for node in nodes if isinstance(node, ast.Constant)}
            named |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    read = {keyword for keyword in named & keyword_dict.keys() if keyword and keyword_dict[keyword] >> 16 > 2}
    # A pull applies rejection notes itself, and stores none.
    read -= {"ConceptNameCodeSequence", "ContentSequence", "CurrentRequestedProcedureEvidenceSequence"}
    read -= {"ReferencedSeriesSequence", "ReferencedSOPSequence"}
    assert len(read) > 40 and read - KEPT <= {"Date", "UID"}  # keywords by chance


@pytest.mark.parametrize("syntax", ["ImplicitVRLittleEndian", "ExplicitVRBigEndian", "JPEGLosslessSV1", "RLELossless"])
def test_a_stripped_film_reads_as_before(tmp_path, syntax):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 12])
    table.add_new("LUTData", "US", [int(4095 * (value / 4095) ** 0.5) for value in range(4096)])
    table.LUTExplanation = "Secret"
    header = {"VOILUTSequence": [table], "PatientName": "Secret", "PatientID": "P1", "PatientBirthDate": "19500101"}
    pixels = film(1).astype(np.uint16) * 16
    original = write_dicom(tmp_path / "a.dcm", pixels, getattr(pydicom.uid, syntax), StudyDate="20210310", **header)
    content = stripped(pydicom.dcmread(original))
    (tmp_path / "b.dcm").write_bytes(content)
    before, after = read_film(original), read_film(tmp_path / "b.dcm")
    assert b"Secret" not in content and before[0] == after[0] and before[1].tobytes() == after[1].tobytes()
    with pytest.raises(NotServed):
        stripped(pydicom.dcmread(BytesIO(original.read_bytes()[:-100])))


@pytest.fixture
def web(monkeypatch):
    """Starts a server that gives its replies in turn, the last for ever, and notes each request."""
    servers = []
    monkeypatch.setattr(pacing, "FIRST_WAIT", 0.01)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append((self.path, self.headers))
            status, headers, body = self.server.replies[min(len(self.server.requests), len(self.server.replies)) - 1]
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    def start(*replies):
        server = HTTPServer(("127.0.0.1", 0), Handler)
        server.replies, server.requests, server.url = replies, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_no_redirect_or_proxy_is_followed(web, tmp_path, monkeypatch):
    elsewhere = web((204, {}, b""))
    server = web((307, {"Location": f"{elsewhere.url}/studies"}, b""))
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, elsewhere.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CXRFED_PACS_CREDENTIALS", "a-token")
    done = command("flwr-client", "pull", write_site(tmp_path, SHEET, {"url": server.url}), status=2)
    assert "redirects" in done.stderr and not elsewhere.requests
    ((_, headers),) = server.requests
    assert (headers["Authorization"], f"http://{headers['Host']}") == ("Bearer a-token", server.url)


def test_waits_double_and_heed_retry_after(web, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(pacing.time, "sleep", waits.append)
    server = web((429, {"Retry-After": "7"}, b""), (503, {}, b""))
    done = command("flwr-client", "pull", write_site(tmp_path, SHEET, {"url": server.url, "retries": 4}), status=1)
    assert [wait for wait in waits if wait > 0.001] == [7, 0.02, 0.04, 0.08]
    assert "HTTP 503" in done.stderr and "P1" not in done.stderr


def test_a_login_page_is_no_empty_reply(web, tmp_path):
    server = web((200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"))
    done = command("flwr-client", "pull", write_site(tmp_path, SHEET, {"url": server.url}), status=1)
    assert "not DICOM JSON" in done.stdout


def test_pages_are_followed_and_a_broken_promise_is_a_cap(web, tmp_path):
    def page(*uids, more=False):
        warning = {"Warning": "299 pacs: There are 9 additional results that can be requested"} if more else {}
        return 200, warning, json.dumps([{"0020000D": {"vr": "UI", "Value": [uid]}} for uid in uids]).encode()

    def find(*replies):
        server = web(*replies)
        reply = WebArchive(tmp_path, PacsSettings(server.url), lambda: None).find("STUDY", {"PatientID": "a b+"})
        assert "PatientID=a%20b%2B&" in server.requests[0][0]
        return [match["StudyInstanceUID"] for match in reply.matches], reply.capped

    assert find(page("1", "2", more=True), page("3", more=True), page("4")) == (["1", "2", "3", "4"], False)
    assert find(page("1", "2"), (204, {}, b"")) == (["1", "2"], False)
    assert find(page("1", "2", more=True)) == (["1", "2"], True)
    assert find(page("1", "2", "3"), page("3", "4")) == (["1", "2", "3", "4"], True)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"url": "https://me:hunter2@127.0.0.1/"}, "must not hold a user"),
        ({"url": "127.0.0.1/dicom-web"}, "DICOMweb root"),
        ({"url": "https://127.0.0.1", "password": "hunter2"}, "unknown setting"),
        ({"url": "https://127.0.0.1", "credentials": "me:hunter2"}, "cannot be read"),
        ({"url": "https://127.0.0.1", "aet": "PACS"}, "keep one"),
        ({"url": "http://127.0.0.1", "ca": "ca.pem"}, "https://"),
        ({"host": "127.0.0.1", "port": 104}, "aet, our_aet missing"),
        (PROTOCOLS["c-get"] | {"aet": "A" * 17}, "AE title"),
    ],
)
def test_wrong_settings_are_refused_without_quoting_a_secret(tmp_path, settings, says):
    done = command("flwr-client", "pull", write_site(tmp_path, SHEET, settings), status=2)
    assert says in done.stderr and "hunter2" not in done.stderr


def test_credentials_do_not_cross_a_network_in_the_clear(tmp_path, monkeypatch):
    monkeypatch.setenv("CXRFED_PACS_CREDENTIALS", "me:hunter2")
    with pytest.raises(InputError, match="unencrypted"):
        WebArchive(tmp_path, PacsSettings("http://pacs.invalid"), lambda: None)  # making one sends nothing


def test_the_reactor_thread_cannot_take_a_reply():
    association = Association(AE(), "requestor")
    dimse._keep_replies_for_requests(association)
    association.dimse.msg_queue.put((1, "reply"))
    assert association.dimse.get_msg(block=False) == (None, None)
    assert association.dimse.get_msg(block=True) == (1, "reply")


def sources_with(pattern):
    packages = ("client", "common", "server", "simulation")
    files = (file for package in packages for file in (ROOT / package).rglob("*.py"))
    return {file.relative_to(ROOT) for file in files if re.search(pattern, file.read_text())}


def test_only_the_commands_can_reach_a_pacs():
    """So nothing that a coordinator sends can start or shape a pull, or a result."""
    importers = sources_with(r"client\.(pacs|listening)|commands\.(pull|listen)|pynetdicom|dicomweb_client")
    outside = {file for file in importers if file.parent.name not in ("pacs", "listening")}
    assert outside == {Path("client/commands/pull.py"), Path("client/commands/listen.py")}


def test_only_results_are_stored_at_a_pacs():
    assert sources_with(r'send_c_store|store_instances|request\("POST"') == {Path("client/listening/recipients.py")}
    assert not {file for file in sources_with(r"client\.listening") if file.parent.name == "pacs"}


def test_a_pull_loads_neither_torch_nor_flower():
    code = "import sys, cxrfed.client.pacs.pull; sys.exit(bool({'torch', 'flwr'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
