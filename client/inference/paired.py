"""Whether one model does better than another on the same films."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.histograms import auroc_from_histograms
from cxrfed.common.metrics.summary import guesses
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import UNKNOWN

_RESAMPLES = 2000


def _balanced_accuracy(side: Sequence[ScoredFilms], common: Calls) -> Callable[[np.ndarray], float]:
    """As a function of how often each film counts. A vaguer call gets the credit of a guess among the `common` ones."""
    labels, task = side[0].labels, common.task
    known, credit = labels != UNKNOWN, np.zeros(labels.shape)
    for films in side:
        by_call = common.right @ guesses(films.calls, common).T
        credit += by_call[labels, films.predictions] / len(side)
    groups = np.array(common.balanced_groups(task.count(labels)), float).reshape(-1, len(task.labels))

    def score(weights: np.ndarray) -> float:
        each = np.broadcast_to(weights[:, None], labels.shape)[known]
        right, total = (groups @ np.bincount(labels[known], w, len(task.labels)) for w in (each * credit[known], each))
        return float(np.mean(right[total > 0] / total[total > 0])) if total.any() else 0.0

    return score


def resamples(patients: np.ndarray) -> Iterator[np.ndarray]:
    """How often each film counts: first once, and then in each draw of the patients."""
    owners = np.unique(patients, return_inverse=True)[1]
    count, random = owners.max() + 1, np.random.default_rng(0)
    yield np.ones(len(owners))
    for _ in range(_RESAMPLES):
        yield np.bincount(random.integers(count, size=count), minlength=count)[owners]


def estimate_from(values: np.ndarray) -> Estimate:
    """With a 95% interval, from a figure for each of `resamples`, which may be NaN."""
    return Estimate(float(values[0]), *np.nanquantile(values[1:], [0.025, 0.975]).tolist())


def paired_difference(first: Sequence[ScoredFilms], second: Sequence[ScoredFilms]) -> tuple[float, float, Estimate]:
    """Each side's mean balanced accuracy, on all that either tells apart, and the first less the second."""
    common = Calls(first[0].task, frozenset.intersection(*(each.calls.indistinct for each in (*first, *second))))
    one, other = (_balanced_accuracy(side, common) for side in (first, second))
    once = np.ones(len(first[0].patients))
    differences = np.array([one(weights) - other(weights) for weights in resamples(first[0].patients)])
    return one(once), other(once), estimate_from(differences)


def auroc_of(odds: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> Callable[[np.ndarray], float]:
    """As a function of how often each film counts. NaN if a side then has none."""
    ranks = np.unique(odds, return_inverse=True)[1]

    def auroc(weights: np.ndarray) -> float:
        counts = [np.bincount(ranks[side], weights[side], len(ranks)) for side in (positive, negative)]
        return float(auroc_from_histograms(*counts)) if all(each.any() for each in counts) else np.nan

    return auroc
