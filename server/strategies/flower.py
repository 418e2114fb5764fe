"""Aggregating with one of Flower's own strategy classes."""

import logging
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.server.strategies.updates import SiteUpdate, UpdateStrategy

log = logging.getLogger(__name__)

# These act on the weighted mean alone, which a secure sum gives.
OPTIMISERS = ("FedAvg", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi")
_NEED_SINGLE_UPDATES = ("Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg")
_ELSEWHERE = {"FedProx": "recipe.fedprox=MU", "DifferentialPrivacy": "privacy=dp"}
KEY = "changes"


def flower_class(settings: Settings) -> Any:
    name, options = settings.strategy.name or "", settings.strategy.options
    if instead := next((ours for theirs, ours in _ELSEWHERE.items() if name.startswith(theirs)), None):
        raise InputError(f"strategy.name={name}: acts at the sites, where Flower's class is not run. Use {instead}.")
    if name not in (*OPTIMISERS, *_NEED_SINGLE_UPDATES):
        raise InputError(f"strategy.name={name}: choose one of {', '.join(OPTIMISERS + _NEED_SINGLE_UPDATES)}.")
    try:
        return getattr(flower, name)(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"strategy.options: Flower's {name} does not take {options} ({error}).") from error


def _record(values: np.ndarray) -> ArrayRecord:
    return ArrayRecord({KEY: Array(values)})


def aggregate_changes(strategy: Any, number: int, changes: list[tuple[np.ndarray, int, float]]) -> np.ndarray | None:
    """Each of `changes` has its weight and loss. Flower sees changes from a model of zeros, which gives the same
    result, except that Krum's distances between whole weights would drown in float32's rounding."""
    zeros = np.zeros_like(changes[0][0])
    strategy.current_arrays = {KEY: zeros} if isinstance(strategy, flower.fedopt.FedOpt) else _record(zeros)
    replies = [
        Message(
            RecordDict(
                {"arrays": _record(values), "metrics": MetricRecord({"num-examples": weight, "train_loss": loss})}
            ),
            reply_to=Message(RecordDict(), node, "train"),
        )
        for node, (values, weight, loss) in enumerate(changes, 2)
    ]
    flower_log = logging.getLogger("flwr")
    level = flower_log.level
    flower_log.setLevel(logging.ERROR)  # it would count the replies aloud, for every part
    try:
        arrays, _ = strategy.aggregate_train(number, replies)
    finally:
        flower_log.setLevel(level)
    return None if arrays is None else arrays[KEY].numpy()


class FlowerRule(UpdateStrategy):
    def combine(self, previous: np.ndarray, updates: list[SiteUpdate]) -> np.ndarray:
        changes = [(update.values - previous, update.weight, update.loss) for update in updates]
        change = aggregate_changes(flower_class(self.settings), 1, changes)
        if change is None:
            log.info(f"{len(updates)} sites are too few for {self.settings.strategy.name}, so their median is taken.")
            change = np.median([values for values, _, _ in changes], axis=0)
        return previous + change

    def combine_statistics(self, previous: np.ndarray, updates: list[SiteUpdate]) -> np.ndarray:
        if self.settings.strategy.name == "QFedAvg":  # which is a server optimiser too
            return super().combine_statistics(previous, updates)
        return self.combine(previous, updates)
