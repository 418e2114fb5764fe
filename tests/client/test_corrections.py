"""A `corrections:` sheet outranks every other, and `review` writes the start of one."""

import csv
import shutil

import pytest
from PIL import Image

from cxrfed.client.hospital import Hospital
from cxrfed.client.site.site import open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.task.catalogue import task_of_findings
from tests.client.fitted import COVID, fitted_model, phantom, phantom_site
from tests.dicoms import check, write_dicom
from tests.support import command


def correct(folder, sheet, settings=""):
    (folder / "site.yaml").write_text(f"corrections: corrections.csv\n{settings}")
    (folder / "corrections.csv").write_text(sheet)


def read(folder, task=COVID):
    return open_site(Hospital(StateFolder(folder.parent / "state"), folder), task, None)


def labels(folder, task=COVID):
    site = read(folder, task)
    site.require_usable()
    names = [*task.labels, "?"]
    return {film.entry.name: "|".join(names[each] for each in film.labels) for film in site.inventory.films}


def test_a_correction_changes_the_label_that_training_gets_and_nothing_else(folder):
    phantom_site(folder, (3, 3, 0))
    before = {film.entry.name: (film.patient, film.split) for film in read(folder).inventory.films}
    correct(
        folder, "file,label\n0.png,pneumonia\n1.png,\n3.png,normal\n3.png,COVID\n4.png,skip\n", "labels: {skip: skip}"
    )
    site = read(folder)
    site.require_usable()
    del before["4.png"]
    assert {film.entry.name: (film.patient, film.split) for film in site.inventory.films} == before
    given = [COVID.labels[label] for split in site.by_split().splits.values() for (label,) in split.labels]
    assert sorted(given) == ["covid-19", "normal", "normal", "pneumonia", "pneumonia"]
    assert (labels(folder)["3.png"], check(folder)["corrected"]) == ("covid-19", 2)


def test_it_outranks_copies_faulty_rows_and_the_lack_of_a_row_but_not_a_filter(folder):
    phantom_site(folder, (6, 0, 0), task=None)
    shutil.copy(folder / "0.png", folder / "copy.png")
    Image.open(folder / "1.png").resize((120, 120)).save(folder / "smaller.png")
    rows = ["0.png,normal,Y", "copy.png,normal,Y", "1.png,normal,Y", "smaller.png,normal,Y"]
    (folder / "sheet.csv").write_text(
        "\n".join(["Datei,Befund,Consent", *rows, "2.png,,Y", "3.png,??,Y", "4.png,normal,N"])
    )
    settings = "columns: {file: Datei, label: Befund}\nonly: {Consent: Y}"
    for header in ("file,label", "Datei,Befund"):
        correct(folder, f"{header}\n" + "".join(f"{n}.png,pneumonia\n" for n in range(6)), settings)
        found = labels(folder)
        assert (len(found), set(found.values()), "4.png" in found) == (5, {"pneumonia"}, False)


def test_it_outranks_class_folders_and_lab_results(folder, tmp_path):
    phantom_site(folder / "normal", (2, 0, 0), task=None)
    correct(folder, "file,label\nnormal/1.png,covid-19\n")
    assert labels(folder) == {"normal/0.png": "normal", "normal/1.png": "covid-19"}

    lab = tmp_path / "lab"
    for n in range(3):
        write_dicom(lab / f"{n}.dcm", phantom(n, 0), PatientID=f"P{n}", StudyDate="20260105", AccessionNumber=f"A{n}")
    (lab / "labels.csv").write_text("MRN,date,result\nP0,2026-01-05,covid-19\nP1,2026-01-05,covid-19\n")
    correct(lab, "accession,label\nA1,normal\nA2,pneumonia\n")
    assert labels(lab) == {"0.dcm": "covid-19", "1.dcm": "normal", "2.dcm": "pneumonia"}
    assert check(lab)["skipped"] == []


@pytest.mark.parametrize(
    ("sheet", "now"),
    [
        ("label\n0.png,nodule", "no mass|nodule|?"),
        ("label\n0.png,No Finding", "no mass|no nodule|?"),
        ("label\n0.png,no nodule", "mass|no nodule|?"),
        ("label\n0.png,no mass|edema", "no mass|no nodule|edema"),
        ("label\n0.png,mass?", "?|no nodule|?"),
        ("mass,nodule\n0.png,,1", "mass|nodule|?"),
        ("mass,nodule\n0.png,0,-1", "no mass|?|?"),
    ],
)
def test_a_list_replaces_the_findings_and_a_denial_or_a_column_changes_only_its_own(folder, sheet, now):
    phantom_site(folder, (2, 0, 0), task=None)
    (folder / "labels.csv").write_text("file,label\n0.png,mass\n1.png,nodule\n")
    correct(folder, f"file,{sheet}\n")
    assert labels(folder, task_of_findings(["mass", "nodule", "edema"])) == {"0.png": now, "1.png": "no mass|nodule|?"}


