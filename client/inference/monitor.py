"""`flwr-client monitor`: a silent trial, which scores a site's new films and watches for change."""

import dataclasses
import datetime
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy.special import expit

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.cutoffs import cutoff_patients, trained_patients
from cxrfed.client.inference.shift import Series, Shift, find_shifts, looks_of
from cxrfed.client.inference.targets import Target, targets
from cxrfed.client.inference.unlabelled import with_unlabelled
from cxrfed.client.labels.dates import read_date
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film
from cxrfed.client.patients.history import name_key, patient_key
from cxrfed.client.patients.identity import Headers
from cxrfed.client.patients.kept_scores import KeptScore
from cxrfed.client.scoring.scores import BATCH, judge
from cxrfed.client.site.site import Site, open_site
from cxrfed.common.errors import InputError
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import UNKNOWN

UNNAMED = "unnamed scanner"
_REMEDY = "Find the cause, and calibrate again if need be. Then run monitor once with --accept."


def watched(calls: Calls) -> list[Target]:
    """What the model can flag. A question's positive answer speaks for it."""
    return [
        each
        for each in targets(calls.task)
        if calls.task.questions[each.question].positive in (None, each.name) and not each.untold(calls)
    ]


def _model_key(record: ModelRecord) -> str:
    """Of all that the scores depend on. A new cut-off changes none, so the trial goes on."""
    scale = [(each.slope, each.offsets) for each in record.scalings], record.calibration, record.task.classes
    return hashlib.sha256(f"{record.sha256} {scale}".encode()).hexdigest()[:16]


def _day(site: Site, film: Film) -> tuple[str, bool]:
    """The study's date, from the header or the sheet; or else, marked False, that of the file or its archive."""
    if day := read_date(film.entry.header.study_date, "ymd") or read_date(film.row.date, site.site_file.date_order):
        return day.isoformat(), True
    path = site.root / film.entry.name
    stored = next(each for each in (path, *path.parents) if each.exists())
    return datetime.date.fromtimestamp(stored.stat().st_mtime).isoformat(), False


def _score(model: SavedModel, site: Site, films: list[Film], batch: int) -> Iterator[KeptScore]:
    """Whatever is known of their patients is filled in later."""
    for start in range(0, len(films), BATCH):
        some = films[start : start + BATCH]
        pixels = site.film_set(some).pixels()
        scores, looks = judge(model, pixels)[0], looks_of(pixels, [film.entry.size for film in some])
        for film, own_scores, own_looks in zip(some, scores.tolist(), looks.tolist()):
            scanner = film.entry.header.scanner or UNNAMED
            yield KeptScore(film.entry.digest, batch, *_day(site, film), scanner, own_scores, own_looks)


def _described(site: Site, record: ModelRecord, kept: dict[bytes, KeptScore]) -> Iterator[KeptScore]:
    """The rows of the films that are here, with their patients and labels as they are known now."""
    trained, chose, headers = trained_patients(site, record), cutoff_patients(site, record), Headers(site.entries)
    for film in site.inventory.films:
        row, is_seen = kept[film.entry.digest], film.person in trained or film.person in chose
        yield dataclasses.replace(
            row,
            name=name_key(film.entry.name),
            patient=patient_key(film.person.hex()),
            trained=film.person in trained,
            ids=sorted({*row.ids, film.patient, normal_id(headers.patient(film.entry))} - {""}),
            labels=[UNKNOWN if is_seen else int(label) for label in film.labels],
        )


