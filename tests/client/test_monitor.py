"""The silent trial."""

import dataclasses
import datetime
import json
import shutil
import sqlite3
from contextlib import closing, nullcontext
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from cxrfed.client.inference.arrivals import Arrivals
from cxrfed.client.inference.scanners import scanner_names
from cxrfed.client.inference.shift import Calendar, Series, find_shifts, first_films
from cxrfed.client.patients.kept_scores import KeptScore, KeptScores
from cxrfed.client.state import StateFolder
from tests.client.fitted import FINDINGS, fitted_model, phantom, phantom_site
from tests.dicoms import write_dicom
from tests.support import command

MONDAY = np.datetime64("2026-01-05")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fitted_model(tmp_path_factory.mktemp("monitored") / "model")


def monitor(model, folder, *words, status=0, page=False):
    """The page takes longer than all the rest, so it is drawn only if asked for."""
    state = folder.parent / "state"
    with nullcontext() if page else mock.patch("cxrfed.client.inference.monitor_report.write_page"):
        done = command("flwr-client", "monitor", model, folder, "--state", state, "--json", *words, status=status)
    found = json.loads(done.stdout)
    assert all(alarm["text"] in done.stderr for alarm in found["alarms"])
    return found


def causes(found):
    return sorted(alarm["cause"] for alarm in found["alarms"])


def exposures(folder, numbers, day="20260105", scanner="Acme", kind=lambda n: n % 2, spoil=np.asarray, **more):
    for n in numbers:
        tags = {"PatientID": f"H{7000 + n}", "StudyDate": day, "Manufacturer": scanner, "StationName": "room 1"}
        write_dicom(folder / f"{n}.dcm", np.ascontiguousarray(spoil(phantom(n, kind(n)))), **tags | more)


def label(folder, labels):
    (folder / "labels.csv").write_text("file,label\n" + "".join(f"{n}.dcm,{word}\n" for n, word in labels.items()))


def test_a_shift_in_the_scores_is_named_until_it_is_accepted(model, folder):
    assert not monitor(model, phantom_site(folder, (40, 0, 0), task=None))["scanners"]["unnamed scanner"]["tested"]
    steady = monitor(model, phantom_site(folder, (30, 0, 0), first=200, task=None))
    assert (steady["new"], steady["films"], steady["scanners"]["unnamed scanner"]["tested"]) == (30, 70, True)
    phantom_site(folder, (0, 0, 40), first=300, task=None)
    for new in (40, 0):
        found = monitor(model, folder, status=1)
        assert (found["new"], found["alarms"][0]["cause"]) == (new, "scores shifted")
    assert monitor(model, folder, "--accept")["alarms"] == monitor(model, folder)["alarms"] == []


def test_pictures_that_change_are_named_too(model, folder):
    monitor(model, phantom_site(folder, (40, 0, 0), task=None))
    for n in range(200, 230):
        Image.fromarray(phantom(n, 0)).resize((120, 128)).save(folder / f"{n}.png")
    alarm = monitor(model, folder, status=1)["alarms"][-1]
    assert (alarm["cause"], "differ most in their shape" in alarm["text"]) == ("pictures shifted", True)


def test_scanners_weeks_and_labels_as_they_arrive(model, folder, open_page):
    exposures(folder, range(6), "20260107")
    assert monitor(model, folder)["findings"]["sick"]["sensitivity"] is None
    exposures(folder, range(6, 10), "20260112", "<script>$x$")
    (alarm,) = (found := monitor(model, folder, status=1, page=True))["alarms"]
    assert (alarm["cause"], alarm["scanner"]) == ("new scanner", "<script>$x$ room 1")
    assert [(row["week"], row["films"]) for row in found["weeks"]] == [("2026-01-05", 6), ("2026-01-12", 4)]
    (report,) = (folder.parent / "state/reports").iterdir()
    assert "A scanner is new: <script>$x$ room 1" in open_page(report)

    labels = "".join(f"{n}.dcm,{('normal', 'pneumonia')[n % 2] if n < 5 else ''}\n" for n in range(10))
    (folder / "labels.csv").write_text(f"file,label\n{labels}")
    rates = monitor(model, folder, "--accept")["findings"]["sick"]
    command("flwr-client", "predict", model, *(folder / f"{n}.dcm" for n in range(5)), "--csv", folder.parent / "o.csv")
    passed = [",normal," in line for line in (folder.parent / "o.csv").read_text().splitlines()[1:]]
    assert (rates["sensitivity"]["patients"], rates["sensitivity"]["value"]) == (2, 1 - np.mean(passed[1::2]))
    assert (rates["specificity"]["patients"], rates["specificity"]["value"]) == (3, np.mean(passed[::2]))


