"""Fixed edges on the scale of log-odds, and bins that a site merges from them before their counts leave."""

import numpy as np
import scipy  # which loads each of its parts on first use

# Edges are even in asinh(log-odds): fine around the decision, and still apart where probabilities round to 0 or 1.
BINS = 8192
_REACH = np.arcsinh(10_000.0)
# Someone who holds the pictures learns of their use from every count, so counts are few: each merged bin has _GROWTH
# times the patients of the one before, and is split off only from _REST times as many. All three were set with
# benchmarks/membership.py.
_GROWTH = 4
_REST = 20
_MANY = 250


def position_of(odds: np.ndarray) -> np.ndarray:
    """From 0 to `BINS`. Edge number i is at position i."""
    return np.clip((np.arcsinh(odds) / _REACH + 1) / 2 * BINS, 0, BINS - 1e-6)


def odds_at(position: np.ndarray | float) -> np.ndarray:
    """The inverse of `position_of`."""
    return np.sinh((np.asarray(position) / BINS * 2 - 1) * _REACH)


def roundest(low: int, high: int) -> int:
    """The edge from `low` to `high` with the most factors of two, which says least of where either one is."""
    step = BINS
    while high // step * step < low:
        step //= 2
    return high // step * step


def _places_reaching(patients: np.ndarray) -> np.ndarray:
    """[n]: the place of the film with which n + 1 patients have been seen."""
    return np.sort(np.unique(patients, return_index=True)[1])


def merged_edges(cells: np.ndarray, patients: np.ndarray, min_patients: int) -> np.ndarray:
    """Edges that leave at least `min_patients` patients in each bin, closest together at the low end.

    `cells` are the films' fixed bins, rising. The first and last bins are open, so no edge marks an extreme film.
    """
    highest = cells[-1 - _places_reaching(patients[::-1])[min_patients - 1]]
    edges: list[int] = []
    start, wanted = 0, min_patients
    while len(reaching := start + _places_reaching(patients[start:])) >= _REST * wanted:
        low = cells[reaching[wanted - 1]] + 1
        high = max(low, cells[reaching[wanted * 3 // 2]])
        if low > highest:
            break
        edges.append(roundest(low, min(high, highest)))
        start = int(np.searchsorted(cells, edges[-1]))
        wanted *= _GROWTH
    return np.array(edges, int)


def rough_shape(odds: np.ndarray) -> tuple[float, float, float]:
    """The mean, the mean distance from it, and the share below it, roughly."""
    error = len(odds) ** -0.5
    spread = 2 ** (np.rint(2 * np.log2(max(np.abs(odds - odds.mean()).mean(), 1e-6))) / 2)
    # Among many films, each step says little of any one of them.
    step = max(0.5, 1.5 * error) if len(odds) < _MANY else 0.25
    mean_step, share_step = spread * step, 0.3 * step
    below = 0.5 + np.rint(((odds < odds.mean()).mean() - 0.5) / share_step) * share_step
    return np.rint(odds.mean() / mean_step) * mean_step, spread, float(np.clip(below, 0.1, 0.9))


def _split_normal(odds: np.ndarray, mean: float, spread: float, below: float) -> np.ndarray:
    """The normal deviates of these odds, in a distribution with that shape and one deviation on each side."""
    centre = scipy.special.ndtri(below)
    lower = scipy.stats.norm.pdf(centre) + centre * below  # a standard normal's mean shortfall under `centre`
    return centre + (odds - mean) * 2 / spread * np.where(odds < mean, lower, lower - centre)


def merged_histogram(
    odds: np.ndarray, patients: np.ndarray, min_patients: int, *, positive: bool, one_bin: bool = False
) -> np.ndarray:
    """[fixed bin]: one label's films, counted in merged bins and spread again over the fixed ones, where sites add up.

    The merged bins are narrowest where errors are made: at the low end for a class's own films, else at the high end.
    Within a bin the count lies as the films' rough shape has it. The films must be of `min_patients` patients or more.
    """
    if np.ptp(cells := position_of(odds).astype(int)) == 0:
        return np.bincount(cells, minlength=BINS).astype(float)
    if not positive:
        return merged_histogram(-odds, patients, min_patients, positive=True, one_bin=one_bin)[::-1]
    order = np.argsort(odds, kind="stable")
    cells = position_of(odds[order]).astype(int)
    edges = np.zeros(0, int) if one_bin else merged_edges(cells, patients[order], min_patients)
    shares = scipy.special.ndtr(_split_normal(odds_at(np.arange(1, BINS)), *rough_shape(odds_at(position_of(odds)))))
    # The floor gives a merged bin some room where the shape has none.
    shape = np.diff(shares, prepend=0, append=1) + 1e-12
    bins = np.searchsorted(edges, np.arange(BINS), "right")
    counts = np.diff(np.searchsorted(cells, edges), prepend=0, append=len(cells))
    return shape * (counts / np.bincount(bins, shape))[bins]
