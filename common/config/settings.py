"""Every setting of a run, with its default and its limits. Those of the recipe are in `training`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, cast

from pydantic import Field

from cxrfed.common.config.training import LocalTrainConfig, Recipe
from cxrfed.common.fields import (
    HF,
    BackboneName,
    Checked,
    Crop,
    DataSetName,
    Delta,
    Device,
    EncoderConfig,
    HeadKind,
    Hierarchy,
    LoraRank,
    PluginName,
    Purpose,
    RecipeName,
    RoundCount,
    Seed,
    Side,
    Start,
    Threshold,
    Title,
)
from cxrfed.common.task.catalogue import default_task
from cxrfed.common.task.task import Task

MAX_PRIVATE_STEPS = 1000
LUNG_FINDER = 1  # the version that new models use
PACKAGED_BACKBONE = "efficientnet_b0.ra_in1k"
NAMED_WEIGHTS = ("cxr", "imagenet", "random")
_NOT_UNDER_DP = ("site_statistics", "fedprox", "method", "fedadam", "folds", "stop_patience")


@dataclass(frozen=True)
class Preprocessing(Checked):
    side: Side = 224
    crop: Crop = 0.0
    margin: Annotated[int, Field(ge=0, le=64)] = 0  # pixels on each edge that the network sees only in training
    lungs: Annotated[int, Field(ge=0, le=LUNG_FINDER)] = 0  # the lung finder whose box is cut out; 0: the whole film

    def __post_init__(self) -> None:
        if self.window < 32:
            raise ValueError("the margin leaves fewer than 32 pixels")

    @property
    def window(self) -> int:
        return self.side - 2 * self.margin


def _is_factorised(task: Task, hierarchy: Hierarchy, recipe: LocalTrainConfig) -> bool:
    return recipe.within_site and hierarchy == "flat" and task.has_follow_ups


@dataclass(frozen=True)
class ModelSpec(Checked):
    """All that is needed, beside the weights, to rebuild a model."""

    backbone: BackboneName
    task: Task = field(default_factory=default_task)
    hierarchy: Hierarchy = "flat"
    preprocessing: Preprocessing = Preprocessing()
    head: HeadKind = "x"
    factorised: bool = False  # a flat model's outputs answer each question apart, and not the classes at once
    config: EncoderConfig = ""  # of a Hugging Face encoder
    lora: LoraRank = 0  # of the backbone's adapters; 0: it has none

    def __post_init__(self) -> None:
        if self.factorised and (self.hierarchy != "flat" or not self.task.has_follow_ups):
            raise ValueError("only a flat model with a question that follows another is factorised")

    def suits(self, recipe: LocalTrainConfig) -> bool:
        return self.factorised == _is_factorised(self.task, self.hierarchy, recipe)


@dataclass(frozen=True)
class Model(Checked):
    backbone: BackboneName = PACKAGED_BACKBONE
    side: Side = 224
    weights: str = "imagenet"  # one of NAMED_WEIGHTS, or a file
    head: HeadKind = "x"
    config: EncoderConfig = ""  # filled in from a Hugging Face encoder's own files
    lora: LoraRank = 0

    def __post_init__(self) -> None:
        if self.weights == "cxr" and self.backbone != PACKAGED_BACKBONE:
            raise ValueError("model.weights=cxr is for model=b0 alone; leave one of them out")
        if self.config and not self.backbone.startswith(HF):
            raise ValueError(f"model.config is for model={HF}NAME alone, and is read from its files; leave it out")

    @property
    def start(self) -> Start:
        """A file's path is the coordinator's own business."""
        if self.config and self.weights != "random":
            return "published"
        return cast(Start, self.weights if self.weights in NAMED_WEIGHTS else "file")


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
class Trainable:
    """Which of a backbone's weights a run may change."""

    train: str  # `recipe.train` or, if `private`, `privacy.train`
    frozen_stages: int = 0
    statistics: bool = False  # BatchNorm's
    private: bool = False

    @classmethod
    def of(cls, recipe: LocalTrainConfig, privacy: Privacy | None = None) -> "Trainable":
        if privacy and privacy.on:
            return cls(privacy.train, private=True)
        return cls(recipe.train, recipe.frozen_stages, not recipe.freeze_statistics and recipe.train != "head")


@dataclass(frozen=True)
class StrategyConfig(Checked):
    """How the coordinator aggregates. It never travels."""

    kind: PluginName = "fedavg"  # a key of `server.strategies.table`
    name: PluginName | None = None  # of Flower's class, for `flower`
    options: dict[str, int | float | bool | str] = field(default_factory=dict)  # for Flower's class, or a user's own

    def __post_init__(self) -> None:
        if self.name and self.kind != "flower":
            raise ValueError("strategy.name goes with strategy=flower; give both")
        if self.options and self.kind in ("fedavg", "fedadam", "median"):
            raise ValueError(f"strategy={self.kind} has no options; leave them unset")


