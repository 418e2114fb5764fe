"""The shortcut audit's rates of misses and false alarms, and what a report says of its gaps."""

import json

import numpy as np
import pytest
from scipy.special import log_expit

from benchmarks.audit import CASES, alarm_rate, trials
from cxrfed.common.figures import figure, print_results, which_sites
from cxrfed.common.task.migrations import task_of
from cxrfed.common.verdict import print_verdict
from cxrfed.server.jobs.model_selection import within_sites
from cxrfed.server.report.results import read_results
from cxrfed.simulation.phantoms import PhantomSite, Scanner, write_federation
from tests.support import TINY, command, metrics, rounds, simulate


@pytest.mark.parametrize("name", CASES)
def test_rates_of_misses_and_false_alarms(name):
    case = CASES[name]
    rate = alarm_rate(trials(case, 25))
    assert rate >= 0.8 if case.shortcut else rate <= 0.12


def run_command(data, out, *words):
    return command("flwr-sim", "run", *words, f"data={data}", f"out={out}").stdout


def test_a_model_that_reads_the_scanner_is_found_out(tmp_path, open_page, monkeypatch):
    def by_brightness(model, films, blank):
        darkness = (100 - films.pixels().mean(axis=(1, 2))) / 10 if len(films) else np.zeros(0)
        return log_expit(np.stack([-darkness, darkness], axis=1))

    # The label follows the site, the exposure names the site, and the lungs show nothing.
    monkeypatch.setattr("cxrfed.client.answers.shared_results.score", by_brightness)
    sites = {
        "a": PhantomSite((80, 0, 20), Scanner(0.6), lesions=False),
        "b": PhantomSite((20, 0, 80), Scanner(1.5), lesions=False),
    }
    words = [*TINY, "rounds=1", "classes=[normal,covid-19]"]
    data = write_federation(tmp_path / "data", sites)
    for name in sites:
        # To test on many, and train on few.
        (data / name / "site.yaml").write_text("{splits: {train: test, test: train}, policy: {min_patients: 1}}")
    said = run_command(data, tmp_path / "run", *words, "calibrate=false", "threshold=none")
    audit = metrics(tmp_path / "run")["shortcut"]
    assert audit["site_only"] == pytest.approx(0.8)
    assert audit["mostly_site_recognition"]
    for text in (
        said,
        open_page(tmp_path / "run/report.html")[:300],
        (tmp_path / "run/model/MODEL_CARD.md").read_text(),
    ):
        assert "mostly site recognition" in text

    # Calibration sees that nothing holds within a site, so the model calls no film by the shortcut.
    said = run_command(data, tmp_path / "calibrated", *words)
    found = metrics(tmp_path / "calibrated")
    assert (found["test"]["all"]["confusion_columns"], found["thresholds"]) == (["undecided"], {})
    assert found["test"]["all"]["accuracy"] is None
    assert "can't tell normal from covid-19" in said


def test_a_threshold_among_the_sick_does_not_call_healthy_films_sick(tmp_path, monkeypatch):
    def by_label(model, films, blank):
        # No film shows which disease a healthy film would have, and here it would be COVID-19.
        chances = np.array([[0.82, 0.001, 0.179], [0.01, 0.99 - 1e-9, 1e-9], [0.01, 0.01, 0.98]])
        return np.log(chances)[films.labels[:, 0]]

    monkeypatch.setattr("cxrfed.client.answers.shared_results.score", by_label)
    sites = {"clinic": PhantomSite((30, 30, 0)), "ward": PhantomSite((0, 30, 30))}
    data = write_federation(tmp_path / "data", sites)
    words = [*TINY, "rounds=1", "calibrate=false", "secure_aggregation=false"]
    found = metrics(simulate(tmp_path / "run", *words, data=data))
    assert found["test"]["all"]["accuracy"] == 1
    assert found["thresholds"]["covid-19"] < 0.35  # with the base rates, a healthy film has 0.39


def test_no_headline_leaves_out_a_class_silently(tmp_path, open_page):
    data = write_federation(tmp_path / "data", dict.fromkeys("abc", PhantomSite((25, 25, 4))))
    # Such a model names COVID-19 although no site has enough patients of it.
    said = run_command(data, tmp_path / "run", *TINY, "rounds=1", "recipe=fedavg", "calibrate=false", "threshold=none")
    found = metrics(tmp_path / "run")
    assert found["test"]["all"]["classes_left_out"] == ["covid-19"]
    assert found["data"]["a"]["films"]["train"] == {"normal": 15, "pneumonia": 15}
    assert found["data"]["a"]["withheld"] == {split: ["covid-19"] for split in ("train", "val", "test")}
    at_worst = found["test"]["all"]["balanced_accuracy"] * 2 / 3
    for text in (said, open_page(tmp_path / "run/report.html"), (tmp_path / "run/model/MODEL_CARD.md").read_text()):
        assert "without covid-19" in text
        assert f"If it is always missed, balanced accuracy is {at_worst:.2f}." in text


