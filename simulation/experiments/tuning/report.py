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
from cxrfed.server.report.films import films_section
from cxrfed.server.report.tables import films_csv, results_csv, write_report
from cxrfed.simulation.experiments.testing import ScoredTest
from cxrfed.simulation.experiments.tuning.pipeline import Tuned

_EXAMPLES = 3


def _search_plots(tuned: Tuned) -> dict[str, str]:
    scores, reading = np.array([trial.score for trial in tuned.trials]), tuned.reading
    colours = ["C2" if number in reading.defective else "C0" for number in range(len(scores))]
    strongest = max(tuned.space, key=lambda name: abs(reading.correlations[name] or 0), default=None)
    with plots.chart() as course:
        (panel,) = course.panels
        panel.scatter(np.arange(len(scores)) + 1, scores, color=colours)
        panel.axhline(max(0, reading.limit), color="grey", linestyle=":", label="outlier limit")
        panel.set(title="Cross-validated AU-PRC", xlabel="trial")
        panel.locator_params(axis="x", integer=True)
        panel.legend()
    if not (name := reading.cause or strongest):
        return {"trial": course.address}
    with plots.chart() as against:
        (panel,) = against.panels
        panel.scatter([trial.values[name] for trial in tuned.trials], scores, color=colours)
        panel.axvline(reading.chosen[name], color="grey", linestyle="--", label="chosen")
        panel.set(title=f"By {name}", xscale="log" if tuned.space[name].log else "linear", xlabel=name)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.tick_params(which="minor", labelbottom=False)
        panel.legend()
    return {"trial": course.address, name: against.address}


def _examples(tested: ScoredTest) -> dict[str, list[str]]:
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


def write_tuning(out: Path, settings: Tuning, tuned: Tuned, tests: dict[str, ScoredTest]) -> None:
    results = tuned.run.results()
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
        run=results,
        films=films_section(results),
        search_plots=_search_plots(tuned),
        tests=shown,
        synthetic=results.synthetic,
    )
    figures = results_csv((name, each["summary"]) for name, each in shown.items())
    write_report(out, page, {"results": figures, "films": films_csv(results)}, private=True)
    rows = [
        [number + 1, *(trial.values[name] for name in tuned.space), trial.score, number in tuned.reading.defective]
        for number, trial in enumerate(tuned.trials)
    ]
    write_whole(out / "trials.csv", as_csv(["trial", *tuned.space, "auprc", "defective"], rows))
