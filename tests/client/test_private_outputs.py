"""What predict and evaluate do with patients' data."""

import csv

import pytest

import cxrfed
from tests.client.exports import dicoms
from tests.client.fitted import fitted_model, phantom_site
from tests.support import command


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fitted_model(tmp_path_factory.mktemp("private") / "model")


@pytest.fixture
def site(folder, own_state):
    """Patient p1 opted out, and has a film by the sheet, one by its header, and one that the site excludes."""
    phantom_site(folder / "2026/films", (3, 0, 0), task=None)
    dicoms(folder, {"PatientID": "p1"}, {"PatientID": "p7"}, first=3)
    dicoms(folder / "old", {"PatientID": "p1"}, first=5)
    rows = "".join(f"2026/films/{n}.png,normal,p{n}\n" for n in range(3))
    (folder / "labels.csv").write_text(f"file,label,patient_id\n{rows}")
    (folder / "optout.csv").write_text("p1\n")
    (folder / "site.yaml").write_text("opt_out: optout.csv\nexclude: [old]")
    return folder


def test_predict_scores_nobody_who_opted_out_by_any_way_to_the_films(model, site, tmp_path):
    (tmp_path / "link").symlink_to(site / "2026/films")
    (tmp_path / "site.yml").write_text("- hosts: all")  # another program's

    def scored(path):
        return sorted(row.file.rpartition("/")[2] for row in cxrfed.load_model(model).predict(path))

    assert scored(site) == scored(tmp_path) == ["0.png", "2.png", "4.dcm"]
    assert scored(site / "2026") == scored(tmp_path / "link") == ["0.png", "2.png"]
    words = ["flwr-client", "predict", model, "1.png", "2.png", "--csv", tmp_path / "out.csv"]
    assert "1.png: is of a patient who opted out" in command(*words, cwd=site / "2026/films", status=2).stderr
    assert [bool(row["normal"]) for row in csv.DictReader((tmp_path / "out.csv").open())] == [False, True]
    (site / "optout.csv").unlink()
    assert "opt-out list" in command("flwr-client", "predict", model, site / "4.dcm", status=2).stderr


def test_predict_knows_a_site_whose_films_lie_outside_its_folder(model, folder, tmp_path):
    export = phantom_site(tmp_path / "export", (3, 0, 0))
    (export / "labels.csv").rename(folder / "labels.csv")
    (folder / "optout.csv").write_text("MRN\n")
    (folder / "site.yaml").write_text(f"opt_out: optout.csv\nfilms: {export}")
    state = "--state", tmp_path / "state"
    command("flwr-client", "check", folder, *state)
    command("flwr-client", "erase-cache", *state)
    (folder / "optout.csv").write_text("MRN\np1\n")
    said = command("flwr-client", "predict", model, export, *state).stdout
    assert [f"{number}.png" in said for number in range(3)] == [True, False, True]


def test_tables_and_heatmaps_are_private(model, site, tmp_path):
    (tmp_path / "maps").mkdir(0o755)
    command("flwr-client", "predict", model, site, "--csv", tmp_path / "out.csv", "--heatmaps", tmp_path / "maps")
    written = [tmp_path / "out.csv", *(tmp_path / "maps").rglob("*")]
    assert [path.stat().st_mode & 0o077 for path in written] == [0] * 6


def test_a_report_replaces_only_its_own_kind(model, site, tmp_path):
    pages = {name: tmp_path / f"{name}.html" for name in ("evaluate", "monitor")}
    for name, page in [*pages.items()] * 2:
        command("flwr-client", name, model, site, "--report", page)
    (tmp_path / "report.html").write_text("<title>The model at home</title>")
    for name, page in [*zip(pages, reversed(pages.values())), ("evaluate", tmp_path / "report.html")]:
        before = page.read_bytes()
        assert "so it was kept" in command("flwr-client", name, model, site, "--report", page, status=2).stderr
        assert page.read_bytes() == before
