"""Whether one scanner's latest patients differ from its earlier ones, by two-sample Kolmogorov-Smirnov tests.

Bonferroni's rule divides a year's chance of a false alarm among its weekly runs, and a run's among its tests.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.stats import ks_2samp

from cxrfed.common.metrics.thresholds import one_each

Key = TypeVar("Key")

LOOKS = ("brightness", "contrast", "fine detail", "shape")
_FALSE_ALARMS_A_RUN = 0.05 / 52
FEWEST = 30  # patients on each side of a test
# Chosen on training and validation films, with benchmarks/monitor.py.
_WINDOWS = (50, 100)
_MOST = 1000  # on each side. The earliest are kept, so that a slow drift shows too.


def looks_of(pixels: np.ndarray, sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """[film, look], from the model's input and each film's width and height.

    Another kind of film can get the same spread of scores, and yet be called wrongly.
    """
    grey = pixels / 255
    detail = np.abs(np.diff(grey, 2, axis=1)).mean(axis=(1, 2))
    return np.stack([grey.mean(axis=(1, 2)), grey.std(axis=(1, 2)), detail, np.divide(*np.transpose(sizes))], axis=1)


@dataclass(frozen=True)
class Series:
    """One number for each of a scanner's films, the oldest first."""

    values: np.ndarray
    patients: np.ndarray
    latest: int  # how many films the last run with any added


@dataclass(frozen=True)
class Shift:
    before: float  # medians
    now: float
    patients: tuple[int, int]  # before, and now
    chance: float  # of so large a difference, had nothing changed


def _comparisons(series: Series, windows: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The earlier values and the latest, each patient once. If the last run added many, they are a window too."""
    places = np.arange(len(series.values))
    for size in {*windows, *([min(series.latest, _MOST)] if series.latest >= FEWEST else [])}:
        is_recent = places >= len(places) - size
        earlier, recent = (np.sort(one_each(series.patients, side))[:_MOST] for side in (~is_recent, is_recent))
        if min(len(earlier), len(recent)) >= FEWEST:
            yield series.values[earlier], series.values[recent]


def find_shifts(watched: Mapping[Key, Series], windows: Sequence[int] = _WINDOWS) -> dict[Key, Shift | None]:
    """For each series that is long enough to test: its clearest shift, or None."""
    tests = [(key, *sides) for key, series in watched.items() for sides in _comparisons(series, windows)]
    found: dict[Key, Shift | None] = {key: None for key, _, _ in tests}
    for key, earlier, recent in tests:
        chance, clearest = float(ks_2samp(earlier, recent).pvalue), found[key]
        if chance < (clearest.chance if clearest else _FALSE_ALARMS_A_RUN / len(tests)):
            found[key] = Shift(float(np.median(earlier)), float(np.median(recent)), (len(earlier), len(recent)), chance)
    return found
