"""`flwr-client listen` and its results, against a real Orthanc in a network namespace."""

import csv
import json
import multiprocessing.forkserver
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from cxrfed.client.config.pacs_settings import CREDENTIALS_VARIABLE
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.in_use import ModelsInUse
from cxrfed.client.listening import service
from cxrfed.client.listening.service import Listener
from cxrfed.client.pacs.web_session import authorization
from cxrfed.client.patients.pulled import PulledFilms
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.folder import save_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.common.terminal import NOT_A_DEVICE
from cxrfed.server.jobs.pretrained import starting_model
from tests.archives import note
from tests.client.fitted import FINDINGS, fitted_model, phantom
from tests.client.test_units import installed, printed, start_line  # noqa: F401
from tests.encoders import write_encoder
from tests.listening import LISTEN, VIEWER, by_film, listening_site, prepare, send, viewer
from tests.orthanc import PROTOCOLS, Missing, Orthanc, instance, loopback_only, namespace
from tests.processes import Forked, die_while_writing
from tests.support import command, wait_until

pytestmark = pytest.mark.slow

TODAY = date.today()
STORED, OUT_OF_RESOURCES = 0, 0xA700


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    multiprocessing.forkserver.ensure_running()  # outside the namespace, since other tests fork from it too
    try:
        with loopback_only():
            pacs = Orthanc(tmp_path_factory.mktemp("orthanc"))
            try:
                pacs.start()
                yield pacs
            finally:
                pacs.kill()
    except Missing as missing:
        pytest.skip(str(missing))