@dataclass(frozen=True)
class Settings(Checked):
    """What decides a run's result."""

    model: Model = field(default_factory=Model)
    recipe: Recipe = field(default_factory=Recipe)
    privacy: Privacy = field(default_factory=Privacy)
    strategy: StrategyConfig = field(default_factory=StrategyConfig)
    task: Task = field(default_factory=default_task)
    hierarchy: Hierarchy = "flat"
    secure_aggregation: bool | Literal["auto"] = "auto"  # auto: from two training sites up; true: three
    wire_bits: Literal[8, 16, 32] = 8
    smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the earlier rounds' share in the model that is judged
    calibrate: bool = True
    threshold: Threshold = "f1"
    rounds: RoundCount = 16
    seed: Seed = 0
    init: str | None = None  # a model folder to go on from
    sites: Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # every member unless set
    dataset: DataSetName | None = None  # as each site defines it; all its films unless set
    study: Title = ""
    purpose: Purpose = ""
    out: str | None = None

    def __post_init__(self) -> None:
        if self.hierarchy == "hierarchical" and (len(self.task.topics) > 1 or not self.task.has_follow_ups):
            raise ValueError("hierarchy=hierarchical needs a healthy class and two others or more; use hierarchy=flat")
        if len(self.task.topics) > 1 and self.recipe.training_set != "raw":
            raise ValueError("recipe.training_set resamples films by their one class; with findings leave it raw")
        if self.privacy.on and self.strategy.kind != "fedavg":
            raise ValueError("privacy=dp has its own training; leave strategy unset")
        if self.privacy.on and self.rounds * self.privacy.steps > MAX_PRIVATE_STEPS:
            raise ValueError(f"rounds times privacy.steps is over {MAX_PRIVATE_STEPS}; lower one of them")
        if self.privacy.on and (unusable := [name for name in _NOT_UNDER_DP if getattr(self.recipe, name)]):
            raise ValueError(f"privacy=dp has its own training; leave recipe.{unusable[0]} unset")
        if self.recipe.train == "lora" and not self.model.lora:
            raise ValueError("recipe.train=lora needs adapters; give model.lora a rank such as 8")
        if self.privacy.on and self.wire_bits == 16:
            raise ValueError("privacy=dp sends gradients, not weight changes; leave wire_bits unset")
        if isinstance(self.threshold, float) and (self.privacy.on or not self.recipe.validate):
            raise ValueError("threshold needs validation results, which privacy=dp and recipe.validate=false rule out")
        if self.strategy.kind == "median" and self.recipe.class_weights:
            raise ValueError("strategy=median distrusts the counts that recipe.class_weights is built from; unset it")

    @property
    def spec(self) -> ModelSpec:
        # 224 of 256, and in proportion at other sides.
        margin = min(round(self.model.side / 14), (1024 - self.model.side) // 2) * (self.recipe.augmentation == "crop")
        lungs = LUNG_FINDER if self.recipe.lung_crop else 0
        preprocessing = Preprocessing(self.model.side + 2 * margin, self.recipe.crop, margin, lungs)
        # A private run trains one linear layer. Over pooled classes, that cannot be split into a hierarchy's.
        head = "linear" if self.privacy.on else self.model.head
        hierarchy = "flat" if self.privacy.on and not self.recipe.within_site else self.hierarchy
        factorised = _is_factorised(self.task, hierarchy, self.recipe)
        model = self.model
        return ModelSpec(
            model.backbone, self.task, hierarchy, preprocessing, head, factorised, model.config, model.lora
        )

    @property
    def trainable(self) -> Trainable:
        return Trainable.of(self.recipe, self.privacy)


@dataclass(frozen=True)
class Deployment(Settings):
    deadline: Annotated[float, Field(gt=0)] = 3600.0
    quorum: Annotated[int, Field(ge=1)] | None = None  # a majority unless set


@dataclass(frozen=True)
class Partition(Checked):
    """Other sites than the folders in `data`: all its patients in one, or dealt out anew."""

    by: Literal["folder", "pooled", "even", "dirichlet", "column"] = "folder"
    sites: Annotated[int, Field(ge=1, le=1000)] = 4
    alpha: Annotated[float, Field(ge=0.001, le=1e6)] = 0.5
    column: str | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        if (self.by == "column") != bool(self.column):
            raise ValueError("partition=column and partition.column=NAME go together; give both")
        if self.by in ("folder", "pooled", "column") and (self.sites, self.alpha) != (4, 0.5):
            raise ValueError("partition.sites and partition.alpha need partition=even or partition=dirichlet")


@dataclass(frozen=True)
class Simulation(Settings):
    data: str | None = None
    external: str | None = None
    partition: Partition = field(default_factory=Partition)
    state: str | None = None
    leave_out_bad_rows: bool = False
    backend: Literal["local", "ray"] = "local"
    ray_address: Annotated[str, Field(pattern=r"^(auto|[\w.\-\[\]:]+:\d+)$")] | None = None  # of a running cluster
    device: Device = "auto"
    site_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the chance that a site misses a round
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray_address and not (self.backend == "ray" and self.data):
            raise ValueError("ray_address needs backend=ray, and data=DIR at a path that every node can read")


@dataclass(frozen=True)
class Sweep(Simulation):
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=100)] | None = None

    @property
    def every_seed(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.seeds or [self.seed]))


@dataclass(frozen=True)
class Comparison(Sweep):
    leave_one_out: bool = True
    # These two are tested against each other, in place of the sites alone and together.
    recipes: Annotated[tuple[RecipeName, ...], Field(min_length=2, max_length=2)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recipes and len(set(self.recipes)) < 2:
            raise ValueError("recipes names one recipe twice; give two, as in recipes=[default,fedavg]")


@dataclass(frozen=True)
class Tuning(Sweep):
    trials: Annotated[int, Field(ge=1, le=1000)] = 50
    folds: Annotated[int, Field(ge=2, le=10)] = 5
    trial_rounds: RoundCount | None = None  # `rounds` unless set
    candidates: Annotated[int, Field(ge=1, le=100)] = 5


@dataclass(frozen=True)
class Reproduction(Tuning):
    paper: Literal["efficientnet-x", "imbalance"] | None = None
    table: str | None = None
    rows: tuple[str, ...] | None = None


# These say where and how patiently a run works, or how many runs there are, so they may change when it resumes.
OPERATIONAL = frozenset(
    {
        "out",
        "state",
        "deadline",
        "quorum",
        "backend",
        "ray_address",
        "device",
        "threads",
        "seeds",
        "leave_one_out",
        "rows",
    }
)