@dataclass(frozen=True)
class Trial:
    model: SavedModel
    rows: list[KeptScore]  # the oldest first
    new: int
    new_scanners: list[str]
    unreadable: int

    @cached_property
    def _films(self) -> ScoredFilms:
        labels, patients, scores = (self._column(name) for name in ("labels", "patient", "scores"))
        return ScoredFilms(self.model.calls, labels, patients, scores, self.model.decide(scores))

    def _column(self, name: str) -> np.ndarray:
        return np.array([getattr(row, name) for row in self.rows])

    def _series(self, scanner: str, cause: str) -> np.ndarray:
        """The places of the rows to test. Patients that the model has seen get surer scores than new ones will."""
        return np.flatnonzero(
            [
                each.scanner == scanner and not (each.accepted or (each.trained and cause == "scores"))
                for each in self.rows
            ]
        )

    @cached_property
    def _shifts(self) -> dict[tuple[str, str, str], Shift | None]:
        """By scanner, cause and measure."""
        batches, shifted, series = self._column("batch"), self._column("shifted"), {}
        measures = {
            "scores": {each.name: self._films.odds_of(each.classes) for each in watched(self.model.calls)},
            "pictures": {"": self._column("looks")},
        }
        for scanner, cause in product(sorted({row.scanner for row in self.rows}), measures):
            if len(own := self._series(scanner, cause)):
                latest = int((batches[own] == batches[own][-1]).sum())
                steady = int(shifted[own].argmax()) if shifted[own].any() else None
                for name, values in measures[cause].items():
                    series[scanner, cause, name] = Series(values[own], self._films.patients[own], latest, steady)
        return find_shifts(series)

    def shifted_rows(self) -> list[KeptScore]:
        """For each scanner with a shift: the films that show it most clearly."""
        found = sorted((shift.chance, shift.films, *key[:2]) for key, shift in self._shifts.items() if shift)
        clearest = {scanner: self._series(scanner, cause)[-films:] for _, films, scanner, cause in reversed(found)}
        return [self.rows[place] for places in clearest.values() for place in places]

    def _alarms(self) -> Iterator[dict[str, str]]:
        for scanner in self.new_scanners:
            text = f"A scanner is new: {scanner}. Check the model on its films with `flwr-client evaluate`."
            yield {"cause": "new scanner", "scanner": scanner, "text": text}
        for (scanner, cause, name), shift in self._shifts.items():
            if not shift:
                continue
            where = "" if scanner == UNNAMED else f" of {scanner}"
            if cause == "scores":
                before, now = (
                    "{:.2f} to {:.2f}".format(*expit(np.quantile(each, [0.25, 0.75])))
                    for each in (shift.earlier, shift.recent)
                )
                how = f"the middle half of the probabilities of {name} was {before}, and is now {now}"
            else:
                how = f"the latest differ most in their {shift.look}"
            text = f"The {cause}{where} have shifted: {how}. {_REMEDY}"
            yield {"cause": f"{cause} shifted", "scanner": scanner, "text": text}

    def _figures(self, which: np.ndarray) -> dict[str, Any]:
        films, findings = self._films[which], {}
        for target in watched(self.model.calls):
            quartiles = expit(np.quantile(films.odds_of(target.classes), [0.25, 0.5, 0.75]))
            findings[target.name] = target.rates(films) | {"quartiles": quartiles.tolist()}
        return {"films": len(films.patients), "findings": findings}

    def summary(self) -> dict[str, Any]:
        days, groups = self._column("day").astype("datetime64[D]"), defaultdict(list)
        mondays = np.busday_offset(days, 0, roll="backward", weekmask="Mon").astype(str).tolist()
        for place, (week, row) in enumerate(zip(mondays, self.rows)):
            groups[week, row.scanner].append(place)
        scanners, tested = self._column("scanner"), {scanner for scanner, _, _ in self._shifts}
        return {
            "run": self.model.record.run,
            "thresholds": self.model.record.thresholds,
            "new": self.new,
            "unreadable": self.unreadable,
            "alarms": list(self._alarms()),
            **self._figures(np.arange(len(self.rows))),
            "scanners": {
                name: self._figures(scanners == name) | {"tested": name in tested}
                for name in np.unique(scanners).tolist()
            },
            "weeks": [
                {"week": week, "scanner": scanner, **self._figures(np.array(places))}
                for (week, scanner), places in sorted(groups.items())
            ],
        }


def monitor(model: SavedModel, hospital: Hospital, *, accept: bool = False) -> Trial:
    record = model.record
    site = open_site(hospital, record.task, record.preprocessing)
    if not watched(model.calls):
        raise InputError('MODEL: answers "undecided" for every film, so there is nothing to watch. Give another.')
    site, store, key = with_unlabelled(site), hospital.store.scores, _model_key(record)

    stored, known = {row.picture: row for row in store.read(key)}, store.scanners()
    batch = 1 + max((row.batch for row in stored.values()), default=0)
    new = list(_score(model, site, [each for each in site.films() if each.entry.digest not in stored], batch))
    kept = stored | {row.picture: row for row in new}
    kept |= {row.picture: row for row in _described(site, record, kept)}
    if not kept:
        raise InputError(f"{site.root}: holds no frontal chest film. `flwr-client check` says what it holds.")
    if accept:
        kept = {picture: dataclasses.replace(row, accepted=True) for picture, row in kept.items()}
    store.write(key, (row for picture, row in kept.items() if row != stored.get(picture)))

    # A file's own date may only tell in which order folders were copied, so it orders nothing.
    rows = sorted(kept.values(), key=lambda row: (row.batch, row.day * row.is_study_date, row.picture))
    new_scanners = sorted({row.scanner for row in new} - known) if known and not accept else []
    trial = Trial(model, rows, len(new), new_scanners, sum(bool(entry.refused) for entry in site.entries))
    store.write(key, (dataclasses.replace(row, shifted=True) for row in trial.shifted_rows()))
    return trial
