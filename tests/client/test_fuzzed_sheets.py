"""Whatever a sheet, list or report holds, it is read or refused by name, in little time and memory."""

import csv
import io
import re
import resource
import signal
import sys
import zipfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.config.site_file import SiteFile, read_site_file
from cxrfed.client.labels.inventory import Inventory
from cxrfed.client.labels.labelling import Labeller
from cxrfed.client.labels.matching import unread_entry
from cxrfed.client.labels.reading import LabelReader
from cxrfed.client.labels.report_phrases import load_findings
from cxrfed.client.labels.report_sheet import label_sheet
from cxrfed.client.labels.sheets import open_sheet, read_sheet
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.patients.opt_out import read_opt_out
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task, task_of_findings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")

CPU_SECONDS, BYTES = 3, 1 << 29
TASKS = (default_task(), task_of_findings(["effusion", "edema"]))
FINDINGS = load_findings(["effusion"], None)
FILMS = [unread_entry("a/b.png"), unread_entry("c.png")]
SHEETS = [
    "file,label,patient_id,age,view,split\na/b.png,effusion|edema,4101,45,PA,train\nc.png,normal,4102,7,AP,test\n",
    "MRN;date;result\n4101;2021-03-07 14:30;covid\n4102;21-Mar-07;normal\n",
    "accession\teffusion\tedema\n1\t1\t0\n2\t-1\t\n",
    "file   label\n------ ------\nc.png  normal\n(1 row)\n",
]
PIECES = [
    *"\"'\n\r,;\t|-_ .:/\\0 9?*[](){}^=#&!a\0²٣\ufeff\x85",
    "- ",
    "1 ",
    "a/",
    "no ",
    "e+9",
    "file,",
    "\\U99999999",
]
# Where, what, how often, and how much it replaces.
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from(PIECES), st.sampled_from([0, 1, 1, 2, 400]), st.integers(0, 3)),
    max_size=4,
)


def edited(text, edits):
    for share, piece, times, replaced in edits:
        at = int(share * len(text))
        text = text[:at] + piece * times + text[at + replaced :]
    return text


class TooSlow(BaseException):
    """No reader may take it for a damaged file."""


@contextmanager
def read_or_refused(path):
    def stop(*_):
        raise TooSlow

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGVTALRM, stop)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    except InputError as error:
        assert error.lines[0].startswith(f"{path}: ")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def use_in_every_way(path):
    for task in TASKS:
        with read_or_refused(path):
            vocabulary = Vocabulary(SiteFile(), task)
            rows, _ = open_sheet(path, vocabulary)
            reader = LabelReader(vocabulary, (row.said for row in rows))
            Labeller(Inventory(), FILMS, reader).take_rows(rows)
    with read_or_refused(path):
        listed = read_opt_out(path.parent, SiteFile(opt_out=path.name))
        assert all(each in listed for each in listed.ids)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@given(st.sampled_from(SHEETS), EDITS)
def test_damaged_text(place, sheet, edits):
    (place / "a.csv").write_text(edited(sheet, edits), "utf-8")
    use_in_every_way(place / "a.csv")


@pytest.mark.parametrize("piece", ["-", "- ", "_", "a/", "1", "1 ", "'", "[", "?", "|"])
@pytest.mark.parametrize("cell", ["a/b.png", "effusion|edema", "4101", "45"])
def test_a_long_cell(place, cell, piece):
    (place / "a.csv").write_text(SHEETS[0].replace(cell, piece * (60_000 // len(piece)) + "z"))
    use_in_every_way(place / "a.csv")


@cache
def workbook():
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for line in SHEETS[0].splitlines():
        book.active.append([int(cell) if cell.isdigit() else cell for cell in line.split(",")])
    book.active.merge_cells("C2:C3")
    book.save(saved)
    with zipfile.ZipFile(saved) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


SWAPS = [
    ('r="2"', 'r="0"'),
    ('r="2"', 'r="99999"'),
    ('r="C2"', 'r="XFD2"'),
    ("C2:C3", "A0:ZZZ9999999"),
    ("<v>4101", "<v>1e999"),
    ("<v>4101", "<v>" + "9" * 400),
    ('t="n"', 't="s"'),
    ('t="n"', 't="d"'),
    ("<sheet ", "<other "),
    ("worksheets/sheet1", "worksheets/gone"),
]


@given(st.sampled_from(["xl/worksheets/sheet1.xml", "xl/workbook.xml", ""]), EDITS, st.sampled_from(SWAPS))
def test_a_damaged_workbook(place, part, edits, swap):
    with zipfile.ZipFile(place / "a.xlsx", "w") as archive:
        for name, text in workbook().items():
            archive.writestr(name, edited(text.replace(*swap), edits[:1] if name == part else []))
    use_in_every_way(place / "a.xlsx")


def test_a_workbook_that_lists_no_worksheet_is_called_damaged(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        for name, text in workbook().items():
            archive.writestr(name, re.sub("<sheets>.*</sheets>", "<sheets/>", text))
    with pytest.raises(InputError, match="damaged"):
        read_sheet(tmp_path / "a.xlsx", SiteFile())


def test_far_rows_in_many_worksheets_cost_no_time(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["file", "label"])
    book.active.append(["a.png", "covid"])
    for _ in range(10):
        book.create_sheet()["A1000000"] = "note"
    book.save(tmp_path / "a.xlsx")
    rows = []
    with read_or_refused(tmp_path / "a.xlsx"):
        rows = read_sheet(tmp_path / "a.xlsx", SiteFile())
    assert len(rows) == 1


@given(EDITS)
def test_damaged_reports(place, edits):
    text = 'id,report\n1,"FINDINGS: No edema.\nSmall effusion, left."\n2,The lungs are clear.\n'
    (place / "reports.csv").write_text(edited(text, edits), "utf-8")
    with read_or_refused(place / "reports.csv"):
        summary = label_sheet(place / "reports.csv", ["report"], FINDINGS, place / "found.csv")
        with (place / "found.csv").open(newline="", encoding="utf-8") as file:
            assert len(list(csv.reader(file))) == summary.reports + 1


@given(EDITS)
def test_a_damaged_site_file(place, edits):
    text = 'labels: {"1": covid, b: &x skip}\nexclude: [a, *x]\nmatch_days: 3\nencoding: "cp1250"\ntime_zone: "UTC"\n'
    (place / "site.yaml").write_text(edited(text, edits), "utf-8")
    with read_or_refused(place / "site.yaml"):
        read_site_file(place)


@pytest.mark.parametrize("text", ['label: "\\U99999999"', 'label: "\\U00110000"', "%YAML 1." + "1" * 5000, "[" * 5000])
def test_yaml_that_breaks_its_parser(tmp_path, text):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(InputError, match=r"site\.yaml: is not plain YAML"):
        read_site_file(tmp_path)


@given(
    st.lists(st.text("ab é€,;|\t\"\n'", max_size=8), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_no_note_costs_a_row(place, notes, delimiter, encoding):
    with (place / "a.csv").open("w", newline="", encoding=encoding) as file:
        rows = ([f"{number}.png", note, "covid"] for number, note in enumerate(notes))
        csv.writer(file, delimiter=delimiter).writerows([["file", "note", "label"], *rows])
    found = [(row.file, row.label, row.flaw) for row in read_sheet(place / "a.csv", SiteFile())]
    assert found == [(f"{number}.png", "covid", "") for number in range(len(notes))]
