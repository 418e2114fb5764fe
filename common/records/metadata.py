"""What is known of a trained model beside its weights."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from math import comb
from typing import Annotated, Any, Literal

from pydantic import Field

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.fields import Checked, ClassName, Start, Threshold
from cxrfed.common.intervals import Estimate
from cxrfed.common.records.lineage import MAX_ANCESTORS, Ancestor
from cxrfed.common.records.population import Population
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import MAX_LABELS, Task

OUTLINE_SIDE = 8
MAX_SLOPE = 1024.0
MAX_OFFSET = 1e6

_MAX_TEXT = 500

Text = Annotated[str, Field(max_length=_MAX_TEXT)]
Slope = Annotated[float, Field(gt=0, le=100)]
Offset = Annotated[float, Field(ge=-100, le=100)]
Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Literal["sensitivity", "specificity", "flag rate"]


def fitting(text: str) -> str:
    """Cut to the length of a `Text`."""
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


class Verdict(StrEnum):
    """What is known of whether the model tells two answers apart."""

    SUPPORTED = "supported"  # on validation films, within sites
    UNCONFIRMED = "unconfirmed"  # it does well there, but on too few patients to rule out luck
    UNCHECKED = "unchecked"  # no validation films judged it
    UNSUPPORTED = "unsupported"
    NOT_LEARNT = "not learnt"  # no site held enough patients of both
    WITHHELD = "withheld"  # some did, but too few for a sum to hide their updates

    @property
    def unsupported(self) -> bool:
        """The model's calls then leave the two open. Its scores keep whatever ranking they have."""
        return self in (Verdict.UNSUPPORTED, Verdict.NOT_LEARNT, Verdict.WITHHELD)


@dataclass(frozen=True)
class Judgement(Checked):
    verdict: Verdict
    auroc: Estimate | None = None  # within sites, on the validation films behind the verdict


@dataclass(frozen=True)
class Scaling(Checked):
    """One question's logits become `slope * logits + offsets`. The offsets include the log base rates."""

    slope: Annotated[float, Field(ge=0, le=MAX_SLOPE)]
    offsets: Annotated[tuple[Annotated[float, Field(ge=-MAX_OFFSET, le=MAX_OFFSET)], ...], Field(max_length=16)]
    verdict: Verdict  # this and `auroc`: of its best pair of answers
    auroc: Estimate | None = None
    fitted: bool = False  # to validation films, so that the probabilities are calibrated
    pairs: Annotated[tuple[Judgement, ...], Field(max_length=120)] = ()  # if it has more than one


@dataclass(frozen=True)
class OperatingPoint(Checked):
    """How a network's outputs become probabilities and a prediction."""

    # By answer. One that follows another is chosen only if that is.
    thresholds: Annotated[dict[ClassName, Share], Field(max_length=MAX_LABELS)] = field(default_factory=dict)
    calibration: tuple[tuple[Slope, Offset], ...] = ()  # in models of format 1: [class], applied to its log-odds
    scalings: tuple[Scaling, ...] = ()  # [question]
    base_rates: tuple[Share, ...] = ()  # [class]: the shares that probabilities assume

    def fits(self, task: Task) -> bool:
        answers = [len(question.answers) for question in task.questions]
        return (
            self.thresholds.keys() <= set(task.answers)
            and {len(self.calibration), len(self.base_rates)} <= {0, len(task.classes)}
            and [len(scaling.offsets) for scaling in self.scalings] in ([], answers)
            and all(len(scaling.pairs) in (0, comb(count, 2)) for scaling, count in zip(self.scalings, answers))
        )

    @property
    def judgements(self) -> list[Judgement]:
        """[pair]; empty for a model that was never judged."""
        return [
            judgement
            for each in self.scalings
            for judgement in each.pairs or [Judgement(each.verdict, each.auroc)] * comb(len(each.offsets), 2)
        ]

    def calls(self, task: Task) -> Calls:
        return Calls(task, frozenset(index for index, each in enumerate(self.judgements) if each.verdict.unsupported))

    @property
    def calibrated(self) -> bool:
        return bool(self.calibration) or any(scaling.fitted for scaling in self.scalings)


@dataclass(frozen=True)
class Guarantee(Checked):
    delta: float
    epsilon: dict[Text, float | None]  # by site, from its own ledger; None if it did not say


@dataclass(frozen=True)
class Tested(Checked):
    name: Text
    films: int
    figures: dict[Text, Estimate | None]
    left_out: tuple[Text, ...] = ()  # classes that none of these films is of