def test_an_opt_out_erases_rows_of_films_that_have_gone_and_of_a_folder_that_has_moved(model, folder):
    exposures(folder, range(4))
    monitor(model, folder)
    store = folder.parent / "state/monitor.sqlite"
    assert (store.stat().st_mode & 0o077, b"7001" in store.read_bytes()) == (0, True)
    (folder / "1.dcm").unlink()
    assert monitor(model, folder)["films"] == 4
    moved = shutil.move(folder, folder.with_name("moved"))
    (moved / "site.yaml").write_text("opt_out: optout.csv")
    (moved / "optout.csv").write_text("H7001\nH7002\n")
    assert monitor(model, moved)["films"] == 2
    assert [number in store.read_bytes() for number in (b"h7000", b"h7001", b"h7002")] == [True, False, False]

    with sqlite3.connect(store) as database:
        database.execute("PRAGMA user_version = 99")
    assert "Upgrade cxrfed" in command("flwr-client", "monitor", model, moved, "--state", store.parent, status=2).stderr


def test_a_new_cut_off_continues_the_trial_and_a_new_model_starts_one(folder, tmp_path):
    phantom_site(folder, (12, 4, 4), task=FINDINGS)
    first = monitor(fitted_model(tmp_path / "0", FINDINGS), folder)
    strict = monitor(fitted_model(tmp_path / "1", FINDINGS, thresholds={"mass": 0.999999}), folder)
    assert (list(first["findings"]), first["new"], strict["new"]) == (["mass", "nodule"], 20, 0)
    assert strict["findings"]["mass"]["flagged"]["value"] == 0 < first["findings"]["mass"]["flagged"]["value"]
    assert monitor(fitted_model(tmp_path / "2", FINDINGS, shift=1), folder)["new"] == 20


@pytest.mark.parametrize(
    ("cause", "how"),
    [
        ("looks inverted", {"spoil": np.invert}),
        ("looks turned", {"spoil": np.rot90}),
        ("raw image (FOR PROCESSING)", {"PresentationIntentType": "FOR PROCESSING"}),
        ("unreadable", {"PixelData": b"\0\0"}),
    ],
)
def test_one_scanners_films_that_cannot_be_scored_are_counted_and_raise_an_alarm(model, folder, cause, how):
    exposures(folder, range(6))
    exposures(folder, range(6, 12), scanner="Other")
    monitor(model, folder)
    exposures(folder, range(12, 20), "20260112", **how)
    exposures(folder, range(20, 24), "20260112", "Other")
    found = monitor(model, folder, status=1)
    assert found["left_out"] == [{"scanner": "Acme room 1", "cause": cause, "new": 8, "files": 8}]
    (alarm,) = found["alarms"]
    assert (alarm["cause"], alarm["scanner"], alarm["since"]) == ("films left out", "Acme room 1", "2026-01-12")
    assert "Since 12 January 2026, none of the 8 new files from Acme room 1 could be scored" in alarm["text"]


def test_an_accepted_fault_that_goes_on_is_raised_again_and_an_opt_out_erases_its_rows(model, folder):
    exposures(folder, range(4))
    monitor(model, folder)
    exposures(folder, [4], "20260112", spoil=np.invert)
    assert causes(monitor(model, folder, status=1)) == ["films left out"]
    assert len(monitor(model, folder, "--accept")["accepted"]) == 1
    exposures(folder, [5], "20260119", spoil=np.invert)
    found = monitor(model, folder, "--accept", status=1, page=True)  # nobody has seen this one
    assert [alarm["since"] for alarm in found["alarms"]] == ["2026-01-19"]
    page = next((folder.parent / "state/reports").iterdir()).read_text()
    assert ("looks inverted" in page, "No change was found" in page) == (True, False)

    (folder / "4.dcm").unlink()
    exposures(folder, [5], "20260119")
    (folder / "site.yaml").write_text("opt_out: optout.csv")
    (folder / "optout.csv").write_text("H7004\n")
    assert monitor(model, folder, "--accept")["left_out"] == []
    assert b"7004" not in (folder.parent / "state/monitor.sqlite").read_bytes()


def test_laterals_and_raw_twins_beside_a_scored_film_are_only_counted(model, folder):
    exposures(folder, range(4))
    monitor(model, folder)
    exposures(folder, range(4, 12), "20260112")
    exposures(folder / "raw", range(4, 12), "20260112", PresentationIntentType="FOR PROCESSING")
    exposures(folder / "side", range(12, 20), "20260112", ViewPosition="LL")
    assert [row["new"] for row in monitor(model, folder)["left_out"]] == [8, 8]


