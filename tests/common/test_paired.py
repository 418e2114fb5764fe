"""Paired intervals, and those over seeds, hold the truth about as often as they say."""

import numpy as np
import pytest
from scipy.special import log_expit
from scipy.stats import norm

from cxrfed.common.figures import describe_difference
from cxrfed.common.intervals import Estimate, Z, over_seeds
from cxrfed.common.metrics.paired import balanced_influence, lead_influence, margin_of, patients_of
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import task_of_classes

CALLS = Calls(task_of_classes(["normal", "sick"], "normal"))


def two_models(random, patients, repeats):
    """The first sets the classes 2 deviations apart and the second 1. A patient's films are alike."""
    labels, shared = np.arange(patients) % 2, random.normal(size=patients)
    for distance in (2, 1):
        odds = distance * (labels - 0.5) + 0.8 * shared + 0.6 * random.normal(size=patients)
        arrays = labels[:, None], np.arange(patients), log_expit(np.stack([-odds, odds], 1)), (odds > 0)[:, None] * 1
        yield ScoredFilms(CALLS, *(np.repeat(each, repeats, axis=0) for each in arrays))


@pytest.mark.parametrize(("patients", "repeats"), [(20, 1), (120, 4)])
def test_a_paired_interval_covers_the_true_difference_and_counts_patients(patients, repeats):
    truths = [-np.diff(norm.cdf(np.array([2, 1]) / scale)).item() for scale in (2**0.5, 2)]
    random, covered = np.random.default_rng(0), []
    for _ in range(100):
        first, second = zip(*(two_models(random, patients // 2, repeats) for _ in range(2)))  # at two sites
        scores = [Metrics.of_sites([site.tally() for site in each], CALLS) for each in (first, second)]
        gaps = -np.diff([[each.lead().value, each.balanced_accuracy().value] for each in scores], axis=0)[0]
        influences = [
            lead_influence(first) - lead_influence(second),
            balanced_influence(first, CALLS) - balanced_influence(second, CALLS),
        ]
        covered.append(np.abs(gaps - truths) <= [margin_of(each, patients_of(first)) for each in influences])
    assert all(0.91 <= share <= 1 - 0.01 * (patients > 100) for share in np.mean(covered, axis=0))


@pytest.mark.parametrize("between_seeds", [0.0, 0.02, 0.06])
def test_an_interval_over_three_seeds_includes_their_spread(between_seeds):
    random = np.random.default_rng(0)
    draws = 0.7 + 0.02 * random.normal(size=(1000, 1)) + between_seeds * random.normal(size=(1000, 3))
    means = [over_seeds([Estimate(each, each - 0.02 * Z, each + 0.02 * Z) for each in row])[0] for row in draws]
    assert 0.9 <= np.mean([each.low <= 0.7 <= each.high for each in means]) <= 0.98


def test_a_printed_difference_is_that_of_the_printed_figures():
    assert describe_difference(0.6851, 0.7249, Estimate(-0.0398, -0.1, 0.001)) == ("−0.03", "(−0.10 to 0.00)")
