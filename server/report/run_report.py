"""A run's report.html."""

from cxrfed.common.config.fields import SPLITS
from cxrfed.common.figures import describe_thresholds, lead_figure, which_sites, within_rows
from cxrfed.common.models.lineage import SEEN_BY_PACKAGED_WEIGHTS, START_NAMES
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.task.task import Task
from cxrfed.common.verdict import of_run
from cxrfed.server.jobs.checkpoint import History
from cxrfed.server.report.results import Results
from cxrfed.server.report.tripod import tripod_items

_KEPT_BY = {"auroc": "AUROC", "balanced_accuracy": "balanced accuracy", "auprc": "AU-PRC"}


def _learning_curves(history: History, task: Task) -> str | None:
    lead = "val_auroc" if task.healthy is None else "val_healthy_against_sick"
    losses = {"train_loss": "training loss", "val_loss": "validation loss"}
    figures = {lead: "validation AUROC within sites", "val_balanced_accuracy": "validation balanced accuracy"}
    return plots.by_round({"": history.rounds}, [losses, figures], history.best_round)


def render_run(results: Results) -> str:
    task, metrics, history = results.settings.task, results.metrics, results.history
    test, whole = metrics["test"], results.test.together
    used = {name for site in metrics["data"].values() for counts in site["films"].values() for name in counts}
    root = lead_figure(task)[1]
    only_external = bool(test["external"]) and not test["sites"]
    validated = any(
        results.settings.recipe.keep_by in site
        for line in history.rounds
        for site in line.get("val_by_site", {}).values()
    )
    return render(
        "cxrfed.server.report",
        "run.html",
        results=results,
        verdict=of_run(metrics),
        thresholds=" ".join(describe_thresholds(results.decision.thresholds)),
        metrics=metrics,
        settings=results.settings,
        history=history,
        synthetic=results.synthetic,
        labels=[name for name in task.labels if name in used or name in task.classes],
        splits=SPLITS,
        START_NAMES=START_NAMES,
        SEEN_BY_PACKAGED_WEIGHTS=SEEN_BY_PACKAGED_WEIGHTS,
        which_sites=which_sites,
        root=root,
        only_external=only_external,
        tripod=tripod_items(results),
        within=within_rows(test["external_within" if only_external else "within"], task),
        rows=[
            *test["sites"].items(),
            *([] if only_external else [("All sites together", test["all"])]),
            *((f"{name} (external)", summary) for name, summary in test["external"].items()),
        ],
        kept_by=_KEPT_BY[results.settings.recipe.keep_by] if validated else None,
        curves=whole.pooled and plots.curves(whole.pooled, task.classes, exact=False),
        reliability=whole.pooled and plots.reliability(whole.pooled, task.classes),
        learning_curves=_learning_curves(history, task),
    )
