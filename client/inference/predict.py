"""`flwr-client predict`: one row a file, a batch at a time."""

import csv
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from client.data.decode import STRAY, prepare, read_film, walk
from client.data.film import Skipped
from client.inference.heatmaps import HeatmapFolder
from client.inference.scoring import BATCH, judge
from common.errors import InputError
from common.models.facts import Facts
from common.models.network import Classifier
from common.spreadsheet import as_text
from common.terminal import printable


@dataclass(frozen=True)
class Prediction:
    file: str
    prediction: str = ""
    probabilities: dict[str, float] | None = None
    warning: str = ""
    error: str = ""


def _files(paths: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether the user named it rather than its folder."""
    for path in paths:
        if os.path.isdir(path):
            yield from ((os.path.join(path, file.relative_to(path)), False) for file in walk(Path(path)))
        else:
            yield path, True


def predict(
    model: Classifier, facts: Facts, paths: Iterable[str], heatmaps: HeatmapFolder | None = None
) -> Iterator[Prediction]:
    def read(item: tuple[str, bool]) -> tuple[np.ndarray, Image.Image | None] | Prediction | None:
        file, named = item
        _, grey = read_film(Path(file))
        if isinstance(grey, Image.Image):
            return prepare(grey, model.spec.preprocessing), grey if heatmaps else None
        if isinstance(grey, Skipped) and not named:
            return None if str(grey) == STRAY else Prediction(file, warning=f"skipped: {grey}")
        return Prediction(file, error=f"is no frontal chest film: {grey}" if isinstance(grey, Skipped) else str(grey))

    files, classes = _files(paths), model.spec.classes
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        while batch := list(islice(files, BATCH)):
            outcomes = list(pool.map(read, batch))
            films = [outcome[0] for outcome in outcomes if isinstance(outcome, tuple)]
            judged = zip(*judge(model, facts, np.stack(films))) if films else iter(())
            for (file, _), outcome in zip(batch, outcomes):
                if isinstance(outcome, tuple):
                    (pixels, grey), (scores, warning) = outcome, next(judged)
                    chosen = model.decide(scores[None])[0]
                    if heatmaps and grey:
                        heatmaps.write(file, grey, pixels, chosen)
                    yield Prediction(file, classes[chosen], dict(zip(classes, np.exp(scores).tolist())), warning)
                elif outcome:
                    yield outcome


def printed(rows: Iterable[Prediction], classes: tuple[str, ...]) -> Iterator[Prediction]:
    """Print each row as it passes. The file comes last, so columns line up without knowing every name."""
    width = max(len("prediction"), *map(len, classes))
    print(*(name.ljust(width) for name in ("prediction", *classes)), "file")
    for row in rows:
        shares = [f"{row.probabilities[name]:.3f}" if row.probabilities else "–" for name in classes]
        remark = f"  [{row.error or row.warning}]" if row.error or row.warning else ""
        print(*(cell.ljust(width) for cell in (row.prediction or "–", *shares)), printable(row.file + remark))
        yield row


def written(rows: Iterable[Prediction], classes: tuple[str, ...], path: Path) -> Iterator[Prediction]:
    """Write each row as it passes."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as existing:
            if not existing.readline(100).startswith(b"file,prediction,"):
                raise InputError(f"{path}: exists and holds no predictions, so it was kept. Choose another name.")
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "prediction", *classes, "warning", "error"])
        for row in rows:
            shares = [row.probabilities[name] if row.probabilities else "" for name in classes]
            writer.writerow([as_text(row.file), row.prediction, *shares, row.warning, as_text(row.error)])
            yield row
