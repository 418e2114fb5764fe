"""`flwr-client monitor`: a silent trial, which scores a site's new films and watches for change."""

import datetime
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.arrivals import Arrivals
from cxrfed.client.inference.changes import Changes
from cxrfed.client.inference.cutoffs import cutoff_patients, trained_patients
from cxrfed.client.inference.scanners import UNNAMED, scanner_names
from cxrfed.client.inference.shift import looks_of
from cxrfed.client.inference.trial import KeptFilms, Trial, watched
from cxrfed.client.inference.unlabelled import unscored, with_unlabelled
from cxrfed.client.labels.dates import read_date
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film, person_with_id
from cxrfed.client.patients.history import name_key, patient_key
from cxrfed.client.patients.identity import Headers
from cxrfed.client.patients.kept_scores import NO_MODEL, Alarm, KeptScore
from cxrfed.client.scoring.scores import BATCH, judge
from cxrfed.client.site.site import Site, open_site
from cxrfed.common.errors import InputError
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.storage import held
from cxrfed.common.task.task import UNKNOWN

Rows = dict[bytes, KeptScore]  # by picture


def model_key(record: ModelRecord) -> str:
    """Of all that the scores depend on. A new cut-off changes none."""
    scale = [(each.slope, each.offsets) for each in record.scalings], record.calibration, record.task.classes
    return hashlib.sha256(f"{record.sha256} {scale}".encode()).hexdigest()[:16]


def _day(site: Site, film: Film) -> tuple[str, bool]:
    """The study's date, from the header or the sheet; or else, marked False, that of the file or its archive."""
    if day := read_date(film.entry.header.study_date, "ymd") or read_date(film.row.date, site.site_file.date_order):
        return day.isoformat(), True
    path = site.root / film.entry.name
    stored = next(each for each in (path, *path.parents) if each.exists())
    return datetime.date.fromtimestamp(stored.stat().st_mtime).isoformat(), False


class _Reading:
    """The rows of the files that are here, with their patients and labels as they are known now."""

    def __init__(self, site: Site, batch: int) -> None:
        self._site, self._batch, self._headers = site, batch, Headers(site.entries)

    def _row(self, film: Film, met: Rows) -> KeptScore:
        entry, today = film.entry, datetime.date.today().isoformat()
        picture = entry.digest or hashlib.sha256(ascii((entry.name, entry.header.instance_uid)).encode()).digest()[:16]
        row = met.get(picture) or KeptScore(
            picture, self._batch, today, *_day(self._site, film), entry.header.scanner or UNNAMED
        )
        return replace(
            row,
            name=name_key(entry.name),
            patient=patient_key((film.person if film.patient or film.study or entry.digest else picture).hex()),
            ids=sorted({*row.ids, film.patient, normal_id(self._headers.patient(entry))} - {""}),
        )

    def scored(self, model: SavedModel, stored: Rows, met: Rows) -> Iterator[KeptScore]:
        """A picture that another model has `met` keeps its place in time."""
        site, rows = self._site, {film.entry.digest: self._row(film, met) for film in self._site.inventory.films}
        measured = {picture: (row.scores, row.looks) for picture, row in stored.items()}
        new = [film for film in site.films() if film.entry.digest not in stored]
        for some in (new[start : start + BATCH] for start in range(0, len(new), BATCH)):
            pixels = site.film_set(some).pixels()
            scores, looks = judge(model, pixels)[0], looks_of(pixels, [film.entry.size for film in some])
            measured |= zip((film.entry.digest for film in some), zip(scores.tolist(), looks.tolist()))
        trained, chose = trained_patients(site, model.record), cutoff_patients(site, model.record)
        for film in site.inventory.films:
            picture, is_seen = film.entry.digest, film.person in trained or film.person in chose
            labels = [UNKNOWN if is_seen else int(label) for label in film.labels]
            own_scores, own_looks = measured[picture]
            yield replace(
                rows[picture], scores=own_scores, looks=own_looks, trained=film.person in trained, labels=labels
            )

    def listened(self, key: str, met: Rows) -> Iterator[KeptScore]:
        """Of the films that `listen` scored and did not keep."""
        today, unknown = datetime.date.today().isoformat(), [UNKNOWN] * len(self._site.task.topics)
        for patient_id, each in self._site.hospital.store.spool.scores(key):
            picture, patient = bytes.fromhex(each.picture), normal_id(patient_id)
            person = person_with_id(patient) if patient else picture
            row = met.get(picture) or KeptScore(
                picture,
                self._batch,
                today,
                each.day,
                each.is_study_date,
                each.scanner or UNNAMED,
                patient=patient_key(person.hex()),
                ids=sorted({patient} - {""}),
            )
            yield replace(row, scores=each.scores, looks=each.looks, labels=unknown)

    def _study(self, film: Film) -> object:
        day = film.entry.header.study_date
        return self._headers.study(film.entry) or (film.patient and day and (film.patient, day))

    def left_out(self, stored: Rows) -> Iterator[KeptScore]:
        studies = set(filter(None, map(self._study, self._site.inventory.films)))
        for film, why in unscored(self._site):
            row = self._row(film, stored)
            yield replace(row, scores=[], looks=[], labels=[], left_out=why, spare=self._study(film) in studies)


