"""Whether one scanner's latest patients differ from its earlier ones: in their scores, pictures or errors.

The mix of patients changes with the day of the week, and the sickest have most films. So whole weeks are compared, by
each patient's first film. Bonferroni's rule divides a year's chance of a false alarm among its weekly runs, and a run's
among its tests.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.fft import dctn
from scipy.stats import beta, hypergeom, ks_2samp, rankdata

from cxrfed.common.metrics.thresholds import one_each

Key = TypeVar("Key")

LOOKS = ("brightness", "contrast", "shape", *["fine detail"] * 2, *["layout"] * 8)
FEWEST = 30  # patients on each side of a test
FEWEST_LABELLED = 10
_FEWEST_UNLIKE = 20
# The aim is under 5% a year, and the test of the looks is only approximate.
FALSE_ALARMS_A_RUN = 0.01 / 52
_LONGER = 100  # patients of the second window
_MOST = 1000  # on each side. The earliest are kept, so that a slow drift shows too.
_WEEKEND_SHARES = 0.1  # that differ by more show that one side is not whole weeks


def looks_of(pixels: np.ndarray, sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """[film, look], from the model's input and each film's width and height.

    Another kind of film can get the same spread of scores, and yet be called wrongly.
    """
    mean, spread = pixels.mean(axis=(1, 2)), pixels.std(axis=(1, 2))
    grey = (pixels - mean[:, None, None]) / np.maximum(spread, 1)[:, None, None]
    detail = [np.abs(np.diff(grey, 2, axis=axis)).mean(axis=(1, 2)) for axis in (1, 2)]
    layout = dctn(grey, axes=(1, 2), norm="ortho")[:, :3, :3].reshape(-1, 9)[:, 1:]
    return np.column_stack([mean, spread, np.divide(*np.transpose(sizes)), *detail, layout])


@dataclass(frozen=True)
class Calendar:
    """When films came. A period is a run of `monitor`, or one week of the films that the first run found."""

    periods: np.ndarray  # [film], rising with time
    ends: np.ndarray  # [period]: its last day, as a number
    weekend: np.ndarray  # [film]

    @classmethod
    def of(cls, batches: np.ndarray, days: np.ndarray, is_dated: np.ndarray) -> "Calendar":
        """`days` are those of the studies where `is_dated`, and else those of the runs."""
        runs, numbers = np.unique(batches, return_inverse=True)[1], days.astype(int)
        counts = is_dated | (np.bincount(runs, is_dated)[runs] == 0)
        ends = np.zeros(runs.max(initial=0) + 1, int)
        np.maximum.at(ends, runs[counts], numbers[counts])
        ends = np.maximum.accumulate(ends)
        weeks_back = np.where(is_dated & (runs == 0), (ends[0] - numbers) // 7, 0)
        steps, periods = np.unique(runs - weeks_back, return_inverse=True)
        return cls(periods, ends[steps.clip(0)] + 7 * steps.clip(None, 0), is_dated & ~np.is_busday(days))


@dataclass(frozen=True)
class Series:
    values: np.ndarray  # [film] for a score, [film, look], or [film] of bool for whether it was called wrongly
    places: np.ndarray  # of the films to test


def first_films(patients: np.ndarray, which: np.ndarray) -> np.ndarray:
    """The places, rising, of each patient's first film among these."""
    return np.sort(one_each(patients, which))


@dataclass(frozen=True)
class Shift:
    earlier: np.ndarray  # the values that were compared
    recent: np.ndarray
    places: np.ndarray  # of the recent ones
    chance: float  # of so large a difference, had nothing changed

    @property
    def look(self) -> str:
        """The one whose ranks differ most."""
        ranks = _centred_ranks(self.earlier, self.recent)
        return LOOKS[np.abs(ranks[: len(self.earlier)].sum(axis=0)).argmax()]


def _centred_ranks(earlier: np.ndarray, recent: np.ndarray) -> np.ndarray:
    ranks = rankdata(np.concatenate([earlier, recent]), axis=0)
    # A look that nearly all films share, as shape may be, would let two odd films raise an alarm.
    varies = (ranks != np.median(ranks, axis=0)).sum(axis=0) >= _FEWEST_UNLIKE
    return (ranks - ranks.mean(axis=0)) * varies


def chance_of(earlier: np.ndarray, recent: np.ndarray) -> float:
    """By Fisher's test for more errors, Kolmogorov and Smirnov's for a score, and Hotelling's for the looks' ranks."""
    if earlier.dtype == bool:
        errors = recent.sum()
        return float(hypergeom.sf(errors - 1, len(earlier) + len(recent), errors + earlier.sum(), len(recent)))
    if earlier.ndim == 1:
        return float(ks_2samp(earlier, recent).pvalue)
    ranks = _centred_ranks(earlier, recent)
    side = (np.arange(len(ranks)) < len(earlier)) - len(earlier) / len(ranks)
    weights, _, free, _ = np.linalg.lstsq(ranks, side)
    return float(beta.sf(ranks @ weights @ side / (side @ side), free / 2, (len(side) - free - 1) / 2)) if free else 1.0


def thinned(places: np.ndarray) -> np.ndarray:
    return places[np.linspace(0, len(places) - 1, min(len(places), _MOST)).astype(int)]


def _comparisons(places: np.ndarray, calendar: Calendar, fewest: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places before and in each window: the fewest whole weeks, as nearly as runs allow, with enough patients."""
    if len(places) < 2 * fewest:
        return
    periods = calendar.periods[places]
    cuts = np.arange(periods.max(), periods.min(), -1)  # each a window's first period
    if not len(cuts):
        return
    days = calendar.ends[periods.max()] - calendar.ends[cuts - 1]
    misses = np.abs(days[:, None] - 7 * np.unique(np.maximum(np.rint(days / 7), 1)))
    is_whole = (misses == misses.min(axis=0)).any(axis=1)
    ordered = np.sort(periods)
    sizes = len(places) - np.searchsorted(ordered, cuts)
    for cut in {int(cut) for size in (fewest, _LONGER) for cut in cuts[is_whole & (sizes >= size)][:1]}:
        earlier = places[(periods < cut) & (periods <= ordered[:_MOST][-1])]
        sides = [earlier, places[periods >= cut]]
        if np.ptp([calendar.weekend[side].mean() for side in sides]) > _WEEKEND_SHARES:
            weekdays = [side[~calendar.weekend[side]] for side in sides]
            sides = weekdays if min(map(len, weekdays)) >= fewest or days[cuts == cut][0] < 7 else sides
        if min(map(len, sides)) >= fewest:
            yield thinned(sides[0]), thinned(sides[1])


def find_shifts(watched: Mapping[Key, Series], calendar: Calendar) -> dict[Key, Shift | None]:
    """For each series that is long enough to test: its clearest shift, or None."""
    tests = [
        (key, *sides)
        for key, series in watched.items()
        for sides in _comparisons(series.places, calendar, FEWEST_LABELLED if series.values.dtype == bool else FEWEST)
    ]
    found: dict[Key, Shift | None] = {key: None for key, *_ in tests}
    for key, before, places in tests:
        earlier, recent = watched[key].values[before], watched[key].values[places]
        chance, clearest = chance_of(earlier, recent), found[key]
        if chance < (clearest.chance if clearest else FALSE_ALARMS_A_RUN / len(tests)):
            found[key] = Shift(earlier, recent, places, chance)
    return found
