"""The rounds of a run under differential privacy: gradient descent on the sites' noisy sums."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from cxrfed.common.config.settings import Settings
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.packaged import load_packaged
from cxrfed.common.models.probe import (
    LENGTH_SHARE,
    LOG_LENGTH_RANGE,
    copy_backbone,
    damp,
    probe_like,
)
from cxrfed.common.privacy.accounting import schedule
from cxrfed.common.protocol.messages import DPGradientRequest, FeatureMeanRequest, Weights
from cxrfed.common.protocol.noisy_sums import noisy_parts, site_scales, strongest
from cxrfed.common.protocol.vector import load_vector, to_vector
from cxrfed.common.records.parts import output_answers
from cxrfed.server.federation.contributors import by_answer, contributors
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Reason, Sum
from cxrfed.server.strategies.balancing import label_weights
from cxrfed.server.strategies.base import Round, RoundRecord, StrategyState

_MOMENTUM = 0.8
_BACKBONE_RATE = 0.003  # of the head's
_TINY = 1e-9


@dataclass(frozen=True)
class DPState(StrategyState):
    direction: np.ndarray
    length: np.ndarray
    probe: np.ndarray
    probe_sum: np.ndarray  # over the later half of the steps, whose mean has less noise than the last
    velocity: np.ndarray
    steps_done: np.ndarray | None = None


@dataclass(frozen=True)
class _Pace:
    """By part of a sum: how many patients it amounts to, and the learning rate that suits their noise."""

    patients: np.ndarray
    rates: np.ndarray


class DPGradientDescent:
    """One backbone and one layer are trained. In a hierarchy all stages are made from them, at no further cost."""

    state_type: ClassVar[type[StrategyState]] = DPState
    needs_single_updates = False

    def __init__(self, settings: Settings) -> None:
        self._privacy, self._task = settings.privacy, settings.task
        self._schedule = schedule(settings.privacy, settings.rounds)
        self._starts_from_head = settings.model.weights == "cxr" and not settings.init

    def _backbone(self, federation: Federation) -> list[torch.nn.Parameter]:
        return federation.model.stages[0].trained(federation.plan.trainable)

    def _patients(self, federation: Federation, sites: list[str]) -> float:
        """As far as the noise lets it be known."""
        floor = 2 * self._schedule.counts.noise_multiplier * len(sites) ** 0.5
        return max(floor, sum(federation.roster.descriptions[name].patients[0] for name in sites))

    def initialize(self, federation: Federation) -> DPState:
        federation.progress.begin("finding the features' direction")
        vector, width = to_vector(federation.model), federation.model.stages[0].width
        request = FeatureMeanRequest(federation.plan, Weights(federation.layout.digest, vector))
        total = federation.sum(request, lambda: federation.roster.trainers)
        direction, log_length = np.zeros(width), 0.0
        if isinstance(total, Sum) and (sites := [name for name in total.sites if total.part_weights[name].any()]):
            # Shrunk towards a constant by as much as the noise accounts for its spread.
            mean, noise = total.vector[:-1], len(sites) * self._schedule.direction.noise_multiplier**2
            direction = mean.mean() + (mean - mean.mean()) * max(0, 1 - noise / mean.var())
            direction /= np.linalg.norm(direction)
            share = total.vector[-1] / self._patients(federation, sites) / LENGTH_SHARE
            log_length = np.clip(share, -1, 1) * LOG_LENGTH_RANGE
        probe = np.zeros((len(self._task.classes), width))
        if self._starts_from_head and direction.any():
            packaged = Classifier(replace(federation.model.spec, head="x"))
            load_packaged(packaged)
            probe = probe_like(packaged, direction, float(np.exp(log_length)))
        velocity = np.zeros(probe.size + sum(parameter.numel() for parameter in self._backbone(federation)))
        return DPState(vector, direction, np.exp([log_length]), probe, np.zeros_like(probe), velocity)

    def _pace(self, federation: Federation, part_weights: dict[str, np.ndarray]) -> _Pace:
        """`part_weights` says, by site, which parts of a sum it is in."""
        task, sites = self._task, list(part_weights)
        if federation.plan.recipe.within_site:
            sent, answers = contributors(federation).sent, len(task.answers)
            patients, variance = np.zeros((2, answers + 1))
            for name in part_weights.keys() & sent.keys():
                weights = strongest(sent[name], answers)
                weights[: len(part_weights[name])] *= part_weights[name] > 0
                scales = site_scales(weights)
                # Two even sides weigh half as much as they have patients.
                patients += scales * 2 * weights
                variance += scales**2
        else:
            patients, variance = np.array([self._patients(federation, sites)]), np.array([len(sites)])
        steps, first = len(self._schedule.steps), self._schedule.steps[0]
        noise = first.noise_multiplier / first.sample_rate * np.sqrt(np.maximum(variance, _TINY) / steps)
        # Fitted to the best rates on validation films at ε = 1, 3 and 8: the more noise, the less far it pays to go.
        rates = np.minimum(16.0, np.minimum(10.0, 2.8 * (patients / noise / 250) ** 0.7) * 40 / steps)
        if federation.plan.recipe.within_site:
            # Against an answer without a row, one row moves the log-odds half as fast as a pair of rows would.
            is_followed = task.sides.sum(axis=1) > 1
            rates[:-1] *= 1 + np.isin(task.question_of, task.question_of[is_followed])
        return _Pace(np.maximum(patients, _TINY), rates)

    def _request(self, federation: Federation, state: DPState, step: int) -> DPGradientRequest:
        plan = federation.plan
        request = DPGradientRequest(
            plan, Weights(federation.layout.digest, state.current), step, state.probe, state.direction
        )
        if plan.recipe.within_site:
            return replace(request, contributors=contributors(federation).counts)
        films, task = federation.roster.films("train"), self._task
        # Noise can hide a rare class altogether, so each is given a few patients.
        weights = label_weights(
            films + (np.arange(len(films)) < len(task.classes)) * max(1, task.total(films) // 50), task
        )
        return replace(request, label_weights=tuple(weights.tolist()))

    def _asked(self, federation: Federation) -> list[str]:
        if federation.plan.recipe.within_site:
            return sorted(contributors(federation).sites)
        return federation.roster.trainers

    def run_round(self, federation: Federation, state: DPState, round: Round) -> tuple[StrategyState, RoundRecord]:
        each = self._privacy.steps
        trained: dict[str, np.ndarray] = {}
        failures: dict[str, Reason] = {}
        rate = 0.0
        federation.progress.begin("training privately")
        for step in range((round.number - 1) * each, round.number * each):
            if self._asked(federation):
                request = self._request(federation, state, step)
                total = federation.sum(request, lambda: self._asked(federation))
                failures |= total.failures
                # A step that fails is not taken again: its ε is spent.
                if isinstance(total, Sum):
                    pace = self._pace(federation, total.part_weights)
                    state = self._descend(federation, state, request, total.vector, pace)
                    rate = float(pace.rates.max())
                    sent = contributors(federation).sent
                    for name in (
                        name for name, weights in total.part_weights.items() if weights.any() and name in sent
                    ):
                        trained[name] = sent[name] + trained.get(name, 0)
            probe_sum = state.probe_sum + state.probe * (step >= len(self._schedule.steps) // 2)
            state = replace(state, probe_sum=probe_sum, steps_done=np.array([step + 1]))
        return state, RoundRecord(sorted(trained), rate, None, by_answer(self._task, trained), failures)

    @torch.no_grad()
    def _descend(
        self, federation: Federation, state: DPState, request: DPGradientRequest, total: np.ndarray, pace: _Pace
    ) -> DPState:
        parts = noisy_parts(request, federation.model)
        velocity = state.velocity * _MOMENTUM
        velocity[: len(total)] += total / pace.patients[parts] / self._schedule.steps[request.step].sample_rate
        of_probe, of_backbone = np.split(velocity[: len(total)] * pace.rates[parts], [state.probe.size])
        current = state.current
        if of_backbone.size:
            backbone = self._backbone(federation)
            load_vector(federation.model, current)
            changes = torch.tensor(of_backbone).split([parameter.numel() for parameter in backbone])
            for parameter, change in zip(backbone, changes):
                parameter.sub_(_BACKBONE_RATE * change.view(parameter.shape))
            current = to_vector(federation.model)
        probe = state.probe - of_probe.reshape(state.probe.shape)
        return replace(state, current=current, probe=probe, velocity=velocity)

    @torch.no_grad()
    def final_weights(self, federation: Federation, state: DPState) -> np.ndarray:
        model, length = federation.model, state.length.item()
        summed = 0 if state.steps_done is None else state.steps_done.item() - len(self._schedule.steps) // 2
        probe = state.probe_sum / summed if summed > 0 else state.probe
        load_vector(model, state.current)
        copy_backbone(model.stages[0], model)
        weight = damp(torch.tensor(probe), torch.tensor(state.direction)) / length
        for stage, answers in zip(model.stages, output_answers(model.spec)):
            outputs = self._task.sides[answers]
            # An answer of several classes has no row. The other rows are already log-odds against it.
            stage.head.fc3.weight.copy_(
                torch.tensor(outputs & (outputs.sum(axis=1, keepdims=True) == 1)).double() @ weight
            )
            stage.head.fc3.bias.zero_()
        return to_vector(model)
