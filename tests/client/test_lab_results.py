import datetime
import sqlite3
from zoneinfo import ZoneInfo

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.labels.dates import AmbiguousDates, Day, read_date, read_dates
from cxrfed.client.pacs.sheet_requests import find_wanted
from cxrfed.common.errors import InputError
from tests.client.exports import causes, check, dicoms, hospital_of, labels, pictures, read, skipped, state_of, write
from tests.support import command

NORMAL, COVID, NON_COVID = 0, 2, 5
RESULTS = "labels: {detected: covid-19, not detected: non-covid, invalid: skip}\n"
FORMS = {
    None: [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S+01:00", "%Y%m%d", "%Y%m%d%H%M%S", "%d-%b-%y", "%d %B %Y"),
        *("%b %d, %Y %I:%M %p", "%A, %B %d, %Y", "%d%b%Y:%H:%M:%S", "%Y年%m月%d日"),
        *("%d-%b-%y %I.%M.%S.%f %p", "%d-%b-%y %I.%M.%S.%f000 %p EUROPE/PARIS", "%Y-%m-%d-%H.%M.%S.%f"),
        *("%b %d %Y %I:%M:%S:000%p", "%a %b %d %H:%M:%S CET %Y", "%a %b %d %Y %H:%M:%S GMT+0100 (CET)"),
        *("%Y-%m-%d %H:%M:%S.%f0 -05:00", "%Y-%m-%d %H:%M:%S-05", "%Y%m%d%H%M-0500", "%Y%m%d %H:%M:%S"),
    ],
    "dmy": ["%d/%m/%Y", "%d.%m.%y", "%d. %m. %Y %H.%M", "%d-%m-%Y %H:%M:%S", "%d%m%Y"],
    "mdy": ["%m/%d/%Y", "%m/%d/%y %I:%M %p"],
    "ymd": ["%y-%m-%d"],
}


@given(st.datetimes(datetime.datetime(1990, 1, 1), datetime.datetime(2060, 1, 1)))
def test_dates_as_they_are_written(moment):
    serial = (moment - datetime.datetime(1899, 12, 30)).days
    for order, forms in FORMS.items():
        texts = [moment.strftime(form) for form in forms] + [str(serial), f"{serial}.75"]
        assert read_dates(texts, order) == dict.fromkeys(texts, Day(moment.date()))


@given(st.lists(st.dates(datetime.date(2000, 1, 1), datetime.date(2040, 1, 1)), min_size=1, max_size=4))
def test_day_and_month_are_told_apart_or_refused(days):
    for form in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y"):
        texts = {day.strftime(form): Day(day) for day in days}
        if any(day.day > 12 for day in days) or all(day.day == day.month for day in days):
            assert read_dates(texts, None) == texts
        else:
            with pytest.raises(AmbiguousDates, match="date_order"):
                read_dates(texts, None)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["13/01/2021", "01/14/2021"], "different orders"),
        (["21-03-04"], "cannot be told apart"),
        (["2021-04-03 00:00:00", "25/03/2021"], "swapped days and months"),
    ],
)
def test_columns_that_cannot_be_trusted(texts, cause):
    with pytest.raises(AmbiguousDates, match=cause):
        read_dates(texts, None)


def test_what_is_no_date():
    assert read_dates(["", "March 2021", "2021", "31/02/2021", "pending", "5", "1/2", "9" * 5000], None) == {}


@pytest.fixture
def export(folder):
    studies = [("0001", "20210310"), ("0001", "20210401"), ("0002", "20210310"), ("0003", "20210310"), ("0004", "")]
    dicoms(folder, *({"PatientID": patient, "StudyDate": day} for patient, day in studies))
    sheet = """MRN,collection_date,result
        1,07/03/2021,Detected
        1,11/03/2021,invalid
        1,28/03/2021,Detected
        2,09/03/2021,Not detected
        2,13/03/2021,Detected
        3,13/03/2021 23:59,Not Detected
        3,10/03/2021,normal
        9,10/03/2021,see note
    """
    return write(folder, sheet, RESULTS)


def test_films_take_the_results_around_their_study(export):
    site = read(export)
    assert (labels(site), causes(site)) == ({"0.dcm": COVID, "3.dcm": NORMAL}, {})
    assert skipped(site) == {"no result within 3 days": 1, "results disagree": 1, "no study date": 1}
    assert check(export)["by_date"] == {
        "match_days": 3,
        "films_labelled": 2,
        "films_without_result": 2,
        "films_disagreeing": 1,
        "results": 7,
        "results_without_film": 2,
        "gaps": {-3: 1, 0: 1},
        "missed_gaps": {-4: 1},
    }
    assert "-3 days: 1, same day: 1" in command("flwr-client", "check", export).stdout
    assert labels(read(export, settings=RESULTS + "match_days: 1")) == {"2.dcm": NON_COVID, "3.dcm": NORMAL}


