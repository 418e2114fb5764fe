import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cxrfed
from cxrfed.client.images import archives
from cxrfed.client.images.decode import read_film
from cxrfed.client.images.file_tree import list_files
from cxrfed.client.images.film import Refused, Skipped
from tests.dicoms import check, write_dicom
from tests.support import SHARED, film, needs_shared, save_film


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


PACKERS = {
    "a.zip": zipped,
    "A.ZIP": lambda members: zipped(members, zipfile.ZIP_STORED),
    "a.tar": tarred,
    "a.tgz": lambda members: gzip.compress(tarred(members)),
    "a.tar.bz2": lambda members: bz2.compress(tarred(members)),
    "a.tar.xz": lambda members: lzma.compress(tarred(members)),
    "nested.zip": lambda members: zipped({"b.tar.gz": gzip.compress(tarred({"c.zip": zipped(members)}))}),
}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    # Large enough that pydicom comes back for the pixels.
    large = np.asarray(Image.fromarray(film(0)).resize((300, 300)))
    write_dicom(folder / "IM1", large, PatientID="1")
    return {"DICOM/IM1": (folder / "IM1").read_bytes(), "b.png": save_film(folder / "b.png", 1).read_bytes()}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_reads_as_the_folder_that_it_holds(tmp_path, films, name):
    litter = {"Thumbs.db": b"x", "__MACOSX/._b.png": b"x", ".hidden/c.png": b"x"}
    site = put(tmp_path / "site", {f"normal/{name}": PACKERS[name](films | litter)})
    before = sorted(site.rglob("*"))
    for _ in range(2):
        assert check(site)["usable"] == 2
    assert sorted(site.rglob("*")) == before
    plain = put(tmp_path / "plain", films)
    for member in films:
        (packed,) = (each for each in list_files(site).names if each.endswith(f"/{member}"))
        assert read_film(site / packed)[1].tobytes() == read_film(plain / member)[1].tobytes()


def test_compressed_films_are_read_and_other_compressed_files_are_not(tmp_path, films):
    dicom, png = films.values()
    third = save_film(tmp_path / "c.png", 2).read_bytes()
    files = {"a.dcm.gz": gzip.compress(dicom), "b.png.xz": lzma.compress(png), "c.png": bz2.compress(third)}
    files |= {"notes.txt.gz": gzip.compress(b"notes"), "notes.docx": zipped({"word/media/1.png": png})}
    summary = check(put(tmp_path / "site/normal", files).parent)
    assert (summary["usable"], [each["why"] for each in summary["skipped"]]) == (3, ["not a picture"] * 2)


def test_rows_find_films_in_an_archive_and_a_changed_one_is_read_again(tmp_path, films):
    site = put(tmp_path / "site", {"x.zip": zipped(films), "labels.csv": b"file,label\nDICOM/IM1,normal\nb.png,normal"})
    assert check(site)["usable"] == 2
    put(site, {"x.zip": zipped(films | {"b.png": b""})})
    assert [each["file"] for each in check(site, status=2)["problems"]] == ["x.zip/b.png"]


@pytest.mark.parametrize("where", ["", "x/", "elsewhere/"])
def test_an_archive_left_beside_its_unpacked_films_adds_only_what_they_lack(tmp_path, films, where):
    other = films["DICOM/IM1"].replace(b"LO\2\0001 ", b"LO\2\0002 ")
    put(tmp_path, {where + name: content for name, content in films.items()})
    put(tmp_path, {"x.zip": zipped(films), "y.zip": zipped({"DICOM/IM1": other})})
    assert set(list_files(tmp_path).names) == {*(where + name for name in films), "y.zip/DICOM/IM1"}


def test_a_namesake_that_starts_alike_is_not_taken_for_the_unpacked_film(tmp_path):
    one, other = (b"II*\0" + bytes(100_000) + end for end in (b"1", b"2"))
    put(tmp_path, {"a.zip": zipped({"1.tif": one}), "b.zip": zipped({"1.tif": other}), "b/1.tif": other})
    assert list_files(tmp_path).names == ["a.zip/1.tif", "b/1.tif"]


def test_names_are_read_as_each_system_writes_them_and_stay_inside(tmp_path, films):
    png = films["b.png"]
    unflagged = zipped({"RXXntgen.png": png}).replace(b"RXXntgen", "Röntgen".encode())
    put(tmp_path, {"a.zip": zipped({"..\\..\\up.png": png, "/root.png": png}), "b.zip": unflagged, "c.zip/d.png": png})
    names = list_files(tmp_path).names
    assert names == ["a.zip/root.png", "a.zip/up.png", "b.zip/Röntgen.png", "c.zip/d.png"]
    assert all(isinstance(read_film(tmp_path / name)[1], Image.Image) for name in names)


def with_password(content):
    flags = content.index(b"PK\1\2") + 8
    return content[:flags] + b"\1" + content[flags + 1 :]


