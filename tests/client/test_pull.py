"""`flwr-client pull` against a real Orthanc."""

import errno
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from cxrfed.client.hospital import Hospital
from cxrfed.client.pacs import pacing
from cxrfed.client.pacs.search import Search
from cxrfed.client.pacs.stripping import joined
from cxrfed.client.patients.pulled import PulledFilms
from cxrfed.client.state import StateFolder
from tests.archives import note
from tests.orthanc import (
    DICOM_PORT,
    HTTP_PORT,
    HTTPS_PORT,
    MOVE_PORT,
    PROTOCOLS,
    Missing,
    Orthanc,
    https_in_front,
    instance,
    loopback_only,
    write_site,
)
from tests.support import TINY, command, film, metrics, simulate, wait_until

pytestmark = pytest.mark.slow
by_each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

DAY, HEADER = "20210310", "MRN,collection_date,result\n"
COHORT = {f"{4100 + number:07}": number % 2 for number in range(1, 31)}  # by id: the label
FIRST, SECOND, THIRD = list(COHORT)[:3]
ODD_IDS = ("B*1", "B\\1", "B?1", "B,1", "B12 1&x=1+", "B12ü1")


def sheet(patients):
    labels = ("normal", "pneumonia")
    return HEADER + "".join(f'"{patient}",2021-03-11,{labels[COHORT.get(patient, 0)]}\n' for patient in patients)


def chest_films(count):
    return {f"2.25.{study}.1.1" for study in range(1, count + 1)}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    try:
        with loopback_only():
            pacs = Orthanc(tmp_path_factory.mktemp("orthanc"))
            try:
                pacs.start()
                load(pacs)
                yield pacs
            finally:
                pacs.kill()
    except Missing as missing:
        pytest.skip(str(missing))


def load(pacs):
    for study, (patient, label) in enumerate(COHORT.items(), 1):
        dataset = instance(film(study, label), patient, DAY, study, Modality="CR" if study % 3 else "DX")
        if study == 2:
            dataset.PixelData = encapsulate([imagecodecs.jpegls_encode(film(study, label))])
            dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
            dataset.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
        if study == 3:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        pacs.store(dataset)
    other = film(99)
    unwanted = [
        instance(other, FIRST, DAY, 1, series=2, ViewPosition="LL"),
        instance(other, SECOND, DAY, 2, number=2, Modality="CR", ViewPosition="", PatientOrientation=["A", "F"]),
        instance(other, FIRST, DAY, 101, Modality="CT"),
        instance(other, FIRST, DAY, 102, BodyPartExamined="KNEE"),
        instance(other, FIRST, "20200101", 103),
        instance(other, "STRANGER", DAY, 104),
        instance(other, "EARLY", "20200101", 105),
        instance(other, "BX1", DAY, 106),
        instance(other, "BXY1", DAY, 107),
        instance(other, "B", DAY, 108),
    ]
    odd = [instance(film(200 + index), patient, DAY, 200 + index) for index, patient in enumerate(ODD_IDS)]
    # More studies in all, on one day, series in a study, and instances in a series than a cap of 2 lets through.
    days = ("20210308", "20210309", DAY, DAY, DAY, "20210312")
    busy = [instance(other, "BUSY", day, 300 + index) for index, day in enumerate(days)]
    busy += [instance(other, "BUSY", days[0], 300, series=series) for series in (2, 3)]
    busy += [instance(other, "BUSY", days[1], 301, number=number) for number in (2, 3, 4)]
    for dataset in (*unwanted, *odd, *busy):
        pacs.store(dataset)


@pytest.fixture
def pacs(loaded, monkeypatch):
    monkeypatch.setattr(pacing, "FIRST_WAIT", 0.01)
    loaded.start()
    return loaded


@pytest.fixture
def site(tmp_path, own_state):
    return tmp_path / "data" / "ward"


def pull(site, *words, status=0):
    return json.loads(command("flwr-client", "pull", site, "--json", *words, status=status).stdout)


def check(site, status=0):
    words = ("check", site, "--json", "--classes", "normal,pneumonia")
    return json.loads(command("flwr-client", *words, status=status).stdout)


def files(site):
    return sorted(Hospital(StateFolder(None), site).store.pulled.root.rglob("*.dcm"))


def held(site):
    return {file.stem for file in files(site)}


def after_films(monkeypatch, count, action):
    """Does something once that many films have been stored."""
    save, saved = PulledFilms.save_film, []

    def saving(*args):
        save(*args)
        saved.append(1)
        if len(saved) == count:
            action()

    monkeypatch.setattr(PulledFilms, "save_film", saving)


