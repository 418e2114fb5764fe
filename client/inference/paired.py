"""Whether one model does better than another on the same films."""

from collections.abc import Callable, Sequence

import numpy as np

from cxrfed.client.images.film_set import FilmSet
from cxrfed.common.labels import label_members
from cxrfed.common.metrics.histograms import auroc_from_histograms
from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.metrics.summary import balanced_accuracy
from cxrfed.common.metrics.tally import ScoredFilms

_RESAMPLES = 2000


def mean_balanced_accuracy(
    films: FilmSet, predictions: np.ndarray, classes: tuple[str, ...], weights: np.ndarray | float = 1.0
) -> float:
    """`predictions` is [repeat, film]."""
    confusion = np.zeros(label_members(classes).shape)
    np.add.at(confusion, (films.labels, predictions), weights)
    return balanced_accuracy(confusion, classes) or 0.0


def _resampled(patients: np.ndarray, difference: Callable[[np.ndarray], float]) -> Estimate:
    """A 95% interval by resampling patients. `difference` takes how often each film counts, and may give NaN."""
    owners = np.unique(patients, return_inverse=True)[1]
    count, random = owners.max() + 1, np.random.default_rng(0)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    ends = np.nanquantile([difference(times[owners]) for times in draws], [0.025, 0.975])
    return Estimate(difference(np.ones(len(owners))), *ends.tolist())


def paired_difference(films: FilmSet, first: np.ndarray, second: np.ndarray, classes: tuple[str, ...]) -> Estimate:
    """Of mean balanced accuracy. The same patients are resampled for both sides."""

    def difference(weights: np.ndarray) -> float:
        one, other = (mean_balanced_accuracy(films, each, classes, weights) for each in (first, second))
        return one - other

    return _resampled(films.patients, difference)


def paired_auroc_difference(
    first: Sequence[ScoredFilms], second: Sequence[ScoredFilms], index: int, sites: np.ndarray | None = None
) -> Estimate | None:
    """Of a class's AUROC within `sites`, [film], averaged over each side's seeds. None if no site has both sides."""
    films = first[0]
    own, rivals = films.sides(index)
    places = np.zeros(len(own), int) if sites is None else sites
    contrasts = [(own & (places == site), rivals & (places == site)) for site in np.unique(places)]
    if not (contrasts := [sides for sides in contrasts if sides[0].any() and sides[1].any()]):
        return None
    ranks = [np.unique(each.odds[:, index], return_inverse=True)[1] for each in (*first, *second)]

    def difference(weights: np.ndarray) -> float:
        total = size = 0.0
        for sides in contrasts:
            positives, negatives = (weights[side].sum() for side in sides)
            if positives and negatives:
                areas = [
                    auroc_from_histograms(*(np.bincount(rank[side], weights[side], len(own)) for side in sides))
                    for rank in ranks
                ]
                weight = positives * negatives / (positives + negatives)
                total += weight * (np.mean(areas[: len(first)]) - np.mean(areas[len(first) :]))
                size += weight
        return float(total / size) if size else np.nan

    return _resampled(films.patients, difference)
