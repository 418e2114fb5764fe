"""A model's results on some films: the scores, which stay at the site, and the figures, which may leave."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import scipy  # which loads each of its parts on first use
from pydantic import Field

from cxrfed.common.fields import Checked
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import UNKNOWN, Task, having

Proportion = Annotated[float, Field(ge=0, le=1)]
# Figures keep three digits. With all sixteen, one sum would single out its films among any set of candidates.
_DIGITS = 3
_ERRORS_A_STEP = 1.0  # set with benchmarks/membership.py


def rounded(loss: float) -> float:
    return float(f"{loss:.{_DIGITS}g}")


def contrast_odds(scores: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """[film]: the log-odds of one set of classes against another, from log-probabilities."""
    first, second = (np.logaddexp.reduce(scores[:, side].astype(np.float64), axis=1) for side in sides)
    odds = first - second
    # A question that was never learnt gives every film the same odds, but for rounding, which must not rank.
    rounding = min(1e-6 * np.abs(scores).max(initial=1), 1e-3)
    return np.full_like(odds, odds[0]) if len(odds) and np.ptp(odds) < rounding else odds


def confusion_of(task: Task, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """[label, chosen class], from two arrays of [film, topic]."""
    confusion, known = np.zeros(task.members.shape, np.int64), labels != UNKNOWN
    np.add.at(confusion, (labels[known], predictions[known]), 1)
    return confusion


def _beaten(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """[score]: twice the number of rivals below it, a tie counting half."""
    ordered = np.sort(rivals)
    return np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")


def exact_auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    return float(_beaten(positives, negatives).mean() / 2 / len(negatives))


def _average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    tp, fp = (len(side) - np.searchsorted(np.sort(side), positives) for side in (positives, negatives))
    return float(np.mean(tp / (tp + fp)))


def _calibration_gap(positives: np.ndarray, negatives: np.ndarray) -> float:
    chances = scipy.special.expit(np.concatenate([positives, negatives]))
    excess = chances - (np.arange(len(chances)) < len(positives))
    return float(np.abs(np.bincount(np.minimum(chances * 10, 9).astype(int), excess)).sum() / len(chances))


@dataclass(frozen=True)
class Tally(Checked):
    """One site's own figures. Each is None where its films cannot answer it."""

    confusion: np.ndarray  # [label, chosen class]
    squares: np.ndarray  # [label]: the sum over patients of their number of films, squared
    loss: Annotated[float, Field(ge=0)]  # the mean over the films
    auroc: tuple[Proportion | None, ...]  # [contrast]
    auprc: tuple[Proportion | None, ...]  # [class]
    calibration_error: Proportion | None
    correlation: Proportion | None = None  # the mean of that between the pairs' AUROCs, rounded up to a tenth

    @property
    def films(self) -> np.ndarray:
        return self.confusion.sum(axis=1)

    def only(self, contrasts: Container[int], classes: Container[int] = (), *, loss: bool = False) -> Self:
        """The counts, with these AUROCs and AU-PRCs. Every further figure tells of the films behind it."""
        return replace(
            self,
            loss=self.loss * loss,
            auroc=tuple(figure if index in contrasts else None for index, figure in enumerate(self.auroc)),
            auprc=tuple(figure if index in classes else None for index, figure in enumerate(self.auprc)),
            calibration_error=None,
            correlation=None,
        )

    def coarse(self, task: Task) -> Self:
        """Each figure in steps of about its standard error. Finer steps say more of the films than of the model."""
        films, sizes = self.films, self.films**2 / np.maximum(self.squares, 1)  # Kish's effective sizes

        def area(figure: float | None, contrast: int, errors: float, towards: Callable[[float], float]) -> float | None:
            if figure is None:
                return None
            # On this scale the error is the same at every value, and is that of an AUROC of 0.5.
            step = errors * np.sqrt((1 / (task.contrast_labels[contrast] @ sizes)).sum() / 12)
            steps = towards(round((np.arcsin(figure**0.5) - np.pi / 4) / step, 6))
            return round(float(np.sin(np.clip(np.pi / 4 + steps * step, 0, np.pi / 2)) ** 2), _DIGITS)

        shares = self.confusion.cumsum(axis=1) / np.maximum(films, 1)[:, None]
        parts = np.maximum(np.ceil(np.sqrt(sizes) / _ERRORS_A_STEP), 1)[:, None]
        counts = np.rint(np.rint(shares * parts) / parts * films[:, None]).astype(np.int64)
        ratio = 2 * _ERRORS_A_STEP / max(task.total(sizes), 1) ** 0.5
        return replace(
            self,
            confusion=np.diff(counts, prepend=0),
            loss=self.loss and rounded(np.exp(np.rint(np.log(self.loss) / ratio) * ratio)),
            # Towards 0.5, so that rounding never passes for skill; and in half steps, so that it hides little skill.
            auroc=tuple(
                area(figure, contrast, _ERRORS_A_STEP / 2, np.trunc) for contrast, figure in enumerate(self.auroc)
            ),
            auprc=tuple(
                area(figure, contrast, _ERRORS_A_STEP, np.rint)
                for contrast, figure in zip(task.class_contrast, self.auprc)
            ),
        )

    def final(self) -> Self:
        """What a report shows. Figures that follow the AUROC closely would add only their last digit, which tells."""
        auprc = tuple(None if figure is None else round(figure, 2) for figure in self.auprc)
        error = None if self.calibration_error is None else round(self.calibration_error, 2)
        return replace(self, loss=0, auprc=auprc, calibration_error=error)


