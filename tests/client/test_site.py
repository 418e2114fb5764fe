import json
import os
import shutil
import sqlite3
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from cxrfed.client.images import examination
from cxrfed.client.site.check import check_site
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task
from tests.client.exports import hospital_of, labels, problems, read
from tests.dicoms import write_dicom
from tests.processes import Forked
from tests.support import SHARED, command, film, needs_shared, save_film, wait_until


def test_rows_find_films_by_path_name_or_number(folder):
    for seed, name in enumerate(["a/1.png", "b/1.png", "b/Two.jpg", "b/three.png", "b/0042.png"]):
        save_film(folder / name, seed)
    write_dicom(folder / "pacs/IM1", film(10), AccessionNumber="00077", PatientID="p7", ViewPosition="PA")
    write_dicom(folder / "pacs/IM2", film(11), AccessionNumber="00077", ViewPosition="LL")
    write_dicom(folder / "pacs/IM3", film(12), SOPInstanceUID="1.2.3.4")
    site = read(
        folder,
        "file,label\n./a/1.png,normal\nD:\\export\\b\\1.png,covid\nTWO.JPG,normal\nthree.dcm,covid\n42,normal\n"
        "77,pneumonia\n1.2.3.4,covid\n",
    )
    assert problems(site) == {}
    assert labels(site) == {
        **dict.fromkeys(["a/1.png", "b/Two.jpg", "b/0042.png"], 0),
        **dict.fromkeys(["b/1.png", "b/three.png", "pacs/IM3"], 2),
        "pacs/IM1": 1,
    }
    assert [(each.patient, each.view) for each in site.films() if each.labels == (1,)] == [("p7", "PA")]
    assert [(each.file, each.why) for each in site.inventory.skipped] == [("pacs/IM2", "lateral view")]


def test_a_missing_film_is_not_replaced_by_its_namesake(folder):
    save_film(folder / "normal/1.png", 0)
    save_film(folder / "covid/2.png", 1)
    site = read(folder, "file,label\ncovid/1.png,covid\ncovid/2.png,covid\n")
    assert "missing" in problems(site)["covid/1.png"]
    assert labels(site) == {"covid/2.png": 2}


def test_every_problem_is_listed_at_once(folder):
    names = ["good", "zero", "unlisted", "twice", "torn", "p1", "p2", "a/same", "b/same", "original", "twin"]
    for seed, name in enumerate(names):
        save_film(folder / f"{name}.png", seed)
    (folder / "cut.png").write_bytes((folder / "good.png").read_bytes()[:900])
    Image.new("L", (64, 64), 9).save(folder / "blank.png")
    Image.open(folder / "original.png").save(folder / "resaved.jpg", quality=90)
    shutil.copy(folder / "twin.png", folder / "twin2.png")
    sheet = """file,label,patient_id,split
        good.png,normal,a,train
        zero.png,0,b,train
        gone.png,normal,c,train
        cut.png,normal,d,train
        blank.png,normal,e,train
        twice.png,normal,f,train
        twice.png,normal,f,train
        torn.png,normal,g,train
        torn.png,covid,g,train
        p1.png,normal,h,train
        p2.png,normal,H,test
        same.png,normal,i,train
        original.png,covid,j,train
        resaved.jpg,covid,k,test
        twin.png,covid,l,train
        twin2.png,covid,l,train
    """
    site = read(folder, sheet)
    expected = {
        "zero.png": "row 3: has the unknown label '0'",
        "gone.png": "missing",
        "cut.png": "damaged",
        "blank.png": "blank",
        "twice.png": "listed twice",
        "torn.png": "Correct one label",
        **dict.fromkeys(["p1.png", "p2.png"], "same patient"),
        "same.png": "ambiguous",
        **dict.fromkeys(["original.png", "resaved.jpg"], "same picture is in"),
        "twin2.png": "counts once",
        "unlisted.png": "no label",
    }
    assert problems(site).keys() == expected.keys()
    assert [name for name, cause in expected.items() if cause not in problems(site)[name]] == []
    assert labels(site).keys() == {"good.png", "twice.png", "twin.png"}
    with pytest.raises(InputError, match="same patient"):
        site.require_usable()
    site.require_usable(leave_out_bad_rows=True)
    assert site.left_out == len(expected)

    done = command("flwr-client", "check", folder, "--json", "--previews", folder.parent / "seen", status=2)
    assert (json.loads(done.stdout)["usable"], json.loads(done.stdout)["classes"]["normal"]) == (3, 2)
    assert np.array_equal(Image.open(folder.parent / "seen/a/same.png.png"), film(names.index("a/same")))


def test_site_yaml_points_to_films_and_translates(folder):
    for seed in range(3):
        save_film(folder.parent / "export" / f"{seed}.png", seed)
    (folder / "Befunde.csv").write_text("Bild;Befund;Teil\n0.png;unauffällig;Üben\n1.png;1;test\n2.png;Tbc;test\n")
    (folder / "site.yaml").write_text(
        "films: ../export\nsheet: Befunde.csv\ncolumns: {file: Bild, label: Befund, split: Teil}\n"
        "labels: {Unauffällig: normal, 1: covid-19, Tbc: skip}\nsplits: {üben: train}\n"
    )
    site = read(folder)
    assert (labels(site), problems(site)) == ({"0.png": 0, "1.png": 2}, {})


