"""The seam between a training job and the way that a round makes the next model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Failed, Reason


@dataclass(frozen=True)
class StrategyState:
    """What a strategy carries from round to round. A subclass adds arrays; the checkpoint keeps every field."""

    current: np.ndarray  # the weights that training goes on from


@dataclass(frozen=True)
class Round:
    number: int  # from 1
    learning_rate: float
    retry: int = 0  # how often it has been given up
    restart: int = 0  # the rounds before the latest extension


@dataclass(frozen=True)
class RoundRecord:
    sites: list[str]  # whose updates are in the model
    learning_rate: float
    loss: float | None = None
    contributors: dict[str, list[str]] = field(default_factory=dict)  # by answer: whose updates are in its part
    failures: dict[str, Reason] = field(default_factory=dict)


class Strategy(Protocol):
    """To add one, subclass `FedAvg` or `UpdateStrategy` in a file of its own, and enter it in `table.STRATEGIES`."""

    state_type: ClassVar[type[StrategyState]]
    needs_single_updates: bool  # which rules secure aggregation out

    def initialize(self, federation: Federation) -> StrategyState:
        """Starts from the weights in `federation.model`."""

    def run_round(self, federation: Federation, state: Any, round: Round) -> tuple[StrategyState, RoundRecord] | Failed:
        """Leaves `state` as it is: a round that fails is run again from it."""

    def final_weights(self, federation: Federation, state: Any) -> np.ndarray:
        """The model that the run would give if it ended now."""
