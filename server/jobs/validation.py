"""Validating a round's model."""

from collections.abc import Collection
from typing import Any

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.metrics.calibration import base_rates, with_base_rates
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.protocol.messages import Evaluate
from cxrfed.common.records.metadata import OperatingPoint
from cxrfed.common.task.calls import Calls
from cxrfed.server.federation.contributors import contributors
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Reason
from cxrfed.server.jobs.checkpoint import SiteFigures
from cxrfed.server.jobs.model_selection import within_sites

UNMEASURED: dict[str, Any] = {
    **dict.fromkeys(("val_films", "val_loss", "val_accuracy", "val_balanced_accuracy", "val_auprc")),
    **dict.fromkeys(("val_auroc", "val_healthy_against_sick", "val_among_sick")),
    "val_by_site": {},
}


def raw_decision(federation: Federation) -> OperatingPoint:
    """The network's outputs as they are, with the base rates that training within sites keeps out of them."""
    task = federation.plan.model.task
    if not federation.plan.recipe.within_site:
        return OperatingPoint()
    return with_base_rates(task, base_rates(federation.roster.training_films(), task))


def _site_figures(site: Metrics, learnt: list[int]) -> SiteFigures:
    """Each figure that a round may be kept by, with the site's weight in it. A site with one class has none."""
    task, tally, films = site.task, site.tally, site.films
    parts = {
        "auroc": [(value, site.contrast_size(index)) for index in learnt if (value := tally.auroc[index]) is not None],
        "auprc": [
            (value, site.contrast_size(task.class_contrast[index]))
            for index in task.focus
            if (value := tally.auprc[index]) is not None
        ],
    }
    if len(site.calls.balanced_groups(films)) > 1 and (balanced := site.balanced_accuracy()):
        weight = films.sum() - films @ films / films.sum()
        parts["balanced_accuracy"] = [(balanced.value, weight)]
        if not any(value is not None for value in tally.auroc):
            # Coarse labels give no AUROC for any pair. This is the AUROC of the predictions themselves.
            parts["auroc"] = [(balanced.value, weight / 2)]
    sums = {name: np.array(each).T for name, each in parts.items() if each}
    return {
        name: (round(float(np.average(values, weights=weights)), 6), round(float(weights.sum()), 3))
        for name, (values, weights) in sums.items()
    }


def validate(
    federation: Federation, settings: Settings, vector: np.ndarray, sites: Collection[str]
) -> tuple[dict[str, Any], dict[str, Reason]]:
    """The figures for a line in rounds.jsonl, and why any site gave none."""
    weights, calls = federation.layout.pack(vector, halve=settings.wire_bits == 16), Calls(settings.task)
    federation.progress.begin("validating")
    request = Evaluate(federation.plan, weights, "val", decision=raw_decision(federation))
    replies = federation.query(request, sites, quorum=False)
    tallies = {name: scores.tally for name, scores in sorted(replies.ok.items())}
    counts = np.array(contributors(federation).counts)
    learnt = [index for index, pair in enumerate(calls.task.pairs) if counts[list(pair.answers)].all()]
    by_site = {name: each for name, tally in tallies.items() if (each := _site_figures(Metrics(tally, calls), learnt))}
    total = Metrics.of_sites(list(tallies.values()), calls)
    films = calls.task.total(total.films)
    estimates = {
        f"val_{name}": getattr(total, name)()
        for name in ("accuracy", "balanced_accuracy", "healthy_against_sick", "among_sick")
    }
    measured = {
        "val_films": films,
        "val_loss": total.tally.loss if films else None,
        "val_auprc": within_sites(by_site, "auprc"),
        "val_auroc": within_sites(by_site, "auroc"),
        **{name: estimate and estimate.value for name, estimate in estimates.items()},
        "val_by_site": by_site,
    }
    return measured, replies.failures
