"""Server optimisers (Reddi et al.): Flower's classes, with a round's change as their gradient."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flwr.serverapp import strategy as flower

from cxrfed.common.config.settings import Settings
from cxrfed.common.protocol.messages import Train
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Failed
from cxrfed.server.strategies.base import RoundRecord, StrategyState
from cxrfed.server.strategies.fedavg import FedAvg
from cxrfed.server.strategies.flower import KEY, aggregate_changes, flower_class

# About what a round of local Adam moves a weight by.
_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class FedOptState(StrategyState):
    # Over the parameters: Flower's `m_t` or `momentum_vector`, and its `v_t`.
    first_moment: np.ndarray | None = None
    second_moment: np.ndarray | None = None


class FedOpt(FedAvg):
    state_type: ClassVar[type[StrategyState]] = FedOptState

    def __init__(self, settings: Settings, averaging: FedAvg | None = None) -> None:
        super().__init__(settings)
        self._averaging = averaging or FedAvg(settings)
        self.needs_single_updates = self._averaging.needs_single_updates

    def _optimiser(self, round: int) -> tuple[Any, int]:
        """Flower's class, and the round that it is told."""
        if self.settings.strategy.name and not self.settings.recipe.fedadam:
            return flower_class(self.settings), round
        # Reddi et al.'s FedAdam has no bias correction, and Flower's has died away by so late a round.
        return flower.FedAdam(eta=self.settings.recipe.fedadam or _DEFAULT_RATE, tau=1e-4), 10**6

    def aggregate(
        self, federation: Federation, state: FedOptState, request: Train
    ) -> tuple[StrategyState, RoundRecord] | Failed:
        """BatchNorm statistics stay averaged: a step can make a variance negative."""
        outcome = self._averaging.aggregate(federation, StrategyState(state.current), request)
        if isinstance(outcome, Failed):
            return outcome
        vector, parameters = outcome[0].current.copy(), federation.layout.is_parameter
        optimiser, round = self._optimiser(request.round)
        if state.first_moment is not None:
            optimiser.m_t, optimiser.momentum_vector = {KEY: state.first_moment}, [state.first_moment]
        if state.second_moment is not None:
            optimiser.v_t = {KEY: state.second_moment}
        step = aggregate_changes(optimiser, round, [((vector - state.current)[parameters], 1, 0.0)])
        vector[parameters] = state.current[parameters] + step
        if isinstance(optimiser, flower.fedopt.FedOpt) and optimiser.m_t and optimiser.v_t:
            return FedOptState(vector, optimiser.m_t[KEY], optimiser.v_t[KEY]), outcome[1]
        momentum = getattr(optimiser, "momentum_vector", None)
        return FedOptState(vector, momentum[0] if momentum else None), outcome[1]
