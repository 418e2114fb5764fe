"""The recipe: how sites train, and what the coordinator decides around that.

`Recipe()` is the default recipe, before `loading` fits it to the starting weights.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from cxrfed.common.fields import Checked, Crop, Dropout, PluginName, Rate, RecipeName, RoundCount

# Where plain FedAvg differs from the default. A recipe's file, and a stored run, lists its changes from these.
PLAIN_FEDAVG: dict[str, Any] = {
    "name": "fedavg",
    "within_site": False,
    "min_steps": 1,
    "max_steps": None,
    "scale_rate": False,
    "keep_optimizer": False,
    "learning_rate": 1e-4,
    "head_rate": 1.0,
    "schedule": "constant",
    "dropout": (0.7, 0.5),
    "augmentation": "paper",
    "frozen_stages": 0,
    "freeze_statistics": False,
    "lung_crop": False,
    "keep_by": "balanced_accuracy",
}


@dataclass(frozen=True)
class LocalTrainConfig(Checked):
    """The settings that a hospital acts on. Only these travel."""

    epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 16
    min_steps: Annotated[int, Field(ge=1, le=1000)] = 24  # of an epoch; a site with few films takes smaller batches
    scale_rate: bool = True  # the backbone's rate falls with those smaller batches
    max_steps: Annotated[int, Field(ge=1)] | None = 1000  # of an epoch; a larger site draws its films anew for each
    optimizer: Literal["adam", "sgd"] = "adam"
    head_rate: Annotated[float, Field(gt=0, le=100)] = 3.0  # times the learning rate
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    schedule: Literal["constant", "cosine"] = "cosine"
    cycle_rounds: RoundCount | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    dropout: tuple[Dropout, Dropout] = (0.3, 0.3)
    augmentation: Literal["none", "paper", "scanner", "crop", "shift", "varied", "toned"] = "varied"
    validate: bool = True  # if not, the validation films are trained on
    folds: Annotated[int, Field(ge=2, le=10)] | None = None
    fold: Annotated[int, Field(ge=0)] = 0
    keep_optimizer: bool = True
    train: Literal["head", "lora", "all"] = "all"  # the last two: beyond the frozen stages
    frozen_stages: Annotated[int, Field(ge=0, le=100)] = 4
    freeze_statistics: bool = True
    within_site: bool = True  # learn only from contrasts between films of one site
    loss: PluginName | None = None  # a user's own, by the name of its entry point
    method: PluginName | None = None  # likewise
    options: Annotated[dict[PluginName, float], Field(max_length=32)] = field(default_factory=dict)  # of that method
    fedprox: Annotated[float, Field(ge=0)] = 0.0
    site_statistics: bool = False

    def __post_init__(self) -> None:
        if self.site_statistics and self.freeze_statistics:
            raise ValueError("site_statistics learns BatchNorm statistics; add recipe.freeze_statistics=false")
        if self.site_statistics and self.train == "head":
            raise ValueError("site_statistics changes the backbone, which recipe.train=head rules out; unset one")
        if self.options and not self.method:
            raise ValueError("options are those of recipe.method; give that too")
        if self.fold >= (self.folds or 1) or (self.folds and not self.validate):
            raise ValueError("fold counts from 0 to folds - 1, and folds needs recipe.validate=true")


@dataclass(frozen=True)
class Recipe(LocalTrainConfig):
    """Adds the settings that stay with the coordinator."""

    name: RecipeName = "default"
    learning_rate: Rate = 2e-4
    crop: Crop = 0.0
    lung_crop: bool = True
    normalise_by: Literal["imagenet", "films"] = "imagenet"
    training_set: Literal["raw", "augmented", "balanced"] = "raw"
    class_size: Annotated[int, Field(ge=1, le=100_000)] = 1000
    keep_by: Literal["balanced_accuracy", "auprc", "auroc"] = "auroc"
    stop_patience: RoundCount | None = None
    plateau_patience: Annotated[int, Field(ge=0)] | None = None
    class_weights: bool = False
    fedadam: Annotated[float, Field(ge=0, le=1)] = 0.0

    @property
    def local(self) -> LocalTrainConfig:
        return LocalTrainConfig(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(LocalTrainConfig)}
        )
