import os
import re

import pytest
from PIL import Image

from cxrfed.client.images import file_tree
from cxrfed.client.site.site import open_site
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task
from tests.client.exports import (
    causes,
    check,
    dicoms,
    hospital_of,
    labels,
    pictures,
    problems,
    read,
    skipped,
    splits,
)
from tests.dicoms import write_dicom
from tests.support import command, film, save_film

NORMAL, PNEUMONIA, COVID, NON_COVID = 0, 1, 2, 5


@pytest.mark.parametrize(
    ("present", "absent"),
    [
        ("PT1/ST0/SE0/IM1.png", "PT2/ST0/SE0/IM1.png"),
        ("PT1/IM1.png", "D:\\export\\PT2\\IM1.png"),
        ("PT1/a/IM1.png", "PT2/a/IM1"),
        ("IM1.png", "other/IM1.png"),
    ],
)
def test_a_row_whose_folder_is_missing_takes_no_other_film(folder, present, absent):
    pictures(folder, present, "other/IM2.png")
    site = read(folder, f"file,label\n{absent},covid\nother/IM2.png,normal\n")
    assert labels(site) == {"other/IM2.png": NORMAL}
    assert causes(site)[absent] == "missing film"


def test_rows_through_two_absent_folders_do_not_share_a_film(folder):
    pictures(folder, "ST0/IM1.png")
    site = read(folder, "file,label\nPT1/ST0/IM1.png,covid\nPT2/ST0/IM1.png,covid\n")
    assert (labels(site), causes(site)) == ({}, {"ST0/IM1.png": "ambiguous row"})


def test_a_name_is_ambiguous_even_if_one_of_its_files_is_lateral(folder):
    write_dicom(folder / "PT1/IM1", film(0), ViewPosition="LL")
    write_dicom(folder / "PT2/IM1", film(1), ViewPosition="PA")
    assert causes(read(folder, "file,label\nIM1,covid\n")) == {"IM1": "ambiguous row"}


def test_an_export_whose_folder_was_renamed_is_still_found(folder):
    pictures(folder, "images/a.png", "images/b.png")
    site = read(folder, "file,label\nD:\\export\\a.png,covid\nD:\\export\\b.png,normal\n")
    assert labels(site) == {"images/a.png": COVID, "images/b.png": NORMAL}
    assert "D:/export is not here" in site.inventory.warnings[0]


def test_an_accession_labels_every_frontal_film_of_its_study(folder):
    study = {"AccessionNumber": "0077", "PatientID": "a", "StudyInstanceUID": "1.2"}
    clash = [{"AccessionNumber": "8", "PatientID": each} for each in "bc"]
    dicoms(folder, study, study, study | {"ViewPosition": "LL"}, *clash)
    site = read(folder, "accession,label\n77.0,covid\n8,normal\n1.67683E+15,normal\n")
    assert labels(site) == {"0.dcm": COVID, "1.dcm": COVID}
    assert causes(site) == {"8": "ambiguous row", "1.67683E+15": "rounded number"}
    site = read(folder, "file,accession,label\n0.dcm,8,covid\n")
    assert causes(site)["0.dcm"] == "another study's number"


def test_a_sheets_modality_and_view_rule_films_out(folder):
    pictures(folder, *(f"{number}.png" for number in range(5)))
    rows = ["0.png,PA,X-ray", "1.png,AP Supine,Röntgen", "2.png,Axial,", "3.png,,CT", "4.png,L,X-ray", "v.nii,Axial,CT"]
    site = read(folder, "file,view,modality,label\n" + "".join(f"{row},covid\n" for row in rows))
    assert (labels(site).keys(), problems(site)) == ({"0.png", "1.png"}, {})
    assert skipped(site) == {"another modality": 3, "lateral view": 1}


def test_findings_in_a_list(folder):
    cells = ["Edema|Pneumonia", "Pneumonia|COVID-19", "Edema|Mass", "non-covid|No Finding", "normal|pneumonia"]
    pictures(folder, *(f"{number}.png" for number in range(5)))
    sheet = "file,label\n" + "".join(f"{number}.png,{cell}\n" for number, cell in enumerate(cells))
    site = read(folder, sheet, 'labels: {"*": skip}')
    assert labels(site) == {"0.png": PNEUMONIA, "1.png": COVID, "3.png": NORMAL}
    assert causes(site) == {"4.png": "findings that exclude each other"}
    site = read(folder, sheet.replace("|", "+"), "separator: +\nlabels: {Edema: skip}")
    assert "unknown label 'Mass'" in problems(site)["2.png"]


def test_findings_in_columns(folder):
    pictures(folder, *(f"{number}.png" for number in range(5)))
    sheet = "file,Normal,Opacity\n0.png,1.0,\n1.png,no,Yes\n2.png,0,-1.0\n3.png,0,0\n4.png,0,2\n"
    settings = "columns: {label: [Normal, Opacity]}\nlabels: {Opacity: pneumonia%s}"
    site = read(folder, sheet, settings % "")
    assert (labels(site), causes(site)) == ({"0.png": NORMAL, "1.png": PNEUMONIA}, {"4.png": "malformed row"})
    assert {why.partition(";")[0]: count for why, count in skipped(site).items()} == {
        "uncertain finding": 1,
        "none of the listed findings": 1,
    }
    assert labels(read(folder, settings=settings % ", none: non-covid"))["3.png"] == NON_COVID


