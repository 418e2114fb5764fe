"""An opt-out leaves no trace of the patient's pictures or names in the state folder."""

import shutil
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from cxrfed.client.images import dedup, lungs
from cxrfed.client.state import path_key
from tests.client.exports import hospital_of
from tests.dicoms import check, write_dicom
from tests.support import command, film, save_film

LABELS = ("normal", "pneumonia", "covid-19")


@pytest.fixture
def site(tmp_path):
    """Patient GONE0 has a PNG, a DICOM file in an archive, and an inverted film, which goes on the contact sheet."""
    site = tmp_path / "site"
    for number in range(18):
        save_film(site / f"{number}.png", number, number % 3)
    save_film(site / "gone0.png", 20)
    Image.fromarray(255 - film(22)).save(site / "gone0-inverted.png")
    with zipfile.ZipFile(site / "study.zip", "w") as archive:
        archive.write(write_dicom(tmp_path / "IM1", film(21), PatientID="GONE0"), "gone0.dcm")
    rows = [f"{number}.png,{LABELS[number % 3]},P{number}" for number in range(18)]
    rows += [f"{name},normal,GONE0" for name in ("gone0.png", "gone0.dcm", "gone0-inverted.png")]
    (site / "labels.csv").write_text("\n".join(["file,label,patient_id", *rows]))
    return site


def opt_out(site, *ids):
    (site / "site.yaml").write_text("opt_out: optout.csv")
    (site / "optout.csv").write_text("\n".join(["patient_id", *ids]))


def holders(state):
    """The files of a state folder that hold the patient's id, a file's name, or part of a picture."""
    smalls = np.stack([lungs.shrink(Image.fromarray(film(seed))) for seed in (20, 21)])
    thumbnails = [each.tobytes() for each in dedup.thumbnails(smalls)]
    traces = [b"GONE0", b"gone0", *(each[len(each) // 2 :][:32] for each in thumbnails)]
    contents = {path: bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in state.rglob("*")}
    return {path for path, content in contents.items() if any(trace in content for trace in traces)}


def evaluate(run, site):
    command("flwr-client", "evaluate", run / "model", site, "--split", "all", "--state", site.parent / "state")
    (report,) = (site.parent / "state/reports").glob(f"*{hospital_of(site).store.folder_id[:8]}*")
    return report


@pytest.mark.parametrize("how", ["kept", "moved", "copied", "copied without them", "cache erased", "older release"])
def test_an_opt_out_reaches_the_whole_state_folder(site, tiny_run, how):
    state = site.parent / "state"
    opt_out(site, "NOBODY9")
    report = evaluate(tiny_run, site)
    command("flwr-client", "check", site, "--state", state, "--previews", state / "reports/previews")
    sheet = hospital_of(site).store.contact_sheet
    assert check(site)["not_frontal"] and sheet.exists() and report.exists() and holders(state)
    if how == "cache erased":
        command("flwr-client", "erase-cache", "--state", state)
    elif how == "older release":
        with closing(sqlite3.connect(hospital_of(site).store.cache_file)) as database:
            database.executescript("DROP TABLE owners; PRAGMA user_version = 3;")
    if how != "kept":
        site = (shutil.move if how == "moved" else shutil.copytree)(site, site.with_name("new"))
    if how == "copied without them":
        for file in (*site.glob("gone0*"), site / "study.zip"):
            file.unlink()
        (site / "labels.csv").write_text("\n".join((site / "labels.csv").read_text().splitlines()[:-3]))
    opt_out(site, "NOBODY9", "GONE0")
    assert check(site)["usable"] == 18
    assert not holders(state) and not report.exists() and not sheet.exists()
    later = evaluate(tiny_run, site)
    check(site)
    assert later.exists() and not holders(state)


def test_what_was_pulled_for_an_earlier_path_is_erased_too(site):
    pulled = site.parent / "state/pulled" / path_key(site.with_name("earlier"))
    write_dicom(pulled / "films/a/b/1.dcm", film(20), PatientID="GONE0")
    kept = write_dicom(pulled / "films/c/d/2.dcm", film(1), PatientID="P1")
    (pulled / "not-pulled.csv").write_text("outcome,why,row,patient_id\nfailed,,,GONE0\n")
    opt_out(site, "GONE0")
    check(site)
    assert not holders(site.parent / "state") and list((pulled / "films").iterdir()) == [kept.parents[1]]
    assert kept.exists()


def test_another_site_keeps_its_cache(site):
    other = save_film(site.with_name("other") / "normal/a.png", 50).parents[1]
    check(other)
    opt_out(site, "GONE0")
    check(site)
    assert b"a.png" in hospital_of(other).store.cache_file.read_bytes()
