"""The silent trial."""

import json
import shutil
import sqlite3

import numpy as np
import pytest
from PIL import Image

from cxrfed.client.inference.shift import Series, find_shifts
from tests.client.fitted import FINDINGS, fitted_model, phantom, phantom_site
from tests.dicoms import write_dicom
from tests.support import command


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fitted_model(tmp_path_factory.mktemp("monitored") / "model")


def monitor(model, folder, *words, status=0):
    state = folder.parent / "state"
    done = command("flwr-client", "monitor", model, folder, "--state", state, "--json", *words, status=status)
    found = json.loads(done.stdout)
    assert all(alarm["text"] in done.stderr for alarm in found["alarms"])
    return found


def exposures(folder, numbers, day="20260105", scanner="Acme"):
    for n in numbers:
        tags = {"PatientID": f"H{7000 + n}", "StudyDate": day, "Manufacturer": scanner, "StationName": "room 1"}
        write_dicom(folder / f"{n}.dcm", phantom(n, n % 2), **tags)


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
    (alarm,) = (found := monitor(model, folder, status=1))["alarms"]
    assert (alarm["cause"], alarm["scanner"]) == ("new scanner", "<script>$x$ room 1")
    assert [(row["week"], row["films"]) for row in found["weeks"]] == [("2026-01-05", 6), ("2026-01-12", 4)]
    (report,) = (folder.parent / "state/reports").iterdir()
    assert "A scanner is new: <script>$x$ room 1" in open_page(report)

    labels = "".join(f"{n}.dcm,{('normal', 'pneumonia')[n % 2] if n < 5 else ''}\n" for n in range(10))
    (folder / "labels.csv").write_text(f"file,label\n{labels}")
    rates = monitor(model, folder)["findings"]["sick"]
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
        database.execute("PRAGMA user_version = 2")
    assert "Upgrade cxrfed" in command("flwr-client", "monitor", model, moved, "--state", store.parent, status=2).stderr


def test_a_new_cut_off_continues_the_trial_and_a_new_model_starts_one(folder, tmp_path):
    phantom_site(folder, (12, 4, 4), task=FINDINGS)
    first = monitor(fitted_model(tmp_path / "0", FINDINGS), folder)
    strict = monitor(fitted_model(tmp_path / "1", FINDINGS, thresholds={"mass": 0.999999}), folder)
    assert (list(first["findings"]), first["new"], strict["new"]) == (["mass", "nodule"], 20, 0)
    assert strict["findings"]["mass"]["flagged"]["value"] == 0 < first["findings"]["mass"]["flagged"]["value"]
    assert monitor(fitted_model(tmp_path / "2", FINDINGS, shift=1), folder)["new"] == 20


def test_many_films_of_one_patient_are_no_shift():
    values = np.concatenate([np.random.default_rng(0).normal(size=200), np.full(45, 9)])
    for patients, is_shift in ((np.arange(245), True), (np.minimum(np.arange(245), 200), False)):
        assert bool(find_shifts({0: Series(values, patients, 45)})[0]) == is_shift


def test_two_odd_films_are_no_shift():
    looks = np.column_stack([np.random.default_rng(0).normal(size=1050), np.arange(1050) >= 1048])
    assert find_shifts({0: Series(looks, np.arange(1050), 30)}) == {0: None}


def test_a_shift_does_not_become_the_norm():
    values = np.random.default_rng(0).normal(size=1500) + 2 * (np.arange(1500) >= 60)
    found = find_shifts({steady: Series(values, np.arange(1500), 25, steady) for steady in (None, 60)})
    assert (found[None], found[60].recent.mean() - found[60].earlier.mean()) == (None, pytest.approx(2, abs=0.4))


@pytest.mark.parametrize("looks", [(), (13,)])
def test_few_steady_years_have_an_alarm(looks):
    years = np.random.default_rng(0).exponential(size=(20, 52 * 10, *looks))
    alarms = [
        any(find_shifts({0: Series(year[:end], np.arange(end), 10)})[0] for end in range(80, len(year) + 1, 10))
        for year in years
    ]
    assert sum(alarms) <= 1
