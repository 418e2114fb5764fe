"""`flwr-client pull` from archives that refuse or repeat things, hold rejection notes, or serve several hospitals."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pydicom
import pytest
from pydicom import uid

from tests.archives import dimse_archive, note, web_archive
from tests.orthanc import instance, write_site
from tests.support import SHARED, command, film, needs_shared

DAY, PIXELS = "20210310", film(1)[:16, :16].copy()
SHEET = "MRN,date,result\n" + "".join(f"P{patient},2021-03-10,normal\n" for patient in (1, 2, 3, 4))
FRONTALS = {"2.25.1.2.1", "2.25.2.2.1", "2.25.3.2.1", "2.25.3.2.2", "2.25.4.1.1"}


def studies():
    """Reports and laterals come first in a study. P3 has two studies and one of long ago, and P4 has none."""
    return [
        instance(PIXELS, "P1", DAY, 1, Modality="SR"),
        instance(PIXELS, "P1", DAY, 1, 2),
        instance(PIXELS, "P2", DAY, 2, ViewPosition="LL"),
        instance(PIXELS, "P2", DAY, 2, 2),
        instance(PIXELS, "P3", DAY, 3, ViewPosition="LL"),
        *(instance(PIXELS, "P3", DAY, 3, 2, number) for number in (1, 2)),
        instance(PIXELS, "P3", "20210311", 4),
        instance(PIXELS, "P3", "20190101", 5),
    ]


@pytest.fixture
def pull(tmp_path):
    def pulling(pacs, sheet=SHEET, status=0):
        site = write_site(tmp_path / "site", sheet, pacs)
        summary = json.loads(command("flwr-client", "pull", site, "--json", status=status).stdout)
        summary["films"] = {file.stem for file in Path(summary["folder"]).rglob("*.dcm")}
        return summary | {"report": Path(summary["report"]).read_text()}

    return pulling


def to_key(name, status=400, having=""):
    return lambda request: any(having in value for value in request.query.get(name, ())) and status


def to_retrieval(unless, status=406):
    return lambda request: not request.level and not unless(request.accept) and status


BY_SERIES = {"STUDY": "SERIES"}
FAULTS = {
    "none": {},
    "time": {"refuses": to_key("StudyTime")},
    "time, with 500": {"refuses": to_key("StudyTime", 500)},
    "date": {"refuses": to_key("StudyDate")},
    "date range": {"refuses": to_key("StudyDate", having="-")},
    "date ignored": {"ignores": ("StudyDate", "StudyTime")},
    "date finds nothing": {"refuses": to_key("StudyDate", 204)},
    "list of UIDs": {"refuses": to_key("StudyInstanceUID", having=",")},
    "list of fields": {"refuses": to_key("includefield", having=",")},
    "any field": {"refuses": to_key("includefield")},
    "limit": {"refuses": to_key("limit")},
    "offset": {"refuses": to_key("offset")},
    "two media types": {"refuses": lambda request: "," in request.accept and 406},
    "instance search": {"refuses": lambda request: request.level == "IMAGE" and 404},
    "series search": {"refuses": lambda request: request.level in ("SERIES", "IMAGE") and 501},
    "404 for no match": {"empty": 404},
    "any syntax": {"refuses": to_retrieval(lambda accept: "*" not in accept)},
    "any syntax, with 500": {"refuses": to_retrieval(lambda accept: "*" not in accept, 500)},
    "named syntax": {"refuses": to_retrieval(lambda accept: "syntax" not in accept, 400)},
    "all but one syntax": {"refuses": to_retrieval(lambda accept: accept.endswith(uid.JPEGLSLossless))},
    "all but a lossy syntax": {"refuses": to_retrieval(lambda accept: accept.endswith(uid.JPEGBaseline8Bit))},
    "multipart": {"refuses": to_retrieval(lambda accept: "multipart" not in accept)},
    "row a series": {"row_for": BY_SERIES},
    "row a series, no offsets": {"row_for": BY_SERIES, "offsets": False},
    "row a series, capped": {"row_for": BY_SERIES, "offsets": False, "page": 3},
    **{
        f"row an instance, pages of {page}": {"row_for": {"STUDY": "IMAGE", "SERIES": "IMAGE"}, "page": page}
        for page in (1, 2, 100)
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_web_archive_gives_all_its_films_despite(pull, fault):
    with web_archive(studies(), **FAULTS[fault]) as (pacs, _):
        first, second = pull(pacs), pull(pacs)
    assert (first["films"], first["asked"]["not in the PACS"]) == (FRONTALS, 1)
    assert (second["new"], second["erased"]) == (0, 0)


@needs_shared
@pytest.mark.parametrize(
    ("case", "fault"),
    [("web-any-syntax-406", "any syntax"), ("web-no-study-time", "time"), ("web-row-a-series", "row a series")],
)
def test_field_cases(tmp_path, case, fault):
    folder = SHARED / "field-cases-2" / case
    site = shutil.copytree(folder / "site", tmp_path / "site", copy_function=shutil.copyfile)
    with web_archive(list(map(pydicom.dcmread, sorted(folder.glob("archive/*")))), **FAULTS[fault]) as (pacs, _):
        settings = site / "site.yaml"
        settings.write_text(settings.read_text().replace("http://127.0.0.1:24000/dicom-web", pacs["url"]))
        command("flwr-client", "pull", site)
    assert json.loads(command("flwr-client", "check", site, "--json").stdout)["usable"] == 3


def test_what_is_refused_is_not_asked_again(pull):
    def refuses(request):
        return to_key("StudyTime")(request) or to_retrieval(lambda accept: "*" not in accept)(request)

    with web_archive(studies(), refuses) as (pacs, requests):
        pull(pacs)
    assert sum(map(bool, map(refuses, requests))) == 2


@pytest.mark.parametrize("archive", [web_archive, dimse_archive])
def test_a_study_of_one_film_takes_three_requests(pull, archive):
    def sheet(count):
        return "MRN,date,result\n" + "".join(f"P{number},2021-03-10,normal\n" for number in range(count))

    with archive([instance(PIXELS, f"P{number}", DAY, number + 1) for number in range(8)]) as found:
        pacs = found[0] if archive is web_archive else found
        few, more, again = (pull(pacs, sheet(count)) for count in (4, 8, 8))
    # The first patients also show how long a reply can be.
    assert (more["new"], more["requests"] - few["requests"], again["requests"]) == (4, 3 * 4, more["requests"])


def test_an_only_image_that_is_lateral_is_dropped_and_not_fetched_again(pull):
    with web_archive([instance(PIXELS, "P1", DAY, 1, ViewPosition="LL")]) as (pacs, requests):
        summaries = pull(pacs, ONE), pull(pacs, ONE)
    assert [(each["films"], each["passed_over"]) for each in summaries] == [(set(), {"lateral view": 1})] * 2
    assert sum(not request.level for request in requests) == 1


def test_an_archive_that_sends_no_series_is_asked_for_one_only_once(pull):
    datasets = [instance(PIXELS, f"P{number}", DAY, number) for number in (1, 2, 3, 4)]
    with web_archive(datasets, lambda request: not request.level and len(request.keys) < 3 and 403) as (pacs, requests):
        assert pull(pacs)["new"] == 4
    assert sum(not request.level for request in requests) == 1 + 4


def test_a_failing_archive_is_never_asked_for_a_lossy_copy(pull):
    with web_archive(studies()[:2], to_retrieval(lambda accept: accept.endswith(uid.JPEG2000), 500)) as (pacs, _):
        assert "HTTP 500" in pull(pacs, status=1)["report"]


def test_a_cap_behind_a_refused_key_is_still_a_failure(pull):
    datasets = [instance(PIXELS, "P1", DAY, study) for study in (1, 2, 3)] + [instance(PIXELS, "P1", "20210311", 4)]
    with web_archive(datasets, to_key("StudyTime"), page=2, offsets=False) as (pacs, _):
        assert "caps its replies" in pull(pacs, status=1)["report"]


def test_proxy_variables_do_not_touch_a_pull(pull, monkeypatch):
    for name, value in {"http_proxy": "http://127.0.0.1:x", "all_proxy": "socks://[", "no_proxy": "[::1]"}.items():
        monkeypatch.setenv(name, value)
    with web_archive(studies()) as (pacs, _):
        assert pull(pacs)["films"] == FRONTALS


@pytest.mark.parametrize(
    ("code", "fault"),
    [("113001", "none"), ("113037", "instance search"), ("113038", "series search"), ("113039", "row a series")],
)
def test_a_note_rejects_a_film_until_it_is_withdrawn(pull, code, fault):
    first, retake = (instance(PIXELS, "P1", DAY, 1, number=number) for number in (1, 2))
    datasets = [first, retake, note(retake, "113000", series=8), note(first, code)]  # 113000 is "Of Interest"
    with web_archive(datasets, **FAULTS[fault]) as (pacs, _):
        summary = pull(pacs)
        assert (summary["films"], summary["passed_over"]["rejected by a note"]) == ({"2.25.1.1.2"}, 1)
        assert summary["new"] == 1 or fault == "series search"
        datasets.pop()
        assert pull(pacs)["films"] == {"2.25.1.1.1", "2.25.1.1.2"}
        datasets.append(note(first, code))
        summary = pull(pacs)
        assert (summary["films"], summary["erased"]) == ({"2.25.1.1.2"}, 1)


def test_a_note_rejects_a_film_that_the_sheet_names(pull):
    datasets = [instance(PIXELS, "P1", DAY, 1, number=number) for number in (1, 2)]
    sheet = "uid,label\n2.25.1.1.1,normal\n2.25.1.1.2,normal\n"
    with web_archive(datasets) as (pacs, _):
        pull(pacs, sheet)
        datasets.append(note(datasets[0], "113037"))
        assert pull(pacs, sheet)["films"] == {"2.25.1.1.2"}


@pytest.mark.parametrize("fault", ["none", "instance search", "series search"])
@pytest.mark.parametrize("asked", [SHEET, "uid,label\n2.25.1,normal", "uid,label\n2.25.1.1,normal\n2.25.1.2,normal"])
def test_a_film_that_is_hidden_and_replaced_is_erased_although_no_count_changes(pull, fault, asked):
    first, retake = (instance(PIXELS, "P1", DAY, 1, number=number) for number in (1, 2))
    datasets = [first, instance(PIXELS, "P1", DAY, 1, 2)]
    if fault == "series search" and "2.25.1.1" in asked:
        asked = "accession,uid,label\nA,2.25.1.1,normal\nA,2.25.1.2,normal"
        for dataset in (*datasets, retake):
            dataset.AccessionNumber = "A"
    with web_archive(datasets, **FAULTS[fault]) as (pacs, _):
        assert pull(pacs, asked)["films"] == {"2.25.1.1.1", "2.25.1.2.1"}
        datasets[0] = retake
        summary = pull(pacs, asked)
        assert (summary["films"], summary["new"], summary["erased"]) == ({"2.25.1.1.2", "2.25.1.2.1"}, 1, 1)


def test_a_hidden_film_that_the_sheet_names_is_erased(pull):
    datasets = [instance(PIXELS, "P1", DAY, 1, number=number) for number in (1, 2)]
    sheet = "uid,label\n2.25.1.1.1,normal\n"
    with web_archive(datasets) as (pacs, requests):
        pull(pacs, sheet)
        requests.clear()
        assert pull(pacs, sheet)["films"] == {"2.25.1.1.1"} and all(request.level for request in requests)
        datasets[0] = instance(PIXELS, "P1", DAY, 1, number=3)
        summary = pull(pacs, sheet)
        assert (summary["films"], summary["erased"]) == (set(), 1) and "2.25.1.1.1" in summary["report"]


def test_a_note_that_cannot_be_read_holds_back_its_study(pull):
    datasets = studies()
    datasets.append(note(datasets[1], "113001"))
    with web_archive(datasets, lambda request: "2.25.1.9" in request.keys.values() and 403) as (pacs, _):
        summary = pull(pacs, status=1)
    assert summary["films"] == FRONTALS - {"2.25.1.2.1"} and "may reject its films" in summary["report"]


def test_the_issuer_is_checked_in_the_header(pull):
    """This archive, like many, leaves the issuer out of its replies."""
    issuers = enumerate(["EAST", "WEST", ""], 1)
    with web_archive([instance(PIXELS, "P1", DAY, study, IssuerOfPatientID=by) for study, by in issuers]) as (pacs, _):
        summary = pull(pacs | {"issuer": "WEST"})
        assert (summary["films"], summary["new"]) == ({"2.25.2.1.1", "2.25.3.1.1"}, 2)
        assert summary["passed_over"] == {"another issuer's patient": 1}
        assert pull(pacs | {"issuer": "WEST"})["new"] == 0
        assert pull(pacs | {"issuer": "EAST"})["films"] == {"2.25.1.1.1", "2.25.3.1.1"}

        # Release 0.3.0 did not look at the header, and its signatures are bare hashes.
        with closing(sqlite3.connect(Path(summary["folder"]).with_name("journal.sqlite"))) as journal, journal:
            journal.execute("UPDATE studies SET signature = ?", ("0" * 24,))
        assert pull(pacs | {"issuer": "WEST"})["films"] == {"2.25.2.1.1", "2.25.3.1.1"}


def test_headers_of_two_issuers_are_not_taken_for_one_patient(pull):
    issuers = enumerate(["EAST", "WEST"], 1)
    datasets = [instance(PIXELS, "P1", DAY, study, IssuerOfPatientID=by) for study, by in issuers]
    with web_archive(datasets) as (pacs, _):
        summary = pull(pacs, status=1)
    assert not summary["films"] and "pacs.issuer" in summary["report"]


ONE = "MRN,date,result\nP1,2021-03-10,normal\n"


def pair():
    return [instance(PIXELS, "P1", DAY, 1, number=number) for number in (1, 2)]


@pytest.mark.parametrize("answer", [0xA900, 0xC000, 0x0122, "abort"])
def test_a_series_comes_whole_if_image_level_find_is_refused(pull, answer):
    with dimse_archive(pair(), image_find=answer) as pacs:
        assert pull(pacs, ONE)["new"] == 2


@pytest.mark.parametrize(
    ("last_reply", "says"),
    [
        ({"Status": 0xB000}, "B000"),
        ({"Status": 0xB000, "Completed": 1, "Failed": 1}, "B000"),
        ({"Status": 0x0000, "Failed": 1}, "not all films came"),
        ({"Status": 0x0000, "Completed": 2}, "not all films came"),
        ({"Status": 0xA702}, "out of resources"),
        ({"Status": 0xA801}, "A801"),
        ({"Status": 0x0124}, "not authorised"),
    ],
)
def test_a_retrieval_that_loses_a_film_is_a_failure(pull, last_reply, says):
    with dimse_archive(pair(), image_find=0xA900, last_reply=last_reply, sends=1) as pacs:
        summary = pull(pacs, ONE, status=1)
    assert summary["new"] == 1 and says in summary["report"]


@pytest.mark.parametrize(("image_find", "counts"), [(None, {}), (0xA900, {"Completed": 1, "Warning": 1, "Failed": 0})])
def test_a_warning_is_no_failure_if_all_films_came(pull, image_find, counts):
    with dimse_archive(pair(), image_find, {"Status": 0xB000} | counts) as pacs:
        assert pull(pacs, ONE)["new"] == 2
