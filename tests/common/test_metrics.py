import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_expit, log_softmax
from scipy.stats import binomtest, norm
from sklearn import metrics as reference

from benchmarks import verdicts
from cxrfed.common import intervals
from cxrfed.common.metrics.bins import merged_edges, position_of
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.task.calls import Calls
from tests.scored import CALLS, FINDINGS, guessed, guessed_findings, scored, together

TASK = CALLS.task
CLASSES = TASK.classes
SURENESS = st.sampled_from([0.1, 1, 10, 100, 1000])


def summary(films):
    return Metrics(films.tally(), films.calls).summary()


def sample(seed, films, sureness=1):
    return guessed(np.resize([0, 1, 2, 0], films), np.random.default_rng(seed), sureness=sureness)


@given(st.integers(0, 1000), st.integers(100, 600), SURENESS)
def test_a_sites_figures_are_scikit_learns_to_three_digits(seed, count, sureness):
    films = sample(seed, count, sureness)
    found, labels, called = summary(films), films.labels[:, 0], films.predictions[:, 0]
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(labels, called))
    assert found["balanced_accuracy"] == pytest.approx(reference.balanced_accuracy_score(labels, called))
    assert found["confusion"] == reference.confusion_matrix(labels, called).tolist()
    assert found["healthy_against_sick"] == found["auroc"]["normal"]
    for index, name in enumerate(CLASSES):
        truth, odds = labels == index, films.odds[:, index]
        assert found["sensitivity"][name] == pytest.approx(reference.recall_score(truth, called == index))
        assert found["specificity"][name] == pytest.approx(reference.recall_score(~truth, called != index))
        assert found["ppv"][name] == pytest.approx(reference.precision_score(truth, called == index))
        assert found["auroc"][name] == pytest.approx(reference.roc_auc_score(truth, odds), abs=0.000501)
        assert found["auprc"][name] == pytest.approx(reference.average_precision_score(truth, odds), abs=0.000501)
        for metric in ("sensitivity", "specificity", "ppv", "auroc", "auprc"):
            low, high = found["intervals"][metric][name]
            assert 0 <= low <= found[metric][name] <= high <= 1
    sick = films[labels > 0]
    among_sick = reference.roc_auc_score(sick.labels[:, 0] == 2, np.diff(sick.log_probabilities[:, 1:])[:, 0])
    assert found["pairs"]["pneumonia against covid-19"] == pytest.approx(among_sick, abs=0.000501)


@given(st.integers(0, 1000), st.sampled_from([0, 0.1, 0.6]))
def test_each_findings_figures_are_scikit_learns_over_the_films_where_it_is_known(seed, unknown):
    random = np.random.default_rng(seed)
    marks = np.where(random.random((300, 3)) < unknown, -1, random.random((300, 3)) < [0.5, 0.2, 0.3])
    films = guessed_findings(marks, random)
    found, areas, balanced = summary(films), [], []
    assert list(found["auroc"]) == list(FINDINGS.findings)
    for topic, name in enumerate(FINDINGS.findings):
        known = marks[:, topic] >= 0
        truth, chances = marks[known, topic], np.exp(films.log_probabilities[known, 2 * topic + 1])
        areas.append(reference.roc_auc_score(truth, chances))
        balanced.append(reference.balanced_accuracy_score(truth, chances > 0.5))
        assert found["auroc"][name] == found["pairs"][name] == pytest.approx(areas[-1], abs=0.000501)
        assert found["auprc"][name] == pytest.approx(reference.average_precision_score(truth, chances), abs=0.000501)
        assert found["sensitivity"][name] == pytest.approx(reference.recall_score(truth, chances > 0.5))
        assert found["specificity"][name] == pytest.approx(reference.recall_score(1 - truth, chances <= 0.5))
        assert found["ppv"][name] == pytest.approx(reference.precision_score(truth, chances > 0.5))
    assert found["mean_auroc"] == pytest.approx(np.mean(areas), abs=0.000501)
    assert found["balanced_accuracy"] == pytest.approx(np.mean(balanced))
    assert found["accuracy"] == pytest.approx((films.predictions % 2 == marks)[marks >= 0].mean())


def test_a_site_that_does_not_record_a_finding_is_in_none_of_its_figures():
    random = np.random.default_rng(0)
    marks = (random.random((600, 3)) < 0.3).astype(int)
    marks[400:, 2] = -1
    films = guessed_findings(marks, random)
    found, recording = (together([films[:200], films[200:400], films[400:end]]).summary() for end in (600, 400))
    assert {summary(films[400:])[name]["nodule"] for name in ("auroc", "specificity", "ppv")} == {None}
    for name in ("auroc", "pairs", "sensitivity", "specificity", "ppv"):
        assert found[name]["nodule"] == recording[name]["nodule"] is not None
    for topic, name in enumerate(FINDINGS.findings):
        known = marks[:, topic] >= 0
        exact = reference.roc_auc_score(marks[known, topic], films.odds[known, 2 * topic + 1])
        assert found["auroc"][name] == pytest.approx(exact, abs=0.01)


