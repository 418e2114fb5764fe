"""A hospital's own report. It shows films and their names, so it stays at the hospital."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cxrfed.client.images.decode import read_film
from cxrfed.client.inference.evaluate import Evaluation
from cxrfed.common.errors import InputError
from cxrfed.common.figures import describe_thresholds
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.storage import write_whole
from cxrfed.common.task.task import UNKNOWN
from cxrfed.common.verdict import of_hospital

TITLE = "The model at"
_OURS = b"default-src 'none'; img-src data:"
_ERRORS_SHOWN = 12


def _confident_errors(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Wrong predictions, by how sure the model was of them."""
    scored = evaluation.scored
    calls, predictions = scored.calls, scored.predictions
    is_wrong = ~calls.right[scored.labels, predictions] & (scored.labels != UNKNOWN)
    chances = np.take_along_axis(np.exp(scored.log_probabilities) @ calls.covers.T, predictions, axis=1)
    sureness = (chances * is_wrong).max(axis=1)
    errors = []
    for index in np.argsort(-sureness)[: min(_ERRORS_SHOWN, is_wrong.any(axis=1).sum())]:
        film = evaluation.films[index]
        _, grey = read_film(evaluation.site.root / film.entry.name)
        errors.append(
            {
                "file": film.entry.name,
                "label": calls.task.describe(film.labels),
                "prediction": calls.spoken(predictions[index]),
                "probability": sureness[index],
                "warning": evaluation.warnings[index],
                "picture": plots.picture(grey) if isinstance(grey, Image.Image) else None,
            }
        )
    return errors


def check_report_path(path: Path, title: str = TITLE) -> None:
    """A file is replaced only if it is a page of the same kind, whose title starts so."""
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: --report takes the name of an .html file. Choose another.")
    if not path.parent.is_dir():
        raise InputError(f"{path}: its folder does not exist. Make it, or choose another --report.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(1000)
        if start and not (_OURS in start and f"<title>{title} ".encode() in start):
            raise InputError(
                f"{path}: exists and is not an earlier report of this command, so it was kept. Choose another."
            )


def write_report(evaluation: Evaluation, summary: dict[str, Any], path: Path) -> None:
    histograms = ScoreHistograms.fine(evaluation.scored)
    page = render(
        "cxrfed.client.inference",
        "site.html",
        heading=TITLE,
        site=evaluation.site.folder.resolve().name,
        record=evaluation.record,
        synthetic=evaluation.record.synthetic,
        summary=summary,
        thresholds=" ".join(describe_thresholds(evaluation.record.thresholds)),
        verdict=of_hospital(evaluation.record.task, evaluation.site.folder.resolve().name, summary),
        curves=plots.curves(histograms, evaluation.record.task.classes),
        reliability=plots.reliability(histograms, evaluation.record.task.classes),
        errors=_confident_errors(evaluation),
    )
    write_whole(path, page, private=True)
