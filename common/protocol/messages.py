"""Every message between the coordinator and a hospital.

All that leaves a hospital is one of the types under "Replies". They hold numbers, and codes from a fixed list;
the only text is what the hospital wrote under `datasets:` in its site.yaml.
What travels to a hospital with the final model is in `common.records.metadata`.
"""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cxrfed.common.config.settings import ModelSpec, Privacy, Trainable
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.fields import MAX_DATASETS, Checked, DataSetName, Purpose, Rate, RoundCount, Seed, Title
from cxrfed.common.metrics.bins import BINS
from cxrfed.common.metrics.noisy import NoisyTally
from cxrfed.common.metrics.tally import Tally
from cxrfed.common.records.lineage import MAX_ANCESTORS, RunName, Text
from cxrfed.common.records.metadata import MAX_SLOPE, ModelMetadata, OperatingPoint
from cxrfed.common.records.population import Population
from cxrfed.common.task.task import MAX_LABELS, MAX_QUESTIONS

VERSION = 6
MAX_FILMS = 10_000_000
MAX_RESAMPLE_RATIO = 100
MAX_SITES = 256  # in one secure sum

Count = Annotated[int, Field(ge=0, le=MAX_FILMS)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Attempt = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
LabelWeights = tuple[Annotated[float, Field(ge=0)], ...]  # for the loss
ResampleRatio = Annotated[float, Field(ge=0, le=MAX_RESAMPLE_RATIO)]
LabelIndex = Annotated[int, Field(ge=0, lt=MAX_LABELS)]
Labels = Annotated[tuple[LabelIndex, ...], Field(max_length=MAX_LABELS)]
ByPart = Annotated[tuple[int, ...], Field(max_length=MAX_LABELS)]  # see `records.parts`
PartWeights = Annotated[
    tuple[Annotated[int, Field(ge=0, le=MAX_QUESTIONS * MAX_FILMS)], ...], Field(max_length=MAX_LABELS)
]
MinContributors = Annotated[int, Field(ge=1, le=MAX_SITES)]
Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Change(Checked):
    """From weights that a site holds to the next ones. See `held_weights`."""

    since: Digest
    steps: np.ndarray  # [block, position]: by how many each parameter moves, in 8 bits
    step: np.ndarray  # [block, 1]
    statistics: np.ndarray  # the new values of all that is no parameter


@dataclass(frozen=True)
class Weights(Checked):
    layout: Digest
    vector: np.ndarray
    # With wire_bits=16: the parameters, or in an Update their changes. `vector` then holds only the statistics.
    fp16: np.ndarray | None = None
    # In place of `vector`: the fingerprint of weights that the site already holds, or makes with `change`.
    held: Digest | None = None
    change: Change | None = None

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.vector.data)
        digest.update(b"" if self.fp16 is None else self.fp16.data)
        return digest.hexdigest()


# Requests: from the coordinator. Each carries the whole plan, so a restarted hospital can answer any of them.


@dataclass(frozen=True)
class Study(Checked):
    """What a hospital reads before it approves a job."""

    title: Title = ""
    purpose: Purpose = ""
    job: Literal["train", "evaluate", "count"] = "train"
    # Of the model that the job starts from or tests. Patients whom those runs saw stay out of its test.
    earlier_runs: Annotated[tuple[RunName, ...], Field(max_length=MAX_ANCESTORS + 1)] = ()
    trained_at: Annotated[tuple[Text, ...], Field(max_length=10_000)] = ()
    dataset: DataSetName | None = None


@dataclass(frozen=True)
class Plan(Checked):
    run: Annotated[str, Field(pattern=r"^\d{8}-\d{6}-[0-9a-f]{8}$")]
    model: ModelSpec
    recipe: LocalTrainConfig
    seed: Seed
    rounds: RoundCount = 1
    privacy: Privacy = field(default_factory=Privacy)
    secure: bool = False  # sums go through secure aggregation
    study: Study = field(default_factory=Study)
    # Of each part of a sum, unless a site's policy says otherwise. A simulation keeps to it without masking.
    min_contributors: MinContributors = 1
    # [stage]: the hash of the weights that the job never changes, which `Weights` leave out. Empty if there are none.
    frozen: Annotated[tuple[Digest, ...], Field(max_length=MAX_QUESTIONS)] = ()

    @property
    def trainable(self) -> Trainable:
        return Trainable.of(self.recipe, self.privacy)