def _still_left_out(rows: Iterable[KeptScore], scored: Rows) -> list[KeptScore]:
    """A file may have been exported again since, or have been only half written."""
    batches = {row.name: row.batch for row in sorted(scored.values(), key=lambda row: row.batch)}
    return [row for row in rows if row.picture not in scored and batches.get(row.name, 0) <= row.batch]


def _updated(earlier: Sequence[Alarm], found: Iterable[Alarm], to_accept: Collection[Alarm], batch: int) -> list[Alarm]:
    """An alarm that is found again gets the latest words, and keeps its days."""
    today, standing = datetime.date.today().isoformat(), {each.key: each for each in earlier if not each.accepted}
    for alarm in found:
        first = standing.get(alarm.key) or replace(alarm, raised=today)
        standing[alarm.key] = replace(first, text=alarm.text, since=min(first.since, alarm.since))
    for key in standing.keys() & {each.key for each in to_accept}:
        standing[key] = replace(standing[key], accepted=today, batch=batch)
    return [*(each for each in earlier if each.accepted), *standing.values()]


def _shown(alarm: Alarm) -> dict[str, str]:
    return {name: getattr(alarm, name) for name in ("cause", "scanner", "since", "raised", "text")}


def _run(model: SavedModel, hospital: Hospital, to_accept: Sequence[Alarm]) -> dict[str, Any]:
    record, store, key = model.record, hospital.store.scores, model_key(model.record)
    site = with_unlabelled(open_site(hospital, record.task, record.preprocessing))
    stored, alarms = store.read(), store.alarms()
    batch = 1 + max(
        [0, *(each.batch for each in alarms), *(row.batch for own in stored.values() for row in own.values())]
    )
    met = {picture: row for name, rows in stored.items() if name != NO_MODEL for picture, row in rows.items()}
    reading, met = _Reading(site, batch), met | stored[key]
    listened = {row.picture: row for row in reading.listened(key, met)}
    kept = {
        key: listened | stored[key] | {row.picture: row for row in reading.scored(model, stored[key], met)},
        NO_MODEL: stored[NO_MODEL] | {row.picture: row for row in reading.left_out(stored[NO_MODEL])},
    }
    if not (met := met | kept[key]):
        raise InputError(f"{site.root}: holds no frontal chest film. `flwr-client check` says what it holds.")

    left_out = _still_left_out(kept[NO_MODEL].values(), met)
    by_age = sorted([*met.values(), *left_out], key=lambda row: (row.batch, row.day, row.scanner))
    names = scanner_names([*(each.scanner for each in alarms), *(row.scanner for row in by_age)])

    def named(rows: Iterable[KeptScore]) -> list[KeptScore]:
        return [replace(row, scanner=names[row.scanner]) for row in rows]

    trial = Trial(model, KeptFilms(named(kept[key].values())), named(left_out), batch)
    accepted = [each for each in alarms if each.accepted]
    changes = Changes(trial, accepted)
    found = [*Arrivals(named(by_age), batch, accepted).alarms(), *changes.alarms()]
    alarms = _updated(alarms, found, to_accept, by_age[-1].batch)
    changed = [(name, row) for name in kept for row in kept[name].values() if row != stored[name].get(row.picture)]
    store.write(changed, alarms)
    return {
        "run": record.run,
        "thresholds": record.thresholds,
        "new": len(kept[key]) - len(stored[key]),
        "last_new": max(row.seen for row in met.values()),
        "unreadable": sum(bool(entry.refused) for entry in site.entries),
        "opted_out": len(site.opted_out.files),
        "alarms": [_shown(each) for each in alarms if not each.accepted],
        "accepted": list(map(_shown, to_accept)),
        **trial.summary(changes.tested),
    }


def monitor(model: SavedModel, hospital: Hospital, *, accept: bool = False) -> dict[str, Any]:
    """What `--json` prints. Only earlier runs' alarms are accepted, since nobody has seen one that this run raises."""
    if not watched(model.calls):
        raise InputError('MODEL: answers "undecided" for every film, so there is nothing to watch. Give another.')
    lock = hospital.state.file(f"monitor-{hospital.store.folder_id[:8]}.lock")
    with held(lock, f"{hospital.folder}: another `flwr-client monitor` is at work on it. Let that finish."):
        to_accept = [each for each in hospital.store.scores.alarms() if accept and not each.accepted]
        return hospital.heeding_opt_outs(lambda: _run(model, hospital, to_accept))