def test_a_secure_run_pools_only_what_three_sites_hold(tmp_path):
    sites = {"a": PhantomSite((25, 25, 25)), "b": PhantomSite((25, 25, 25)), "c": PhantomSite((25, 25, 0))}
    words = [
        *TINY,
        "rounds=1",
        "recipe=fedavg",
        "threshold=f1",
        f"data={write_federation(tmp_path / 'data', sites)}",
    ]
    plain, secure = (metrics(simulate(tmp_path / on, *words, f"secure_aggregation={on}")) for on in ("false", "true"))
    pooled = plain["test"]["all"]["auroc"]
    assert None not in pooled.values()
    assert secure["test"]["all"]["auroc"] == pytest.approx(pooled | {"covid-19": None}, abs=1e-4)
    assert secure["test"]["within"] == plain["test"]["within"]
    assert (list(plain["thresholds"]), secure["thresholds"], plain["notes"]) == (["covid-19"], {}, [])
    assert "over all sites are withheld for covid-19" in secure["notes"][0]
    assert "No threshold is set" in secure["notes"][1]


def test_reports_lead_with_figures_within_sites(tiny_run, open_page):
    found, lines = metrics(tiny_run), rounds(tiny_run)
    within, sites = found["test"]["within"], found["test"]["sites"]
    own = {name: site["healthy_against_sick"] for name, site in sites.items() if name != "west"}
    assert within["worst_site"]["auroc"]["value"] == min(own.values()) == own[within["worst_site"]["name"]]
    assert min(own.values()) - 1e-9 <= within["healthy_against_sick"]["value"] <= max(own.values()) + 1e-9
    assert within["classes"]["covid-19"]["value"] == pytest.approx(sites["north"]["auroc"]["covid-19"])
    for line in lines:
        assert set(line["val_by_site"]) == {"east", "north"}
        assert line["val_auroc"] == within_sites(line["val_by_site"], "auroc")
    assert [each["taught_by"] for each in found["distinctions"]] == [["east", "north"], []]
    card = (tiny_run / "model/MODEL_CARD.md").read_text()
    page = open_page(tiny_run / "report.html")
    for text, start in ((page, "These figures compare only"), (card, "## Results within sites")):
        verdict, _, figures = text.partition(start)
        assert "It ranks films worst at" in verdict
        assert 0 < figures.index("healthy against sick") < figures.index("balanced accuracy")
    assert json.loads((tiny_run / "model/model.json").read_text())["format"] == 4


def test_the_terminal_the_card_and_the_page_give_one_verdict(tiny_run, open_page, capsys):
    verdict = read_results(tiny_run).verdict()
    assert verdict.rates
    assert "abroad, which did not train it" in verdict.elsewhere[-1]
    print_verdict(verdict)
    card = (tiny_run / "model/MODEL_CARD.md").read_text()
    for text in (capsys.readouterr().out, card, open_page(tiny_run / "report.html")):
        for part in (verdict.answers, *verdict.warnings, *verdict.elsewhere, *verdict.rates[0]):
            assert part in text


def test_the_terminals_table_is_narrow_and_keeps_its_words_apart(tiny_run, capsys):
    found = metrics(tiny_run)
    print_results(found["test"]["sites"].items(), task_of(found))
    printed = capsys.readouterr().out
    assert {"healthy", "against", "balanced", "accuracy"} <= set(printed.split())
    assert max(map(len, printed.splitlines())) <= 80
    # west has only sick films, on which flagging every film would score 1.
    assert [figure(found["test"]["sites"][name], "balanced_accuracy")[0] == "–" for name in ("east", "west")] == [
        False,
        True,
    ]


def test_many_sites_are_named_in_a_line():
    everyone = list("abcdefghijklmnop")
    assert [which_sites(everyone[:count], everyone) for count in (0, 2, 8, 14, 16)] == [
        "no site",
        "a, b",
        "8 of the 16 sites",
        "every site but o and p",
        "all 16 sites",
    ]


@pytest.mark.parametrize(("width", "media"), [(375, "screen"), (700, "print")])
def test_a_report_fits_a_phone_and_paper(tiny_run, browser, width, media):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((tiny_run / "report.html").as_uri())
    page.emulate_media(media=media)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    too_wide = "[...document.querySelectorAll('html, table')].filter(e => e.scrollWidth > e.clientWidth + 1).length"
    assert page.evaluate(too_wide) == 0
    targets = page.evaluate("[...document.querySelectorAll('nav a')].map(a => !!document.querySelector(a.hash))")
    assert targets == [True] * page.locator("h2").count()
    page.close()


def test_a_pooled_run_claims_no_protection_from_comparing_within_sites(sites, tmp_path, open_page):
    run = simulate(tmp_path / "run", *TINY, "rounds=1", "partition=pooled", data=sites)
    for text in (open_page(run / "report.html"), (run / "model/MODEL_CARD.md").read_text()):
        assert "can raise every figure" in text
        assert "cannot raise" not in text