@dataclass(frozen=True)
class Describe(Checked):
    plan: Plan


@dataclass(frozen=True)
class FrozenWeights(Checked):
    """Those that the plan names, for a site that has said that it lacks them."""

    plan: Plan
    vectors: Annotated[tuple[np.ndarray, ...], Field(max_length=MAX_QUESTIONS)]


@dataclass(frozen=True)
class CountPatients(Checked):
    """Of its plan's model only the task matters."""

    plan: Plan


@dataclass(frozen=True)
class Train(Checked):
    plan: Plan
    weights: Weights
    round: RoundCount
    learning_rate: Rate
    label_weights: LabelWeights = ()
    resample_ratios: tuple[ResampleRatio, ...] = ()  # [label]: films to train on for each held
    contributors: ByPart = ()  # how many sites have each part; a site leaves alone those with too few for it
    retry: Annotated[int, Field(ge=0)] = 0  # how often this round was given up; each retry has a seed of its own
    restart: Annotated[int, Field(ge=0)] = 0  # the rounds before an extension, which has a schedule of its own


@dataclass(frozen=True)
class PixelSumsRequest(Checked):
    plan: Plan


@dataclass(frozen=True)
class FeatureMeanRequest(Checked):
    """Under differential privacy: asks for the features' mean direction and length."""

    plan: Plan
    weights: Weights
    kind: Literal["orient"] = "orient"  # tells it from other work inside a StartSum


@dataclass(frozen=True)
class DPGradientRequest(Checked):
    """Under differential privacy: asks for one gradient."""

    plan: Plan
    weights: Weights
    step: Annotated[int, Field(ge=0)]
    probe: np.ndarray  # [class, feature]
    direction: np.ndarray  # [feature]
    label_weights: LabelWeights = ()
    contributors: ByPart = ()  # as in Train


@dataclass(frozen=True)
class Scoring(Checked):
    """What the four requests for a model's results have in common."""

    plan: Plan
    weights: Weights
    split: Split
    blank_lungs: bool = False
    decision: OperatingPoint = field(default_factory=OperatingPoint)


@dataclass(frozen=True)
class Evaluate(Scoring):
    """Asks for the site's own figures."""

    sensitivity: Rate | None = None  # and for a threshold that reaches this


@dataclass(frozen=True)
class Calibrate(Scoring):
    """Asks how well each of a fixed set of slopes fits each question or, given the slopes, for the offsets."""

    slopes: tuple[Annotated[float, Field(gt=0, le=MAX_SLOPE)], ...] = ()  # [question]


@dataclass(frozen=True)
class BinScores(Scoring):
    """Asks for score histograms, to be added over the sites."""

    for_threshold: bool = False  # of the positive classes only, their two sides weighing the same


@dataclass(frozen=True)
class RankScores(Scoring):
    """Asks where the site's films rank among all the sites' films."""

    pooled: np.ndarray = field(kw_only=True)  # the sum of the Histograms


Summed = Train | PixelSumsRequest | BinScores | RankScores | FeatureMeanRequest | DPGradientRequest


@dataclass(frozen=True)
class StartSum(Checked):
    """The first of a secure sum's four exchanges: do the work, keep the result, and send fresh keys."""

    plan: Plan
    attempt: Attempt
    work: Summed


@dataclass(frozen=True)
class KeyShare(Checked):
    plan: Plan
    attempt: Attempt
    members: tuple[str, ...]
    keys: np.ndarray  # [member, key, byte]
    part_weights: np.ndarray  # [member, part], as each sent them with its keys
    min_contributors: tuple[MinContributors, ...]  # [member], likewise


@dataclass(frozen=True)
class Mask(Checked):
    plan: Plan
    attempt: Attempt
    senders: tuple[int, ...]
    sealed: np.ndarray  # [sender, byte]: what each sealed for this member


@dataclass(frozen=True)
class Unmask(Checked):
    plan: Plan
    attempt: Attempt
    survivors: tuple[int, ...]


@dataclass(frozen=True)
class Finish(Checked):
    """Hands over the final model."""

    plan: Plan
    weights: Weights
    facts: ModelMetadata


# Replies: from a hospital.


