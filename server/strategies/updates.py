"""The base of strategies that need each site's own update."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrfed.common.protocol.messages import Train
from cxrfed.server.federation.contributors import contributors
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Cause, Failed
from cxrfed.server.strategies.base import RoundRecord, StrategyState
from cxrfed.server.strategies.fedavg import FedAvg, round_record, valid_weights


@dataclass(frozen=True)
class SiteUpdate:
    site: str
    values: np.ndarray  # of one part of the weights, after local training
    weight: int  # in FedAvg, as the site claims it
    loss: float


class UpdateStrategy(FedAvg, ABC):
    needs_single_updates = True

    @abstractmethod
    def combine(self, previous: np.ndarray, updates: list[SiteUpdate]) -> np.ndarray:
        """The next values of one part of the parameters, from the sites that trained that part."""

    def combine_statistics(self, previous: np.ndarray, updates: list[SiteUpdate]) -> np.ndarray:
        """As `combine`, for BatchNorm statistics. They are averaged, since a rule that takes steps spoils them."""
        return np.average([update.values for update in updates], axis=0, weights=[update.weight for update in updates])

    def aggregate(
        self, federation: Federation, state: Any, request: Train
    ) -> tuple[StrategyState, RoundRecord] | Failed:
        layout, replies = federation.layout, federation.query(request, lambda: contributors(federation).sites)
        if not replies.ok:
            return Failed(Cause.TOO_FEW, replies.failures)
        sent, vector = layout.unpack(request.weights), state.current.copy()
        whole = {name: layout.unpack(update.weights, sent) for name, update in replies.ok.items()}
        weights = {name: np.array(update.part_weights) for name, update in replies.ok.items()}
        for part in np.unique(layout.part_of):
            sending = [(name, int(weights[name][part]), replies.ok[name].loss) for name in whole if weights[name][part]]
            for rule, kind in ((self.combine, layout.is_parameter), (self.combine_statistics, ~layout.is_parameter)):
                positions = kind & (layout.part_of == part)
                if sending and positions.any():
                    updates = [SiteUpdate(name, whole[name][positions], weight, loss) for name, weight, loss in sending]
                    vector[positions] = rule(vector[positions], updates)
        # The median, since a site that is distrusted can claim any loss.
        loss = float(np.median([update.loss for update in replies.ok.values()]))
        state = dataclasses.replace(state, current=valid_weights(vector, layout))
        return state, round_record(request, weights, loss, replies.failures)