def test_a_new_model_in_an_emptied_folder_has_nothing_to_show(model, folder, tmp_path):
    exposures(folder, [0])
    monitor(model, folder)
    (folder / "0.dcm").unlink()
    found = monitor(fitted_model(tmp_path / "next", shift=1), folder, page=True)
    assert (found["films"], found["findings"]) == (0, {})


def test_a_week_without_a_film_raises_an_alarm(model, folder):
    exposures(folder, range(4))
    monitor(model, folder)
    said = command("flwr-client", "monitor", model, folder, "--state", folder.parent / "state").stdout
    assert said.startswith("No new film was scored.")
    then = (datetime.date.today() - datetime.timedelta(7)).isoformat()
    with closing(sqlite3.connect(folder.parent / "state/monitor.sqlite")) as database, database:
        database.execute("UPDATE films SET seen = ?", (then,))
    assert [(each["cause"], each["since"]) for each in monitor(model, folder, status=1)["alarms"]] == [
        ("no films", then)
    ]
    assert monitor(model, folder, "--accept")["alarms"] == monitor(model, folder)["alarms"] == []


def rows_of(scanner, days, each_day=4, left_out=""):
    """With a run a week, all of them today."""
    today = datetime.date.today().isoformat()
    return [
        KeptScore(b"", 1 + day // 7, today, str(MONDAY + day), True, scanner, patient=hash(key), left_out=left_out)
        for day in days
        for key in [(scanner, left_out, day, n) for n in range(each_day)]
    ]


def test_a_scanner_that_stops_while_the_others_go_on_is_named_once():
    rows = [*rows_of("A", range(28)), *rows_of("B", range(21)), *rows_of("mobile", [0, 1, 2, 3, 4, 5, 6, 7, 13, 14])]
    (alarm,) = Arrivals(rows, 4, []).alarms()
    assert (alarm.cause, alarm.scanner, alarm.since) == ("no films", "B", "2026-01-25")
    assert not list(Arrivals(rows, 4, [dataclasses.replace(alarm, accepted="2026-02-02")]).alarms())


@pytest.mark.parametrize(
    ("cause", "before", "scored", "lost", "is_alarm"),
    [
        ("looks turned", 1, 9, 1, False),
        ("looks turned", 0, 7, 3, True),
        ("another body part", 1, 2, 8, False),
        ("another body part", 1, 0, 10, True),
    ],
)
def test_what_is_left_out_is_set_against_the_scanners_usual_share(cause, before, scored, lost, is_alarm):
    rows = [*rows_of("A", range(21), 9), *rows_of("A", range(21), before, cause), *rows_of("B", range(28))]
    rows += [*rows_of("A", range(21, 26), scored), *rows_of("A", range(21, 26), lost, cause)]
    assert any(each.cause == "films left out" for each in Arrivals(rows, 4, []).alarms()) == is_alarm


def test_a_new_scanner_is_compared_with_the_others_and_its_alarms_outlast_a_failure_and_a_new_model(
    model, folder, tmp_path
):
    exposures(folder, range(32), kind=lambda n: 0)
    monitor(model, folder)
    exposures(folder, range(32, 48), "20260112", "Other", kind=lambda n: 2)
    with mock.patch("cxrfed.client.inference.monitor_report.write_page", side_effect=OSError("the disk is full")):
        command("flwr-client", "monitor", model, folder, "--state", folder.parent / "state", status=1)
    for each in (model, fitted_model(tmp_path / "next", shift=0.1)):
        found = monitor(each, folder, status=1)
        assert set(causes(found)) == {"new scanner", "scanner differs"}
        assert {(alarm["scanner"], alarm["since"]) for alarm in found["alarms"]} == {("Other room 1", "2026-01-12")}
    assert monitor(model, folder, "--accept")["alarms"] == monitor(model, folder)["alarms"] == []


def test_labels_that_come_later_show_what_the_scores_cannot(model, folder):
    exposures(folder, range(32), kind=lambda n: 2 * (n % 2))
    exposures(folder, range(64, 96), scanner="Other", kind=lambda n: 2 * (n % 2))
    monitor(model, folder)
    exposures(folder, range(32, 64), "20260112", kind=lambda n: 2 * (n % 2))
    monitor(model, folder)
    words = ("normal", "covid-19")
    label(folder, {n: words[(n + (32 <= n < 64)) % 2] for n in range(96)})
    found = monitor(model, folder, status=1)
    assert {(each["cause"], each["scanner"]) for each in found["alarms"]} >= {("errors rose", "Acme room 1")}
    monitor(model, folder, "--accept")
    label(folder, {n: words[(n + (n >= 64)) % 2] for n in range(96)})
    found = monitor(model, folder, status=1)
    assert {(each["cause"], each["scanner"]) for each in found["alarms"]} == {("falls short", "Other room 1")}


def test_a_respelt_serial_number_is_the_same_scanner(model, folder):
    exposures(folder, range(4), DeviceSerialNumber="K4100")
    monitor(model, folder)
    exposures(folder, range(4, 8), "20260112", "ACME", DeviceSerialNumber="0000000K4100")
    assert list(monitor(model, folder)["scanners"]) == ["Acme K4100"]
    label(folder, dict.fromkeys(range(8), "normal"))
    done = command("flwr-client", "evaluate", model, folder, "--json", "--state", folder.parent / "state")
    assert {name: row["n"] for name, row in json.loads(done.stdout)["by"]["scanner"].items()} == {"Acme K4100": 8}


def test_spellings_of_one_scanner_and_of_others():
    same = ["GE Rad 1 K4100", "ge rad1 k-4100 ", "GE Healthcare Rad 1 K004100", "GE, Inc. Rad 1 S/N: 00K4100"]
    same += ["GE MEDICAL SYSTEMS Rad_1 SN K-41-00"]
    others = ["GE Rad 1 K410", "GE Rad 1 K4010", "GE Rad 1 K41000", "GE Rad 2 K4100", "GE Rad 1", "", "Medical"]
    assert scanner_names([*same, *others]) == dict.fromkeys(same, same[0]) | {each: each for each in others}


def test_format_1s_shift_becomes_an_alarm_and_what_it_accepted_stays_so(tmp_path):
    columns = "site, model, picture, batch, day, is_study_date, scanner, scores, looks, name, patient, ids, labels"
    with closing(sqlite3.connect(tmp_path / "monitor.sqlite")) as database, database:
        database.execute(f"CREATE TABLE scores ({columns}, trained, accepted, shifted)")
        database.execute("PRAGMA user_version = 1")
        for picture, scanner, accepted in ((b"a", "A", "true"), (b"b", "B", "false")):
            row = "s", "m", picture, 2, "2026-01-05", 1, scanner, "[-1]", "[2]", 3, 4, '["h1"]', "[0]", "false"
            database.execute(f"INSERT INTO scores VALUES ({'?, ' * 15} 'true')", (*row, accepted))
    store = KeptScores(StateFolder(tmp_path), "s")
    rows, today = store.read()["m"], datetime.date.today().isoformat()
    assert rows[b"b"] == KeptScore(b"b", 2, today, "2026-01-05", True, "B", [-1], [2], 3, 4, ["h1"], [0])
    assert (rows[b"a"].batch, [(each.scanner, each.accepted) for each in store.alarms()]) == (0, [("B", "")])


def shift(values, days, patients=None, days_a_run=7):
    everything = np.ones(len(days), bool)
    places = first_films(np.arange(len(days)) if patients is None else patients, everything)
    return find_shifts({0: Series(values, places)}, Calendar.of(days // days_a_run, MONDAY + days, everything)).get(0)


def test_patients_who_come_again_are_no_shift():
    values, days = np.random.default_rng(0).normal(size=280), np.arange(280) // 10
    is_ward = (days >= 21) & (np.arange(280) % 10 < 5)
    values[is_ward] += 9
    assert shift(values, days).places.min() == 210
    assert shift(values, days, np.where(is_ward, np.arange(280) - 70, np.arange(280))) is None


@pytest.mark.parametrize("days_a_run", [1, 7])
def test_weekends_and_a_weekly_clinic_are_no_shift(days_a_run):
    days = np.arange(42).repeat(np.tile([60, 60, 60, 60, 60, 30, 30], 6))
    values = np.random.default_rng(0).normal(size=len(days)) + 3 * (days % 7 >= 5) - 2 * (days % 7 == 0)
    for end in np.searchsorted(days, np.arange(14, 43, days_a_run)):
        assert shift(values[:end], days[:end], days_a_run=days_a_run) is None
    assert shift(values + 2 * (days >= 35), days, days_a_run=days_a_run)


def test_the_first_run_finds_a_shift_within_its_own_films():
    days = np.arange(420) // 10
    assert shift(np.random.default_rng(0).normal(size=420) + 2 * (days >= 35), days, days_a_run=99).places.min() == 350


def test_two_odd_films_are_no_shift():
    looks = np.column_stack([np.random.default_rng(0).normal(size=1050), np.arange(1050) >= 1048])
    assert shift(looks, np.arange(1050) // 5) is None


@pytest.mark.parametrize("looks", [(), (13,)])
def test_few_steady_years_have_an_alarm(looks):
    years, days = np.random.default_rng(0).exponential(size=(10, 52 * 14, *looks)), np.arange(52 * 14) // 2
    assert not any(shift(year[:end], days[:end]) for year in years for end in range(70, len(year) + 1, 14))
