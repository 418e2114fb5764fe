"""Every setting, with its default and its limits."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from common.labels import DEFAULT_CLASSES, label_names, squash

MAX_PRIVATE_STEPS = 1000


class Checked:
    """Base of dataclasses that are read from outside: unknown fields and non-finite numbers are errors."""

    __pydantic_config__ = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True
    )


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    names = label_names(classes)
    if len(set(map(squash, names))) < len(names):
        raise ValueError("name each class once, and no class as the denial of another")
    return classes


ClassName = Annotated[str, Field(pattern=r"^\w[\w \-]{0,63}$")]
Classes = Annotated[tuple[ClassName, ...], Field(min_length=2, max_length=16), AfterValidator(_distinct)]
# Not `hf-hub:...` or `local-dir:...`, which would make timm fetch or read something.
Backbone = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,80}(\.[A-Za-z0-9_\-]{1,80})?$")]
Side = Annotated[int, Field(ge=32, le=1024)]
Crop = Annotated[float, Field(ge=0, le=0.3)]
Rate = Annotated[float, Field(gt=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Delta = Annotated[float, Field(ge=1e-12, le=1e-3)]
RoundCount = Annotated[int, Field(ge=1, le=10_000)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Hierarchy = Literal["flat", "hierarchical"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


@dataclass(frozen=True)
class Preprocessing(Checked):
    side: Side = 224
    crop: Crop = 0.0


@dataclass(frozen=True)
class ModelSpec(Checked):
    """All that is needed, beside the weights, to rebuild a model."""

    backbone: Backbone
    classes: Classes = DEFAULT_CLASSES
    hierarchy: Hierarchy = "flat"
    preprocessing: Preprocessing = Preprocessing()


@dataclass(frozen=True)
class Model(Checked):
    backbone: Backbone = "efficientnet_b0.ra_in1k"
    side: Side = 224
    weights: str = "imagenet"  # or "random", or a file


@dataclass(frozen=True)
class Recipe(Checked):
    name: Annotated[str, Field(pattern=r"^\w{1,32}$")] = "fedavg"
    epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 16
    learning_rate: Rate = 1e-4
    dropout: tuple[Dropout, Dropout] = (0.7, 0.5)
    augmentation: Literal["none", "paper", "scanner"] = "paper"
    crop: Crop = 0.0
    keep_optimizer: bool = False
    plateau_patience: Annotated[int, Field(ge=0)] | None = None
    frozen_stages: Annotated[int, Field(ge=0, le=100)] = 0
    freeze_statistics: bool = False
    fitted_head: bool = False
    class_weights: bool = False
    fedprox: Annotated[float, Field(ge=0)] = 0.0
    fedadam: Annotated[float, Field(ge=0, le=1)] = 0.0
    site_statistics: bool = False

    def __post_init__(self) -> None:
        if self.site_statistics and self.freeze_statistics:
            raise ValueError("site_statistics learns BatchNorm statistics; add recipe.freeze_statistics=false")


@dataclass(frozen=True)
class Privacy(Checked):
    mode: Literal["off", "dp"] = "off"
    epsilon: Annotated[float, Field(ge=0.1, le=100)] | None = None
    delta: Delta = 1e-5
    train: Literal["head", "last_blocks", "all"] = "head"
    steps: Annotated[int, Field(ge=1, le=100)] = 5  # a round
    sample_rate: Annotated[float, Field(ge=0.01, le=1)] = 0.25  # of patients, in steps that train the backbone

    def __post_init__(self) -> None:
        if (self.mode == "dp") != (self.epsilon is not None):
            raise ValueError("privacy.epsilon and privacy=dp go together; give both")

    @property
    def on(self) -> bool:
        return self.mode == "dp"


@dataclass(frozen=True)
class Settings(Checked):
    """What decides a run's result."""

    model: Model = field(default_factory=Model)
    recipe: Recipe = field(default_factory=Recipe)
    privacy: Privacy = field(default_factory=Privacy)
    classes: Classes = DEFAULT_CLASSES
    hierarchy: Hierarchy = "flat"
    aggregator: Literal["mean", "median"] = "mean"
    secure_aggregation: bool | Literal["auto"] = "auto"  # auto: in a deployment of three training sites or more
    rounds: RoundCount = 8
    seed: Seed = 0
    out: str | None = None

    def __post_init__(self) -> None:
        if self.hierarchy == "hierarchical" and len(self.classes) < 3:
            raise ValueError("hierarchy=hierarchical needs three classes or more; use hierarchy=flat")
        if self.aggregator == "median" and (self.secure_aggregation is True or self.privacy.on):
            raise ValueError(
                "aggregator=median needs each site's own update, so it excludes secure sums and privacy=dp"
            )
        if self.privacy.on and self.rounds * self.privacy.steps > MAX_PRIVATE_STEPS:
            raise ValueError(f"rounds times privacy.steps is over {MAX_PRIVATE_STEPS}; lower one of them")
        if self.privacy.on and (self.recipe.site_statistics or self.recipe.fedprox or self.recipe.fedadam):
            raise ValueError("privacy=dp has its own training; leave recipe.site_statistics, fedprox and fedadam unset")
        if self.aggregator == "median" and (self.recipe.fitted_head or self.recipe.class_weights):
            raise ValueError(
                "aggregator=median distrusts the sums that recipe.fitted_head and recipe.class_weights "
                "are built from; leave both unset"
            )

    @property
    def spec(self) -> ModelSpec:
        preprocessing = Preprocessing(self.model.side, self.recipe.crop)
        return ModelSpec(self.model.backbone, self.classes, self.hierarchy, preprocessing)


@dataclass(frozen=True)
class Deployment(Settings):
    deadline: Annotated[float, Field(gt=0)] = 3600.0
    quorum: Annotated[int, Field(ge=1)] | None = None  # a majority unless set


@dataclass(frozen=True)
class Simulation(Settings):
    data: str | None = None
    external: str | None = None
    state: str | None = None
    leave_out_bad_rows: bool = False
    backend: Literal["local", "ray"] = "local"
    device: Device = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None


@dataclass(frozen=True)
class Comparison(Simulation):
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=100)] | None = None
    leave_one_out: bool = True


# These say where and how patiently a run works, so they may change when it resumes.
OPERATIONAL = frozenset(
    {"out", "state", "deadline", "quorum", "backend", "device", "threads", "seeds", "leave_one_out"}
)
