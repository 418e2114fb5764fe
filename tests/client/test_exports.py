"""Sheets and lists as databases, spreadsheets and public data sets write them."""

import bz2
import gzip
import io
import lzma
import tarfile
import tracemalloc
import zipfile
from datetime import date
from zoneinfo import ZoneInfo

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.labels import packed
from cxrfed.client.labels.dates import Day, read_dates
from cxrfed.client.labels.matching import Matcher, unread_entry
from cxrfed.client.labels.sheets import Row, read_sheet
from cxrfed.client.labels.words import listed_words
from cxrfed.client.pacs.sheet_requests import find_wanted
from cxrfed.client.patients.opt_out import OptOutError, read_opt_out
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import task_of_findings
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
    write,
)
from tests.support import command

NORMAL, PNEUMONIA, COVID, NON_COVID = 0, 1, 2, 5
RESULTS = "labels: {pos: covid-19, neg: non-covid}\n"
SHEET = b"file,label\na.png,covid\n"


def workbook(path, rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def zipped(members):
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return saved.getvalue()


def tarred(content):
    saved, member = io.BytesIO(), tarfile.TarInfo("./x/labels.csv")
    member.size = len(content)
    with tarfile.open(fileobj=saved, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return saved.getvalue()


PACKERS = {
    "labels.csv.gz": gzip.compress,
    "Export.CSV.bz2": bz2.compress,
    "labels.tsv.xz": lzma.compress,
    "labels.csv.tar.gz": tarred,
    "labels.zip": lambda content: zipped({"x/a.csv": content, "__MACOSX/x/._a.csv": b"\0", "readme.txt": b""}),
}


@pytest.mark.parametrize(("name", "pack"), PACKERS.items())
def test_packed_sheets(folder, name, pack, monkeypatch):
    pictures(folder, "a.png")
    (folder / name).write_bytes(pack(SHEET))
    assert labels(read(folder)) == {"a.png": COVID}
    (folder / name).write_bytes(pack(SHEET)[:25])
    with pytest.raises(InputError, match="is a damaged or incomplete archive"):
        read_sheet(folder / name, SiteFile())
    monkeypatch.setattr(packed, "MAX_BYTES", 1000)
    (folder / name).write_bytes(pack(SHEET * 1000))
    with pytest.raises(InputError, match="over the limit"):
        read_sheet(folder / name, SiteFile())


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "method", "cause"),
    [
        (["ids.csv", "ids.csv"], zipfile.ZIP_DEFLATED, "holds two files called ids.csv"),
        (["ids.csv"], zipfile.ZIP_BZIP2, "another compression than Deflate"),
    ],
)
def test_an_archive_of_sheets_is_refused_for_the_same_causes_as_one_of_films(tmp_path, names, method, cause):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", method) as archive:
        for number, name in enumerate(names):
            archive.writestr(name, f"patient_id\nP{number}\n")
    for path in ("all.zip", "all.zip/ids.csv"):
        with pytest.raises(InputError, match=f"{path}: .*{cause}"):
            packed.read_bytes(tmp_path / path)


@pytest.mark.parametrize("content", [b"BZh91A7\n", b"PK001\n", b""])
@pytest.mark.parametrize("pack", [bytes, bz2.compress, gzip.compress, lzma.compress])
def test_a_list_is_read_whatever_its_first_id(tmp_path, content, pack):
    (tmp_path / "ids.txt").write_bytes(pack(content))
    assert packed.read_bytes(tmp_path / "ids.txt") == content


def test_one_of_several_tables_in_an_archive(folder):
    pictures(folder, "a.png")
    book = workbook(folder.parent / "b.xlsx", [["file", "label"], ["a.png", "normal"]]).read_bytes()
    (folder / "all.zip").write_bytes(zipped({"a.csv": SHEET, "b.xlsx": book}))
    assert "name the right one as all.zip/a.csv" in problems(read(folder, settings="sheet: all.zip"))["all.zip"]
    assert labels(read(folder, settings="sheet: all.zip/b.xlsx")) == {"a.png": NORMAL}


@pytest.mark.parametrize(
    "text",
    [
        *("2020-03-13T02:30:00Z", "2020-03-13 02:30:00+00", "2020-03-13 02:30:00.000 UTC", "20200313023000+0000"),
        *("13-MAR-20 02.30.00.000000 AM +00:00", "Fri Mar 13 02:30:00 GMT 2020", "1584066600", "/Date(1584066600000)/"),
    ],
)
def test_times_in_utc(text):
    assert read_dates([text], None, ZoneInfo("America/New_York")) == {text: Day(date(2020, 3, 12))}
    assert read_dates([text], None) == {text: Day(date(2020, 3, 13), (date(2020, 3, 12),))}


