"""Replies as vectors that add up over sites. Each position belongs to a part, which has contributors of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.metrics.bins import BINS
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import (
    BinScores,
    Description,
    Histograms,
    NoisySum,
    PixelSums,
    PixelSumsRequest,
    Placements,
    RankScores,
    Reply,
    Summed,
    Train,
    Update,
)
from cxrfed.common.protocol.noisy_sums import noisy_part_weights, noisy_parts
from cxrfed.common.protocol.vector import Layout
from cxrfed.common.records.parts import stage_answers

MIN_SECURE_SITES = 2
# In weights and base rates, a group too small to be counted stands for this many films: about half of the usual limit.
_STAND_IN = 2


@dataclass(frozen=True)
class SumFormat:
    """What the positions of a request's sum hold. Both ends work it out for themselves."""

    part_of: np.ndarray  # [position]
    parts: int
    narrow: np.ndarray  # [position]: changes of parameters, weighted by their part's weight; they travel in 24 bits
    essential: int  # the sum is worth having if one of this many first parts can be seen

    @classmethod
    def wide(cls, part_of: np.ndarray) -> "SumFormat":
        parts = int(part_of.max()) + 1
        return cls(part_of, parts, np.zeros(len(part_of), bool), parts)


@dataclass(frozen=True)
class Summand:
    vector: np.ndarray
    part_weights: np.ndarray  # [part]: 0 where the site contributes nothing


def with_stand_ins(films: Sequence[int] | np.ndarray, withheld: Sequence[int]) -> np.ndarray:
    """By label: the counted films, and a fixed number for each label that has a group too small to be counted."""
    return np.array(films) + _STAND_IN * np.isin(np.arange(len(films)), withheld)


def weighing_films(recipe: LocalTrainConfig, films: Sequence[int] | np.ndarray, withheld: Sequence[int]) -> np.ndarray:
    """By label: what a site's weights follow from. Within sites, a group too small to be counted is no side."""
    return with_stand_ins(films, () if recipe.within_site else withheld)


def training_films(description: Description) -> np.ndarray:
    return with_stand_ins(description.films[0], description.withheld[0])


def drawn(films: np.ndarray, resample_ratios: tuple[float, ...]) -> np.ndarray:
    """By label: how many films a site trains on, of those it holds."""
    return np.maximum(np.rint(films * np.array(resample_ratios)).astype(int), films > 0) if resample_ratios else films


def sum_format(request: Summed, model: Classifier, layout: Layout) -> SumFormat:
    match request:
        case Train():
            # The changes, and then the loss, which goes with the first stage.
            stages, answers = stage_answers(model.spec).shape
            part_of = np.append(layout.part_of, np.int8(answers))
            return SumFormat(part_of, answers + stages, np.append(layout.is_parameter, False), answers)
        case PixelSumsRequest():
            return SumFormat.wide(np.zeros(3, np.int8))
        case BinScores():
            # Each class's own films are a part, and so are its rivals.
            return SumFormat.wide(np.arange(2 * len(model.spec.task.classes), dtype=np.int16).repeat(BINS))
        case RankScores():
            return SumFormat.wide(np.arange(len(model.spec.task.classes), dtype=np.int16).repeat(2))
    return SumFormat.wide(noisy_parts(request, model))


def summand(request: Summed, reply: Reply, layout: Layout) -> Summand:
    match request, reply:
        case Train(), Update():
            weights = np.array(reply.part_weights, float)
            before = layout.unpack(request.weights)
            vector = np.empty(layout.size + 1)
            np.subtract(layout.unpack(reply.weights, before), before, out=vector[:-1], dtype=np.float64)
            vector[:-1] *= weights[layout.part_of]
            vector[-1] = reply.loss * weights[len(request.plan.model.task.answers)]
            return Summand(vector, weights)
        case _, PixelSums():
            return Summand(reply.vector.astype(np.float64), (reply.vector[:1] > 0).astype(float))
        case _, Histograms():
            return Summand(reply.counts.flatten(), reply.counts.any(axis=2).ravel().astype(float))
        case _, Placements():
            return Summand(reply.sums.flatten(), (reply.sums[:, 1] > 0).astype(float))
        case _, NoisySum():
            return Summand(reply.vector.astype(np.float64), noisy_part_weights(request, reply))
    raise TypeError("this reply does not add up")
