"""A run's report.html, with its tables and figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cxrfed.common.config.settings import Settings
from cxrfed.common.figures import describe_thresholds, lead_figure, which_sites
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.records.lineage import SEEN_BY_PACKAGED_WEIGHTS, START_NAMES
from cxrfed.server.report.films import films_section
from cxrfed.server.report.results import RunResults
from cxrfed.server.report.tables import films_csv, results_csv, write_report
from cxrfed.server.report.tripod import tripod_items


def _learning_curves(results: RunResults, rounds: Sequence[Mapping[str, Any]]) -> dict[str, str | None]:
    lead = "val_auroc" if results.task.healthy is None else "val_healthy_against_sick"
    charts = {
        "loss": {"train_loss": "training loss", "val_loss": "validation loss"},
        "validation": {lead: "validation AUROC within sites", "val_balanced_accuracy": "validation balanced accuracy"},
    }
    return {name: plots.by_round({"": rounds}, [series], results.kept_round) for name, series in charts.items()}


def write_run_report(
    folder: Path,
    results: RunResults,
    settings: Settings,
    rounds: Sequence[Mapping[str, Any]],
    scores: ScoreHistograms | None,
) -> None:
    """`rounds` are the lines of rounds.jsonl, and `scores` the sum over the federation's sites."""
    task = results.task
    page = render(
        "cxrfed.server.report",
        "run.html",
        name=folder.resolve().name,
        results=results,
        settings=settings,
        rounds=rounds,
        synthetic=results.synthetic,
        thresholds=" ".join(describe_thresholds(results.thresholds)),
        START_NAMES=START_NAMES,
        SEEN_BY_PACKAGED_WEIGHTS=SEEN_BY_PACKAGED_WEIGHTS,
        which_sites=which_sites,
        root=lead_figure(task)[1],
        films=films_section(results),
        tripod=tripod_items(results, settings),
        curves=scores and plots.curves(scores, task.classes, exact=False),
        reliability=scores and plots.reliability(scores, task.classes),
        learning_curves=_learning_curves(results, rounds),
    )
    write_report(folder, page, {"results": results_csv(results.test.places), "films": films_csv(results)})