@pytest.mark.parametrize(
    ("rule", "label"), {"nearest": NON_COVID, "earliest": NON_COVID, "latest": COVID, "detected": COVID}.items()
)
def test_site_yaml_says_which_result_wins(export, rule, label):
    assert labels(read(export, settings=f"{RESULTS}prefer: {rule}"))["2.dcm"] == label


def test_a_result_that_cannot_be_read_labels_nothing_by_its_absence(export):
    sheet = (export / "labels.csv").read_text() + "1,10/03/2021,weak\n3,31/02/2021,Detected\n"
    site = read(export, sheet)
    assert labels(site) == {}
    assert sorted(causes(site).values()) == ["unknown label", "unreadable result"]
    assert "prefer: 'first' is unknown" in check(export, settings="prefer: first")["problems"][0]["why"]


def test_ambiguous_dates_stop_and_name_the_key(export):
    sheet = "MRN,collection_date,result\n1,03/10/2021,Detected\n"
    assert "Set `date_order:` in site.yaml to dmy or mdy" in check(export, sheet)["problems"][0]["why"]
    assert labels(read(export, settings=RESULTS + "date_order: mdy")) == {"0.dcm": COVID}


def test_a_workbook_with_true_dates_and_the_labs_own_accession_numbers(export):
    (export / "labels.csv").unlink()
    book = openpyxl.Workbook()
    book.active.append(["Accession", "Nr", "Taken", "Result"])
    book.active.append(["L-1", 1, datetime.datetime(2021, 4, 3, 14, 30), "Detected"])
    book.save(export / "lab.xlsx")
    assert labels(read(export, settings=RESULTS + "columns: {patient_id: Nr, date: Taken}")) == {"1.dcm": COVID}


def test_what_is_wanted_is_known_without_films(export):
    for file in export.glob("*.dcm"):
        file.unlink()
    (export / "optout.csv").write_text("0003\n9\n")
    wanted = find_wanted(hospital_of(write(export, settings=RESULTS + "opt_out: optout.csv")))
    days = {each.id: [(first.day, last.day) for first, last in each.windows] for each in wanted.patients}
    assert days == {"1": [(4, 10), (25, 31)], "2": [(6, 16)]}


def cached(folder):
    with sqlite3.connect(hospital_of(folder).store.cache_file) as database:
        return {path.decode() for (path,) in database.execute("SELECT path FROM files")}


@pytest.mark.parametrize(
    "text",
    [
        "1\n",
        "\ufeff0000001\r\n\r\n77\r\n",
        "NHS number\n1.0\n",
        "Opt-outs, March\nName;MRN;Since\nDoe, Jane;1;2021\n",
        "1\nMRN\n77\n",
        "77\nMRN: 1\n",
    ],
)
def test_patients_who_opted_out_are_left_out_and_erased(export, text):
    read(export)
    (export / "optout.csv").write_text(text)
    site = read(export, settings=RESULTS + "opt_out: optout.csv")
    assert (labels(site), causes(site), skipped(site)["opted out"]) == ({"3.dcm": NORMAL}, {}, 2)
    assert cached(export) == {"2.dcm", "3.dcm", "4.dcm"}
    assert b"20210401" not in hospital_of(export).store.cache_file.read_bytes()
    (export / "optout.csv").write_text("")
    with pytest.raises(InputError, match="is empty, but held patients"):
        read(export)
    (export / "optout.csv").write_text("MRN\n")
    assert "0.dcm" in labels(read(export))