def test_a_call_that_leaves_two_classes_open_is_scored_as_the_question_that_it_answers():
    scores = log_softmax(np.eye(3)[[0, 0, 0, 1, 1, 2, 1, 1, 0, 2]] * 3, axis=1)
    found = summary(scored(np.repeat([0, 1, 2], [4, 2, 4]), scores, calls=Calls(TASK, frozenset({1}))))
    assert found["confusion_columns"] == ["normal", "pneumonia or covid-19"]
    assert found["confusion"] == [[3, 1], [0, 2], [1, 3]]
    assert (found["accuracy"], found["balanced_accuracy"]) == pytest.approx((0.8, (3 / 4 + 5 / 6) / 2))
    assert found["sensitivity"] == {"normal": 0.75, "pneumonia": None, "covid-19": None, "pneumonia or covid-19": 5 / 6}


@given(st.integers(0, 1000), st.integers(200, 900), st.integers(2, 8), st.sampled_from([0, 1, 2, 4]), SURENESS)
def test_pooled_auroc_is_within_a_hundredth_of_scikit_learns(seed, count, site_count, skill, sureness):
    random = np.random.default_rng(seed)
    groups = 5 + random.multinomial(count - 15 * site_count, random.dirichlet(np.ones(3 * site_count)))
    sites = [
        guessed(np.repeat([0, 1, 2], sizes), random, skill, sureness, shift=random.normal(0, 0.5, 3))
        for sizes in groups.reshape(-1, 3)
    ]
    labels, odds = (np.concatenate([getattr(site, name) for site in sites]) for name in ("labels", "odds"))
    found = together(sites).summary()
    assert found["confusion"] == np.sum([site.tally().confusion[:3] for site in sites], axis=0).tolist()
    for index, name in enumerate(CLASSES):
        assert found["auroc"][name] == pytest.approx(
            reference.roc_auc_score(labels[:, 0] == index, odds[:, index]), abs=0.01
        )


@given(st.integers(0, 1000), st.integers(1, 400), st.integers(1, 12), st.integers(1, 6), SURENESS)
def test_every_merged_bin_covers_enough_patients(seed, extra, min_patients, films_each, sureness):
    random = np.random.default_rng(seed)
    patients = np.repeat(np.arange(min_patients + extra), random.integers(1, films_each + 1, min_patients + extra))
    # One patient's films score alike, and some films tie.
    odds = sureness * np.round(
        random.normal(size=patients.max() + 1)[patients] + random.normal(0, 0.1, len(patients)), 2
    )
    order = np.argsort(odds)
    cells = position_of(odds[order]).astype(int)
    edges = merged_edges(cells, patients[order], min_patients)
    bins = np.digitize(cells, edges)
    assert min(len(set(patients[order][bins == each])) for each in range(len(edges) + 1)) >= min_patients


def test_pooled_figures_hold_where_a_question_that_was_not_learnt_piles_scores_up_under_a_ceiling():
    random, ceilings, sites = np.random.default_rng(0), np.array([1, 0.8, 0.2]), []
    calls = Calls(TASK, frozenset({1}))
    for sizes, shift in (((100, 100, 0), 0), ((70, 70, 0), 1), ((0, 0, 50), 2), ((0, 10, 50), -1)):
        labels = np.repeat([0, 1, 2], sizes)
        sick = 3 * random.normal(size=len(labels)) + 8 * (labels > 0) - 4 + shift
        scores = log_expit(np.outer(sick, [-1, 1, 1])) + np.log(ceilings)
        sites.append(scored(labels, scores, calls=calls))
    whole = scored(
        *(np.concatenate([getattr(each, name) for each in sites]) for name in ("labels", "log_probabilities")),
        calls=calls,
    )
    found, exact = together(sites).tally, whole.tally()
    # The two sick classes share a call, whose score alone is pooled.
    assert found.auroc == (pytest.approx(exact.auroc[0], abs=0.005), None, None, None)
    chances = np.exp(whole.log_probabilities[:, 0])
    gaps = np.bincount((chances * 10).astype(int).clip(max=9), chances - (whole.labels[:, 0] == 0))
    assert found.calibration_error == pytest.approx(np.abs(gaps).mean() * len(gaps) / len(chances), abs=0.02)


def test_a_merged_histogram_does_not_move_with_one_films_score():
    films = sample(0, 400)
    nudged = [films.log_probabilities.copy() for _ in range(40)]
    for film, scores in enumerate(nudged):
        scores[film] += [0.02, -0.02, 0]
    before = ScoreHistograms.merged(films, 5, range(3)).counts
    same = [
        np.array_equal(ScoreHistograms.merged(scored(films.labels, each), 5, range(3)).counts, before)
        for each in nudged
    ]
    assert np.mean(same) >= 0.85


def test_recognising_the_site_raises_only_the_pooled_auroc():
    random = np.random.default_rng(0)
    sites = [
        guessed(np.repeat([0, 1], sizes), random, skill=0, shift=np.array([shift, 0, 0]))
        for sizes, shift in (((900, 100), 5), ((100, 900), -5))
    ]
    found = together(sites).summary()
    assert found["auroc"]["normal"] == pytest.approx(0.9, abs=0.02)
    assert found["healthy_against_sick"] == pytest.approx(0.5, abs=0.05)
    assert found["classes_left_out"] == ["covid-19"]


