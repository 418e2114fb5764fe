from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from benchmarks.coverage import World
from cxrfed.client.answers import dp_scores, dp_small_groups, noise
from cxrfed.client.answers.dp_scores import lead_and_size, noisy_tally
from cxrfed.common.metrics.noisy import NoisyMetrics
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import task_of_classes
from tests.scored import CALLS, FINDINGS, guessed_findings, scored


@pytest.fixture
def seeded(monkeypatch):
    """The product's noise ignores seeds, and a test of rates must not fail by chance."""
    random = np.random.default_rng(0)
    for module in (noise, dp_small_groups):
        monkeypatch.setattr(module, "uniform", random.random)
    return random


@pytest.mark.parametrize("world", [World(0.88, 3, 10, 100), World(0.99, 1, 3, 300), World(0.7, 8, 1, 100)], ids=str)
def test_intervals_cover_and_figures_are_unbiased(seeded, world):
    outcomes = world.outcomes(120, seeded)
    assert len(outcomes["AUROC"]) > 100
    for name, rows in outcomes.items():
        if len(rows) > 100:
            coverage, bias, _ = rows.mean(axis=0)
            assert coverage >= 0.9 and abs(bias) < (0.025 if name == "AUROC" else 0.05), name


def test_too_few_patients_for_the_noise_give_no_auroc(seeded):
    assert "AUROC" not in World(0.88, 1, 1, 40).outcomes(30, seeded)


@given(st.lists(st.tuples(st.integers(0, 5), *[st.integers(-2, 2)] * 3), min_size=1, max_size=12))
def test_one_patient_moves_a_rank_statistic_by_at_most_one(films):
    labels, scores = np.array(films)[:, 0], np.array(films, float)[:, 1:]
    for contrast in range(len(CALLS.task.contrasts)):
        with_last, without = (lead_and_size(scored(labels, scores)[:end], contrast) for end in (99, -1))
        assert np.linalg.norm(with_last - without) <= 1 + 1e-9


def tally_of(random, calls=CALLS, films_each=1):
    labels = random.integers(0, 3, 300)
    scores = np.log(random.dirichlet([1, 1, 1], 300) + np.eye(3)[labels] / 3) - np.log(4 / 3)
    patients = np.repeat(np.arange(300), films_each)
    tally = noisy_tally(scored(labels, scores, calls=calls)[patients], 1e-6, 1)
    return tally, labels, scores


@pytest.mark.parametrize("classes", [CALLS.task.classes, ("covid-19", "pneumonia", "normal")])
def test_without_noise_the_figures_are_scikit_learns_and_count_patients(seeded, classes):
    calls = Calls(task_of_classes(classes))
    tally, labels, scores = tally_of(seeded, calls, films_each=3)
    found, healthy = NoisyMetrics([tally], calls), classes.index("normal")
    assert tally.fits(calls.task) and found.summary()["n"] == 300
    sick = labels != healthy
    for index in range(3):
        assert found.auroc(index).value == pytest.approx(roc_auc_score(labels == index, scores[:, index]), abs=1e-4)
        called = scores.argmax(axis=1) == index
        assert found.sensitivity(index).value == pytest.approx(called[labels == index].mean(), abs=1e-4)
        assert found.ppv(index).value == pytest.approx((labels[called] == index).mean(), abs=1e-4)
        if index != healthy:
            odds = scores[sick, index] - scores[sick, 3 - index - healthy]
            wanted = roc_auc_score(labels[sick] == index, odds)
            assert found.among_sick(index).value == pytest.approx(wanted, abs=1e-4)
    assert set(NoisyMetrics([tally, tally], calls).summary()["auroc"].values()) == {None}


def test_without_noise_the_figures_of_findings_are_scikit_learns(seeded):
    marks = seeded.integers(-1, 2, (300, 3))
    films = guessed_findings(marks, seeded)
    tally = noisy_tally(films, 1e-6, 5)
    found = NoisyMetrics([tally], films.calls).summary()
    assert tally.fits(FINDINGS)
    for topic, name in enumerate(FINDINGS.findings):
        truth, odds = (each[marks[:, topic] >= 0] for each in (marks[:, topic], films.odds[:, 2 * topic + 1]))
        assert found["auroc"][name] == pytest.approx(roc_auc_score(truth, odds), abs=1e-4)
        assert found["sensitivity"][name] == pytest.approx((odds[truth == 1] > 0).mean(), abs=1e-4)
        assert found["specificity"][name] == pytest.approx((odds[truth == 0] < 0).mean(), abs=1e-4)


@given(st.integers(0, 1000), st.booleans())
def test_a_patient_with_every_finding_moves_a_release_by_no_more_than_is_charged(seed, pairs_only):
    """Gaussian releases compose by adding their squared shifts, each in deviations of its own noise."""
    random, releases = np.random.default_rng(seed), []
    films = guessed_findings(np.vstack([random.permuted(np.resize([0, 1], (40, 3)), axis=0), [1, 1, 1]]), random)

    def noted(total, deviation):
        releases[-1].append(total / deviation)
        return total

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dp_scores, "add_noise", noted)
        for end in (41, 40):
            releases.append([])
            noisy_tally(films[:end], 0.5, 5, pairs_only=pairs_only)
    assert len(releases[0]) == (4 if pairs_only else 5)
    shift = sum(np.square(one - other).sum() for one, other in zip(*releases, strict=True)) ** 0.5
    assert 0.3 / 0.5 < shift <= 1 / 0.5 + 1e-9


def test_a_malformed_tally_does_not_fit(seeded):
    tally = tally_of(seeded)[0]
    for change in (
        {"leads": tally.leads * np.nan},
        {"sizes": tally.sizes[1:]},
        {"patients": -tally.patients},
        {"lead_deviations": -tally.lead_deviations},
        {"confusion": tally.confusion * 1e12},
        {"confusion": tally.confusion[:, 1:]},
        {"set_aside": 1000},
    ):
        assert not replace(tally, **change).fits(CALLS.task), change
