"""`flwr-client evaluate`: how a model does on one hospital's films."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.cutoffs import cutoff_patients
from cxrfed.client.inference.scanners import scanner_names
from cxrfed.client.labels.inventory import Film
from cxrfed.client.scoring.scores import judge_all, scored_films
from cxrfed.client.site.held_out_patients import films_to_score
from cxrfed.client.site.site import Site, open_site
from cxrfed.common.errors import InputError
from cxrfed.common.figures import describe_limits
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.subgroups import AGE_LIMITS, SUBGROUPS
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.storage import to_plain

log = logging.getLogger(__name__)

_AGE_BANDS = SUBGROUPS["age"]
_PREVALENCES = (0.01, 0.05, 0.2)


def _groups(films: list[Film]) -> dict[str, list[str]]:
    """By attribute: each film's group."""
    scanners = scanner_names(sorted({film.entry.header.scanner for film in films}, key=lambda name: (len(name), name)))
    return {
        "view": [film.view for film in films],
        "sex": [film.sex for film in films],
        "age": ["" if film.age is None else _AGE_BANDS[bisect_right(AGE_LIMITS, film.age)] for film in films],
        "scanner": [scanners[film.entry.header.scanner] for film in films],
    }


def ppv_at(prevalence: float, sensitivity: Estimate, specificity: Estimate) -> Estimate | None:
    """By Bayes' rule. The interval joins the two intervals' ends, so it errs on the wide side."""

    def ppv(found: float, cleared: float) -> float:
        return found * prevalence / max(found * prevalence + (1 - cleared) * (1 - prevalence), 1e-300)

    if sensitivity.value == 0 and specificity.value == 1:
        return None
    return Estimate(*(ppv(getattr(sensitivity, end), getattr(specificity, end)) for end in ("value", "low", "high")))


def _not_frontal(site: Site) -> dict[str, int]:
    return dict(Counter(label for label, _ in site.inventory.doubted.values()).most_common())


def describe_left_out(site: Site) -> Iterator[str]:
    """Of the whole site, since such a film has no split."""
    if doubted := _not_frontal(site):
        labels = ", ".join(f"{count:,} {label.replace('|', ' and ')}" for label, count in doubted.items())
        why = "since they do not look like upright frontal chest films"
        yield f"{sum(doubted.values()):,} labelled films were left out, {why}: {labels}."
    if site.left_out:
        yield f"{site.left_out:,} files were left out for other problems."
    if site.opted_out.files:
        yield f"{len(site.opted_out.files):,} files of patients who opted out were left out."


@dataclass(frozen=True)
class Evaluation:
    model: SavedModel
    site: Site
    split: str
    films: list[Film]
    film_set: FilmSet
    scores: np.ndarray
    warnings: list[str]

    @property
    def record(self) -> ModelRecord:
        return self.model.record

    @property
    def scored(self) -> ScoredFilms:
        return scored_films(self.model, self.film_set, self.scores)

    def metrics(self, which: np.ndarray | slice = slice(None)) -> Metrics:
        return Metrics(self.scored[which].tally(), self.model.calls)

    def _by(self, groups: np.ndarray) -> dict[str, Any]:
        names = sorted(set(groups.tolist()), key=lambda name: (not name, name != _AGE_BANDS[0], name))
        return {name or "unknown": self.metrics(groups == name).summary() for name in names} if any(names) else {}

    def _ppv_by_prevalence(self, index: int, stated: float | None) -> list[dict[str, Any]]:
        metrics, calls = self.metrics(), self.model.calls
        sensitivity, specificity = metrics.sensitivity(index), metrics.specificity(index)
        if not sensitivity or not specificity:
            return []
        positives, negatives = calls.task.within(calls.task.against_the_rest(calls.covers[index])) @ metrics.films
        rows = [("stated", stated)] if stated else []
        rows += [("these films", positives / (positives + negatives)), *(("", share) for share in _PREVALENCES)]
        estimates = [
            metrics.ppv(index) if name == "these films" else ppv_at(share, sensitivity, specificity)
            for name, share in rows
        ]
        return [
            {"call": calls.names[index], "of": name, "prevalence": share, "ppv": ppv and to_plain(ppv)}
            for (name, share), ppv in zip(rows, estimates)
        ]

    def summary(self, prevalence: float | None) -> dict[str, Any]:
        return self.metrics().summary() | {
            "split": self.split,
            "patients": self.film_set.patient_count,
            "left_out": self.site.left_out,
            "not_frontal": _not_frontal(self.site),
            "dataset": self.site.population.dataset,
            "unfamiliar": sum(map(bool, self.warnings)),
            "synthetic": self.record.synthetic,
            "thresholds": self.record.thresholds,
            "limits": describe_limits(self.record.task, self.record),
            "by": {name: rows for name, each in _groups(self.films).items() if (rows := self._by(np.array(each)))},
            "ppv_by_prevalence": [
                row for index in self.model.calls.focus for row in self._ppv_by_prevalence(index, prevalence)
            ],
        }


def _films(site: Site, record: ModelRecord, asked: str) -> tuple[str, list[Film]]:
    """On the patients who chose a cut-off, its rate is reached by construction."""
    split, films = films_to_score(site, record, asked)
    chose = cutoff_patients(site, record)
    others = [film for film in films if film.person not in chose]
    if not (count := len(films) - len(others)):
        return split, films
    if asked not in ("auto", "test"):
        log.warning(f"The cut-off was set on the patients of {count} of these films, so the figures look too good.")
        return split, films
    if not others:
        raise InputError(f"{site.folder}: the cut-off was set on all its patients. Add others, or give --split all.")
    log.info(f"Left out {count} films of patients on whom the cut-off was set. --split all would count them.")
    return split, others


def evaluate_site(model: SavedModel, hospital: Hospital, split: str, dataset: str | None = None) -> Evaluation:
    record = model.record
    site = open_site(hospital, record.task, record.preprocessing).within(dataset)
    site.require_usable()
    split, films = _films(site, record, split)
    log.info(" ".join([f"Using {len(films)} films ({split}).", *describe_left_out(site)]))
    for line in describe_limits(record.task, record):
        log.info(line)
    film_set = site.film_set(films)
    scores, warnings = judge_all(model, film_set)
    remarks = [film.entry.doubt or warning for film, warning in zip(films, warnings)]
    return Evaluation(model, site, split, films, film_set, scores, remarks)