@pytest.fixture(autouse=True)
def pacs(orthanc, monkeypatch, own_state):
    monkeypatch.setattr(service, "FIRST_WAIT", 0.01)
    orthanc.start()
    for patient in orthanc.rest("GET", "patients"):
        orthanc.rest("DELETE", f"patients/{patient}")
    return orthanc


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One that flags every film, without telling the two infections apart, and one that flags none."""
    folder = tmp_path_factory.mktemp("models")
    return {
        "keen": fitted_model(folder / "keen", unsupported=[1], thresholds={"sick": 1e-9}, run="keen"),
        "calm": fitted_model(folder / "calm", shift=-30.0, thresholds={"sick": 0.75}, run="calm"),
    }


def chest(study, patient=None, day=TODAY, pixels=None, **tags):
    pixels = phantom(study, 1) if pixels is None else pixels
    return instance(pixels, patient or f"P{study}", f"{day:%Y%m%d}", study, **tags)


@contextmanager
def listening(hospital, notify=None):
    with Listener(Hospital(hospital.state, hospital.folder), "cpu", notify).running():
        yield


def until_idle(hospital):
    wait_until(lambda: hospital.store.spool.count_waiting() == (0, 0), 60)


def run(*words, status=0):
    return command("flwr-client", *words, status=status)


def test_a_film_gets_its_result_and_stays_for_the_next_round(pacs, models, tmp_path):
    site, events = tmp_path / "site", tmp_path / "events"
    settings = PROTOCOLS["c-get"] | {"rate": 10_000}
    hospital = listening_site(site, models["keen"], pacs=settings, results=settings)
    films = [chest(1, PatientName="Müller^Jürgen", SpecificCharacterSet="ISO_IR 100"), chest(2)]
    with listening(hospital, f"cat >> {events}"):
        pacs.send(pacs.store(films[0]))
        until_idle(hospital)
        ModelsInUse(hospital).switch_to(models["calm"])
        pacs.send(pacs.store(films[1]))
        until_idle(hospital)
        everything = pacs.instances()
        assert set(send(*everything)) == {STORED}  # as a PACS that forwards all, results included
        until_idle(hospital)
    assert len(pacs.instances()) == len(everything) == 5 and len(pacs.rest("GET", "studies")) == 2
    (capture,) = pacs.instances(Modality="OT")
    assert (capture.StudyInstanceUID, capture.AccessionNumber, capture.PatientName) == ("2.25.1", "A1", "Müller^Jürgen")
    assert np.ptp(capture.pixel_array[:1024].astype(int), axis=2).max() > 50

    run("predict", models["keen"], site, "--csv", tmp_path / "out.csv")
    rows = {row["instance_uid"]: row for row in csv.DictReader((tmp_path / "out.csv").open())}
    row, reports = rows["2.25.1.1.1"], by_film(everything)
    first, second = reports["2.25.1.1.1"], reports["2.25.2.1.1"]
    digest = json.loads((models["keen"] / "model.json").read_text())["sha256"]
    assert list(row.items())[-2:] == [("model", "keen"), ("model_sha256", digest)] and len(rows) == 2
    whole = first["Whole film"]
    assert (whole["Algorithm Name"], whole["Algorithm Version"], whole["Call"]) == ("keen", digest, "flagged")
    assert whole["Intended use"] == NOT_A_DEVICE and "can't tell pneumonia from covid-19" in whole["Limit"]
    assert first["sick"]["Probability"] == pytest.approx(1 - float(row["normal"]), abs=1e-4)
    assert first["covid-19"]["Call"] == "cannot tell" and "Probability" not in first["covid-19"]
    assert (second["Whole film"]["Algorithm Name"], second["Whole film"]["Call"]) == ("calm", "not flagged")
    assert second["sick"]["Cut-off"] == 0.75 and first["sick"]["Cut-off"] == 1e-9
    (event,) = map(json.loads, events.read_text().splitlines())
    assert (event["event"], event["patient_id"], event["accession"]) == ("flagged", "P1", "A1")
    assert event["prediction"] == row["prediction"] == "pneumonia or covid-19" and event["model"] == "keen"

    kept = {file: file.stat().st_mtime_ns for file in hospital.store.pulled.root.rglob("*.dcm")}
    assert len(kept) == 2 and not any(b"Secret" in file.read_bytes() for file in kept)
    assert json.loads(run("monitor", models["calm"], site, "--json").stdout)["films"] == 2
    (site / "labels.csv").write_text("accession,label\nA1,normal\n")
    pulled = json.loads(run("pull", site, "--json").stdout)
    assert (pulled["asked"]["with films"], pulled["new"], pulled["erased"]) == (1, 0, 0)
    assert kept == {file: file.stat().st_mtime_ns for file in hospital.store.pulled.root.rglob("*.dcm")}
    assert json.loads(run("check", site, "--json").stdout)["usable"] == 1
    run("review", site, "--model", models["keen"], "--csv", tmp_path / "doubts.csv")
    assert [row["accession"] for row in csv.DictReader((tmp_path / "doubts.csv").open(encoding="utf-8-sig"))] == ["A1"]
    (site / "corrections.csv").write_text("accession,label\nA2,pneumonia\n")
    keys = json.loads((site / "site.yaml").read_text())
    (site / "site.yaml").write_text(json.dumps(keys | {"corrections": "corrections.csv"}))
    assert json.loads(run("pull", site, "--json").stdout)["held"] == 2
    assert json.loads(run("check", site, "--json").stdout)["usable"] == 2


def test_a_model_on_an_encoder_sends_its_result_and_heatmap(pacs, tmp_path):
    pytest.importorskip("transformers")
    write_encoder(tmp_path / "encoder")
    settings = parse_settings(Simulation, [f"model=hf:{tmp_path / 'encoder'}", "recipe=fedavg", "recipe.train=lora"])
    save_model(starting_model(settings), tmp_path / "model", ModelMetadata(thresholds={"sick": 1e-9}))
    hospital = listening_site(tmp_path / "site", tmp_path / "model", results=PROTOCOLS["c-get"])
    with listening(hospital):
        send(chest(1))
        until_idle(hospital)
    assert by_film(pacs.instances())["2.25.1.1.1"]["Whole film"]["Call"] == "flagged"
    assert np.ptp(pacs.instances(Modality="OT")[0].pixel_array[:1024].astype(int), axis=2).max() > 50


def test_only_sound_frontal_films_get_a_call(pacs, models, tmp_path):
    hospital = listening_site(tmp_path / "site", models["calm"], results=PROTOCOLS["dicomweb"])
    damaged, odd, nameless = chest(7), chest(8, PatientSex="W", PatientBirthDate="19991399"), chest(9)
    damaged.PixelData = damaged.PixelData[:100]
    del nameless.StudyInstanceUID
    others = [chest(2, ViewPosition="LL"), chest(3, BodyPartExamined="KNEE"), chest(4, Modality="CT")]
    with listening(hospital):
        assert set(send(chest(1), chest(1), *others, chest(6, pixels=255 - phantom(6, 0)), damaged, odd)) == {STORED}
        assert send(nameless) == [0xC000]
        assert send(chest(10), called="OTHER") == send(chest(11), source="127.0.0.2") == [None]
        until_idle(hospital)
        assert send(chest(1, series=2, ImageType=["DERIVED", "SECONDARY"])) == [STORED]
        until_idle(hospital)
    reports = {film.split(".")[2]: each for film, each in by_film(pacs.instances()).items()}
    calls = {study: each["Whole film"]["Call"] for study, each in reports.items()}
    assert calls == {"1": "not flagged", "6": "not scored", "7": "not scored", "8": "not flagged"}
    assert len(pacs.instances()) == 4 and list(reports["6"]) == ["Whole film"]
    assert "looks inverted" in reports["6"]["Whole film"]["Summary"]
    assert "damaged" in reports["7"]["Whole film"]["Summary"]
    assert pacs.instances(PatientID="P8")[0].PatientBirthDate == "19991399"


@pytest.mark.skipif(not (shutil.which("dciodvfy") and shutil.which("dsrdump")), reason="needs dicom3tools and dcmtk")
def test_independent_tools_find_no_fault_in_the_results(pacs, tmp_path):
    model = fitted_model(tmp_path / "model", FINDINGS, thresholds={"mass": 1e-9, "nodule": 1e-9})
    hospital = listening_site(tmp_path / "site", model, results=PROTOCOLS["c-get"])
    with listening(hospital):
        send(chest(1, PatientName="山田^太郎"), chest(2, pixels=255 - phantom(2, 0)))
        until_idle(hospital)
    results = pacs.instances()
    assert sorted(each.Modality for each in results) == ["OT", "OT", "SR", "SR"]
    for result in results:
        result.save_as(file := tmp_path / f"{result.SOPInstanceUID}.dcm")
        checked = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace")
        assert not checked.returncode and "Error" not in checked.stderr, checked.stderr
        if result.Modality == "SR":
            dumped = subprocess.run(["dsrdump", "+Pl", "+Pt", file], capture_output=True, text=True, check=True)
            assert "TID 1500" in dumped.stdout and NOT_A_DEVICE in dumped.stdout
            assert [line for line in dumped.stderr.splitlines() if "ISO_IR 192" not in line] == []


@pytest.mark.parametrize("protocol", ["dicomweb", "c-move"])
def test_it_asks_the_pacs_and_catches_up_after_a_stop(pacs, models, tmp_path, protocol):
    settings = PROTOCOLS[protocol] | {"rate": 10_000}
    hospital = listening_site(tmp_path / "site", models["calm"], pacs=settings, results=settings, listen={"every": 0.2})
    rejected = chest(5)
    old = [chest(2, day=TODAY - timedelta(3)), chest(3, day=TODAY - timedelta(30))]
    for each in (chest(1), *old, chest(4, BodyPartExamined="KNEE"), note(rejected, "113001"), rejected):
        pacs.store(each)

    def until_reported(*films):
        wait_until(lambda: by_film(pacs.instances(Modality="SR")).keys() >= set(films), 60)
        until_idle(hospital)
        assert by_film(pacs.instances(Modality="SR")).keys() == set(films)

    with listening(hospital):
        until_reported("2.25.1.1.1")
        pacs.store(chest(1, series=2, pixels=phantom(9, 0)))
        until_reported("2.25.1.1.1", "2.25.1.2.1")
    hospital.store.spool.note_polled(TODAY - timedelta(40))
    with listening(hospital):
        until_reported("2.25.1.1.1", "2.25.1.2.1", "2.25.2.1.1")
        wait_until(lambda: hospital.store.spool.polled_since() >= TODAY - timedelta(1), 60)
    assert hospital.store.pulled.count_films() == 3


def test_a_silent_trial_sends_nothing_and_keeps_the_scores(pacs, models, tmp_path):
    hospital = listening_site(tmp_path / "site", models["keen"])
    with listening(hospital):
        assert send(chest(1, Manufacturer="Maker")) == [STORED]
        until_idle(hospital)
    for new in (1, 0):
        summary = json.loads(run("monitor", hospital.folder, "--json").stdout)
        assert (summary["new"], summary["films"], list(summary["scanners"])) == (new, 1, ["Maker"])
    assert summary["findings"]["sick"]["flagged"]["value"] == 1 and not pacs.instances()
    assert not [file for file in hospital.state.folder.rglob("*") if file.is_file() and b"Secret" in file.read_bytes()]


@pytest.mark.parametrize("keys", [{}, {"pacs": PROTOCOLS["c-get"]}], ids=["without a PACS", "with a PACS"])
def test_an_opt_out_erases_all_that_waits_and_keeps_new_films_out(models, tmp_path, keys):
    site = tmp_path / "site"
    hospital = listening_site(site, models["keen"], results=VIEWER, opt_out="out.csv", **keys)
    (site / "out.csv").write_text("MRN\nNOBODY9\n")

    def holders():
        files = [file for file in hospital.state.folder.rglob("*") if file.is_file()]
        return [file for file in files if b"gone7" in file.read_bytes().lower()]

    with listening(hospital):
        send(chest(1, "GONE7"), chest(2))
        wait_until(lambda: hospital.store.spool.count_waiting() == (0, 4), 60)
    hospital.store.spool.add("GONE7", "2.25.3", "2.25.3.1.1", 0, b"a film of GONE7 that waits")
    assert len(holders()) >= 4
    (site / "out.csv").write_text("MRN\nNOBODY9\ngone-7\n")
    hospital.opt_outs()
    assert not holders()
    with viewer() as taken, listening(hospital):
        assert send(chest(4, "GONE7")) == [STORED]
        until_idle(hospital)
        (site / "out.csv").unlink()
        assert send(chest(5)) == [OUT_OF_RESOURCES]
    assert [each.PatientID for each in taken] == ["P2", "P2"] and not holders()


def test_an_opt_out_while_a_film_is_scored_leaves_no_copy(models, tmp_path, monkeypatch):
    site, save, saved = tmp_path / "site", PulledFilms.save_film, []
    hospital = listening_site(site, models["calm"], pacs=PROTOCOLS["c-get"], opt_out="out.csv")
    (site / "out.csv").write_text("MRN\nNOBODY9\n")

    def opt_out_and_save(*arguments, **options):
        (site / "out.csv").write_text("MRN\nNOBODY9\nGONE7\n")
        send(chest(2, "GONE7"))  # at which the service erases them
        saved.append(save(*arguments, **options))

    monkeypatch.setattr(PulledFilms, "save_film", opt_out_and_save)
    with listening(hospital):
        send(chest(1, "GONE7"))
        wait_until(lambda: saved, 60)
    assert hospital.store.pulled.count_films() == 0


def test_what_a_viewer_or_worklist_refuses_waits_and_holds_up_nothing(models, tmp_path):
    hospital, events = listening_site(tmp_path / "site", models["keen"], results=VIEWER), tmp_path / "later/events"
    with listening(hospital, f"cat >> {events}"):
        with viewer(lambda result: 0xC000 * (result.PatientID == "P1"), [uid.EnhancedSRStorage]) as first:
            send(chest(1), chest(2))
            wait_until(lambda: first and hospital.store.spool.count_waiting() == (0, 5), 60)
        with viewer() as second:
            events.parent.mkdir()
            until_idle(hospital)
    assert [(each.PatientID, each.Modality) for each in first] == [("P2", "SR")]
    assert sorted((each.PatientID, each.Modality) for each in second) == [("P1", "OT"), ("P1", "SR"), ("P2", "OT")]
    assert sorted(json.loads(line)["patient_id"] for line in events.read_text().splitlines()) == ["P1", "P2"]


def test_the_viewer_never_gets_the_password_of_the_pacs(tmp_path, monkeypatch):
    monkeypatch.setenv(CREDENTIALS_VARIABLE, "user:password")
    site = listening_site(tmp_path / "site", None, pacs=PROTOCOLS["dicomweb"], results=PROTOCOLS["dicomweb"]).folder
    assert authorization(site, read_site_file(site).pacs) and not authorization(site, read_site_file(site).results)


@contextmanager
def forked(hospital, **faults):
    log = hospital.folder.with_name("log")
    log.write_text("")
    with Forked(
        "flwr-client", "listen", hospital.folder, log=log, prepare=partial(prepare, namespace(), **faults)
    ) as one:
        wait_until(lambda: NOT_A_DEVICE in log.read_text() or one.poll() is not None)
        assert one.poll() is None, log.read_text()
        yield one, log


def test_no_film_is_lost_and_no_result_repeated_when_it_is_killed(models, tmp_path):
    hospital = listening_site(tmp_path / "site", models["keen"], results=VIEWER, pacs=PROTOCOLS["c-get"])
    spool = hospital.store.spool
    with forked(hospital, fault=partial(die_while_writing, ".film")):
        assert send(chest(1)) == [None]
    with forked(hospital, fault=partial(die_while_writing, ".result", skip=3)) as (process, _):
        assert send(chest(1)) == [STORED]
        wait_until(lambda: spool.count_waiting() == (0, 2), 60)  # the viewer is down
        assert send(chest(2)) == [STORED]
        assert process.wait(60) == -signal.SIGKILL  # between its report and its capture
    assert spool.count_waiting() == (1, 2)
    with viewer() as taken, listening(hospital):
        assert send(chest(1)) == [STORED]
        until_idle(hospital)
    expected = [(patient, kind) for patient in ("P1", "P2") for kind in ("OT", "SR")]
    assert sorted((each.PatientID, each.Modality) for each in taken) == expected
    assert hospital.store.pulled.count_films() == 2 and not list((spool.folder / "waiting").iterdir())


def test_a_full_disk_leaves_films_with_their_sender_and_repeats_no_result(models, tmp_path):
    hospital = listening_site(tmp_path / "site", models["calm"], results=VIEWER)
    disk = hospital.state.subfolder("listen")
    with forked(hospital, small_disk=disk) as (process, log):
        assert send(chest(1)) == [STORED]
        wait_until(lambda: "no connection was made" in log.read_text(), 60)
        filler = Path(f"/proc/{process.pid}/root{disk}/filler")

        def fill():
            with suppress(OSError), filler.open("ab", buffering=0) as file:
                while file.write(bytes(1 << 20)):
                    pass
            return 0

        fill()
        assert send(chest(2)) == [OUT_OF_RESOURCES] and "the disk is full" in log.read_text()
        with viewer(lambda result: fill() if result.PatientID == "P1" else 0) as taken:
            wait_until(lambda: taken and "VIEWER at 127.0.0.1:4343: " + str(disk) in log.read_text(), 60)
            os.truncate(filler, 0)
            assert send(chest(2)) == [STORED]
            wait_until(lambda: len(taken) >= 2, 60)
            process.terminate()
            assert process.wait(60) == 0
    assert [each.PatientID for each in taken] == ["P1", "P2"]
    assert "Waiting: 0 films, 0 results" in log.read_text() and "P1" not in log.read_text()


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"listen": None}, "does not say how films come"),
        ({"listen": {"port": 11112}}, "give `from: [HOST]`"),
        ({"listen": {"form": "127.0.0.1"}}, "listen.form: unknown setting"),
        ({"listen": LISTEN | {"bind": "here"}}, "bind: give one of"),
        ({"listen": {"every": 60}}, "Add `pacs:`"),
        ({"pacs": PROTOCOLS["c-move"]}, "Give each its own"),
        ({"results": {"host": "127.0.0.1"}}, "results: give `url`"),
        ({"results": VIEWER | {"tls": True, "ca": "none.pem"}}, "`results.ca`"),
        ({}, "has no model in use"),
    ],
)
def test_a_wrong_set_up_is_explained(tmp_path, keys, words):
    site = listening_site(tmp_path / "site", None, **keys).folder
    assert words in run("listen", site, status=2).stderr


def test_a_site_is_served_once(models, tmp_path):
    hospital = listening_site(tmp_path / "site", models["calm"])
    with listening(hospital):
        assert "serves it already" in run("listen", hospital.folder, status=2).stderr


@pytest.mark.parametrize("notify", [[], ["--notify", "raise --on 'ward 3'"]])
def test_the_unit_passes_a_command_only_if_there_is_one(installed, notify):  # noqa: F811
    environment = {"SITE": "/chest films"} | ({"LISTEN_NOTIFY": notify[1]} if notify else {})
    words = printed(start_line(installed("flwr-client-listen.service")), **environment)
    assert words == ["listen", "/chest films", *notify, "--device", "cpu", "--state", "/var/lib/cxrfed"]
