"""The lines in docs/public-data.md, on imitations of each download and on the field cases in ../shared."""

import gzip
import re
import shutil

import openpyxl
import pytest

from cxrfed.common.task.catalogue import task_of_findings
from tests.client.exports import check, labels, pictures, problems, read, skipped, splits
from tests.dicoms import write_dicom
from tests.support import ROOT, SHARED, film, needs_shared

NORMAL, PNEUMONIA, COVID = range(3)
SETTINGS = dict(re.findall(r"^## (.+?)\n.*?```yaml\n(.*?)```", (ROOT / "docs/public-data.md").read_text(), re.M | re.S))


def opened(folder, name, task=None):
    site = read(folder, settings=SETTINGS[name], task=task)
    assert problems(site) == {}
    return site


def test_the_sets_in_under_ten_lines_each():
    assert [text.count("\n") < 10 for text in SETTINGS.values()] == [True] * 12


def test_cohen(folder):
    pictures(folder, *(f"images/{name}.jpg" for name in "abcdef"), "annotations/a_mask.png", "docs/share.png")
    (folder / "metadata.csv").write_text(
        """patientid,offset,sex,age,finding,view,modality,date,folder,filename,clinical_notes,
        2,0,M,65,Pneumonia/Viral/COVID-19,PA,X-ray,"January 22, 2020",images,a.jpg,"Fever,\ncough",
        3,,,,Pneumonia/Viral/SARS,AP Supine,X-ray,2004,images,b.jpg,,
        4,,,,No Finding,AP,X-ray,,images,c.jpg,,
        5,,,,todo,PA,X-ray,,images,d.jpg,,
        2,0,M,65,Pneumonia/Viral/COVID-19,L,X-ray,,images,e.jpg,,
        6,,,,Pneumonia/Viral/COVID-19,Axial,CT,,images,f.jpg,,
        7,,,,Pneumonia/Viral/COVID-19,Axial,CT,,volumes,g.nii.gz,,"""
    )
    assert labels(opened(folder, "Cohen")) == {"a.jpg": COVID, "b.jpg": PNEUMONIA, "c.jpg": NORMAL}


def test_nih(folder):
    findings = ["No Finding", "Infiltration|Pneumonia", "Edema|Effusion", "Pneumonia"] + ["No Finding"] * 16
    names = [f"{number:08}_000.png" for number in range(20)]
    pictures(folder, *(f"images_00{number % 2}/images/{name}" for number, name in enumerate(names)))
    rows = (f"{name},{finding},0,{number},PA\n" for number, (name, finding) in enumerate(zip(names, findings)))
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,View Position\n"
    (folder / "Data_Entry_2017_v2020.csv").write_text(header + "".join(rows))
    (folder / "BBox_List_2017.csv").write_text("Image Index,Finding Label,Bbox [x,y,w,h]\n")
    (folder / "test_list.txt").write_text("\n".join(names[:3]))
    (folder / "train_val_list.txt").write_text("\n".join(names[3:]))
    site = opened(folder, "NIH")
    assert {film.patient: film.labels[0] for film in site.films("test")} == {"0": NORMAL, "1": PNEUMONIA}
    assert (len(site.films()), 0 < len(site.films("val")) < 7) == (19, True)


def test_chexpert(folder):
    rows = {
        "train/patient00001/study1/view1_frontal.jpg": "Frontal,AP,1.0,,",
        "train/patient00001/study2/view1_frontal.jpg": "Frontal,PA,,1.0,1.0",
        "train/patient00001/study2/view2_lateral.jpg": "Lateral,,,1.0,1.0",
        "train/patient00002/study1/view1_frontal.jpg": "Frontal,AP,,,-1.0",
        "train/patient00003/study1/view1_frontal.jpg": "Frontal,AP,,1.0,0.0",
        "valid/patient64541/study1/view1_frontal.jpg": "Frontal,AP,0.0,0.0,1.0",
    }
    pictures(folder, *rows)
    for part in ("train", "valid"):
        lines = (f"CheXpert-v1.0-small/{name},Male,50,{row}\n" for name, row in rows.items() if name.startswith(part))
        header = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pneumonia\n"
        (folder / f"{part}.csv").write_text(header + "".join(lines))
    found = [
        (film.patient, film.labels[0], film.view, film.split == "test") for film in opened(folder, "CheXpert").films()
    ]
    assert sorted(found) == [
        ("patient00001", NORMAL, "AP", False),
        ("patient00001", PNEUMONIA, "PA", False),
        ("patient64541", PNEUMONIA, "AP", True),
    ]


def test_rsna(folder):
    for seed, name in enumerate(["train_images/a-1", "train_images/b-2", "train_images/c-3", "test_images/d-4"]):
        write_dicom(folder / f"stage_2_{name}.dcm", film(seed), PatientID=name[-3:], Modality="CR")
    rows = "a-1,Lung Opacity\na-1,Lung Opacity\nb-2,Normal\nc-3,No Lung Opacity / Not Normal\n"
    (folder / "stage_2_detailed_class_info.csv").write_text("patientId,class\n" + rows)
    (folder / "stage_2_train_labels.csv").write_text("patientId,x,y,width,height,Target\n")
    assert labels(opened(folder, "RSNA")) == {"a-1.dcm": PNEUMONIA, "b-2.dcm": NORMAL}