def test_trees_of_splits_and_classes(folder):
    for seed in range(30):
        save_film(folder / "train" / ("covid", "non")[seed % 2] / f"{seed}.png", seed)
    save_film(folder / "test/non/Edema/a.png", 99)
    site = read(folder)
    assert set(labels(site).values()) == {2, 5}
    assert [each.entry.name for each in site.films("test")] == ["test/non/Edema/a.png"]
    assert 0 < len(site.films("val")) < 12


def test_adding_films_moves_no_patient(folder):
    def splits(count):
        for seed in range(count):
            save_film(folder / f"{seed}.png", seed)
        site = read(folder, "file,label,patient_id\n" + "".join(f"{n}.png,normal,p{n % 50}\n" for n in range(count)))
        return {(each.patient, each.split) for each in site.films()}

    before, after = splits(30), splits(80)
    assert before < after
    assert len(after) == 50
    assert {split for _, split in after} == {"train", "val", "test"}


@pytest.mark.parametrize("telling", [True, False])
def test_a_warning_when_view_or_size_gives_the_label_away(folder, telling):
    rows = ["file,label,view,patient_id"]
    for seed in range(40):
        clue = seed % 2 if telling else seed // 2 % 2
        Image.fromarray(film(seed)[: 128 - 60 * clue]).save(folder / f"{seed}.png")
        rows.append(f"{seed}.png,{('normal', 'covid')[seed % 2]},{('PA', 'AP')[clue]},{seed}")
    (folder / "labels.csv").write_text("\n".join(rows))
    warnings = check_site(folder, StateFolder(None), default_task(), None)["warnings"]
    assert [line.split(" alone")[0] for line in warnings] == (["The view", "The image size"] if telling else [])


def test_the_cache_decodes_once_notices_changes_and_forgets(folder, monkeypatch):
    decoded, read_film = [], examination.read_film
    monkeypatch.setattr(
        examination, "read_film", lambda path, *rest: decoded.append(path.name) or read_film(path, *rest)
    )
    first, second = (save_film(folder / "normal" / f"{seed}.png", seed) for seed in range(2))
    site = read(folder)
    old = site.film_set(site.films()).pixels()
    read(folder)
    assert sorted(decoded) == ["0.png", "1.png"]

    dates = first.stat()
    save_film(first, 5)
    os.utime(first, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    second.unlink()
    site = read(folder, side=48)
    assert decoded[2:] == ["0.png"]
    assert site.film_set(site.films()).pixels().shape == (1, 48, 48)
    state = StateFolder(folder.parent / "state")
    stored = site.hospital.store.cache_file.read_bytes()
    assert b"1.png" not in stored
    assert not any(pixels[16].tobytes() in stored for pixels in old)
    assert site.hospital.store.cache_file.stat().st_mode & 0o077 == 0

    others = [state.audit_log, state.folder / "cache" / "notes.txt"]
    for file in others:
        file.write_text("kept")
    command("flwr-client", "erase-cache", "--state", state.folder)
    assert {file for file in state.folder.rglob("*") if file.is_file()} == {*others, state.file("patients.sqlite")}


@pytest.mark.slow
def test_the_cache_survives_a_kill(folder):
    (folder / "normal").mkdir()
    (folder / "site.yaml").write_text("judge_pictures: false")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (3000, 32, 32), np.uint8)):
        Image.fromarray(pixels).save(folder / "normal" / f"{number}.png")
    file = hospital_of(folder).store.cache_file
    with Forked("flwr-client", "check", folder, "--state", folder.parent / "state") as process:
        wait_until(lambda: file.exists() and file.stat().st_size > 500_000)
        process.kill()
    assert 0 < sqlite3.connect(file).execute("SELECT count(*) FROM files").fetchone()[0] < 3000
    assert len(read(folder).films()) == 3000


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "films"), [("bethesda", 1759), ("guangzhou", 1134), ("hannover", 208), ("case-reports", 291)]
)
def test_real_films_raise_no_false_alarm(name, films):
    summary = check_site(SHARED / "cxr/sites" / name, StateFolder(None), default_task(), None)
    left_out = len(summary["skipped"])
    assert (summary["usable"] + left_out, summary["problems"]) == (films, [])
    assert left_out < films / 100


def test_a_file_is_read_the_same_whichever_files_come_with_it(tmp_path):
    """Several batches, whose sizes make the threads share them in other ways."""
    names = [f"{number}.png" for number in range(600)]
    for number, name in enumerate(names):
        if number % 7 == 0:
            (tmp_path / name).write_bytes(b"")
        else:
            side = 700 if number == 300 else 40
            Image.fromarray(np.rot90(film(number), number % 3)).resize((side, side)).save(tmp_path / name)

    def facts(some):
        batches = examination.examine(tmp_path, some, Preprocessing(32))
        return [replace(each, small=None) for batch in batches for each in batch]

    together = facts(names)
    assert [each.name for each in together] == names
    assert len({each.doubt for each in together}) > 1
    assert together[::13] == [facts([name])[0] for name in names[::13]]