def test_a_row_filter_and_excluded_paths(folder):
    pictures(folder, "a.png", "b.png", "old/c.png", "d_mask.png")
    sheet = "file,label,Ward\na.png,covid,ICU 2\nb.png,covid,day\nold/c.png,covid,ICU 1\ngone.png,covid,day\n"
    site = read(folder, sheet, 'only: {ward: ["ICU*", ER]}\nexclude: [old, "*_mask.png"]')
    assert (labels(site), problems(site)) == ({"a.png": COVID}, {})
    assert skipped(site) == {"left out by `only:`": 2, "left out by `exclude:`": 2}


def test_one_label_needs_no_sheet(folder):
    pictures(folder, "a.png", "x/b.png")
    assert labels(read(folder, settings="label: covid")) == {"a.png": COVID, "x/b.png": COVID}


def test_the_split_may_be_below_the_class(folder):
    pictures(folder, "normal/train/a.png", "normal/test/b.png", "covid/images/test/c.png")
    site = read(folder)
    assert {film.entry.name for film in site.films("test")} == {"normal/test/b.png", "covid/images/test/c.png"}


def test_split_lists(folder):
    pictures(folder, "a.png", "b.png", "c.png")
    (folder / "held.txt").write_text("a.png\r\nc.png\r\nelsewhere.png\r\n")
    (folder / "check.txt").write_text("b\nc\n")
    sheet = "file,label\na.png,covid\nb.png,covid\nc.png,covid\n"
    site = read(folder, sheet, "split_lists: {test: held.txt, val: check.txt}")
    assert (splits(site), causes(site)) == ({"a.png": "test", "b.png": "val"}, {"c.png": "film in two split lists"})


def test_a_sheet_that_is_there_is_chosen_or_named(folder):
    pictures(folder, "images/a.png", "docs/figure.png")
    (folder / "metadata.csv").write_text("filename,finding\na.png,covid\n")
    (folder / "boxes.csv").write_text("x,y\n1,2\n")
    assert labels(read(folder)) == {"images/a.png": COVID}
    (folder / "metadata.csv").write_text("Bild,Befund\na.png,covid\n")
    assert re.search("boxes.csv, metadata.csv.*`sheet:`", problems(read(folder))["."])
    (folder / "metadata.csv").write_text("filename,finding\na.png,covid\n")
    (folder / "images").rename(folder / "normal")
    assert "metadata.csv looks like a label sheet, but was not used" in check(folder)["warnings"][0]


def test_problems_are_grouped_by_cause(folder):
    pictures(folder, "a.png", "b.png")
    rows = "".join(f"gone{number}.png,covid\n" for number in range(500))
    site = read(folder, f'file,label\n{rows}a.png,"two\nlines"\nb.png,covid\n')
    with pytest.raises(InputError) as stop:
        site.require_usable()
    assert (len(stop.value.lines), "495 more of this kind (missing film)" in stop.value.lines[5]) == (8, True)
    text = command("flwr-client", "check", folder, status=2).stdout
    assert ("Missing film: 500" in text, "Unknown label: 1" in text) == (True, True)
    assert text.count("gone") <= 10 and text[text.index("Missing film: 500") :].count("\n") < 20


def test_pictures_left_out_by_their_look_are_counted_shown_and_can_be_kept(folder):
    pictures(folder, "normal/a.png")
    (folder / "covid").mkdir()
    Image.fromarray(255 - film(1)).save(folder / "covid/b.png")
    found = check(folder)
    assert (found["usable"], found["problems"], found["not_frontal"]["classes"]) == (1, [], {"covid-19": 1})
    assert Image.open(found["not_frontal"]["contact_sheet"]).width > 200
    for settings in ("keep: covid/b.png", "judge_pictures: false"):
        assert check(folder, settings=settings)["usable"] == 2
    assert not os.path.exists(found["not_frontal"]["contact_sheet"])


def test_folders_that_cannot_be_read_get_a_message(folder, monkeypatch):
    """The refusal is planted, since permissions do not stop root."""
    scandir = os.scandir

    def closed(path):
        if os.path.basename(path) in ("lost+found", "private"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    pictures(folder, "normal/a.png", "lost+found/b.png", "covid/private/c.png")
    save_film(folder.joinpath("normal", *"d" * file_tree.MAX_DEPTH, "d.png"), 9)
    (folder / "normal/loop").symlink_to(folder)
    monkeypatch.setattr(file_tree.os, "scandir", closed)
    site = read(folder)
    assert (labels(site), skipped(site)) == ({"normal/a.png": NORMAL}, {"system folder that cannot be read": 1})
    assert sorted(why[:22] for why in problems(site).values()) == ["cannot be read (Permis", "is more than 100 folde"]
    assert problems(read(folder, settings="exclude: [private, d]")) == {}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("films: ~nobody-here/x", "is not a folder"),
        ("films: " + "x" * 5000, "is not a folder"),
        ("sheet: ~nobody-here/x.csv", "is missing"),
        ("encoding: hex", "encoding: unknown"),
        ("patterns: {patient_id: '(a'}", "not a regular expression"),
        ("columns: {file: [a, b]}", "only `label` takes a list"),
        ("label: covid\ncolumns: {label: a}", "remove it"),
    ],
)
def test_wrong_settings_get_a_message(folder, settings, cause):
    assert cause in check(folder, settings=settings)["problems"][0]["why"]


def test_films_and_state_may_be_on_different_drives(folder, monkeypatch):
    def other_drive(*paths):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    outside = save_film(folder.parent / "elsewhere/a.png", 0)
    (folder / "labels.csv").write_text(f"file,label\n{outside},covid\n")
    monkeypatch.setattr(os.path, "relpath", other_drive)
    assert list(labels(open_site(hospital_of(folder), default_task(), None)).values()) == [COVID]
    assert "is not a folder" in check(folder, settings="films: /no/such/drive")["problems"][0]["why"]
