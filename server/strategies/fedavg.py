"""FedAvg (McMahan et al.), each part weighted by what its sites can show of it."""

import logging
from typing import Any, ClassVar

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.protocol.messages import PixelSumsRequest, Train
from cxrfed.common.protocol.sums import drawn
from cxrfed.common.protocol.vector import Layout, to_vector
from cxrfed.server.federation.contributors import by_answer, contributors
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Failed, Reason, Sum
from cxrfed.server.strategies.balancing import label_weights, resample_ratios_for
from cxrfed.server.strategies.base import Round, RoundRecord, StrategyState

log = logging.getLogger(__name__)


def valid_weights(vector: np.ndarray, layout: Layout) -> np.ndarray:
    """In place: counters are whole, and no variance is below zero, where rounding can take one of almost nothing."""
    np.maximum(vector, 0, out=vector, where=layout.is_variance)
    return np.rint(vector, out=vector, where=layout.is_integer)


def mean_from_sum(previous: np.ndarray, total: Sum, layout: Layout) -> np.ndarray:
    """A part that nobody trained, or that was withheld, stays as it was."""
    change = total.vector[: layout.size] / np.maximum(total.total_weights, 1)[layout.part_of]
    return valid_weights((previous + change).astype(np.float32), layout)


def round_record(
    request: Train, weights: dict[str, np.ndarray], loss: float | None, failures: dict[str, Reason]
) -> RoundRecord:
    """`weights` holds each site's weight in each part."""
    names = sorted(name for name, each in weights.items() if each.any())
    return RoundRecord(names, request.learning_rate, loss, by_answer(request.plan.model.task, weights), failures)


class FedAvg:
    state_type: ClassVar[type[StrategyState]] = StrategyState
    needs_single_updates = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def initialize(self, federation: Federation) -> StrategyState:
        recipe, held = self.settings.recipe, federation.roster.training_films()
        if ratios := resample_ratios_for(held, self.settings.task, recipe):
            log.info(f"The {recipe.training_set} training set made from them has {drawn(held, ratios).sum():,} films.")
        if recipe.normalise_by == "films":
            _normalise_by_films(federation)
        return self.state_type(to_vector(federation.model))

    def run_round(self, federation: Federation, state: Any, round: Round) -> tuple[StrategyState, RoundRecord] | Failed:
        federation.progress.begin("training")
        return self.aggregate(federation, state, self.train_request(federation, state, round))

    def train_request(self, federation: Federation, state: StrategyState, round: Round) -> Train:
        settings, films = self.settings, federation.roster.training_films()
        ratios = resample_ratios_for(films, settings.task, settings.recipe)
        weights = label_weights(drawn(films, ratios), settings.task).tolist() if settings.recipe.class_weights else []
        return Train(
            federation.plan,
            federation.layout.pack(state.current, halve=settings.wire_bits == 16),
            round.number,
            round.learning_rate,
            tuple(weights),
            ratios,
            contributors(federation).counts,
            round.retry,
            round.restart,
        )

    def aggregate(
        self, federation: Federation, state: Any, request: Train
    ) -> tuple[StrategyState, RoundRecord] | Failed:
        total = federation.sum(request, lambda: contributors(federation).sites)
        if isinstance(total, Failed):
            return total
        shared_weight = total.total_weights[len(self.settings.task.answers)]
        loss = float(total.vector[-1] / shared_weight) if shared_weight else None
        record = round_record(request, total.part_weights, loss, total.failures)
        return StrategyState(mean_from_sum(state.current, total, federation.layout)), record

    def final_weights(self, federation: Federation, state: Any) -> np.ndarray:
        return state.current


def _normalise_by_films(federation: Federation) -> None:
    federation.progress.begin("surveying the films")
    survey = federation.sum(PixelSumsRequest(federation.plan), lambda: federation.roster.trainers)
    if isinstance(survey, Failed) or not survey.vector[0]:
        log.info("The films' brightness could not be summed, so ImageNet's normalisation stays.")
        return
    mean, square = survey.vector[1:] / survey.vector[0]
    for stage in federation.model.stages:
        stage.mean.fill_(mean)
        stage.deviation.fill_(max(square - mean**2, 1e-4) ** 0.5)
