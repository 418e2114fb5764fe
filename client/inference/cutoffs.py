"""A hospital's own cut-offs: thresholds that promise a rate on its new patients."""

import dataclasses
import datetime
import logging
import secrets
from dataclasses import dataclass

import numpy as np

from cxrfed.client.inference.targets import Target, with_threshold
from cxrfed.client.labels.inventory import Film
from cxrfed.client.site.held_out_patients import films_to_adapt, unfit_for
from cxrfed.client.site.site import Site
from cxrfed.common.errors import InputError
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.metrics.thresholds import lowest_blocks, patients_needed, rank_for, threshold_beside
from cxrfed.common.records.metadata import Cutoff, ModelRecord, Rate, fitting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RatePromise:
    """At least this sensitivity or specificity, or at most this flag rate."""

    kind: Rate
    rate: float
    confidence: float

    def __post_init__(self) -> None:
        for option, value in ((self.option, self.rate), ("--confidence", self.confidence)):
            if not 0 < value < 1:
                raise InputError(f"{option} {value:g}: must be above 0 and below 1. For 90%, write 0.9.")

    @property
    def option(self) -> str:
        return f"--{self.kind.replace(' ', '-')}"

    @property
    def _share(self) -> float:
        """Of the patients, who must be on the right side of the cut."""
        return 1 - self.rate if self.kind == "flag rate" else self.rate

    def patients(self, target: Target, labels: np.ndarray) -> np.ndarray:
        """[film]: those that it is about."""
        positive, negative = target.sides(labels)
        return {"sensitivity": positive, "specificity": negative}.get(self.kind, np.ones(len(labels), bool))

    def rank(self, site: Site, target: Target, patients: int, answers: int = 1) -> int:
        """Raises InputError if the patients are too few to cut that many answers."""
        if (rank := rank_for(patients, self._share, self.confidence)) >= answers:
            return rank
        whom = {"sensitivity": " labelled {}", "specificity": " known not to be {}"}.get(self.kind, "")
        if target.name in target.task.findings:
            whom = whom.replace("not to be", "not to have")
        raise InputError(
            f"{site.folder}: {self.option} {self.rate:g} at a confidence of {self.confidence:g} needs "
            f"{patients_needed(self._share, self.confidence, answers):,} patients{whom.format(target.name)}, and "
            f"{patients:,} can be used. Add patients that the model has not seen, or ask for a less strict rate."
        )

    def thresholds(self, site: Site, target: Target, odds: np.ndarray) -> list[float]:
        """One for each column of the log-odds, [patient, answer]."""
        rank, called = self.rank(site, target, *odds.shape), self.kind == "sensitivity"
        sign = 1 if called else -1
        cuts = [threshold_beside(sign * block[-1], called=called) for block in lowest_blocks(sign * odds, rank)]
        if None in cuts or np.ptp(odds, axis=0).min() == 0 < len(odds) - 1:
            raise InputError(
                f"{site.folder}: the model gives too many of these films the same probability of {target.name} for a "
                f"cut-off to divide them. Ask for another {self.option}, or try `flwr-client adapt`."
            )
        return [cut for cut in cuts if cut]

    def cutoff(self, site: Site, target: Target, answers: list[int], films: ScoredFilms) -> Cutoff:
        """The record of it, from the films as they are called once it is set."""
        rates = target.rates(films)
        cost = rates["specificity" if self.kind == "sensitivity" else "sensitivity"]
        return Cutoff(
            id=f"cutoff-{secrets.token_hex(8)}",
            finding=target.name,
            answers=tuple(target.task.answers[answer] for answer in answers),
            kind=self.kind,
            rate=self.rate,
            confidence=self.confidence,
            patients=rates.get(self.kind, rates["flagged"])["patients"],
            site=fitting(site.folder.resolve().name.encode(errors="replace").decode()),
            date=datetime.date.today().isoformat(),
            cost=cost and Estimate(cost["value"], cost["low"], cost["high"]),
        )


def with_cut(record: ModelRecord, target: Target, threshold: float) -> ModelRecord:
    """Earlier cut-offs go if it replaces them, or if it could turn away films whose sensitivity they promise."""
    task, own = record.task, set(record.task.questions[target.question].answers)
    is_stricter = threshold > record.thresholds.get(target.name, 0)
    later = {name for name, side in zip(task.answers, task.sides) if not (side & ~target.classes).any()}
    lost = [
        each
        for each in record.cutoffs
        if own & set(each.answers) or (is_stricter and each.kind == "sensitivity" and each.finding in later)
    ]
    # A threshold of an earlier question stays, since this one was chosen with it in force.
    gone = {name for each in lost for name in each.answers} & later
    for each in lost:
        log.info(f"The cut-off for {each.finding} of {each.date}, for a {each.kind} of {each.rate:g}, is withdrawn.")
    return dataclasses.replace(
        record,
        thresholds=with_threshold({k: v for k, v in record.thresholds.items() if k not in gone}, target, threshold),
        cutoffs=tuple(each for each in record.cutoffs if each not in lost),
    )


def trained_patients(site: Site, record: ModelRecord) -> set[bytes]:
    """Those that the state folder knows to have shaped the model's weights."""
    return set(unfit_for(site, [*(each.run for each in record.earlier), record.run])[0]["test"])


def films_to_fit(site: Site, record: ModelRecord, *, include_trained: bool, include_test: bool) -> list[Film]:
    """For `calibrate` and `adapt`. A test patient whom they use is lost to `evaluate`, so that must be asked for."""
    films = films_to_adapt(site, record, include_trained=include_trained)
    if include_test:
        chosen, seen = set(map(id, films)), set() if include_trained else trained_patients(site, record)
        return [
            film for film in site.films() if id(film) in chosen or (film.split == "test" and film.person not in seen)
        ]
    if all(film.split == "test" for film in films):
        raise InputError(
            f"{site.folder}: only its test patients are new to the model, and they are kept for `evaluate`. Add other "
            "patients. Or give --include-test, and test the new model on other films."
        )
    return films


def cutoff_patients(site: Site, record: ModelRecord) -> set[bytes]:
    """Those whose labels chose the model's cut-offs."""
    return set(unfit_for(site, [each.id for each in record.cutoffs])[0]["test"])
