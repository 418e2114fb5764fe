"""Differences between models on the same films, with intervals that are paired by patient.

Each film's *influence* on a figure is what it adds to that figure's error. A difference's influence is the difference
of theirs, and its variance is the sum over patients of their influence, squared (DeLong et al.; Obuchowski).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot
from typing import Self

import numpy as np
from scipy.special import stdtrit

from cxrfed.common.intervals import Estimate, Z, over_seeds
from cxrfed.common.metrics.summary import guesses
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls


@dataclass(frozen=True)
class Difference:
    first: np.ndarray  # [seed]
    second: np.ndarray
    margin: float  # half of the 95% interval that the patients leave

    @classmethod
    def mean(cls, parts: Sequence[Self]) -> Self:
        """Over sites, which have no patient in common."""
        first, second = np.mean([[each.first, each.second] for each in parts], axis=0)
        return cls(first, second, hypot(*(each.margin for each in parts)) / len(parts))

    @property
    def means(self) -> tuple[float, float]:
        return float(self.first.mean()), float(self.second.mean())

    def over_seeds(self) -> tuple[Estimate, float | None]:
        """The first less the second, and its standard deviation between seeds."""
        gaps = (self.first - self.second).tolist()
        return over_seeds([Estimate(gap, gap - self.margin, gap + self.margin) for gap in gaps], least=-1)


def patients_of(sites: Sequence[ScoredFilms]) -> np.ndarray:
    """[film], over these sites in turn: a number for each patient."""
    numbers = np.concatenate([site.patients * len(sites) + place for place, site in enumerate(sites)])
    return np.unique(numbers, return_inverse=True)[1]


def _reach(patients: np.ndarray) -> float:
    """From a standard error to half of a 95% interval, by Student, for a mean over these films' patients."""
    count = max(len(np.unique(patients)), 2)
    return float(stdtrit(count - 1, 0.975)) * (count / (count - 1)) ** 0.5


def _effective_size(patients: np.ndarray) -> float:
    return len(patients) ** 2 / (np.unique(patients, return_counts=True)[1] ** 2).sum()


def lead_influence(sites: Sequence[ScoredFilms]) -> np.ndarray:
    """[film], in margins: on the leading AUROC within these sites, one of which must be able to give it."""
    task, by_contrast = sites[0].task, []
    for contrast in range(len(task.pairs)) if task.healthy is None else [task.class_contrast[task.healthy]]:
        parts, total = [np.zeros(len(site.patients)) for site in sites], 0.0
        for site, part in zip(sites, parts):
            sides = site.contrast_sides(contrast)
            if all(side.any() for side in sides):
                influence = site.influence(contrast)
                weight = 1 / sum(1 / _effective_size(site.patients[side]) for side in sides)  # van Elteren's
                total += weight
                for side in sides:
                    part[side] = weight * influence[side] * _reach(site.patients[side])
        if total:
            by_contrast.append(np.concatenate(parts) / total)
    return np.mean(by_contrast, axis=0)


def balanced_influence(sites: Sequence[ScoredFilms], calls: Calls) -> np.ndarray:
    """[film], in margins: on balanced accuracy over these sites, as `Metrics.on_answers` scores it."""
    labels, patients = np.concatenate([site.labels for site in sites]), patients_of(sites)
    by_call = calls.right @ guesses(sites[0].calls, calls).T
    credit = by_call[labels, np.concatenate([site.predictions for site in sites])]
    groups, influence = calls.balanced_groups(calls.task.count(labels)), np.zeros(labels.shape)
    for group in groups:
        own = np.append(group, False)[labels]
        influence[own] = (credit[own] - credit[own].mean()) / own.sum() * _reach(patients[own.any(axis=1)])
    return influence.sum(axis=1) / len(groups)


def margin_of(influence: np.ndarray, patients: np.ndarray) -> float:
    """With one more patient on whom the models disagree, as Agresti and Min add. Few may all agree by luck."""
    by_patient = np.bincount(patients, influence)
    return hypot(float(np.linalg.norm(by_patient)), Z / len(by_patient))