def test_other_times_with_a_zone():
    expected = {"2020-03-12 11:30 PM -05:00": 13, "2020-03-12 12:30 AM +09:00": 11, "2020-03-12 23:30": 12}
    assert {
        text: day.day.day for text, day in read_dates(expected, None, ZoneInfo("Europe/Berlin")).items()
    } == expected
    midnight = "2020-03-12T00:00:00Z"
    assert read_dates([midnight], None, ZoneInfo("America/Lima")) == {midnight: Day(date(2020, 3, 12))}


@given(st.text("0123456789-+:./ TZapmMar", max_size=30))
def test_no_date_breaks_the_reader(text):
    assert read_dates([text], "dmy", ZoneInfo("Asia/Tokyo"), in_utc=True).keys() <= {text}


@pytest.fixture
def export(folder):
    dicoms(folder, *({"PatientID": each, "StudyDate": "20200312"} for each in ("4101", "4102")))
    return write(folder, settings=RESULTS)


@pytest.mark.parametrize(("header", "zone"), [("date", "Z"), ("Collected (UTC)", "")])
def test_an_unknown_zone_stops_only_where_it_decides(export, header, zone):
    sheet = f"MRN,{header},result\n4101,2020-03-13T02:30{zone},pos\n4102,2020-03-16T02:30{zone},pos\n"
    site = read(export, sheet)
    assert (labels(site), causes(site)) == ({"0.dcm": COVID}, {"1.dcm": "unknown time zone"})
    assert len(labels(read(export, settings=RESULTS + "time_zone: America/New_York"))) == 2
    assert len(labels(read(export, settings=RESULTS + "time_zone: Europe/Berlin"))) == 1
    assert "time_zone: unknown" in check(export, settings="time_zone: ../EST")["problems"][0]["why"]


BOTH = {"0.dcm": COVID, "1.dcm": NON_COVID}
PRINTED = {
    "sqlcmd": "Changed database context to 'lab'.\nMRN   Patient   result date\n----- --------- ------ ----------\n"
    " 4101 Doe, Jane pos    2020-03-12\n 4102 Roe, Jo   neg    2020-03-12\n\n(2 rows affected)\n",
    "sqlcmd -s,": "MRN,result,date\n---,------,----\n4101,pos,2020-03-12\n4102,neg,2020-03-12\n\n(2 rows affected)\n",
    "psql": " mrn  | result | date\n------+--------+-----\n"
    " 4101 | pos | 2020-03-12\n 4102 | neg | 2020-03-12\n(2 rows)\n",
    "mysql": "+-----+\n| MRN | result | date |\n+-----+\n| 4101 | pos | 2020-03-12 |\n| 4102 | neg | 2020-03-12 |\n"
    "+-----+\n2 rows in set (0.00 sec)\n",
    "sqlplus": "SQL> select * from lab;\n\n  MRN RESULT DATE\n----- ------ ---------\n 4101 pos    12-MAR-20\n\n"
    "  MRN RESULT DATE\n----- ------ ---------\n 4102 neg    12-MAR-20\n\n2 rows selected.\n\nSQL> spool off\n",
    "name beside id": "Patient,Patient No,result,date\nJane Doe,4101,pos,2020-03-12\nJo Roe,4102,neg,2020-03-12\n",
    "FHIR": "subject.reference,result,effectiveDateTime\n"
    "https://a.example/fhir/Patient/4101/_history/2,pos,2020-03-12\n"
    "urn:oid:1.2.3|4102,neg,2020-03-12\n",
    "HL7": "MRN,result,date\n4101^^^HOSP^MR,pos,202003121415\nPatient/4102,neg,20200312\n",
    "two header rows": "Patient,,Test,\nName,ID,Result,Date\n"
    "Jane Doe,4101,pos,2020-03-12\nJo Roe,4102,neg,2020-03-12\n",
}


@pytest.mark.parametrize("text", PRINTED.values(), ids=PRINTED)
def test_the_same_export_reads_as_a_sheet_and_as_an_opt_out_list(export, text):
    site = read(export, text)
    assert (labels(site), causes(site)) == (BOTH, {})
    assert read_opt_out(export, SiteFile(opt_out="labels.csv")).ids == {"4101", "4102"}