def test_the_calibration_error_is_that_of_the_raw_scores():
    films = sample(2, 3000, sureness=3)
    gaps = [
        np.abs(np.bincount((chances * 10).astype(int).clip(max=9), chances - films.with_label(index))).sum() / 3000
        for index, chances in enumerate(np.exp(films.log_probabilities).T)
    ]
    assert summary(films)["calibration_error"] == pytest.approx(np.mean(gaps), abs=0.000501)
    assert together([films[:1000], films[1000:]]).calibration_error() == pytest.approx(np.mean(gaps), abs=0.02)


def test_a_coarse_label_is_scored_on_its_own_question():
    labels = np.array([TASK.find_label(word) for word in ["non-covid"] * 4 + ["covid"] * 2])
    found = summary(scored(labels, log_softmax(np.eye(3)[[0, 1, 1, 2, 2, 0]] * 3, axis=1)))
    assert (found["accuracy"], found["balanced_accuracy"]) == pytest.approx((4 / 6, (3 / 4 + 1 / 2) / 2))
    assert found["specificity"] == {"normal": None, "pneumonia": None, "covid-19": 0.75}
    assert found["ppv"] == {"normal": None, "pneumonia": None, "covid-19": 0.5}
    assert found["auroc"] == {"normal": None, "pneumonia": None, "covid-19": 0.625}


@pytest.mark.parametrize("chances", [(0.5, 0.25, 0.25), (0.2, 0.7, 0.1)])
def test_one_answer_for_every_film_has_a_pooled_auroc_of_a_half(chances):
    sites = [scored(np.repeat([0, 1, 2], sizes), np.log([chances] * 60)) for sizes in ((40, 10, 10), (5, 5, 50))]
    assert list(together(sites).summary()["auroc"].values()) == pytest.approx([0.5] * 3, abs=0.001)


def test_no_films_give_no_figures():
    found = summary(sample(0, 0))
    assert (found["n"], found["accuracy"], found["intervals"]["auroc"]["normal"]) == (0, None, None)


def test_repeating_each_patients_film_does_not_narrow_an_interval():
    films = sample(0, 40)
    once = summary(films)["intervals"]
    again = summary(films[np.tile(np.arange(40), 5)])["intervals"]
    assert again["accuracy"] == pytest.approx(once["accuracy"])
    assert again["auroc"]["normal"] == pytest.approx(once["auroc"]["normal"])


@pytest.mark.parametrize("right", [0, 7, 20])
def test_proportions_get_wilsons_interval(right):
    found, expected = intervals.proportion(right / 20, 20), binomtest(right, 20).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-6)


def test_auroc_intervals_cover_the_truth():
    random, truth, labels = np.random.default_rng(0), norm.cdf(1 / np.sqrt(2)), np.arange(60) < 20
    areas = [reference.roc_auc_score(labels, random.normal(size=60) + labels) for _ in range(400)]
    found = [intervals.area_under_roc(area, 20, 40) for area in areas]
    assert 0.92 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.99


def test_the_calibration_error_leaves_out_classes_that_share_a_call():
    films = sample(2, 1000, sureness=3)
    chances = np.exp(films.log_probabilities[:, 0])
    gap = np.abs(np.bincount((chances * 10).astype(int).clip(max=9), chances - films.with_label(0))).sum() / 1000
    found = scored(films.labels, films.log_probabilities, calls=Calls(TASK, frozenset({1}))).tally()
    assert found.calibration_error == pytest.approx(gap, abs=0.000501)


def test_auprc_is_a_sites_own_or_absent():
    films = sample(0, 400)
    assert together([films]).auprc(2).value == films.tally().auprc[2]
    assert together([films[::2], films[1::2]]).auprc(2) is None


@pytest.mark.parametrize(("shared", "widest"), [(0, 0.07), (0.9, 0.16)])
def test_the_interval_of_the_mean_auroc_covers_it_when_findings_go_together(shared, widest):
    coverage, width = verdicts.mean_auroc_interval([(150, 40)], shared, 200)
    assert coverage >= 0.93 and width < widest


@given(st.integers(0, 10_000), st.integers(15, 400), st.floats(0, 4))
def test_coarse_figures_are_near_the_exact_ones_and_never_further_from_chance(seed, count, skill):
    exact = guessed(np.arange(count) % 3, np.random.default_rng(seed), skill).tally()
    coarse = exact.coarse(TASK)
    assert (coarse.films == exact.films).all() and coarse.confusion.min() >= 0
    assert np.abs(coarse.confusion - exact.confusion).max() <= (count / 3) ** 0.5 + 1
    for rough, fine in zip(coarse.auroc, exact.auroc):
        assert -0.001 <= abs(fine - 0.5) - abs(rough - 0.5) <= (count / 2) ** -0.5 * 0.6
