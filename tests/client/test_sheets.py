import csv
import io
import tracemalloc
import zipfile
from collections import Counter

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.config.site_file import SiteFile, read_site_file
from cxrfed.client.labels.identifiers import is_rounded
from cxrfed.client.labels.sheets import read_sheet
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task, task_of_classes
from tests.support import SHARED, needs_shared

NAMES = st.text("abcXYZ019éüñß;,' ()", min_size=1, max_size=12).map(lambda name: f"f{name}.png")


@given(
    names=st.lists(NAMES, min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Chest films, März; final"], []]]),
    header=st.sampled_from([["file", "label", "patient_id"], [" File Name", "LABEL ", "Patient ID"]]),
)
def test_sheets_as_people_save_them(tmp_path_factory, names, delimiter, encoding, ending, title, header):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "labels.csv"
    rows = [*title, header, ["", "", ""], *([name, " covid ", "007"] for name in names), []]
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    found = read_sheet(path, SiteFile())
    assert [(row.file, row.label, row.patient_id) for row in found] == [(name, "covid", "007") for name in names]
    assert found[0].where == f"labels.csv row {len(title) + 3}"


def test_a_workbook_with_a_cover_and_formatted_ids(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Export"], [], ["Accession Number", "Finding", "MRN"], [12345.0, "No Finding", 42]):
        sheet.append(row)
    sheet["C4"].number_format = "000000"
    book.save(tmp_path / "labels.xlsx")
    (row,) = read_sheet(tmp_path / "labels.xlsx", SiteFile())
    assert (row.where, row.accession, row.label, row.patient_id) == (
        "labels.xlsx row 4",
        "12345",
        "No Finding",
        "000042",
    )


@pytest.mark.parametrize(
    ("encoding", "words"), [("gbk", ["文件", "诊断", "正常"]), ("cp1251", ["файл", "диагноз", "норма"])]
)
def test_other_languages(tmp_path, encoding, words):
    (tmp_path / "a.csv").write_bytes("{},{}\na.png,{}\n".format(*words).encode(encoding))
    (row,) = read_sheet(tmp_path / "a.csv", SiteFile(encoding=encoding, columns={"file": words[0], "label": words[1]}))
    assert row.label == words[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,normal\n", "no header row"),
        ("file,label,Label\na.png,normal,covid\n", "two columns"),
        ('file,label,note\na.png,normal,"open\nb.png,covid,\n', "unclosed quotation"),
        ('file,label,note\na.png,normal,"open\nb.png,covid,\nc.png,covid,"shut"\n', "row 2 never ends"),
        ('file;label;note\na.png;normal;"open', "row 2 never ends"),
    ],
)
def test_ambiguous_sheets_are_refused_by_cause(tmp_path, text, cause):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=f"labels.csv.*{cause}"):
        read_sheet(tmp_path / "labels.csv", SiteFile())


def test_labels_are_never_guessed():
    words = ["COVID-19", "Covid_19", "No Finding", "non covid", "0", "1", "negative", "covid-", "covid?", "-normal"]
    assert [default_task().find_label(word) for word in words] == [2, 2, 0, 5] + [None] * 6
    assert [
        task_of_classes(("non-covid", "covid-19")).find_label(word) for word in ("normal", "pneumonia", "COVID")
    ] == [0, 0, 1]


def test_site_yaml_keeps_its_words_as_text_and_refuses_mistakes(tmp_path):
    (tmp_path / "site.yaml").write_text("labels: {no: normal, 01: covid}\npolicy: {max_side: 224}")
    assert read_site_file(tmp_path).labels == {"no": "normal", "01": "covid"}
    assert read_site_file(tmp_path).policy.max_side == 224
    for text, cause in (("policy: {max_sides: 1}", "max_sides"), ("labels: {1: normal, 1: covid}", "twice")):
        (tmp_path / "site.yaml").write_text(text)
        with pytest.raises(InputError, match=cause):
            read_site_file(tmp_path)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count"),
    {
        "train_COVIDx2": 13569,
        "test_COVIDx2": 231,
        "test_COVIDx3": 300,
        "train_COVIDx8A": 15599,
        "test_COVIDx9B": 400,
    }.items(),
)
def test_every_row_of_the_covidx_lists(name, count):
    rows = read_sheet(SHARED / "covidx" / f"{name}.txt", SiteFile())
    assert Counter((row.flaw, row.split) for row in rows) == {("", name.split("_")[0]): count}
    assert all(default_task().find_label(row.label) is not None for row in rows)
    assert sum(" " in row.patient_id for row in rows) == (943 if name.endswith("8A") else 0)