def test_names_are_not_taken_for_ids(export):
    sheet = "Patient,Hospital Nr,result,date\nJane Doe (4101),4101,pos,2020-03-12\nJo Roe (4102),4102,neg,2020-03-12\n"
    assert labels(read(export, sheet, RESULTS + r"patterns: {patient_cell: '\((\d+)\)'}")) == BOTH
    sheet = sheet.replace(" (4101)", "").replace(" (4102)", "")
    assert (
        "names in the column 'Patient', and perhaps the ids in 'Hospital Nr'"
        in problems(read(export, sheet))["labels.csv"]
    )
    with pytest.raises(OptOutError, match="names in the column"):
        read_opt_out(export, SiteFile(opt_out="labels.csv"))
    (export / "out.txt").write_text("Jane Doe\n")
    with pytest.raises(OptOutError, match="lists names"):
        read(export, settings=RESULTS + "columns: {patient_id: Hospital Nr}\nopt_out: out.txt")


def test_merged_cells(export):
    rows = [["MRN", "Test"], [None, "Date", "Result"], [4101, "2020-03-10", "neg"], [None, "2020-03-12", "pos"]]
    rows += [[4102, "2020-03-12", "neg"], []]
    workbook(export / "labels.xlsx", rows, "A1:A2", "B1:C1", "A3:A4", "A5:A6", "B5:B6", "C5:C6")
    site = read(export, settings=RESULTS + "prefer: nearest")
    assert (labels(site), causes(site), site.pairing.results) == (BOTH, {}, 3)
    (export / "labels.xlsx").unlink()
    with pytest.raises(InputError, match=r"row 3: .* merged cells"):
        read(export, "MRN,date,result\n4101,2020-03-10,neg\n,2020-03-12,pos\n").require_usable()


def test_findings_under_one_heading(folder):
    pictures(folder, "a.png", "b.png")
    task = task_of_findings(["effusion", "mass"])
    site = read(folder, "File,Findings,\n,Effusion,Mass\na.png,1,0\nb.png,0,1\n", task=task)
    assert sorted(task.describe(film.labels) for film in site.films()) == ["effusion", "mass"]
    site = read(folder, "Bild,label,note\na.png,effusion,mass\nb.png,mass,\n", "columns: {file: Bild}", task=task)
    assert sorted(task.describe(film.labels) for film in site.films()) == ["effusion", "mass"]


@given(st.lists(st.text("abc -", max_size=5).map("x{}y".format), min_size=1, max_size=4))
def test_lists_as_programs_write_them(words):
    quoted = ", ".join(f'"{word}"' for word in words)
    forms = [str(words), str(tuple(words)), str([words]), str(words).replace(",", ""), f"[{quoted}]", f"c({quoted})"]
    forms += ["{" + ",".join(words) + "}", "|".join(words)]
    assert [listed_words(form, "|") for form in forms] == [words] * len(forms)


@pytest.mark.parametrize(
    "text", ["No evidence of pneumonia", "pneumonia?", "Kein Pneumonia", "The right lower lobe shows pneumonia."]
)
def test_a_pattern_over_free_text_stops(folder, text):
    pictures(folder, "a.png", "b.png")
    settings = 'labels: {"*pneumonia*": pneumonia, "*": skip}\nleave_out_bad_rows: true'
    site = read(folder, f"file,label\na.png,lobar pneumonia\nb.png,{text}\n", settings)
    with pytest.raises(InputError, match="flwr-client read-reports"):
        site.require_usable()
    assert not site.films()


def test_check_shows_headers_patterns_and_each_unknown_word_once(export):
    rows = "4101,2020-03-12,RNA not detected,A\n4102,2020-03-12,Pos,B\n4102,2020-03-13,Pos,C\n"
    write(export, "MRN,date,Result,Ward\n" + rows, 'labels: {"*not detected*": non-covid}')
    text = command("flwr-client", "check", export, status=2).stdout
    expected = [
        "label from 'Result'",
        "unused: 'Ward'",
        "took 'RNA not detected' (1)",
        "problem: the task does not know 'Pos' (2)",
    ]
    assert [part for part in [*expected, "1: a lab result has the unknown label 'Pos'"] if part not in text] == []
    (export / "labels.csv").rename(export / "a.csv")
    (export / "a.csv").write_text("Bild;Befund\na.png;covid\n")
    (export / "b.csv").write_text("x,y\n")
    text = command("flwr-client", "check", export, status=2).stdout
    assert ("problem: this site has no labels" in text, "with 'Bild', 'Befund'" in text) == (True, True)


