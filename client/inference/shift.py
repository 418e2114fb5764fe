"""Whether one scanner's latest patients differ from its earlier ones, in their scores or in how their films look.

Bonferroni's rule divides a year's chance of a false alarm among its weekly runs, and a run's among its tests.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.fft import dctn
from scipy.stats import beta, ks_2samp, rankdata

from cxrfed.common.metrics.thresholds import one_each

Key = TypeVar("Key")

LOOKS = ("brightness", "contrast", "shape", *["fine detail"] * 2, *["layout"] * 8)
FEWEST = 30  # patients on each side of a test
_FEWEST_UNLIKE = 20
# Chosen with benchmarks/monitor.py. The aim is under 5% a year, and the test of the looks is only approximate.
_FALSE_ALARMS_A_RUN = 0.01 / 52
_WINDOWS = (50, 100)
_MOST = 1000  # on each side. The earliest are kept, so that a slow drift shows too.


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
class Series:
    """A scanner's films, the oldest first."""

    values: np.ndarray  # [film] for a score, or [film, look]
    patients: np.ndarray
    latest: int  # how many films the last run with any added
    steady: int | None = None  # how many came before a shift that was found; it must not become the norm


@dataclass(frozen=True)
class Shift:
    earlier: np.ndarray  # the values that were compared
    recent: np.ndarray
    films: int  # how many of the latest were compared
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


def _chance(earlier: np.ndarray, recent: np.ndarray) -> float:
    """A score gets the Kolmogorov-Smirnov test. Looks go together, so they get Hotelling's on their ranks."""
    if earlier.ndim == 1:
        return float(ks_2samp(earlier, recent).pvalue)
    ranks = _centred_ranks(earlier, recent)
    side = (np.arange(len(ranks)) < len(earlier)) - len(earlier) / len(ranks)
    weights, _, free, _ = np.linalg.lstsq(ranks, side)
    return float(beta.sf(ranks @ weights @ side / (side @ side), free / 2, (len(side) - free - 1) / 2)) if free else 1.0


def _comparisons(series: Series, windows: Sequence[int]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each window, with the values before it and in it, one a patient. The last run's films are a window too."""
    places = np.arange(len(series.values))
    for size in {*windows, *([min(series.latest, _MOST)] if series.latest >= FEWEST else [])}:
        is_recent = places >= len(places) - size
        sides = ~is_recent & (places < (len(places) if series.steady is None else series.steady)), is_recent
        earlier, recent = (np.sort(one_each(series.patients, side))[:_MOST] for side in sides)
        if min(len(earlier), len(recent)) >= FEWEST:
            yield size, series.values[earlier], series.values[recent]


def find_shifts(watched: Mapping[Key, Series], windows: Sequence[int] = _WINDOWS) -> dict[Key, Shift | None]:
    """For each series that is long enough to test: its clearest shift, or None."""
    tests = [(key, *sides) for key, series in watched.items() for sides in _comparisons(series, windows)]
    found: dict[Key, Shift | None] = {key: None for key, *_ in tests}
    for key, size, earlier, recent in tests:
        chance, clearest = _chance(earlier, recent), found[key]
        if chance < (clearest.chance if clearest else _FALSE_ALARMS_A_RUN / len(tests)):
            found[key] = Shift(earlier, recent, size, chance)
    return found