@dataclass(frozen=True)
class ScoredFilms:
    """One element a film in each array."""

    calls: Calls
    labels: np.ndarray  # [film, topic]
    patients: np.ndarray
    log_probabilities: np.ndarray  # [film, class]
    predictions: np.ndarray  # [film, topic]

    @property
    def task(self) -> Task:
        return self.calls.task

    def __getitem__(self, which: np.ndarray | slice) -> "ScoredFilms":
        arrays = self.labels, self.patients, self.log_probabilities, self.predictions
        return ScoredFilms(self.calls, *(each[which] for each in arrays))

    def odds_of(self, classes: np.ndarray) -> np.ndarray:
        """[film]: the log-odds of these classes against the rest of their topic."""
        return contrast_odds(self.log_probabilities, self.task.against_the_rest(classes))

    @cached_property
    def odds(self) -> np.ndarray:
        """[film, class]"""
        return np.stack([self.odds_of(own) for own in np.eye(len(self.task.classes), dtype=bool)], axis=1)

    def with_label(self, label: int) -> np.ndarray:
        return self.labels[:, self.task.label_topic[label]] == label

    def sides(self, index: int) -> list[np.ndarray]:
        """[film]: the class's own films, and those known to be of its rivals."""
        return [having(self.labels, side) for side in self.task.class_sides(index)]

    def contrast_sides(self, contrast: int) -> list[np.ndarray]:
        return [having(self.labels, side) for side in self.task.contrast_labels[contrast]]

    def _auroc(self, contrast: int) -> float | None:
        first, second = self.contrast_sides(contrast)
        if not (first.any() and second.any()):
            return None
        odds = contrast_odds(self.log_probabilities, self.task.contrasts[contrast])
        return round(exact_auroc(odds[first], odds[second]), _DIGITS)

    def influence(self, contrast: int) -> np.ndarray:
        """[film]: what each adds to the error of an AUROC. These are DeLong's placements."""
        first, second = self.contrast_sides(contrast)
        odds, influence = contrast_odds(self.log_probabilities, self.task.contrasts[contrast]), np.zeros(len(first))
        for own, rivals, sign in ((first, second, 1), (second, first, -1)):
            beaten = _beaten(sign * odds[own], sign * odds[rivals]) / 2
            influence[own] = (beaten - beaten.mean()) / own.sum() / rivals.sum()
        return influence

    def _correlation(self) -> float | None:
        """DeLong's, by patient."""
        owners = np.unique(self.patients, return_inverse=True)[1]
        influences = [
            np.bincount(owners, self.influence(pair))
            for pair in range(len(self.task.pairs))
            if all(side.any() for side in self.contrast_sides(pair))
        ]
        if len(influences) < 2:
            return None
        covariance = np.array(influences) @ np.array(influences).T
        most = np.sqrt(covariance.diagonal()).sum() ** 2 - covariance.trace()
        if most < 1e-12:
            return None
        return float(np.clip(np.ceil(10 * (covariance.sum() - covariance.trace()) / most) / 10, 0, 1))

    def _odds_by_side(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        own, rivals = self.sides(index)
        is_wanted = index in self.task.named and own.any() and rivals.any()
        return (self.odds[own, index], self.odds[rivals, index]) if is_wanted else None

    def tally(self) -> Tally:
        task, loss = self.task, 0.0
        squares = np.zeros(len(task.labels), np.int64)
        for label in np.flatnonzero(task.count(self.labels)).tolist():
            films = self.with_label(label)
            squares[label] = (np.unique(self.patients[films], return_counts=True)[1] ** 2).sum()
            loss -= np.logaddexp.reduce(self.log_probabilities[films][:, task.members[label]], axis=1).sum()
        against_rest = [self._odds_by_side(index) for index in range(len(task.classes))]
        gaps = [_calibration_gap(*sides) for sides, alone in zip(against_rest, self.calls.is_alone) if sides and alone]
        return Tally(
            confusion_of(task, self.labels, self.predictions),
            squares,
            rounded(max(0.0, loss / max(len(self.labels), 1))),
            auroc=tuple(map(self._auroc, range(len(task.contrasts)))),
            auprc=tuple(sides and round(_average_precision(*sides), _DIGITS) for sides in against_rest),
            calibration_error=round(float(np.mean(gaps)), _DIGITS) if gaps else None,
            correlation=self._correlation(),
        )
