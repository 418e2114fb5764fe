"""`flwr-client review`: the films whose labels a model doubts most, as the start of a corrections sheet."""

import csv
import io
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.evaluate import describe_left_out
from cxrfed.client.labels.inventory import Film
from cxrfed.client.labels.tables import read_text
from cxrfed.client.scoring.scores import judge_all, scored_films
from cxrfed.client.site.site import Site, open_site
from cxrfed.common.errors import InputError
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import is_stream, write_whole
from cxrfed.common.task.task import UNKNOWN


@dataclass(frozen=True)
class Disagreement:
    """A row of the CSV. Only its first four columns have names that a sheet's reader knows."""

    file: str
    accession: str
    uid: str
    label: str  # empty, for the radiologist
    current_label: str
    prediction: str
    doubted: str  # the part of the label that the model believes least
    probability: float  # that the model gives to it
    in_split: str


_COLUMNS = [each.name for each in fields(Disagreement)]


@dataclass(frozen=True)
class Review:
    rows: list[Disagreement]  # the least likely label first
    notes: list[str]


def _disagreements(films: list[Film], scored: ScoredFilms) -> Iterator[Disagreement]:
    task, calls, labels = scored.task, scored.calls, scored.labels
    chances = np.take_along_axis(np.exp(scored.log_probabilities) @ task.members.T, labels, axis=1)
    chances[calls.right[labels, scored.predictions] | (labels == UNKNOWN)] = np.inf
    for place in np.argsort(chances.min(axis=1), kind="stable"):
        film, topic = films[place], chances[place].argmin()
        if np.isfinite(chances[place, topic]):
            yield Disagreement(
                file=film.entry.name,
                accession=film.entry.header.accession or film.row.accession,
                uid=film.entry.header.instance_uid,
                label="",
                current_label=task.describe(film.labels),
                prediction=calls.spoken(scored.predictions[place]),
                doubted=task.labels[film.labels[topic]],
                probability=float(f"{chances[place, topic]:.3g}"),
                in_split=film.split,
            )


def _notes(site: Site, films: list[Film], rows: list[Disagreement]) -> Iterator[str]:
    yield f"The model and the label disagree on {len(rows):,} of {len(films):,} films."
    if corrected := len(site.inventory.films) - len(films):
        yield f"{corrected:,} films were left out, since they have been corrected or confirmed."
    yield from describe_left_out(site)
    if tested := sum(row.in_split == "test" for row in rows):
        yield f"{tested:,} are test films. Correcting only those that this model doubts will flatter it in later tests."


def review(model: SavedModel, hospital: Hospital, dataset: str | None) -> Review:
    site = open_site(hospital, model.record.task, model.record.preprocessing).within(dataset)
    site.require_usable(leave_out_bad_rows=True)
    films, rows = [film for film in site.films() if not film.corrected], []
    if films:
        film_set = site.film_set(films)
        rows = list(_disagreements(films, scored_films(model, film_set, judge_all(model, film_set)[0])))
    return Review(rows, list(_notes(site, films, rows)))


def _is_untouched(path: Path, encoding: str | None) -> bool:
    try:
        rows = list(csv.reader(io.StringIO(read_text(path, encoding), newline="")))
    except (InputError, csv.Error):
        return False
    label = _COLUMNS.index("label")
    return rows[:1] == [_COLUMNS] and all(len(row) == len(_COLUMNS) and not row[label] for row in rows[1:])


def check_review_path(path: Path, encoding: str | None) -> None:
    """A file is replaced only if it is an earlier list in which nobody has written a label."""
    if path.is_file() and not is_stream(path) and path.stat().st_size and not _is_untouched(path, encoding):
        raise InputError(f"{path}: exists and may hold somebody's work, so it was kept. Choose another name.")


def write_review(rows: list[Disagreement], path: Path, encoding: str | None) -> None:
    """In the encoding in which the site's sheets are read."""
    check_review_path(path, encoding)
    text = as_csv(_COLUMNS, map(astuple, rows))
    write_whole(path, text.encode(encoding or "utf-8", "backslashreplace"), private=True)