@dataclass(frozen=True)
class Description(Checked):
    """Groups of fewer than `policy.min_patients` patients are in none of these counts."""

    films: tuple[tuple[Count, ...], ...]  # [train, val or test; label]
    patients: tuple[Count, ...]  # [train, val or test]
    left_out: Count  # bad rows, repeats and films without a label, rounded up to a multiple of that
    trains: bool
    weights: PartWeights = ()  # the site's in each average; 0 where it cannot contribute
    min_contributors: MinContributors = 1  # that it demands of a part with its own update in it
    withheld: Annotated[tuple[Labels, ...], Field(max_length=3)] = ((), (), ())  # by split: labels with such a group
    set_aside: Count = 0  # under differential privacy: of each label's patients
    knows_patients: bool = True  # only a simulated site may lack ids
    not_frontal: Count = 0  # labelled films that were left out by their look, rounded up likewise
    population: Population = field(default_factory=Population)


@dataclass(frozen=True)
class PatientCounts(Checked):
    patients: tuple[Count, ...]  # [label], without groups of too few patients
    withheld: Labels  # those with such a group
    min_patients: Count  # the site's floor
    datasets: Annotated[tuple[DataSetName, ...], Field(max_length=MAX_DATASETS)] = ()  # all that it offers


@dataclass(frozen=True)
class Update(Checked):
    weights: Weights
    part_weights: PartWeights  # 0 where it trained nothing
    loss: Annotated[float, Field(ge=0)]  # the mean over the round


@dataclass(frozen=True)
class PixelSums(Checked):
    """Over the training films: their number, and their summed brightness and squared brightness, rounded."""

    vector: np.ndarray


@dataclass(frozen=True)
class SubgroupScores(Checked):
    """For one sex, age band or view, in the labels where both it and the rest have enough patients."""

    attribute: LabelIndex  # both are places in `common.metrics.subgroups.SUBGROUPS`
    subgroup: LabelIndex
    tally: Tally  # only its counts and its leading AUROCs


@dataclass(frozen=True)
class Scores(Checked):
    tally: Tally
    withheld: Labels  # those with a group of too few patients, which the tally leaves out
    cuts: tuple[Annotated[int, Field(ge=0, le=BINS)] | None, ...] = ()  # [answer]: round edges for the sensitivity
    subgroups: Annotated[tuple[SubgroupScores, ...], Field(max_length=32)] = ()  # of the final test only


@dataclass(frozen=True)
class Fit(Checked):
    values: np.ndarray  # rounded: the loss, [question, fixed slope], or the offsets, [answer]


@dataclass(frozen=True)
class Histograms(Checked):
    """Counts in bins of at least `policy.min_patients` patients, each spread over the fixed bins that it covers."""

    counts: np.ndarray  # [class, its own films or its rivals, fixed bin]


@dataclass(frozen=True)
class Placements(Checked):
    sums: np.ndarray  # [class, 2]: the films' summed ranks, rounded, and their number


@dataclass(frozen=True)
class NoisyScores(Checked):
    """Under differential privacy, in place of Scores."""

    tally: NoisyTally
    epsilon: Annotated[float, Field(ge=0)] | None = None  # what the run has cost the site


@dataclass(frozen=True)
class NoisySum(Checked):
    """A sum over patients, each clipped, with noise added."""

    vector: np.ndarray


@dataclass(frozen=True)
class Keys(Checked):
    keys: np.ndarray  # two public keys, made for one sum
    part_weights: np.ndarray  # [part]: 0 where the site contributes nothing
    min_contributors: MinContributors  # as in Description


@dataclass(frozen=True)
class Sealed(Checked):
    shares: np.ndarray  # of the masks' seeds, each encrypted for one member


@dataclass(frozen=True)
class Masked(Checked):
    """A reply that adds up, under masks that cancel only in the sum."""

    wide: np.ndarray  # 64 bits a number, and a checksum
    narrow: np.ndarray  # [number, byte]: changes of parameters, in 24 bits each


@dataclass(frozen=True)
class Revealed(Checked):
    shares: np.ndarray  # for each sender, of one of its two seeds and never both


@dataclass(frozen=True)
class Done(Checked):
    pass


