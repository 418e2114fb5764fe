"""`flwr-client predict`: one row a file, a batch at a time."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cxrfed.client.images import frontal, lungs
from cxrfed.client.images.archives import is_archive
from cxrfed.client.images.decode import STRAY, prepare, read_film
from cxrfed.client.images.demographics import read_age
from cxrfed.client.images.file_tree import list_files
from cxrfed.client.images.film import OPTED_OUT, PAINTED, Header, Skipped, frontal_view
from cxrfed.client.images.readers import readers
from cxrfed.client.inference.heatmaps import HeatmapFolder, Point
from cxrfed.client.inference.known_sites import KnownSites
from cxrfed.client.labels.sheets import Row
from cxrfed.client.scoring.scores import BATCH, judge
from cxrfed.client.scoring.unfamiliar import UNLIKE
from cxrfed.client.state import StateFolder
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.records.population import Population, outside_all
from cxrfed.common.task.task import Task

log = logging.getLogger(__name__)


class _File(NamedTuple):
    path: str
    is_named: bool  # by the user, rather than its folder


@dataclass(frozen=True)
class Prediction:
    file: str
    prediction: str = ""
    probabilities: dict[str, float] | None = None
    warning: str = ""
    error: str = ""
    accession: str = ""
    instance_uid: str = ""
    peaks: dict[str, Point] | None = None  # of the heatmaps, by class


def _files(paths: Iterable[str]) -> Iterator[_File | Prediction]:
    """A folder that cannot be listed gets a row."""
    for path in paths:
        if not os.path.isdir(path) and not is_archive(path):
            yield _File(path, is_named=True)
            continue
        tree = list_files(Path(path))
        yield from (_File(os.path.join(path, Path(name)), is_named=False) for name in tree.names)
        yield from (Prediction(str(Path(path, folder)), error=why) for folder, why in tree.unreadable.items())


@dataclass(frozen=True)
class _Film:
    row: Prediction  # all that is known without the model
    pixels: np.ndarray
    grey: Image.Image | None  # only for a heatmap, since it is large


def _outside_training(model: SavedModel, header: Header, sheet_row: Callable[[], Row | None]) -> list[str]:
    """By the header's age and view, or else the sheet's."""
    populations = model.record.provenance.populations.values() if model.record.provenance else ()
    if all((each.ages, each.views) == (Population().ages, Population().views) for each in populations):
        return []
    row = None if header.age and header.view else sheet_row()
    age, view = header.age or (row.age if row else ""), header.view or (row.view if row else "")
    return outside_all(populations, read_age(age), frontal_view(view))


def examine(
    model: SavedModel,
    header: Header,
    grey: Image.Image,
    sheet_row: Callable[[], Row | None] = lambda: None,
    *,
    judge_pictures: bool = True,
) -> tuple[np.ndarray, str]:
    """The model's input, and a warning if the film is known to be unlike those that the model was trained on."""
    small = lungs.shrink(grey)
    pixels = prepare(grey, model.spec.preprocessing, small)
    if judge_pictures and (doubt := PAINTED if grey.info.get(PAINTED) else frontal.doubts(small[None])[0]):
        return pixels, f"{UNLIKE}: it {doubt}"
    outside = _outside_training(model, header, sheet_row)
    return pixels, f"{UNLIKE}: {', and '.join(outside)}" if outside else ""


def named_probabilities(task: Task, scores: np.ndarray) -> dict[str, float]:
    return dict(zip(task.names, np.exp(scores[list(task.named)]).tolist()))


def model_identity(record: ModelRecord) -> dict[str, str]:
    """How a result names the model that gave it: by its run, and the hash of model.safetensors."""
    return {"model": record.run or "unnamed", "model_sha256": record.sha256}


def predict(
    model: SavedModel,
    paths: Sequence[str],
    heatmaps: HeatmapFolder | None = None,
    state: StateFolder | None = None,
) -> Iterator[Prediction]:
    def read(item: _File | Prediction) -> _Film | Prediction | None:
        if isinstance(item, Prediction):
            return item
        file, named = item
        header, grey = read_film(Path(file), lambda header: file in listed or header.patient in opt_outs)
        if isinstance(grey, Skipped) and str(grey) == OPTED_OUT:
            withheld.append(file)
            return Prediction(file, error="is of a patient who opted out. Leave it out.") if named else None
        row = Prediction(file, accession=header.accession, instance_uid=header.instance_uid)
        if isinstance(grey, Image.Image):
            pixels, warning = examine(model, header, grey, lambda: sites.rows.get(file))
            return _Film(replace(row, warning=warning), pixels, grey if heatmaps else None)
        if isinstance(grey, Skipped) and not named:
            return None if str(grey) == STRAY else replace(row, warning=f"skipped: {grey}")
        return replace(row, error=f"is not a frontal chest film: {grey}" if isinstance(grey, Skipped) else str(grey))

    def classified(film: _Film, scores: np.ndarray, warning: str) -> Prediction:
        chosen = model.decide(scores[None])[0]
        row = film.row
        if heatmaps and film.grey:
            row = replace(row, peaks=heatmaps.write(row.file, film.grey, film.pixels, scores, chosen))
        probabilities = named_probabilities(calls.task, scores)
        return replace(
            row, prediction=calls.spoken(chosen), probabilities=probabilities, warning=warning or row.warning
        )

    found, calls = list(_files(paths)), model.calls
    sites = KnownSites(
        state or StateFolder(None), model.spec.task, paths, [each.path for each in found if isinstance(each, _File)]
    )
    files, listed = iter(found), sites.withheld()
    withheld: list[str] = []
    while batch := list(islice(files, BATCH)):
        opt_outs = sites.opt_outs()
        with readers() as pool:
            outcomes = list(pool.map(read, batch))
        pixels = [outcome.pixels for outcome in outcomes if isinstance(outcome, _Film)]
        judged = zip(*judge(model, np.stack(pixels))) if pixels else iter(())
        for outcome in filter(None, outcomes):
            yield classified(outcome, *next(judged)) if isinstance(outcome, _Film) else outcome
    if withheld:
        log.info(f"Left out {len(withheld)} files of patients who opted out.")