def test_siim(folder):
    for seed, study in enumerate(["00086460a852", "1234567e8901", "1234567e8901", "ffcb4630f46f"]):
        write_dicom(folder / f"train/{study}/{seed}.dcm", film(seed), PatientID=study[:6], StudyInstanceUID=study)
    (folder / "train_study_level.csv").write_text(
        "id,Negative for Pneumonia,Typical Appearance,Indeterminate Appearance,Atypical Appearance\n"
        "00086460a852_study,1,0,0,0\n1234567e8901_study,0,1,0,0\nffcb4630f46f_study,0,0,1,0\n"
    )
    assert sorted(labels(opened(folder, "SIIM")).values()) == [NORMAL, COVID, COVID]


def test_hannover(folder):
    pictures(folder, "png/b343e657.png", "png/21982772.png")
    (folder / "data.csv").write_text(
        "patient_id,image_id,sex,age,modality,projection\n042f06a9,b343e657,m,,CR,ap\n042f06a9,21982772,m,,DX,pa\n"
    )
    found = {(film.patient, film.labels[0], film.view) for film in opened(folder, "Hannover").films()}
    assert found == {("042f06a9", COVID, "AP"), ("042f06a9", COVID, "PA")}


def test_kermany(folder):
    same_child = ["train/PNEUMONIA/person1_bacteria_1.jpeg", "test/PNEUMONIA/person1_virus_6.jpeg"]
    others = [
        "train/NORMAL/IM-0115-0001.jpeg",
        "val/NORMAL/NORMAL2-IM-0115-0001.jpeg",
        "test/NORMAL/NORMAL-77-0001.jpeg",
    ]
    pictures(folder, *same_child, *others)
    pictures(folder / "chest_xray", *same_child)
    site = opened(folder, "Kermany")
    assert sorted(film.patient for film in site.films()) == [
        "im-0115",
        "normal-77",
        "normal2-im-0115",
        *["person1"] * 2,
    ]
    assert len({splits(site)[name] for name in same_child}) == 1


def test_radiography_database(folder):
    kinds = ["COVID", "Normal", "Viral Pneumonia", "Lung_Opacity"]
    pictures(folder, *(f"{kind}/{part}/{kind}-1.png" for kind in kinds for part in ("images", "masks")))
    for kind in kinds:
        book = openpyxl.Workbook()
        book.active.append(["FILE NAME", "FORMAT", "SIZE", "URL"])
        book.save(folder / f"{kind}.metadata.xlsx")
    site = opened(folder, "COVID-19 Radiography Database")
    assert (sorted(labels(site).values()), skipped(site)["left out by `exclude:`"]) == ([NORMAL, PNEUMONIA, COVID], 4)


def test_mimic(folder):
    studies = {
        "10/s51/a": "train",
        "10/s51/b": "train",
        "10/s52/c": "train",
        "11/s53/d": "validate",
        "12/s54/e": "test",
    }
    pictures(folder, *(f"files/p1/p{name}.jpg" for name in studies))
    sheet = "subject_id,study_id,No Finding,Pleural Effusion,Edema\n"
    sheet += "10,51,1.0,,\n10,52,,1.0,\n11,53,,,1.0\n12,54,,-1.0,0.0\n"
    (folder / "mimic-cxr-2.0.0-chexpert.csv.gz").write_bytes(gzip.compress(sheet.encode()))
    rows = "".join(f"{name[-1]},{name[4:6]},{name[:2]},{split}\n" for name, split in studies.items())
    (folder / "mimic-cxr-2.0.0-split.csv.gz").write_bytes(
        gzip.compress(f"dicom_id,study_id,subject_id,split\n{rows}".encode())
    )
    site = opened(folder, "MIMIC-CXR-JPG", task_of_findings(["effusion"]))
    found = {film.entry.name[-5]: (site.task.describe(film.labels), film.split) for film in site.films()}
    assert found == {**dict.fromkeys("ab", ("none", "train")), "c": ("effusion", "train"), "d": ("none", "val")}


def test_open_i(folder):
    names = ["1_IM-0001-1001", "11_IM-0011-1001", "12_IM-0012-1001", "12_IM-0012-2001"]
    pictures(folder, *(f"images/{name}.dcm.png" for name in names))
    (folder / "indiana_reports.csv").write_text(
        "uid,Problems,findings\n1,normal,A.\n11,Cicatrix,B.\n12,Opacity;Cardiomegaly,C.\n"
    )
    found = check(folder, settings=SETTINGS["Open-i"], task=task_of_findings(["cardiomegaly"]))
    assert (found["findings"]["cardiomegaly"], found["patients"]) == ({"present": 2, "absent": 2, "unknown": 0}, 3)
    assert found["patterns"] == {"*": {"Cicatrix": 1, "Opacity": 1}}