@pytest.mark.parametrize(
    ("name", "pack", "cause"),
    [
        ("a.7z", lambda films: b"7z\xbc\xaf\x27\x1c", "kind of archive"),
        ("a.dcm.zst", lambda films: b"\x28\xb5\x2f\xfd", "kind of archive"),
        ("a.zip", lambda films: zipped({"a.rar": b"Rar!"}), "kind of archive"),
        ("a.zip.001", zipped, "not named .zip"),
        ("a.zip.gz", lambda films: gzip.compress(zipped(films)), "not named .zip"),
        ("study.backup", tarred, "not named .zip"),
        ("a.zip", lambda films: with_password(zipped(films)), "password"),
        ("a.zip", lambda films: zipped(films, zipfile.ZIP_BZIP2), "another compression"),
        ("a.zip", lambda films: zipped(films)[:-30], "incomplete"),
        ("a.zip", lambda films: b"", "incomplete"),
        ("a.zip", lambda films: zipped({"b.zip": b"PK"}), "incomplete"),
        ("a.tar", lambda films: tarred(films).rpartition(b"b.png")[0], "incomplete"),
        ("a.tgz", lambda films: gzip.compress(tarred(films))[:-30], "incomplete"),
        ("a.dcm.gz", lambda films: gzip.compress(films["DICOM/IM1"])[:-30], "incomplete"),
        ("a.dcm.gz", lambda films: b"", "empty"),
        ("a.zip", lambda films: zipped({"a/b": b"1", "a\\b": b"2"}), "two files called a/b"),
        ("a.zip", lambda films: zipped({"b.zip": PACKERS["nested.zip"](films)}), "3 deep"),
        ("a.zip", lambda films: zipped({"a": bytes(2_000_000)}), "100 times"),
        ("a.tgz", lambda films: gzip.compress(bytes(2_000_000)), "100 times"),
        ("a.zip", lambda films: zipped({f"{n}.zip": zipped({"a": bytes(500_000)}) for n in range(9)}), "100 times"),
        ("a.dcm.gz", lambda films: gzip.compress(bytes(2_000_000)), "once unpacked"),
    ],
)
def test_what_cannot_be_read_is_refused_by_cause(tmp_path, monkeypatch, films, name, pack, cause):
    monkeypatch.setattr(archives, "SPARE_BYTES", 1_000_000)
    monkeypatch.setattr(archives, "MAX_FILE_BYTES", 1_000_000)
    site = put(tmp_path / "site", {f"normal/{name}": pack(films), "normal/good.png": films["b.png"]})
    (problem,) = check(site, status=2)["problems"]
    assert problem["file"].startswith(f"normal/{name}") and cause in problem["why"]


def test_a_compressed_archive_is_passed_through_once_in_any_order(tmp_path, monkeypatch, films):
    put(tmp_path, {"a.tgz": gzip.compress(tarred({f"{n}.png": films["b.png"] for n in range(40)}))})
    names, sizes, read = list_files(tmp_path).names, [], gzip.GzipFile.read
    monkeypatch.setattr(gzip.GzipFile, "read", lambda *given: sizes.append(len(block := read(*given))) or block)
    assert all(isinstance(read_film(tmp_path / name)[1], Image.Image) for name in reversed(names))
    assert sum(sizes) == len(gzip.decompress((tmp_path / "a.tgz").read_bytes()))


def lists_both_or_is_refused(folder, name, changes):
    content = bytearray(PACKERS[name]({"a.png": b"1" * 50, "b.png": b"2" * 50}))
    for place, value in changes:
        content[place % len(content)] = value
    names = list_files(put(folder, {name: content})).names
    outcomes = [read_film(folder / each)[1] for each in names]
    assert all(isinstance(each, Refused | Skipped) for each in outcomes)
    refused = [each for each, outcome in zip(names, outcomes) if isinstance(outcome, Refused)]
    return len(names) == 2 or any(map(archives.is_archive, refused))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(list(PACKERS)), st.lists(st.tuples(st.integers(-200, 600), st.integers(0, 255)), max_size=4))
def test_a_damaged_archive_never_passes_as_fewer_files(tmp_path_factory, name, changes):
    assert lists_both_or_is_refused(tmp_path_factory.mktemp("damaged"), name, changes)


@pytest.mark.parametrize("value", b"\0/3\xff")
def test_no_damaged_byte_of_a_zip_directory_hides_a_film(tmp_path, value):
    hiding = [place for place in range(-124, 0) if not lists_both_or_is_refused(tmp_path, "A.ZIP", [(place, value)])]
    assert hiding == []


def test_a_zip_file_of_more_films_than_its_end_record_can_count(tmp_path):
    put(tmp_path, {"a.zip": zipped({f"{number}.png": b"" for number in range(65_540)}, zipfile.ZIP_STORED)})
    assert len(list_files(tmp_path).names) == 65_540


@needs_shared
def test_the_field_case_of_a_zip_a_study(tmp_path):
    summary = check(shutil.copytree(SHARED / "field-cases-2/zip-a-study/site", tmp_path / "site"))
    assert (summary["usable"], summary["patients"], summary["skipped"]) == (6, 6, [])


def test_names_count_as_if_the_archives_were_unpacked(tmp_path, films):
    site = put(tmp_path / "site", {"normal.zip": zipped({"IM1": films["DICOM/IM1"]})})
    put(site, {"pneumonia/b.png.gz": gzip.compress(films["b.png"])})
    assert check(site)["usable"] == 2
    put(site, {"labels.csv": b"file,label\nnormal/IM1,normal\npneumonia/b.png,normal"})
    assert check(site)["classes"]["normal"] == 2


def test_predict_takes_an_archive(tmp_path, films, tiny_run):
    put(tmp_path, {"a.zip": zipped(films)})
    rows = cxrfed.load_model(tiny_run / "model").predict([tmp_path / "a.zip"])
    assert [bool(row.prediction) for row in rows] == [True, True]