@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-8", None), ("cp1252", None), ("utf-16", None), ("utf-8-sig", "utf-8-sig"), ("utf-8-sig", "utf-8")],
)
def test_short_sheets_keep_their_letters(tmp_path, saved, named):
    (tmp_path / "a.csv").write_bytes('"file",label\nn°4.png,normal\n'.encode(saved))
    assert [row.file for row in read_sheet(tmp_path / "a.csv", SiteFile(encoding=named))] == ["n°4.png"]


def workbook_with(path, rows):
    """A sheet of one film, and then these rows of XML."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["file", "label", "patient_id"])
    book.active.append(["a.png", "normal", 1676830000000000])
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</sheetData>", f"{rows}</sheetData>".encode()))
    return path


def test_far_cells_cost_no_memory(tmp_path):
    rows = "".join(f'<row r="{n}"><c r="XFD{n}" s="0"><v>1</v></c></row>' for n in (*range(3, 1000), 100_000))
    path = workbook_with(tmp_path / "a.xlsx", rows)
    tracemalloc.start()
    (row,) = read_sheet(path, SiteFile())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (row.file, is_rounded(row.patient_id), peak < 5_000_000) == ("a.png", True, True)


def test_sheets_past_the_limits_are_refused(tmp_path):
    path = workbook_with(tmp_path / "a.xlsx", '<row r="4000000000"><c r="A4000000000"><v>1</v></c></row>')
    with pytest.raises(InputError, match="limit of 2,000,000"):
        read_sheet(path, SiteFile())
    (tmp_path / "a.csv").write_text("file,label\n" + "," * 200_000)
    with pytest.raises(InputError, match="line of over"):
        read_sheet(tmp_path / "a.csv", SiteFile())


@pytest.mark.parametrize("stray", [b"\x81\x8d\x90", b"\xe9\xe8\xe0", b"\xc3"])
@pytest.mark.parametrize("word", ["unauffällig", "норма", "正常", "l’ombre", "zapalenie płuc"])
def test_utf8_with_stray_bytes_is_not_read_as_something_else(tmp_path, word, stray):
    (tmp_path / "a.csv").write_bytes(f"file,label,note\na.png,{word},\nb.png,covid,".encode() + stray)
    with pytest.raises(InputError, match=r"a.csv: is partly UTF-8, but line 3 .*`encoding:`"):
        read_sheet(tmp_path / "a.csv", SiteFile())


@pytest.mark.parametrize("encoding", ["mac_roman", "cp850", "utf-16-le", "utf-32"])
def test_no_undocumented_encoding_is_guessed(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes("file,label\na.png,Ergüsse français\n".encode(encoding))
    with pytest.raises(InputError, match="`encoding:`"):
        read_sheet(tmp_path / "a.csv", SiteFile())
    assert read_sheet(tmp_path / "a.csv", SiteFile(encoding=encoding))[0].label == "Ergüsse français"


def test_windows_1252_is_not_taken_for_damaged_utf8(tmp_path):
    (tmp_path / "a.csv").write_bytes("file,label\na.png,„groß“ – «CAFÉ» déjà 5 €\n".encode("cp1252"))
    assert read_sheet(tmp_path / "a.csv", SiteFile())[0].label == "„groß“ – «CAFÉ» déjà 5 €"


def test_a_note_does_not_name_the_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes("file,label,note\na.png,ä,charset=windows-1252\n".encode())
    assert read_sheet(tmp_path / "a.csv", SiteFile())[0].label == "ä"


def test_a_known_column_is_read_however_far_to_the_right(tmp_path):
    book = openpyxl.Workbook()
    rows = [["file", "label", *(f"feature {n}" for n in range(1100)), "MRN"], ["a.png", "covid", *"1" * 1100, "7"]]
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
    assert [read_sheet(tmp_path / name, SiteFile())[0].patient_id for name in ("a.xlsx", "a.csv")] == ["7", "7"]


def test_a_first_row_full_of_labels_is_not_taken_for_more_of_the_header(tmp_path):
    rows = ["file,accession,uid,label,current_label,prediction,doubted", "a.png,,,covid-19,NORMAL,pneumonia,normal"]
    (tmp_path / "a.csv").write_text("\n".join([*rows, "b.png,,,normal,normal,pneumonia,normal"]))
    assert len(read_sheet(tmp_path / "a.csv", SiteFile())) == 2