def test_films_from_a_pacs_that_have_no_row_are_labelled_by_file_accession_or_uid(folder):
    correct(folder, "", "pacs: {url: 'https://pacs.example.org/dicom-web'}")
    root = Hospital(StateFolder(folder.parent / "state"), folder).store.pulled.root
    for n in range(5):
        tags = {"PatientID": f"P{n}", "AccessionNumber": f"A{n}", "SOPInstanceUID": f"1.2.{n}"}
        write_dicom(root / f"ab{n}/cd/{n}.dcm", phantom(n, 0), **tags)
    rows = ["ab0/cd/0.dcm,,,normal", ",A1,,pneumonia", ",,1.2.2,covid-19", "ab4/cd/4.dcm,,1.2.3,normal", ",A9,,normal"]
    (folder / "corrections.csv").write_text("\n".join(["file,accession,uid,label", *rows]))
    found = {name[-5]: word for name, word in labels(folder).items()}
    assert found == {"0": "normal", "1": "pneumonia", "2": "covid-19", "3": "normal"}
    assert sorted(each["cause"] for each in check(folder, 2)["problems"]) == ["film without a label", "missing film"]


@pytest.mark.parametrize(
    ("sheet", "why"),
    [
        ("file,label\n7.png,normal\n", "corrections.csv row 2: is missing"),
        ("file,label\n0.png,nromal\n", "corrections.csv row 2: has the unknown label 'nromal'"),
        ("MRN,date,label\np0,2026-01-05,normal\n", "names no films"),
    ],
)
def test_a_correction_that_cannot_be_applied_stops_training(folder, sheet, why):
    correct(phantom_site(folder, (2, 0, 0)), sheet)
    assert [why in each["why"] for each in check(folder, 2)["problems"] if each["stops_training"]] == [True]


def test_a_patient_whom_only_a_correction_names_can_opt_out(folder):
    phantom_site(folder, (2, 0, 0))
    phantom_site(folder, (1, 0, 0), first=2, task=None)
    correct(folder, "file,label,patient_id\n2.png,normal,p2\n0.png,pneumonia,\n", "opt_out: out.csv")
    (folder / "out.csv").write_text("MRN\np2\np0\n")
    assert (list(labels(folder)), check(folder)["opt_out"]["files"]) == (["1.png"], 2)


def test_review_lists_wrong_labels_and_its_sheet_corrects_them(folder, tmp_path):
    phantom_site(folder, (10, 0, 10))
    (folder / "15.png").rename(folder / "=15.png")
    sheet = (folder / "labels.csv").read_text().replace("15.png,covid-19", "=15.png,normal")
    (folder / "labels.csv").write_text(sheet.replace("\n3.png,normal", "\n3.png,covid-19"))
    out, state = folder / "corrections.csv", ("--state", tmp_path / "state")
    assert "has no model in use" in command("flwr-client", "review", folder, *state, status=2).stderr
    command("flwr-client", "use", folder, fitted_model(tmp_path / "model"), *state)
    assert "=15.png" in command("flwr-client", "review", folder, *state).stdout
    command("flwr-client", "review", folder, "--csv", out, *state)
    rows = list(csv.DictReader(out.read_text().splitlines()))
    listed = {row["file"]: (row["current_label"], row["label"]) for row in rows}
    assert (listed["3.png"], listed["'=15.png"], len(listed) < 8) == (("covid-19", ""), ("normal", ""), True)
    assert (sorted(rows, key=lambda row: float(row["probability"])), out.stat().st_mode & 0o077) == (rows, 0)

    before = labels(folder)
    (folder / "site.yaml").write_text("corrections: corrections.csv")
    assert labels(folder) == before
    command("flwr-client", "review", folder, "--csv", out, *state)
    out.write_text(out.read_text().replace("'=15.png,,,", "'=15.png,,,covid-19"))
    assert labels(folder) == before | {"=15.png": "covid-19"}
    assert "so it was kept" in command("flwr-client", "review", folder, "--csv", out, *state, status=2).stderr
    assert "=15.png" not in command("flwr-client", "review", folder, *state).stdout
