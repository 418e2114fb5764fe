"""Score histograms, and the curves and pooled figures that follow from them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import scipy  # which loads each of its parts on first use

from cxrfed.common.metrics.bins import BINS, merged_histogram, odds_at, position_of
from cxrfed.common.metrics.tally import ScoredFilms, exact_auroc

POSITIVES, NEGATIVES = 0, 1
# Of an AUROC. Finer sums would let someone who holds the pictures solve for the ones that were added.
_PLACEMENT_STEP = 0.001


def auroc_from_histograms(positives: np.ndarray, negatives: np.ndarray) -> float:
    """AUROC from counts in bins of rising score."""
    below = np.cumsum(negatives) - negatives / 2
    return float(np.clip((positives * below).sum() / positives.sum() / negatives.sum(), 0, 1))


def _share_below(histogram: np.ndarray, odds: np.ndarray) -> np.ndarray:
    return np.interp(position_of(odds), np.arange(BINS + 1), np.append(0, np.cumsum(histogram)) / histogram.sum())


def label_groups(films: ScoredFilms, min_patients: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """A class, a side and [film] for each histogram. A side's labels are binned apart, since their scores lie apart."""
    for label in np.flatnonzero(films.task.count(films.labels)).tolist():
        chosen = films.with_label(label)
        if len(np.unique(films.patients[chosen])) >= min_patients:
            for index in films.task.named:
                for side in np.flatnonzero(films.task.class_sides(index)[:, label]).tolist():
                    yield index, side, chosen


@dataclass(frozen=True)
class ScoreHistograms:
    counts: np.ndarray  # [class, its own films or those known to be otherwise, fixed bin of `odds`]

    @classmethod
    def fine(cls, films: ScoredFilms) -> Self:
        """Nearly every film has a bin to itself, so these never leave a hospital."""
        counts = np.zeros((len(films.task.classes), 2, BINS))
        for index, side in product(films.task.named, (POSITIVES, NEGATIVES)):
            odds = films.odds[films.sides(index)[side], index]
            counts[index, side] = np.bincount(position_of(odds).astype(int), minlength=BINS)
        return cls(counts)

    @classmethod
    def merged(cls, films: ScoredFilms, min_patients: int, only: Collection[int], *, one_bin: bool = False) -> Self:
        """In bins of at least `min_patients` patients: for `only` these classes."""
        counts = np.zeros((len(films.task.classes), 2, BINS))
        for index, side, chosen in label_groups(films, min_patients):
            if index in only:
                odds, patients = films.odds[chosen, index], films.patients[chosen]
                counts[index, side] += merged_histogram(
                    odds, patients, min_patients, positive=side == POSITIVES, one_bin=one_bin
                )
        return cls(counts)

    def balanced(self) -> "ScoreHistograms":
        """Both sides of a class weigh the same, and nothing if one is missing. Sums of these compare within sites."""
        films = self.counts.sum(axis=2, keepdims=True)
        return ScoreHistograms(self.counts * films[:, ::-1] / np.maximum(films.sum(axis=1, keepdims=True), 1))

    def has_both_sides(self, index: int) -> bool:
        return bool(self.counts[index].any(axis=1).all())

    def curves(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """False positive rate, sensitivity and PPV as the threshold falls."""
        if not self.has_both_sides(index):
            return None
        filled = self.counts[index].sum(axis=0) > 1e-6
        tp, fp = np.cumsum(self.counts[index][:, filled][:, ::-1], axis=1)
        return fp / fp[-1], tp / tp[-1], tp / (tp + fp)

    def reliability(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """For each tenth of the probability scale that has films: their number, mean probability and true share."""
        if not self.has_both_sides(index):
            return None
        chances = scipy.special.expit(odds_at(np.arange(BINS) + 0.5))
        films = self.counts[index].sum(axis=0)
        tenths = np.minimum(chances * 10, 9).astype(int)
        count, said, seen = (np.bincount(tenths, each) for each in (films, films * chances, self.counts[index, 0]))
        filled = count >= 0.5
        return count[filled], said[filled] / count[filled], seen[filled] / count[filled]

    def calibration_error(self, classes: np.ndarray) -> float | None:
        """The mean gap between probability and true share, over films and then over these classes, [class]."""
        tables = [table for index in np.flatnonzero(classes).tolist() if (table := self.reliability(index))]
        errors = [np.average(np.abs(said - seen), weights=count) for count, said, seen in tables if len(count)]
        return float(np.mean(errors)) if errors else None

    def placements(self, films: ScoredFilms, min_patients: int) -> np.ndarray:
        """[class, 2]: one site's share of the mean ranks of the pooled sides among each other, and its number of films.

        Merged bins alone miss the pooled AUROC by up to 0.1. The ranks cancel the first-order part of that error (they
        are its Hájek projection). For pairs within the site the rest is known too, and is added in.
        """
        own = ScoreHistograms.merged(films, min_patients, films.calls.pooled)
        found = np.zeros((len(self.counts), 2))
        for index in filter(self.has_both_sides, range(len(found))):
            positives, negatives = (films.odds[side, index] for side in films.sides(index))
            share = self._ranks(index, positives, negatives)
            if own.has_both_sides(index):
                estimated = own._ranks(index, positives, negatives) - auroc_from_histograms(*own.counts[index])
                pairs = len(positives) * len(negatives) / self.counts[index].sum(axis=1).prod()
                share += (exact_auroc(positives, negatives) - estimated) * pairs
            found[index] = np.rint(share / _PLACEMENT_STEP) * _PLACEMENT_STEP, len(positives) + len(negatives)
        return found

    def _ranks(self, index: int, positives: np.ndarray, negatives: np.ndarray) -> float:
        all_positives, all_negatives = self.counts[index]
        above = _share_below(all_negatives, positives).sum() / all_positives.sum()
        below = (1 - _share_below(all_positives, negatives)).sum() / all_negatives.sum()
        return float(above + below)

    def auroc(self, index: int, placements: np.ndarray) -> float | None:
        """From the sites' summed `placements`. None unless they are of the very films in these histograms."""
        ranks, films = placements[index]
        if not self.has_both_sides(index) or abs(films - self.counts[index].sum()) > 0.1:
            return None
        return float(np.clip(ranks - auroc_from_histograms(*self.counts[index]), 0, 1))
