"""What a run's results say about its model, for model.json and the card."""

from typing import Any

import cxrfed
from cxrfed.common.figures import estimate_in, headline, within_rows
from cxrfed.common.models.lineage import composed
from cxrfed.common.models.metadata import Guarantee, ModelMetadata, Provenance, Tested, fitting
from cxrfed.common.task.task import Task
from cxrfed.common.verdict import of_run
from cxrfed.server.report.contributions import contributions
from cxrfed.server.report.results import Results


def _tested(name: str, summary: dict[str, Any], task: Task) -> Tested:
    figures = {title: estimate_in(summary, *each) for title, each in headline(task, summary).items()}
    return Tested(name, summary["n"], figures, tuple(summary["classes_left_out"]))


def model_metadata(results: Results) -> ModelMetadata:
    settings, audit, metrics = results.settings, results.audit, results.metrics
    test, parts = metrics["test"], contributions(results.history)
    inside = [("all sites", test["all"]), *test["sites"].items()]
    scores = {}
    if audit:
        scores = {
            "the model": audit.balanced_accuracy,
            "knowing only the site": audit.site_only,
            "with the lungs blanked": audit.blanked,
            "chance": audit.chance,
        }
    provenance = Provenance(
        recipe=settings.recipe.name,
        rounds=len(results.history.rounds),
        kept_round=results.history.best_round,
        seed=settings.seed,
        pretrained=results.start != "random",
        secure=results.plan.secure,
        threshold_rule=settings.threshold,
        training_films={
            name: metrics["data"][name]["films"]["train"] for name, part in parts.items() if part.in_kept_model
        },
        results=tuple(_tested(name, summary, settings.task) for name, summary in inside),
        external=tuple(_tested(name, summary, settings.task) for name, summary in test["external"].items()),
        calibration_error=test["all"]["calibration_error"],
        audit=scores,
        findings=tuple(map(fitting, audit.findings + audit.caveats if audit else ())),
        version=cxrfed.__version__,
        within_sites={
            fitting(title): estimate for title, estimate in within_rows(test["within"], settings.task).items()
        },
        contributions=parts,
        notes=tuple(map(fitting, metrics["notes"])),
        exposures=tuple(map(fitting, metrics["exposures"])),
        # The card tells the limits as they now stand, since a hospital's own films can lift one.
        verdict=of_run({**metrics, "limits": ()}),
        pooled_sources=metrics["pooled_sources"],
        start=results.start,
    )
    own, earlier = results.guarantee, tuple(results.history.earlier)
    return ModelMetadata(
        **vars(results.decision),
        run=results.plan.run,
        synthetic=results.synthetic,
        privacy=own and Guarantee(*composed(own.delta, own.epsilon, earlier)),
        provenance=provenance,
        earlier=earlier,
        run_privacy=own if earlier else None,
    )
