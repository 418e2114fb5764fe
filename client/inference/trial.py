"""The films that `monitor` has kept, as arrays, and their figures."""

import datetime
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from cxrfed.client.inference.shift import Calendar
from cxrfed.client.inference.targets import Target, leading_targets
from cxrfed.client.patients.kept_scores import KeptScore
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.task.calls import Calls


def watched(calls: Calls) -> list[Target]:
    """What the model can flag."""
    return [each for each in leading_targets(calls.task) if not each.indistinct(calls)]


def spelt_day(day: str) -> str:
    date = datetime.date.fromisoformat(day)
    return f"{date.day} {date:%B %Y}"


class KeptFilms:
    """The oldest first, with one name for each scanner."""

    def __init__(self, rows: list[KeptScore]) -> None:
        # A file's own date may only tell in which order folders were copied, so it orders nothing.
        self.rows = sorted(rows, key=lambda row: (row.batch, row.day * row.is_study_date, row.picture))
        self.scanners, self.batches = self.column("scanner", str), self.column("batch", int)
        self.patients, is_dated = self.column("patient", np.int64), self.column("is_study_date", bool)
        seen, days = self.column("seen", "datetime64[D]"), self.column("day", "datetime64[D]")
        self.days = np.where(is_dated, np.minimum(days, seen), seen)  # a scanner's clock may be ahead
        self.calendar = Calendar.of(self.batches, self.days, is_dated)

    def column(self, name: str, kind: Any = float) -> np.ndarray:
        return np.array([getattr(row, name) for row in self.rows], kind)

    def by_scanner(self) -> dict[str, np.ndarray]:
        return {name: self.scanners == name for name in np.unique(self.scanners).tolist()}

    def first_day(self, which: np.ndarray) -> str:
        return str(self.days[which].min())


@dataclass(frozen=True)
class Trial:
    model: SavedModel
    films: KeptFilms  # those that this model has scored
    left_out: list[KeptScore]
    batch: int  # this run's

    @cached_property
    def scored(self) -> ScoredFilms:
        task = self.model.record.task
        labels = self.films.column("labels", int).reshape(-1, len(task.topics))
        scores = self.films.column("scores").reshape(-1, len(task.classes))
        return ScoredFilms(self.model.calls, labels, self.films.patients, scores, self.model.decide(scores))

    @cached_property
    def targets(self) -> list[Target]:
        return watched(self.model.calls) if self.films.rows else []

    def _figures(self, which: np.ndarray) -> dict[str, Any]:
        findings = {}
        for target in self.targets:
            films = self.scored[which]
            quartiles = expit(np.quantile(films.odds_of(target.classes), [0.25, 0.5, 0.75]))
            findings[target.name] = target.rates(films) | {"quartiles": quartiles.tolist()}
        return {"films": len(self.films.patients[which]), "findings": findings}

    def summary(self, tested: set[str]) -> dict[str, Any]:
        days, groups = self.films.column("day", "datetime64[D]"), defaultdict(list)
        mondays = np.busday_offset(days, 0, roll="backward", weekmask="Mon").astype(str).tolist()
        for place, (week, row) in enumerate(zip(mondays, self.films.rows)):
            groups[week, row.scanner].append(place)
        left_out = Counter((row.scanner, row.left_out) for row in self.left_out)
        new = Counter((row.scanner, row.left_out) for row in self.left_out if row.batch == self.batch)
        return {
            **self._figures(np.arange(len(days))),
            "left_out": [
                {"scanner": scanner, "cause": cause, "new": new[scanner, cause], "files": count}
                for (scanner, cause), count in sorted(left_out.items())
            ],
            "scanners": {
                name: self._figures(own) | {"tested": name in tested} for name, own in self.films.by_scanner().items()
            },
            "weeks": [
                {"week": week, "scanner": scanner, **self._figures(np.array(places))}
                for (week, scanner), places in sorted(groups.items())
            ],
        }
