"""A hospital's own report. It shows films and their names, so it stays at the hospital."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cxrfed.client.images.decode import read_film
from cxrfed.client.inference.evaluate import Evaluation
from cxrfed.common.errors import InputError
from cxrfed.common.labels import label_members, label_names
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.storage import write_whole

_ERRORS_SHOWN = 12


def _confident_errors(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Wrong predictions, by how little probability the label got."""
    classes, scores = evaluation.record.classes, evaluation.scores
    allowed, predictions = label_members(classes)[evaluation.film_set.labels], evaluation.model.decide(scores)
    wrong = np.flatnonzero(~allowed[np.arange(len(scores)), predictions])
    errors = []
    for index in wrong[np.argsort((np.exp(scores) * allowed).sum(axis=1)[wrong])][:_ERRORS_SHOWN]:
        film = evaluation.films[index]
        _, grey = read_film(evaluation.site.root / film.entry.name)
        errors.append(
            {
                "file": film.entry.name,
                "label": label_names(classes)[film.label],
                "prediction": classes[predictions[index]],
                "probability": np.exp(scores[index, predictions[index]]),
                "warning": evaluation.warnings[index],
                "picture": plots.picture(grey) if isinstance(grey, Image.Image) else None,
            }
        )
    return errors


def check_report_path(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: --report takes the name of an .html file. Choose another.")


def write_report(evaluation: Evaluation, summary: dict[str, Any], path: Path) -> None:
    histograms = ScoreHistograms.fine(evaluation.scored)
    page = render(
        "cxrfed.client.inference",
        "site.html",
        site=evaluation.site.folder.resolve().name,
        record=evaluation.record,
        synthetic=evaluation.record.synthetic,
        summary=summary,
        curves=plots.curves(histograms, evaluation.record.classes),
        reliability=plots.reliability(histograms, evaluation.record.classes),
        errors=_confident_errors(evaluation),
    )
    write_whole(path, page, private=True)
