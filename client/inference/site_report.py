"""A hospital's own report. It shows films and their names, so it stays at the hospital."""

import datetime
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cxrfed.client.images.decode import read_film
from cxrfed.client.inference.evaluate import Evaluation, describe_left_out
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
    """The surest of each kind in turn, so that frequent false alarms do not crowd out the films that were missed."""
    scored = evaluation.scored
    calls, task, chances = scored.calls, scored.task, np.exp(scored.log_probabilities)
    kinds: dict[tuple[bool, str], list[tuple[float, int, float]]] = defaultdict(list)
    for place, topic in np.argwhere(~calls.right[scored.labels, scored.predictions] & (scored.labels != UNKNOWN)):
        label, call = scored.labels[place, topic], scored.predictions[place, topic]
        is_missed = call == task.healthy or call not in task.named
        name, classes = (
            (task.labels[label], task.members[label]) if is_missed else (calls.names[call], calls.covers[call])
        )
        kinds[is_missed, name].append((chances[place] @ calls.covers[call], place, chances[place] @ classes))
    ranked = (
        (rank, not is_missed, name, place, probability)
        for (is_missed, name), own in kinds.items()
        for rank, (_, place, probability) in enumerate(sorted(own, reverse=True))
    )
    errors = []
    for _, is_called, name, place, probability in sorted(ranked)[:_ERRORS_SHOWN]:
        film = evaluation.films[place]
        _, grey = read_film(evaluation.site.root / film.entry.name)
        errors.append(
            {
                "file": film.entry.name,
                "label": task.describe(film.labels),
                "missed": not is_called,
                "name": name,
                "probability": probability,
                "among": len(kinds[not is_called, name]),
                "warning": evaluation.warnings[place],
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


def write_site_report(evaluation: Evaluation, summary: dict[str, Any], path: Path) -> None:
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
        today=datetime.date.today().isoformat(),
        left_out=list(describe_left_out(evaluation.site)),
        errors=_confident_errors(evaluation),
    )
    write_whole(path, page, private=True)
