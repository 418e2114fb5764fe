"""The page and the CSV of one tuning."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cxrfed.common.config.settings import Tuning
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import write_whole
from cxrfed.simulation.experiments.testing import Tested
from cxrfed.simulation.experiments.tuning.pipeline import Tuned

_EXAMPLES = 3


def _search_plot(tuned: Tuned) -> str:
    scores, reading = np.array([trial.score for trial in tuned.trials]), tuned.reading
    colours = ["C2" if number in reading.defective else "C0" for number in range(len(scores))]
    strongest = max(tuned.space, key=lambda name: abs(reading.correlations[name] or 0), default=None)
    with plots.two_panels() as plot:
        course, against = plot.panels
        course.scatter(np.arange(len(scores)) + 1, scores, color=colours)
        course.axhline(max(0, reading.limit), color="grey", linestyle=":", label="outlier limit")
        course.set(title="Trials", xlabel="trial", ylabel="cross-validated AU-PRC")
        course.locator_params(axis="x", integer=True)
        course.legend()
        if name := reading.cause or strongest:
            against.scatter([trial.values[name] for trial in tuned.trials], scores, color=colours)
            against.axvline(reading.chosen[name], color="grey", linestyle="--", label="chosen")
            against.set(title=f"By {name}", xscale="log" if tuned.space[name].log else "linear", xlabel=name)
            against.xaxis.set_major_formatter("{x:g}")
            against.tick_params(which="minor", labelbottom=False)
            against.legend()
    return plot.address


def _examples(tested: Tested) -> dict[str, list[str]]:
    """A few films from each cell of the confusion matrix."""
    called = tested.scored.calls.covers[tested.predictions, tested.focus].any(axis=1)
    positive, negative = tested.scored.sides(tested.focus)
    cells = {
        "true positive": positive & called,
        "false negative": positive & ~called,
        "false positive": negative & called,
        "true negative": negative & ~called,
    }
    return {
        name: [
            plots.picture(Image.fromarray(film.pixels()[0]))
            for film in tested.films[np.flatnonzero(cell)[:_EXAMPLES]].batches(1)
        ]
        for name, cell in cells.items()
    }


def write_tuning(out: Path, settings: Tuning, tuned: Tuned, tests: dict[str, Tested], synthetic: bool) -> None:
    shown: dict[str, dict[str, Any]] = {
        name: {
            "summary": tested.metrics.summary(),
            "curves": plots.curves(tested.histograms, settings.task.classes),
            "at_recall": tested.specificity_at_recall(),
            "examples": _examples(tested),
        }
        for name, tested in tests.items()
    }
    page = render(
        "cxrfed.simulation.experiments.tuning",
        "tuning.html",
        settings=settings,
        focus=", ".join(settings.task.classes[index] for index in settings.task.focus),
        tuned=tuned,
        run=tuned.run.read_metrics(),
        search_plot=_search_plot(tuned),
        tests=shown,
        synthetic=synthetic,
    )
    write_whole(out / "report.html", page, private=True)
    rows = [
        [number + 1, *(trial.values[name] for name in tuned.space), trial.score, number in tuned.reading.defective]
        for number, trial in enumerate(tuned.trials)
    ]
    write_whole(out / "trials.csv", as_csv(["trial", *tuned.space, "auprc", "defective"], rows))