class Code(StrEnum):
    DATA = "data"
    LABELS = "labels"
    NO_DATASET = "no-dataset"
    POLICY_MODEL = "policy-model"
    NO_MODEL = "no-model"
    POLICY_SIDE = "policy-side"
    POLICY_EPOCHS = "policy-epochs"
    POLICY_EPSILON = "policy-epsilon"
    AWAITING_APPROVAL = "awaiting-approval"
    STUDY_REFUSED = "study-refused"
    WITHDRAWN = "withdrawn"
    RUN_SPENT = "run-spent"
    UNKNOWN_WEIGHTS = "unknown-weights"
    NEEDS_FROZEN = "needs-frozen"
    NEEDS_DP = "needs-dp"
    NEEDS_SECURE_SUM = "needs-secure-sum"
    UNMASKED_UPDATE = "unmasked-update"
    OVER_LIMIT = "over-limit"
    NO_PATIENT_IDS = "no-patient-ids"
    ALREADY_SUMMED = "already-summed"
    LOST_KEYS = "lost-keys"
    OUT_OF_RANGE = "out-of-range"
    NOT_TRAINING = "not-training"
    BAD_REQUEST = "bad-request"
    DISK_FULL = "disk-full"
    OUT_OF_MEMORY = "out-of-memory"
    DIVERGED = "diverged"
    INTERNAL = "internal"


MEANINGS = {
    Code.DATA: "its site.yaml, films or labels have problems; `flwr-client check` lists them at the hospital",
    Code.LABELS: "its labels hold words that this task does not know; the hospital's log lists them",
    Code.NO_DATASET: "it has no data set of that name; `flwr-server count` without `dataset=` lists those on offer",
    Code.POLICY_MODEL: "its policy does not allow this model; choose another, or ask the hospital to allow it",
    Code.NO_MODEL: "it cannot build this model; the hospital's log says what to install",
    Code.POLICY_SIDE: "its policy does not allow films this large; lower model.side",
    Code.POLICY_EPOCHS: "its policy does not allow this many epochs a round; lower recipe.epochs",
    Code.POLICY_EPSILON: "its policy does not allow this large an ε for one run; lower privacy.epsilon",
    Code.AWAITING_APPROVAL: "nobody there has approved this study yet; `flwr-client studies` shows it at the hospital",
    Code.STUDY_REFUSED: "it has refused this study",
    Code.WITHDRAWN: "it has withdrawn from this study",
    Code.RUN_SPENT: "it has already spent that step's share of the run's ε, since work was repeated",
    Code.UNKNOWN_WEIGHTS: "it no longer holds weights that it was sent before",
    Code.NEEDS_FROZEN: "it needs the model's frozen weights first",
    Code.NEEDS_DP: "its policy demands differential privacy; use privacy=dp",
    Code.NEEDS_SECURE_SUM: "its policy demands secure aggregation; set secure_aggregation=true",
    Code.UNMASKED_UPDATE: (
        "without secure aggregation you would see its own update; train it with another site under secure aggregation, "
        "or ask it to add `allow_unmasked_updates: true` under `policy:` in its site.yaml"
    ),
    Code.OVER_LIMIT: "this run would take it past its lifetime privacy limit; lower privacy.epsilon",
    Code.NO_PATIENT_IDS: (
        "some of its films have no patient id, so its patients cannot be protected; it needs a patient_id column, or "
        "`one_film_per_patient: true` in its site.yaml"
    ),
    Code.ALREADY_SUMMED: "it has already helped unmask this sum with other members or values",
    Code.LOST_KEYS: "it restarted in the middle of a secure sum",
    Code.OUT_OF_RANGE: "its values are too large to be added exactly; lower recipe.learning_rate",
    Code.NOT_TRAINING: "it joined only to be tested on, or has too few patients to train",
    Code.BAD_REQUEST: "it could not understand the request; compare the versions of cxrfed, timm and transformers",
    Code.DISK_FULL: "its disk is full; the hospital needs to free some space",
    Code.OUT_OF_MEMORY: "it ran out of memory; lower recipe.batch_size or model.side",
    Code.DIVERGED: "the model gave values that are not finite; lower recipe.learning_rate",
    Code.INTERNAL: "it met an unexpected error; the details are in the hospital's log",
}


@dataclass(frozen=True)
class Refusal(Checked):
    code: Code


Request = (
    CountPatients
    | Describe
    | FrozenWeights
    | Summed
    | StartSum
    | KeyShare
    | Mask
    | Unmask
    | Evaluate
    | Calibrate
    | Finish
)
Reply = (
    Description
    | PatientCounts
    | Update
    | PixelSums
    | Scores
    | Fit
    | Histograms
    | Placements
    | NoisyScores
    | NoisySum
    | Keys
    | Sealed
    | Masked
    | Revealed
    | Done
    | Refusal
)
