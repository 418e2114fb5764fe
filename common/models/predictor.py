"""A network together with an operating point. Calibrating, or another threshold, makes a new pair."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.models import decisions
from cxrfed.common.models.network import Classifier
from cxrfed.common.records.metadata import ModelRecord, OperatingPoint
from cxrfed.common.task.calls import Calls


@dataclass(frozen=True)
class Predictor:
    """Grey films in [0, 1] to calibrated log-probabilities by class, and those to calls."""

    network: Classifier
    decision: OperatingPoint = field(default_factory=OperatingPoint)
    prior_shift: tuple[float, ...] = ()  # [class]: the log of a hospital's own share over the base rate

    @property
    def spec(self) -> ModelSpec:
        return self.network.spec

    @property
    def device(self) -> torch.device:
        return self.network.device

    @cached_property
    def calls(self) -> Calls:
        return self.decision.calls(self.spec.task)

    def calibrated(self, scores: Tensor) -> Tensor:
        """From the network's own log-probabilities."""
        return decisions.calibrated(self.spec.task, self.decision, scores, self.prior_shift)

    def from_logits(self, logits: list[Tensor]) -> Tensor:
        """From each stage's outputs."""
        return self.calibrated(decisions.class_scores(self.spec, logits))

    def __call__(self, films: Tensor) -> Tensor:
        return self.calibrated(self.network(films))

    def choose(self, scores: Tensor) -> Tensor:
        """[film, topic]: the class that stands for each call."""
        return decisions.choose(self.spec, self.decision, scores, self.prior_shift)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        return self.choose(torch.from_numpy(scores)).numpy()


@dataclass(frozen=True)
class SavedModel(Predictor):
    """One whose operating point is all of a model folder's record."""

    decision: ModelRecord = field(kw_only=True)

    @property
    def record(self) -> ModelRecord:
        return self.decision

    def with_record(self, record: ModelRecord) -> Self:
        return replace(self, decision=record)