def test_rows_that_name_folders(folder):
    pictures(folder, "p1/study1/a.png", "p1/study1/b.png", "p2/study1/c.png", "p2/study2/d.png")
    site = read(folder, "file,label\np1/study1,covid\np2\\study1,normal\nstudy2,normal\n")
    assert sorted(labels(site).values()) == [NORMAL, NORMAL, COVID, COVID]
    assert causes(read(folder, "file,label\nstudy1,covid\nstudy2,normal\n")) == {"study1": "ambiguous row"}
    # By patient or by study? Both fit, so site.yaml must say.
    assert causes(read(folder, "file,label\n1,covid\n2,normal\n"))["1"] == "missing film"
    site = read(folder, settings=r"patterns: {study: 'p(\d+)/'}")
    assert {name[:2]: label for name, label in labels(site).items()} == {"p1": COVID, "p2": NORMAL}


def test_a_missing_film_takes_no_file_that_starts_like_it(folder):
    pictures(folder, "1.png", "2_mask.png")
    assert causes(read(folder, "file,label\n1,covid\n2,normal\n"))["2"] == "missing film"


@pytest.mark.parametrize("table", ["file,split\na,test\nb,val\n", "subject_id,subset\n01,test\n2,validate\n"])
def test_a_table_of_splits(folder, table):
    pictures(folder, "a.png", "b.png")
    (folder / "folds.csv").write_text(table)
    assert "`split_table: folds.csv`" in check(folder, "file,label,MRN\na.png,covid,1\nb.png,covid,2\n")["warnings"][0]
    assert splits(read(folder, settings="split_table: folds.csv")) == {"a.png": "test", "b.png": "val"}


@pytest.mark.parametrize(("listed", "own"), [("4102", "H0004102"), ("H-4102", "4102"), ("4102", "4102-7")])
def test_an_opt_out_that_nearly_matches_stops_until_it_is_settled(folder, listed, own):
    dicoms(folder, {"PatientID": own}, {"PatientID": "H0041020"})
    (folder / "out.txt").write_text(listed)
    settings = "opt_out: out.txt\nlabel: normal\nleave_out_bad_rows: true\n"
    with pytest.raises(OptOutError, match=f"(?i)lists {listed}, which nearly matches the patient {own}"):
        read(folder, settings=settings)
    assert len(labels(read(folder, settings=f"{settings}opt_out_differs: {{{listed}: {own}}}"))) == 2
    assert labels(read(folder, settings=f"{settings}opt_out_by_number: true")) == {"1.dcm": NORMAL}
    (folder / "out.txt").write_text(f"{listed}\n{own}")
    assert skipped(read(folder, settings=settings)) == {"opted out": 1}


def test_a_reference_in_the_films_header_is_no_near_match(folder):
    dicoms(folder, {"PatientID": "4102^^^HOSP"}, {"PatientID": "7"})
    (folder / "out.txt").write_text("4102^^^HOSP")
    assert labels(read(folder, settings="opt_out: out.txt\nlabel: normal")) == {"1.dcm": NORMAL}


def test_a_near_match_stops_a_pull(folder):
    (folder / "out.txt").write_text("4102")
    write(folder, "MRN,date,result\nH0004102,2020-03-12,covid\n", "opt_out: out.txt")
    with pytest.raises(OptOutError, match="nearly matches"):
        find_wanted(hospital_of(folder))


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_rows_with_a_name_that_many_films_share():
    matcher, rows = Matcher([unread_entry(f"{n}/IM1") for n in range(2000)], SiteFile()), [Row("", "IM1")] * 2000
    assert peak_memory(lambda: matcher.find_all(rows)) < 8 * 2000**2 / 10
    assert len(matcher.find(rows[0]).entries) == 2000


def test_too_many_rows_are_refused_before_any_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("cxrfed.client.labels.tables.MAX_ROWS", 100_000)
    (tmp_path / "a.csv").write_bytes(SHEET + b"b,c\n" * 100_000)

    def refused():
        with pytest.raises(InputError, match="past the limit"):
            read_sheet(tmp_path / "a.csv", SiteFile())

    assert peak_memory(refused) < 5_000_000
