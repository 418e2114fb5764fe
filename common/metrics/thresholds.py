"""The probability from which an answer is chosen."""

import numpy as np
from scipy.special import expit

from cxrfed.common.metrics.bins import cut_for_sensitivity, odds_at
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls

_LOG_ODDS_RANGE = (-600.0, 15.0)  # what a probability can hold, and float32 can tell from 1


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


def cuts_for_sensitivity(films: ScoredFilms, min_patients: int, sensitivity: float) -> list[int | None]:
    """[answer]: edges that together let this share of each singled-out class's films through."""
    cuts: list[int | None] = [None] * len(films.task.answers)
    for index in thresholded_classes(films.calls, sensitivity):
        own, answers = films.with_label(index), answers_to_cut(films.calls, index)
        for answer in answers if own.any() else ():
            odds = films.odds_of(films.task.sides[answer])[own]
            each = 1 - (1 - sensitivity) / len(answers)
            cuts[answer] = cut_for_sensitivity(odds, films.patients[own], min_patients, each)
    return cuts


def threshold_at(edge: float) -> float:
    """A hair under the edge, so that a film on it is called whatever the rounding."""
    return float(expit(np.clip(odds_at(edge - 0.01), *_LOG_ODDS_RANGE)))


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