@pytest.mark.parametrize("listed", ["s-1", "007"])
def test_opting_out_reaches_every_file_of_the_patient(folder, listed):
    dicoms(folder, {"PatientID": "7", "StudyInstanceUID": "1.1"}, {"PatientID": "7"}, {"StudyInstanceUID": "1.1"}, {})
    pictures(folder, "a.png", first=9)
    (folder / "optout.txt").write_text(listed)
    sheet = "file,label,patient_id\n0.dcm,covid,S1\na.png,covid,S1\ngone.png,covid,S1\n3.dcm,normal,S2\n"
    site = read(folder, sheet, "opt_out: optout.txt")
    assert (labels(site), causes(site), cached(folder)) == ({"3.dcm": NORMAL}, {}, {"3.dcm"})
    stored = hospital_of(folder).store.cache_file.read_bytes()
    read(folder)
    assert hospital_of(folder).store.cache_file.read_bytes() == stored, "a film was decoded into the cache again"
    read(folder, sheet.replace("a.png,covid,S1\n", ""))
    assert cached(folder) == {"3.dcm"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (b"1\n1.67683E+15\n", "row 2 has '1.67683E+15'"),
        (b"MRN,name\n#N/A,Doe\n", "row 2 has '#N/A'"),
        (b"MRN,name\n,Doe\n", "row 2 has nothing"),
        (b"Doe,1\nRoe,2\n", "no header says"),
        (b"1 Doe\n", "no header says"),
        (b'1\n"2\n3\n', "unclosed quotation"),
        (b"PK\3\4\0\0", "not text"),
    ],
)
def test_a_list_that_cannot_be_read_stops_everything(export, content, cause):
    if content:
        (export / "optout.csv").write_bytes(content)
    with pytest.raises(InputError) as stop:
        read(export, settings="opt_out: optout.csv\nleave_out_bad_rows: true")
    assert cause in str(stop.value)


def test_check_names_the_runs_that_used_a_newly_listed_patient(export):
    (export / "optout.csv").write_text("2")
    with pytest.raises(InputError, match=r"not in use\. Put `opt_out: optout\.csv`"):
        read(export, settings=RESULTS)
    site = read(export, settings=RESULTS + "opt_out: optout.csv")
    site.history.note_run("march", site.by_split().division)
    split = next(film.split for film in site.films() if film.patient == "1")
    assert check(export)["opt_out"]["earlier_runs"] == {}
    (export / "optout.csv").write_text("2\n1")
    assert check(export)["opt_out"] == {
        "listed": 2,
        "patients": 2,
        "files": 3,
        "earlier_runs": {"march": {"train": 0, "val": 0, "test": 0} | {split: 1}},
    }
    text = command("flwr-client", "check", export, "--state", state_of(export).folder).stdout
    assert f"The earlier run march used patients who are now listed: 1 in {split}." in text


@pytest.mark.parametrize("text", ["21-Mar-07", "21 March 7", "21MAR07", "21-Mrz.-07 14:30", "21/03/07", "7-Mar-21"])
def test_the_order_holds_where_the_month_is_named(text):
    assert read_dates([text], "ymd") == {text: Day(datetime.date(2021, 3, 7))}
    assert read_date(text, "ymd") == datetime.date(2021, 3, 7)
    assert read_date("21-Mar-07") == read_dates(["21-Mar-07"], None)["21-Mar-07"].day == datetime.date(2007, 3, 21)


def test_another_rows_time_moves_no_day_that_has_none():
    texts = ["2021-03-07", "20210307", "44262", "2021-03-08 02:00"]
    days = read_dates(texts, None, ZoneInfo("America/New_York"), in_utc=True)
    assert days == dict.fromkeys(texts, Day(datetime.date(2021, 3, 7)))


@pytest.mark.parametrize(
    ("listed", "in_sheet"),
    [("101.000", "101"), ("101,000", "101"), ("101.000", "101000"), ("101", "101.000"), ("1,010.000", "1010")],
)
def test_an_opt_out_holds_whether_zeros_are_decimals_or_thousands(folder, listed, in_sheet):
    pictures(folder, "a.png", "b.png")
    (folder / "optout.csv").write_text(f'MRN\n"{listed}"\n')
    write(folder, f"file,label,patient_id\na.png,covid,{in_sheet}\nb.png,covid,7\n", "opt_out: optout.csv")
    assert (labels(read(folder)), cached(folder)) == ({"b.png": COVID}, {"b.png"})
    assert [check(folder)["opt_out"][key] for key in ("listed", "patients")] == [1, 1]


def test_a_column_with_three_decimals_names_the_same_patients(folder):
    dicoms(folder, *({"PatientID": each, "StudyDate": "20210310"} for each in ("101", "4101", "101000")))
    site = read(folder, "MRN,date,result\n101.000,2021-03-10,covid\n4101.000,2021-03-10,normal\n")
    assert labels(site) == {"0.dcm": COVID, "1.dcm": NORMAL}
    site = read(folder, "MRN,date,result\n101.000,2021-03-10,covid\n4.101,2021-03-10,normal\n")
    assert labels(site) == {"2.dcm": COVID, "1.dcm": NORMAL}
