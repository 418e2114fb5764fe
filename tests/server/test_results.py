"""Pages, tables and verdicts are views of a run's results."""

import csv
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_expit

from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.figures import figure, headline, started
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.card import render_card
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.records.metadata import OperatingPoint
from cxrfed.common.records.population import Population
from cxrfed.common.storage import to_plain
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import default_task, task_of_findings
from cxrfed.common.verdict import of_hospital, of_sites
from cxrfed.server.report.films import film_flow
from cxrfed.server.report.model_metadata import model_metadata
from cxrfed.server.report.results import read_results
from cxrfed.server.report.run_report import write_run_report
from cxrfed.server.report.shortcut import audit
from tests.pages import fits_a_phone
from tests.released.archives import assert_holds
from tests.support import metrics

FINDINGS = task_of_findings(["cardiomegaly", "nodule", "mass"])


def table(run, name):
    return list(csv.DictReader((run / f"tables/{name}.csv").read_text("utf-8").splitlines()))


def scored(distances, indistinct=()):
    """400 films. Each finding's two sides lie this many deviations apart."""
    random = np.random.default_rng(0)
    marks = random.integers(2, size=(400, 3))
    odds = np.array(distances) * (marks - 0.5) + random.normal(size=marks.shape)
    scores = log_expit(np.stack([-odds, odds], axis=2)).reshape(400, 6)
    calls, first = Calls(FINDINGS, frozenset(indistinct)), 2 * np.arange(3)
    films = ScoredFilms(calls, first + marks, np.arange(400), scores, calls.standing_for[first + (odds > 0)])
    return Metrics(films.tally(), calls)


@pytest.mark.parametrize("version", ["0.2.1", "0.3.0", "0.4.0"])
def test_the_results_of_every_release_are_read_whole(version, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / f"released/{version}.tar.xz") as tar:
        runs = [each for each in tar if each.name.endswith("/metrics.json") and "states/" not in each.name]
        stored = [tar.extractfile(each).read() for each in runs]
    assert len(stored) == 3
    for content in stored:
        (tmp_path / "metrics.json").write_bytes(content)
        results, before = read_results(tmp_path), json.loads(content)
        del before["format"]
        for name, site in before["data"].items():
            assert site.pop("left_out") == sum(results.data[name].left_out.values())
        assert_holds(to_plain(results), before)
        assert results.verdict().answers.startswith("The model answers") and film_flow(results).found > 0


def test_damaged_results_are_refused_by_name(tiny_run, tmp_path):
    found = metrics(tiny_run)
    found["test"]["all"]["intervals"]["accuracy"] = [0.5]
    (tmp_path / "metrics.json").write_text(json.dumps(found))
    with pytest.raises(InputError, match=r"metrics\.json: is damaged"):
        read_results(tmp_path)


def test_the_checklist_credits_only_the_sites_that_sent_updates(tiny_run):
    items = {row["item"].split()[0]: row["from this job"] for row in table(tiny_run, "tripod")}
    assert items["6a"].startswith("Trained at east and north.") and "no update in the model: west." in items["6a"]
    assert "training 30 normal, 30 pneumonia, 15 covid-19;" in items["21"]
    assert {row["site"]: row["its part"] for row in table(tiny_run, "patients")} == {
        "abroad": "external",
        "east": "trained",
        "north": "trained",
        "west": "did not train",
    }


def test_a_runs_tables_and_figures_hold_its_results(tiny_run, browser, open_page):
    found = metrics(tiny_run)
    row = next(row for row in table(tiny_run, "results") if row["site"] == "abroad")
    own = found["test"]["external"]["abroad"]
    expected = [own[row["figure"]], *own["intervals"][row["figure"]]]
    assert [float(row[key]) for key in ("mean", "low", "high")] == expected and row["sd"] == ""
    assert sum(int(row["films"]) for row in table(tiny_run, "films")) == film_flow(read_results(tiny_run)).found == 173
    figures = {file.stem for file in (tiny_run / "figures").glob("*.svg")}
    assert figures == {"flow", "calibration", "loss", "validation", "roc-all-sites"}
    assert fits_a_phone(browser, tiny_run / "report.html")
    top = open_page(tiny_run / "report.html")[:100]
    assert "Results of tiny" in top and f"{found['run']}, started on {started(found['run'])}" in top
    assert started("20270102-111049-ae364916") == "2 January 2027"


