"""The probability from which an answer is chosen.

A stated rate is a promise about new patients. Of n patients' scores, the k-th lowest leaves at least a share `rate` of
new patients above it with a probability of P(Binomial(n, 1 - rate) >= k), whatever the scores' distribution.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit
from scipy.stats import binom, nbinom

from cxrfed.common.metrics.bins import odds_at, position_of, roundest
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls

CONFIDENCE = 0.9
_LOG_ODDS_RANGE = (-600.0, 15.0)  # what a probability can hold, and float32 can tell from 1


def rank_for(patients: int, rate: float, confidence: float) -> int:
    """The largest k that keeps the promise; 0 if none does."""
    return int((binom.sf(np.arange(patients), patients, 1 - rate) >= confidence).sum())


def patients_needed(rate: float, confidence: float, rank: int = 1) -> int | None:
    """For `rank_for` to reach that rank. No number can promise a rate of 1."""
    return rank + int(nbinom.ppf(confidence, rank, 1 - rate)) if rate < 1 else None


def one_each(patients: np.ndarray, which: np.ndarray) -> np.ndarray:
    """The place of each patient's first film among these. Films lie in the order of their hashes, so that is a draw."""
    places = np.flatnonzero(which)
    return places[np.unique(patients[places], return_index=True)[1]]


def lowest_blocks(odds: np.ndarray, rank: int) -> Iterator[np.ndarray]:
    """For each column of [patient, answer] in turn: its share of the `rank` lowest among the patients left, rising.

    These are Tukey's equivalent blocks. Cuts at their last values together keep the promise that `rank` does for one.
    """
    for column, block in enumerate(np.array_split(np.arange(rank), odds.shape[1])):
        odds = odds[np.argsort(odds[:, column], kind="stable")]
        yield odds[: len(block), column]
        odds = odds[len(block) :]


def thresholded_classes(calls: Calls, rule: str | float) -> list[int]:
    """Those that the rule singles out. The best F1 is sought only for a positive class that is called by itself."""
    if isinstance(rule, str):
        return [index for index in calls.task.positives if calls.is_alone[index] and rule == "f1"]
    return [index for index in calls.task.focus if not calls.is_undecided[index]]


def answers_to_cut(calls: Calls, index: int) -> list[int]:
    """The answers on the way to a class at which the model can lose one of its films."""
    task = calls.task
    rivals = (task.question_of[:, None] == task.question_of) @ task.sides & ~calls.covers[index]
    return [answer for answer in task.path(index) if (rivals[answer] & ~task.sides[answer]).any()]


def own_odds(films: ScoredFilms, index: int) -> tuple[list[int], np.ndarray]:
    """A class's `answers_to_cut`, and their log-odds for its patients, [patient, answer]."""
    answers, own = answers_to_cut(films.calls, index), one_each(films.patients, films.with_label(index))
    return answers, np.stack([films.odds_of(films.task.sides[answer])[own] for answer in answers], axis=1)


def cuts_for_sensitivity(films: ScoredFilms, min_patients: int, sensitivity: float) -> list[int | None]:
    """[answer]: edges that together promise this sensitivity for each singled-out class; None where the films cannot.

    An edge leaves the site, so it is the roundest among the scores of `min_patients` patients.
    """
    cuts: list[int | None] = [None] * len(films.task.answers)
    for index in thresholded_classes(films.calls, sensitivity):
        answers, odds = own_odds(films, index)
        rank, cells = rank_for(len(odds), sensitivity, CONFIDENCE), position_of(odds).astype(int)
        if rank < min_patients * len(answers):
            continue
        blocks = list(lowest_blocks(cells, rank))
        # Where half of the films share the cut's fixed bin, an edge cannot divide them, and would call every film.
        if ((cells == [block[-1] for block in blocks]).mean(axis=0) < 0.5).all():
            for answer, block in zip(answers, blocks):
                cuts[answer] = roundest(int(block[-min_patients]), int(block[-1]))
    return cuts


def threshold_at(edge: float) -> float:
    """A hair under the edge, so that a film on it is called whatever the rounding."""
    return float(expit(np.clip(odds_at(edge - 0.01), *_LOG_ODDS_RANGE)))


def threshold_beside(odds: float, *, called: bool) -> float | None:
    """One by which a film of these log-odds is just called, or just not. None where float32 could not tell."""
    step = -1 if called else 1
    threshold = float(expit(odds + step * 1e-4) * (1 + step * 3e-7))
    return threshold if 1e-30 < threshold < 1 else None


def threshold_for_f1(histograms: ScoreHistograms, index: int, prevalence: float | None = None) -> float | None:
    """For the best F1 at that prevalence, or else at the histograms' own. None if they lack a side."""
    if not histograms.has_both_sides(index):
        return None
    tp, fp = np.cumsum(histograms.counts[index, :, ::-1], axis=1)[:, ::-1]
    if prevalence is not None:
        tp, fp = tp / tp[0] * prevalence, fp / fp[0] * (1 - prevalence)
    f1 = 2 * tp / (tp + fp + tp[0])
    # Where the films lie apart many edges do equally well, and the middle one leaves most room for new films.
    best = np.flatnonzero(f1 >= f1.max() - 1e-4)
    return threshold_at(best[len(best) // 2])