@by_each_protocol
def test_pull_check_and_train(pacs, site, tmp_path, protocol):
    write_site(site, sheet([*COHORT, "EARLY", "NOBODY"]), PROTOCOLS[protocol])
    before = pacs.rest("GET", "statistics")
    first = pull(site)
    assert held(site) == chest_films(30)
    assert {outcome: count for outcome, count in first["asked"].items() if count} == {
        "with films": 30,
        "no study near the date": 1,
        "not in the PACS": 1,
    }
    assert first["passed_over"] == {"lateral view": 2, "another modality": 1, "another body part": 1}
    assert "NOBODY" in Path(first["report"]).read_text()
    assert pacs.rest("GET", "statistics") == before

    by_name = {file.stem: file for file in files(site)}
    assert not any(b"Secret" in file.read_bytes() or file.stat().st_mode & 0o77 for file in by_name.values())
    assert pydicom.dcmread(by_name["2.25.2.1.1"]).file_meta.TransferSyntaxUID == uid.JPEGLSLossless
    assert np.array_equal(pydicom.dcmread(by_name["2.25.3.1.1"]).pixel_array, film(3, 1))

    summary = check(site)
    assert (summary["usable"], summary["problems"]) == (30, [])
    settings = ("classes=[normal,pneumonia]", "rounds=1")
    assert metrics(simulate(tmp_path / "run", *TINY, *settings, data=site.parent))


@by_each_protocol
def test_a_dry_run_counts_and_a_later_pull_fetches_only_what_is_new(pacs, site, protocol):
    write_site(site, sheet([THIRD, *list(COHORT)[3:5]]), PROTOCOLS[protocol])
    assert (pull(site, "--dry-run")["new"], files(site)) == (3, [])
    assert pull(site)["new"] == 3
    stamps = {file: file.stat().st_mtime_ns for file in files(site)[1:]}
    files(site)[0].unlink()
    added = pacs.store(instance(film(77), THIRD, DAY, 3, number=2))
    late = pacs.store(instance(film(78), THIRD, "20210312", 400))
    try:
        assert pull(site)["new"] == 3
    finally:
        pacs.rest("DELETE", f"instances/{added['ID']}")
        pacs.rest("DELETE", f"instances/{late['ID']}")
    assert all(file.stat().st_mtime_ns == stamp for file, stamp in stamps.items())
    # What the PACS has withdrawn goes here too.
    assert (pull(site)["erased"], held(site)) == (2, chest_films(5) - chest_films(2))


@by_each_protocol
def test_ids_stay_ids(pacs, site, protocol):
    write_site(site, sheet([*ODD_IDS, "B*", "B\\BX1", "B??1"]), PROTOCOLS[protocol])
    assert pull(site)["asked"]["not in the PACS"] == 3
    assert {joined(pydicom.dcmread(file), "PatientID") for file in files(site)} == set(ODD_IDS)


def test_zeros_that_a_spreadsheet_dropped(pacs, site):
    write_site(site, sheet(["4103", "4104.0"]), PROTOCOLS["dicomweb"])
    assert "id_digits" in command("flwr-client", "pull", site, status=1).stdout
    write_site(site, sheet(["4103", "4104.0"]), PROTOCOLS["dicomweb"] | {"id_digits": 7})
    assert pull(site)["new"] == 2


@by_each_protocol
def test_sheets_by_accession_or_uid(pacs, site, protocol):
    rows = f"accession,patient_id,label\nA1,{FIRST},normal\nA4,,normal\nA101,,normal\nA*,,normal\nA104,{THIRD},normal\n"
    summary = pull(write_site(site, rows, PROTOCOLS[protocol]), status=1)
    assert (held(site), summary["failures"]) == ({"2.25.1.1.1", "2.25.4.1.1"}, 1)
    assert "another patient" in Path(summary["report"]).read_text()

    other = write_site(
        site.parent / "uids", "uid,label\n2.25.5,normal\n2.25.300.2,normal\n2.25.301.1.3,normal\n", PROTOCOLS[protocol]
    )
    pull(other)
    assert held(other) == {"2.25.5.1.1", "2.25.300.2.1", "2.25.301.1.3"}


@by_each_protocol
def test_a_film_of_another_patient_is_refused_and_a_lost_one_is_listed(pacs, site, monkeypatch, protocol):
    wrong, lost = (pacs.store(instance(film(500), "MIXED1", DAY, 500, number=number)) for number in (1, 2))
    list_contents = Search.contents

    def spoil_once_listed(search, study, *rest):
        contents = list_contents(search, study, *rest)
        if study["PatientID"] == "MIXED1":
            file = pacs.stored_file(wrong)
            file.write_bytes(file.read_bytes().replace(b"MIXED1", b"MIXED2"))
            pacs.stored_file(lost).write_bytes(b"")
        return contents

    monkeypatch.setattr(Search, "contents", spoil_once_listed)
    try:
        write_site(site, sheet(["MIXED1", THIRD]), PROTOCOLS[protocol] | {"retries": 1})
        summary = pull(site, status=1)
    finally:
        pacs.rest("DELETE", f"studies/{wrong['ParentStudy']}")
    assert (held(site), summary["failures"]) == ({"2.25.3.1.1"}, 2)
    assert "a film of another patient" in Path(summary["report"]).read_text()
    assert any("2 failures" in warning for warning in check(site)["warnings"])