def test_padchest(folder):
    pictures(folder, "0/a.png", "1/b.png", "1/c.png")
    (folder / "PADCHEST_chest_x_ray_images_labels_160K_01.02.19.csv.gz").write_bytes(
        gzip.compress(
            b"ImageID,PatientID,Projection,Labels\na.png,1,PA,['normal']\nb.png,2,AP,['scoliosis']\n"
            b"c.png,3,PA,\"['kyphosis', ' pleural effusion']\"\n"
        )
    )
    assert labels(opened(folder, "PadChest", task_of_findings(["effusion"]))) == {
        "0/a.png": 0,
        "1/b.png": 0,
        "1/c.png": 1,
    }


def test_vindr(folder):
    for seed, name in enumerate("abc"):
        write_dicom(folder / f"train/{name}.dicom", film(seed))
    votes = {"a": ["0,0,1"] * 3, "b": ["1,0,0", "1,0,0", "0,0,1"], "c": ["1,0,0", "0,1,0", "0,1,0"]}
    rows = "".join(f"{name},R{reader},{row}\n" for name, own in votes.items() for reader, row in enumerate(own))
    (folder / "image_labels_train.csv").write_text("image_id,rad_id,Pneumonia,Other diseases,No finding\n" + rows)
    assert labels(opened(folder, "VinDr-CXR")) == {"a.dicom": NORMAL, "b.dicom": PNEUMONIA}
    assert labels(opened(folder, "VinDr-CXR", task_of_findings(["pneumonia"]))) == {
        "a.dicom": 0,
        "b.dicom": 1,
        "c.dicom": 0,
    }


@needs_shared
@pytest.mark.parametrize(
    ("case", "added", "classes"),
    [
        ("chexpert-uncertain-as-positive", "", (1, 3, 0)),
        ("date-in-utc", "time_zone: America/New_York", (0, 0, 3)),
        *((case, "", (0, 0, 3)) for case in ("date-oracle-timestamp", "lab-fhir-reference", "lab-merged-cells")),
        ("lab-name-beside-mrn", "", (0, 0, 3)),
        ("mimic-split-sheet", "", (3, 3, 0)),
        ("mimic-study-folder", "", (2, 2, 0)),
        ("openi-study-prefix", "", (1, 3, 0)),
        ("opt-out-sqlcmd", "", (2, 0, 0)),
        ("padchest-one-finding", "", (2, 3, 0)),
        ("vindr-row-a-reader", "", (1, 1, 0)),
    ],
)
def test_further_field_cases(tmp_path, case, added, classes):
    site = field_case(case, tmp_path, "field-cases-2")
    found = check(site, settings=(site / "site.yaml").read_text() + added)
    assert (tuple(found["classes"].values()), found["problems"]) == (classes, [])


def field_case(name, tmp_path, among="field-cases"):
    return shutil.copytree(SHARED / among / name / "site", tmp_path / "site", copy_function=shutil.copyfile)


@needs_shared
@pytest.mark.parametrize(
    ("case", "settings", "classes", "patients", "test_films"),
    [
        ("chexpert-column-per-finding", "CheXpert", (2, 2, 0), 2, 0),
        ("class-then-split-folders", None, (4, 4, 4), 12, 6),
        ("cohen-ct-slices", None, (0, 0, 3), 3, None),
        ("cohen-ct-slices", "Cohen", (0, 0, 3), 3, None),
        ("cohen-sheet-not-found", None, (1, 1, 1), 3, None),
        ("hannover-no-label-column", "Hannover", (0, 0, 4), 2, None),
        ("kermany-patient-in-name", "Kermany", (0, 30, 0), 10, None),
        ("nih-several-findings", None, (1, 3, 0), 4, None),
        ("nih-several-findings", "NIH", (1, 3, 0), 4, None),
        ("nih-split-lists", None, (4, 0, 0), 4, 2),
        ("nih-split-lists", "NIH", (4, 0, 0), 4, 2),
        ("patient-id-placeholder", None, (4, 4, 4), 12, None),
        ("radiography-db-masks", None, (4, 4, 4), 12, None),
        ("radiography-db-masks", "COVID-19 Radiography Database", (4, 4, 4), 12, None),
        ("siim-one-hot", "SIIM", (1, 0, 2), 3, None),
        ("sim-data-is-one-site", None, (8, 8, 8), 24, None),
    ],
)
def test_field_cases(tmp_path, case, settings, classes, patients, test_films):
    found = check(field_case(case, tmp_path), settings=SETTINGS.get(settings))
    assert (tuple(found["classes"].values()), found["patients"], found["problems"]) == (classes, patients, [])
    assert test_films in (None, sum(counts["films"] for counts in found["splits"]["test"].values()))


@needs_shared
def test_the_field_case_of_ids_in_two_spellings(tmp_path):
    found = check(field_case("patient-id-two-spellings", tmp_path))
    assert [problem["cause"] for problem in found["problems"]] == ["one patient in two splits"] * 8
