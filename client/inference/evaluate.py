"""`flwr-client evaluate`: how a model does on one hospital's films."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.cutoffs import cutoff_patients
from cxrfed.client.inference.scoring import BATCH, judge, scored_films
from cxrfed.client.labels.inventory import Film
from cxrfed.client.site.held_out_patients import films_to_score
from cxrfed.client.site.site import Site, load_site
from cxrfed.client.state import State
from cxrfed.common.errors import InputError
from cxrfed.common.figures import describe_limits
from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.metadata import ModelRecord
from cxrfed.common.models.network import Classifier
from cxrfed.common.storage import to_plain

log = logging.getLogger(__name__)

_AGE_BANDS = ((18, "under 18"), (40, "18 to 39"), (65, "40 to 64"), (np.inf, "65 and over"))
_PREVALENCES = (0.01, 0.05, 0.2)


def _age_band(film: Film) -> str:
    return "" if film.age is None else next(name for limit, name in _AGE_BANDS if film.age < limit)


_GROUPS: dict[str, Callable[[Film], str]] = {
    "view": lambda film: film.view,
    "sex": lambda film: film.sex,
    "age": _age_band,
}


def ppv_at(prevalence: float, sensitivity: Estimate, specificity: Estimate) -> Estimate | None:
    """By Bayes' rule. The interval joins the two intervals' ends, so it errs on the wide side."""

    def ppv(found: float, cleared: float) -> float:
        return found * prevalence / max(found * prevalence + (1 - cleared) * (1 - prevalence), 1e-300)

    if sensitivity.value == 0 and specificity.value == 1:
        return None
    return Estimate(*(ppv(getattr(sensitivity, end), getattr(specificity, end)) for end in ("value", "low", "high")))


@dataclass(frozen=True)
class Evaluation:
    model: Classifier
    record: ModelRecord
    site: Site
    split: str
    films: list[Film]
    film_set: FilmSet
    scores: np.ndarray
    warnings: list[str]

    @property
    def scored(self) -> ScoredFilms:
        return scored_films(self.model, self.film_set, self.scores)

    def metrics(self, which: np.ndarray | slice = slice(None)) -> Metrics:
        return Metrics(self.scored[which].tally(), self.model.calls)

    def _by(self, group_of: Callable[[Film], str]) -> dict[str, Any]:
        groups = np.array([group_of(film) for film in self.films])
        names = sorted(set(groups.tolist()), key=lambda name: (not name, name != _AGE_BANDS[0][1], name))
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
            "unfamiliar": sum(map(bool, self.warnings)),
            "synthetic": self.record.synthetic,
            "thresholds": self.record.thresholds,
            "limits": describe_limits(self.record.task, self.record),
            "by": {name: rows for name, group_of in _GROUPS.items() if (rows := self._by(group_of))},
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


def evaluate_site(model: Classifier, record: ModelRecord, folder: Path, state: State, split: str) -> Evaluation:
    site = load_site(folder, state, record.task, record.preprocessing)
    site.require_usable()
    split, films = _films(site, record, split)
    left_out = f" {site.left_out} files were left out." if site.left_out else ""
    log.info(f"Using {len(films)} films ({split}).{left_out}")
    for line in describe_limits(record.task, record):
        log.info(line)
    film_set = site.film_set(films)
    scores, warnings = zip(*(judge(model, record, batch.pixels()) for batch in film_set.batches(BATCH)))
    remarks = [film.entry.doubt or warning for film, warning in zip(films, chain.from_iterable(warnings))]
    return Evaluation(model, record, site, split, films, film_set, np.concatenate(scores), remarks)