def test_opting_out_erases_and_stops_a_running_pull(pacs, site, monkeypatch):
    rows = "accession,label\n" + "".join(f"A{study},normal\n" for study in range(3, 8))
    write_site(site, rows, PROTOCOLS["dicomweb"], opt_out="out.csv")
    assert "out.csv" in command("flwr-client", "pull", site, status=2).stderr
    (site / "out.csv").write_text("MRN\n4107\n")
    after_films(monkeypatch, 2, lambda: (site / "out.csv").write_text("MRN\n4107\n4103\n4105\n"))
    pull(site)
    assert held(site) == {"2.25.4.1.1", "2.25.6.1.1"}

    (site / "out.csv").write_text("")
    assert "held patients before" in command("flwr-client", "pull", site, status=2).stderr
    (site / "out.csv").write_text("MRN\n4107\n4103\n4105\n4104\n")
    summary = check(site)
    assert (summary["usable"], summary["problems"], held(site)) == (1, [], {"2.25.6.1.1"})
    assert (pull(site, "--erase"), files(site)) == ({"erased": 1}, [])


def test_an_opt_out_of_another_folder_is_erased_and_not_fetched_again(pacs, site):
    write_site(site, sheet([FIRST, THIRD, "9999"]), PROTOCOLS["dicomweb"])
    report = Path(pull(site)["report"])
    assert "9999" in report.read_text()
    (other := site.with_name("other")).mkdir()
    (other / "site.yaml").write_text("opt_out: out.csv")
    (other / "out.csv").write_text(f"MRN\n{THIRD}\n9999\n")
    check(other, status=2)
    assert (held(site), "9999" in report.read_text()) == ({"2.25.1.1.1"}, False)
    moved = shutil.move(site, site.with_name("moved"))
    summary = pull(moved)
    assert (summary["new"], summary["asked"]["opted out"], held(moved)) == (0, 2, {"2.25.1.1.1"})


@by_each_protocol
def test_a_killed_client_resumes(pacs, site, protocol):
    patients = list(COHORT)[2:10]
    write_site(site, sheet(patients), PROTOCOLS[protocol] | {"rate": 20})
    line = [sys.executable, "-P", "-c", "from cxrfed.client.cli import app; app()", "pull", site]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as client:
        wait_until(lambda: len(files(site)) >= 3 or client.poll() is not None)
        client.kill()
    before = len(files(site))
    assert 3 <= before < 8
    assert "not finished" in Hospital(StateFolder(None), site).store.pulled.warnings()[0]
    write_site(site, sheet(patients), PROTOCOLS[protocol])
    summary = pull(site)
    assert (summary["new"], summary["asked"]["with films"]) == (8 - before, 8)
    assert all(pydicom.dcmread(file).pixel_array.shape == (128, 128) for file in files(site))


@by_each_protocol
def test_a_killed_pacs_is_waited_for_and_then_given_up(pacs, site, monkeypatch, protocol):
    write_site(site, sheet(list(COHORT)[2:8]), PROTOCOLS[protocol] | {"retries": 3})
    waits = []

    def warned(message):
        waits.append(message)
        if len(waits) == 2:
            pacs.start()

    monkeypatch.setattr(pacing.log, "warning", warned)
    after_films(monkeypatch, 2, pacs.kill)
    after_films(monkeypatch, 4, pacs.kill)
    done = command("flwr-client", "pull", site, status=1)
    assert len(waits) == 2 + 3 and "4 films are held" in done.stderr
    pacs.start()
    assert (pull(site)["new"], len(files(site))) == (2, 6)


@by_each_protocol
def test_capped_replies_lose_nothing(pacs, site, protocol):
    pacs.start(LimitFindResults=2, LimitFindInstances=2)
    summary = pull(write_site(site, sheet(["BUSY", FIRST]), PROTOCOLS[protocol]))
    assert (summary["new"], summary["failures"]) == (11 + 1, 0)
    assert pull(site)["new"] == 0


@by_each_protocol
def test_a_film_that_a_note_rejects_is_left_in_the_pacs(pacs, site, protocol):
    first, retake = (instance(film(600), "RETAKEN", DAY, 600, number=number) for number in (1, 2))
    stored = [pacs.store(dataset) for dataset in (first, retake, note(first, "113037"))]
    try:
        summary = pull(write_site(site, sheet(["RETAKEN"]), PROTOCOLS[protocol]))
    finally:
        pacs.rest("DELETE", f"studies/{stored[0]['ParentStudy']}")
    assert (summary["new"], held(site)) == (1, {"2.25.600.1.2"})


