"""`flwr-client predict`: one row a file, a batch at a time."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from cxrfed.client.images import frontal, lungs
from cxrfed.client.images.archives import is_archive
from cxrfed.client.images.decode import READERS, STRAY, prepare, read_film
from cxrfed.client.images.file_tree import list_files
from cxrfed.client.images.film import OPTED_OUT, PAINTED, Header, Skipped
from cxrfed.client.inference.heatmaps import HeatmapFolder, Point
from cxrfed.client.inference.ood import UNLIKE
from cxrfed.client.inference.opted_out import OptOuts
from cxrfed.client.inference.scoring import BATCH, judge
from cxrfed.client.state import State
from cxrfed.common.models.metadata import ModelMetadata
from cxrfed.common.models.network import Classifier

log = logging.getLogger(__name__)

_File = tuple[str, bool, Callable[[Header], bool] | None]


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


def _files(paths: Iterable[str], opt_outs: OptOuts) -> Iterator[_File | Prediction]:
    """Each file, whether the user named it rather than its folder, and what tells if its patient opted out.

    A folder that cannot be listed gets a row.
    """
    for path in paths:
        if not os.path.isdir(path) and not is_archive(path):
            yield path, True, opt_outs.test_for(path)
            continue
        tree = list_files(Path(path))
        files = (os.path.join(path, Path(name)) for name in tree.names)
        yield from ((file, False, opt_outs.test_for(file)) for file in files)
        yield from (Prediction(str(Path(path, folder)), error=why) for folder, why in tree.unreadable.items())


@dataclass(frozen=True)
class _Film:
    row: Prediction  # all that is known without the model
    pixels: np.ndarray
    grey: Image.Image | None  # only for a heatmap, since it is large


def predict(
    model: Classifier,
    facts: ModelMetadata,
    paths: Iterable[str],
    heatmaps: HeatmapFolder | None = None,
    state: State | None = None,
) -> Iterator[Prediction]:
    def read(item: _File | Prediction) -> _Film | Prediction | None:
        if isinstance(item, Prediction):
            return item
        file, named, withhold = item
        header, grey = read_film(Path(file), withhold)
        if isinstance(grey, Skipped) and str(grey) == OPTED_OUT:
            withheld.append(file)
            return Prediction(file, error="is of a patient who opted out. Leave it out.") if named else None
        row = Prediction(file, accession=header.accession, instance_uid=header.instance_uid)
        if isinstance(grey, Image.Image):
            small = lungs.shrink(grey)
            if doubt := PAINTED if grey.info.get(PAINTED) else frontal.doubts(small[None])[0]:
                row = replace(row, warning=f"{UNLIKE}: it {doubt}")
            return _Film(row, prepare(grey, model.spec.preprocessing, small), grey if heatmaps else None)
        if isinstance(grey, Skipped) and not named:
            return None if str(grey) == STRAY else replace(row, warning=f"skipped: {grey}")
        return replace(row, error=f"is not a frontal chest film: {grey}" if isinstance(grey, Skipped) else str(grey))

    def classified(film: _Film, scores: np.ndarray, warning: str) -> Prediction:
        chosen = model.decide(scores[None])[0]
        row = film.row
        if heatmaps and film.grey:
            row = replace(row, peaks=heatmaps.write(row.file, film.grey, film.pixels, scores, chosen))
        probabilities = dict(zip(calls.task.names, np.exp(scores[list(calls.task.named)]).tolist()))
        return replace(
            row, prediction=calls.spoken(chosen), probabilities=probabilities, warning=warning or row.warning
        )

    files, calls = _files(paths, OptOuts(state or State(None), model.spec.task)), model.calls
    withheld: list[str] = []
    with ThreadPoolExecutor(READERS) as pool:
        while batch := list(islice(files, BATCH)):
            outcomes = list(pool.map(read, batch))
            pixels = [outcome.pixels for outcome in outcomes if isinstance(outcome, _Film)]
            judged = zip(*judge(model, facts, np.stack(pixels))) if pixels else iter(())
            for outcome in filter(None, outcomes):
                yield classified(outcome, *next(judged)) if isinstance(outcome, _Film) else outcome
    if withheld:
        log.info(f"Left out {len(withheld)} files of patients who opted out.")
