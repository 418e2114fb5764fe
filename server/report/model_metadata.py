"""What a run's results say about its model, for model.json and the card."""

from dataclasses import replace

from cxrfed.common.config.settings import Settings
from cxrfed.common.figures import estimate_in, headline
from cxrfed.common.metrics.summary import MetricsSummary
from cxrfed.common.records.lineage import composed
from cxrfed.common.records.metadata import Guarantee, ModelMetadata, OperatingPoint, Provenance, Tested, fitting
from cxrfed.common.task.task import Task
from cxrfed.server.report.results import ALL_SITES, RunResults


def _tested(name: str, summary: MetricsSummary, task: Task) -> Tested:
    figures = {title: estimate_in(summary, *each) for title, each in headline(task, summary).items()}
    return Tested(name, summary["n"], figures, tuple(summary["classes_left_out"]))


def model_metadata(results: RunResults, settings: Settings, decision: OperatingPoint) -> ModelMetadata:
    test, task, audit = results.test, results.task, results.shortcut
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
        rounds=results.rounds,
        kept_round=results.kept_round,
        seed=settings.seed,
        pretrained=results.start != "random",
        secure=results.secure_aggregation,
        threshold_rule=settings.threshold,
        training_films={name: results.data[name].films["train"] for name in results.trained_at},
        results=tuple(_tested(name, each, task) for name, each in [(ALL_SITES, test.all), *test.sites.items()]),
        external=tuple(_tested(name, each, task) for name, each in test.external.items()),
        calibration_error=test.all["calibration_error"],
        audit=scores,
        findings=tuple(map(fitting, audit.findings + audit.caveats if audit else ())),
        version=results.version,
        within_sites={fitting(title): estimate for title, estimate in test.within.rows(task).items()},
        contributions=results.contributions,
        notes=tuple(map(fitting, (*results.notes_on_films, *results.notes))),
        exposures=tuple(map(fitting, results.exposures)),
        # The card tells the limits as they now stand, since a hospital's own films can lift one.
        verdict=replace(results, limits=()).verdict(),
        pooled_sources=results.pooled_sources,
        start=results.start,
        populations={name: results.data[name].population for name in results.trained_at},
    )
    own = results.privacy
    return ModelMetadata(
        **vars(decision),
        run=results.run,
        synthetic=results.synthetic,
        privacy=own and Guarantee(*composed(own.delta, own.epsilon, results.earlier)),
        provenance=provenance,
        earlier=results.earlier,
        run_privacy=own if results.earlier else None,
    )