def test_the_move_port_is_open_only_to_the_pacs_and_only_during_the_pull(pacs, site, monkeypatch):
    def knock(source, title):
        caller = AE(title)
        caller.add_requested_context(uid.DigitalXRayImageStorageForPresentation)
        caller.add_requested_context(Verification)
        association = caller.associate("127.0.0.1", MOVE_PORT, ae_title="CXRFED", bind_address=(source, 0))
        was_let_in = association.is_established
        assert not was_let_in or association.send_c_echo().Status == 0
        association.release()
        return was_let_in

    answers = []
    callers = (("127.0.0.1", "PACS"), ("127.0.0.9", "PACS"), ("127.0.0.1", "OTHER"))
    after_films(monkeypatch, 1, lambda: answers.extend(knock(*caller) for caller in callers))
    pull(write_site(site, sheet([THIRD]), PROTOCOLS["c-move"]))
    assert answers == [True, False, False]
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", MOVE_PORT)) == errno.ECONNREFUSED


@pytest.mark.parametrize(
    ("protocol", "change", "status", "says"),
    [
        ("dicomweb", {"url": f"http://127.0.0.1:{HTTP_PORT}/wrong"}, 1, "HTTP 404"),
        ("c-get", {"aet": "WRONG"}, 2, "Check `aet`"),
        ("c-get", {"our_aet": "WRONG"}, 1, "our_aet"),
        ("c-move", {"move_port": MOVE_PORT + 1}, 1, f"Register CXRFED at the PACS as 127.0.0.1 port {MOVE_PORT + 1}"),
        ("c-move", {"move_aet": "ARCHIVE"}, 1, "PACS was turned away"),
    ],
)
def test_a_wrong_set_up_stops_early_with_its_cause(pacs, site, protocol, change, status, says):
    write_site(site, sheet(COHORT), PROTOCOLS[protocol] | {"retries": 0} | change)
    assert says in command("flwr-client", "pull", site, status=status).stderr


@by_each_protocol
def test_a_full_disk_stops_the_pull(pacs, site, monkeypatch, protocol):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device", "film")

    monkeypatch.setattr(PulledFilms, "save_film", full)
    write_site(site, sheet([THIRD]), PROTOCOLS[protocol])
    assert "the disk is full" in command("flwr-client", "pull", site, status=1).stderr


def test_the_rate_is_kept(pacs, site):
    started = time.monotonic()
    summary = pull(write_site(site, sheet([THIRD]), PROTOCOLS["dicomweb"] | {"rate": 10}))
    assert time.monotonic() - started >= (summary["requests"] - 1) / 10 >= 0.3


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_is_verified_and_credentials_stay_secret(pacs, site, tmp_path, monkeypatch, request):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    line = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=pacs -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*line.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    request.addfinalizer(https_in_front(certificate, key))
    pacs.start(
        AuthenticationEnabled=True,
        RegisteredUsers={"research": "hunter2"},
        DicomTlsEnabled=True,
        DicomTlsCertificate=str(certificate),
        DicomTlsPrivateKey=str(key),
        DicomTlsTrustedCertificates=str(certificate),
        DicomModalities={"cxrfed": {"AET": "CXRFED", "Host": "127.0.0.1", "Port": MOVE_PORT, "UseDicomTls": True}},
    )

    def output(settings, status, folder=site):
        write_site(folder, sheet([THIRD]), settings | {"retries": 0})
        done = command("flwr-client", "pull", folder, status=status)
        assert "hunter" not in done.stdout + done.stderr
        return done.stdout + done.stderr

    web, trust = {"url": f"https://127.0.0.1:{HTTPS_PORT}/dicom-web"}, {"ca": str(certificate)}
    monkeypatch.setenv("CXRFED_PACS_CREDENTIALS", "research:hunter3")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert "not trusted" in output(web, 2)
    assert "not trusted" in output({"url": f"https://localhost:{HTTPS_PORT}/dicom-web"} | trust, 2)
    assert "HTTP 401" in output(web | trust, 2)
    (site / "secret").write_bytes(b"\xef\xbb\xbfresearch:hunter2\r\n")
    assert "Fetched 1 films" in output(web | trust | {"credentials": "secret"}, 0)

    own = {"tls": True, "certificate": str(certificate), "key": str(key)}
    assert f"{DICOM_PORT}: no TLS connection" in output(PROTOCOLS["c-get"] | own, 1)
    for protocol in ("c-get", "c-move"):
        assert "Fetched 1 films" in output(PROTOCOLS[protocol] | own | trust, 0, tmp_path / protocol)