def test_a_sites_filter_and_what_it_left_out_are_on_the_report_and_the_card(tiny_run, tmp_path, open_page):
    results, settings = read_results(tiny_run), parse_settings(Simulation, [f"out={tiny_run}"])
    north = replace(
        results.data["north"], population=Population("=adults, <b>PA</b>"), left_out={"lateral view": 12, "no label": 5}
    )
    results = replace(results, data=results.data | {"north": north})
    write_run_report(tmp_path, results, settings, [], None)
    card = render_card(settings.spec, model_metadata(results, settings, OperatingPoint()))
    for text in (open_page(tmp_path / "report.html"), card.replace("\\", "")):
        assert "north used only these films: =adults, <b>PA</b>." in text
        assert "Files left out at north: 12 (lateral view) and 5 (no label)." in text
    assert table(tmp_path, "patients")[2]["films chosen"] == "'=adults, <b>PA</b>"
    assert "190 files at 4 sites" in (tmp_path / "figures/flow.svg").read_text("utf-8")


def test_a_site_without_healthy_films_shows_how_many_sick_ones_were_found():
    task = default_task()
    calls, labels = Calls(task, frozenset([1])), np.repeat([2, task.find_label("non-covid")], [26, 18])[:, None]
    films = ScoredFilms(calls, labels, np.arange(44), np.log(np.full((44, 3), 1 / 3)), np.ones_like(labels))
    summary = Metrics(films.tally(), calls).summary()
    assert figure(summary, *headline(task, summary)["sick sensitivity"])[0] == "1.00"
    (row,) = of_sites(task, summary, {}, {"far": summary}, []).rates
    assert row == ("sick, at far", "100 (87 to 100)", "not measured")


def test_every_finding_has_a_row_and_a_weak_one_a_warning():
    summary = scored([3, 0.4, 0.9], indistinct=[2]).summary() | {"limits": [], "by": {}}
    for verdict in (of_sites(FINDINGS, summary, {"a": summary}, {}, []), of_hospital(FINDINGS, "a", summary)):
        assert [row[0] for row in verdict.rates] == list(FINDINGS.findings) and verdict.rates[2][1] == "not called"
        (weak,) = (line for line in verdict.warnings if "coin toss" in line)
        assert "nodule" in weak and "cardiomegaly" not in weak
        assert f"an AUROC of {summary['pairs']['mass']:.2f} (" in verdict.elsewhere[0]


def test_the_verdict_rounds_a_share_as_the_tables_do():
    task, labels = default_task(), np.repeat([0, 1], 200)[:, None]
    chances = np.full((400, 3), 0.1)
    chances[np.arange(400), np.repeat([0, 1], [181, 219])] = 0.8
    films = ScoredFilms(
        Calls(task, frozenset([1])), labels, np.arange(400), np.log(chances), chances.argmax(1)[:, None]
    )
    summary = Metrics(films.tally(), films.calls).summary()
    (row,) = of_sites(task, summary, {}, {"far": summary}, []).rates
    assert (figure(summary, *headline(task, summary)["sick specificity"])[0], row[2][:2]) == ("0.91", "91")


def test_the_verdict_gives_external_results_and_the_weakest_group():
    good, fair, poor = (scored([distance] * 3).summary() for distance in (2.1, 1.5, 0.6))
    groups = {"sex": {"female": good, "male": fair}, "view": {"PA": poor, "AP": good}}
    *_, weakest, outside = of_sites(FINDINGS, good, {"a": good}, {"b": fair}, [], groups).elsewhere
    assert f"view PA: mean AUROC {poor['mean_auroc']:.2f}" in weakest and f"{good['mean_auroc']:.2f}" in weakest
    assert f"mean AUROC was {' '.join(figure(fair, 'mean_auroc'))} at b" in outside


def test_a_finding_that_lies_outside_the_lungs_is_no_shortcut():
    def found(blanked):
        whole = scored([2, 2, 2])
        return audit({"a": whole.films}, whole, {"a": whole}, scored(blanked))

    heart, nodule = found([2, 0, 0]), found([0, 2, 0])
    assert (heart.findings, heart.sees_a_shortcut) == ([], False) and "For cardiomegaly" in heart.caveats[0]
    assert nodule.sees_a_shortcut and "For nodule" in nodule.findings[0]