@dataclass(frozen=True)
class Contribution(Checked):
    """One site's part in a run."""

    rounds: Text  # that its updates went into, as spans; empty if none
    missed: Text  # likewise
    in_kept_model: bool
    left: Text  # how and when it was revoked or withdrew; empty if it stayed


@dataclass(frozen=True)
class Brief(Checked):
    """The verdict that a report, the card and the terminal open with."""

    answers: str
    warnings: tuple[str, ...]
    rates: tuple[tuple[str, str, str], ...]  # what is looked for; of 100 with it, found; of 100 without it, cleared
    rates_of: str
    elsewhere: tuple[str, ...]  # where it does worst, and whether it was tested outside


@dataclass(frozen=True)
class Provenance(Checked):
    """The run that made a model, as far as its card tells it."""

    recipe: Text
    rounds: int
    kept_round: int
    seed: int
    pretrained: bool
    secure: bool
    threshold_rule: Threshold
    training_films: dict[Text, dict[Text, int]]  # by site and label
    results: tuple[Tested, ...]  # all training sites together, then each
    external: tuple[Tested, ...]
    calibration_error: float | None
    audit: dict[Text, float | None]
    findings: tuple[Text, ...]
    # Models of format 1 lack the rest.
    version: Text = ""  # of cxrfed
    within_sites: dict[Text, Estimate | None] = field(default_factory=dict)  # test AUROC, by title
    contributions: dict[Text, Contribution] = field(default_factory=dict)
    notes: tuple[Text, ...] = ()  # on what the results leave out
    exposures: tuple[Text, ...] = ()  # on who could work out whose update
    verdict: Brief | None = None
    pooled_sources: bool = False  # its sites were made by pooling or dealing out films
    start: Start | None = None  # before format 4, only whether they were `pretrained` was noted
    populations: dict[Text, Population] = field(default_factory=dict)  # by site, of those that trained it


@dataclass(frozen=True)
class Adaptation(Checked):
    films: int
    patients: int
    before: float
    after: float
    gain: Estimate  # in cross-validated balanced accuracy
    threshold_rule: Threshold = "f1"


@dataclass(frozen=True)
class Cutoff(Checked):
    """How a hospital set thresholds of its own."""

    id: Text  # under which its state folder remembers the patients
    finding: ClassName  # the answer that the rate is about
    answers: tuple[ClassName, ...]  # whose thresholds were set
    kind: Rate
    rate: Share
    confidence: Share
    patients: int
    site: Text
    date: Text
    cost: Estimate | None  # the specificity if a sensitivity was promised, and else the sensitivity
    confirmed: bool = False  # that hospital's films, and not the federation's, showed that the model can tell it


@dataclass(frozen=True)
class ModelMetadata(OperatingPoint):
    run: Annotated[str, Field(pattern=r"^[\w-]{0,100}$")] = ""
    synthetic: bool = False
    # Only models of format 1 have these two: the training films' mean, coarse and of length 1, and a limit.
    outline: Annotated[tuple[float, ...], Field(min_length=OUTLINE_SIDE**2, max_length=OUTLINE_SIDE**2)] | None = None
    distance_limit: float | None = None  # on the features, beyond which a picture is unfamiliar
    privacy: Guarantee | None = None  # over this run and the `earlier` ones
    provenance: Provenance | None = None
    adaptation: Adaptation | None = None
    cutoffs: Annotated[tuple[Cutoff, ...], Field(max_length=MAX_LABELS)] = ()
    # For a model that was continued from another: the runs before, oldest first, and what its own run alone spent.
    earlier: Annotated[tuple[Ancestor, ...], Field(max_length=MAX_ANCESTORS)] = ()
    run_privacy: Guarantee | None = None

    @property
    def set_locally(self) -> set[str]:
        """The answers whose thresholds are those of `cutoffs`."""
        return {name for each in self.cutoffs for name in each.answers}

    def serves_a_rate(self, answer: str) -> bool:
        """Whether its threshold was set for a stated rate, and not for the best F1."""
        setter = self.adaptation or self.provenance
        return answer in self.set_locally or (setter is not None and not isinstance(setter.threshold_rule, str))

    @property
    def decision(self) -> OperatingPoint:
        return OperatingPoint(self.thresholds, self.calibration, self.scalings, self.base_rates)


def fields_of(value: object, kind: type) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(kind)}


@dataclass(frozen=True)
class ModelRecord(ModelMetadata, ModelSpec):
    """model.json."""

    sha256: str = ""

    def __post_init__(self) -> None:
        if not self.fits(self.task):
            raise ValueError("thresholds and calibration do not go with the classes")

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(**fields_of(self, ModelSpec))

    @property
    def facts(self) -> ModelMetadata:
        return ModelMetadata(**fields_of(self, ModelMetadata))
