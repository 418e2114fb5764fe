"""Every message between the coordinator and a hospital.

All that leaves a hospital is one of the types under "Replies". They hold numbers, and codes from a fixed list;
none has a field for free text.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from common.config import Checked, ModelSpec, Rate, Recipe, Seed
from common.tally import Tally

VERSION = 1
MAX_FILMS = 10_000_000

Count = Annotated[int, Field(ge=0, le=MAX_FILMS)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
LabelIndex = Annotated[int, Field(ge=0, lt=32)]


@dataclass(frozen=True)
class Weights(Checked):
    layout: Digest
    vector: np.ndarray


# Requests: from the coordinator. Each carries the whole plan, so a restarted hospital can answer any of them.


@dataclass(frozen=True)
class Plan(Checked):
    run: Annotated[str, Field(pattern=r"^\d{8}-\d{6}-[0-9a-f]{8}$")]
    model: ModelSpec
    recipe: Recipe
    seed: Seed


@dataclass(frozen=True)
class Describe(Checked):
    plan: Plan


@dataclass(frozen=True)
class Train(Checked):
    plan: Plan
    weights: Weights
    round: Annotated[int, Field(ge=1, le=10_000)]
    learning_rate: Rate
    label_weights: tuple[Annotated[float, Field(ge=0)], ...]  # for the loss


@dataclass(frozen=True)
class Measure(Checked):
    plan: Plan
    weights: Weights


@dataclass(frozen=True)
class Evaluate(Checked):
    plan: Plan
    weights: Weights
    split: Literal["val", "test"]
    blank_lungs: bool = False


@dataclass(frozen=True)
class Finish(Checked):
    """Hands over the final model."""

    plan: Plan
    weights: Weights


# Replies: from a hospital.


@dataclass(frozen=True)
class Description(Checked):
    films: tuple[tuple[Count, ...], ...]  # [train, val or test; label]
    patients: tuple[Count, ...]  # [train, val or test]
    left_out: Count  # bad rows, repeats and films without a label
    trains: bool


@dataclass(frozen=True)
class Update(Checked):
    weights: Weights
    films: tuple[Count, ...]  # [stage]; 0 where the stage was not trained
    loss: Annotated[float, Field(ge=0)]  # the mean over the round


@dataclass(frozen=True)
class Moments(Checked):
    """Sums of the backbone's features over the training films."""

    films: np.ndarray  # [label]
    sums: np.ndarray  # [stage, label, feature]
    products: np.ndarray  # [stage, pair of features]: the upper triangle, by rows


@dataclass(frozen=True)
class Scores(Checked):
    tally: Tally
    withheld: Annotated[tuple[LabelIndex, ...], Field(max_length=32)]  # labels with too few patients


@dataclass(frozen=True)
class Done(Checked):
    pass


class Code(StrEnum):
    DATA = "data"
    POLICY_MODEL = "policy-model"
    POLICY_SIDE = "policy-side"
    POLICY_EPOCHS = "policy-epochs"
    NOT_TRAINING = "not-training"
    BAD_REQUEST = "bad-request"
    DISK_FULL = "disk-full"
    OUT_OF_MEMORY = "out-of-memory"
    DIVERGED = "diverged"
    INTERNAL = "internal"


MEANINGS = {
    Code.DATA: "its films or labels have problems; `flwr-client check` lists them at the hospital",
    Code.POLICY_MODEL: "its policy does not allow this model",
    Code.POLICY_SIDE: "its policy does not allow this image side",
    Code.POLICY_EPOCHS: "its policy does not allow this many epochs a round",
    Code.NOT_TRAINING: "it joined only to be tested on, or has too few patients to train",
    Code.BAD_REQUEST: "it could not understand the request; compare the versions of cxrfed and timm",
    Code.DISK_FULL: "its disk is full; the hospital needs to free some space",
    Code.OUT_OF_MEMORY: "it ran out of memory; lower recipe.batch_size or model.side",
    Code.DIVERGED: "the model gave values that are not finite; lower recipe.learning_rate",
    Code.INTERNAL: "it met an unexpected error; the details are in the hospital's log",
}


@dataclass(frozen=True)
class Refusal(Checked):
    code: Code


Request = Describe | Train | Measure | Evaluate | Finish
Reply = Description | Update | Moments | Scores | Done | Refusal
