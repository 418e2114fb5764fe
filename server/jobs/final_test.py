"""The final test of a model, and the record of all that its job found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat

import numpy as np

import cxrfed
from cxrfed.common.config.settings import Settings, Simulation
from cxrfed.common.fields import SPLITS
from cxrfed.common.figures import describe_limits
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.protocol.messages import Description, Evaluate
from cxrfed.common.records.metadata import Guarantee, OperatingPoint
from cxrfed.server.federation.contributors import exposures
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Reason, explain
from cxrfed.server.jobs.calibration import pair_contributors
from cxrfed.server.jobs.checkpoint import RunHistory
from cxrfed.server.jobs.contributions import contributions
from cxrfed.server.jobs.groups import Group, SiteResults
from cxrfed.server.jobs.notes import notes_on_kept_round, notes_on_patient_ids, notes_on_results
from cxrfed.server.jobs.pooling import pooled_group
from cxrfed.server.report.migrations import UNKNOWN_CAUSE
from cxrfed.server.report.results import Distinction, RunResults, SiteData
from cxrfed.server.report.shortcut import audit

_NOT_FRONTAL = "labelled, but does not look like an upright frontal chest film"
_FIGURE_NAMES = {"auroc": "AUROC", "balanced_accuracy": "balanced accuracy", "auprc": "AU-PRC"}


@dataclass(frozen=True)
class KnownFilms:
    """What is known of the films without asking the sites. That is much in a simulation."""

    synthetic: bool = False
    usable: Mapping[str, int] = field(default_factory=dict)  # by site
    left_out: Mapping[str, dict[str, int]] = field(default_factory=dict)  # by site and cause
    left_out_before_dealing: dict[str, int] = field(default_factory=dict)


def _site_data(name: str, description: Description, labels: tuple[str, ...], known: KnownFilms) -> SiteData:
    causes = {UNKNOWN_CAUSE: description.left_out, _NOT_FRONTAL: description.not_frontal}
    reported = {cause: files for cause, files in causes.items() if files}
    return SiteData(
        films={
            split: {label: count for label, count in zip(labels, counts) if count}
            for split, counts in zip(SPLITS, description.films)
        },
        patients=dict(zip(SPLITS, description.patients)),
        withheld={split: [labels[index] for index in few] for split, few in zip(SPLITS, description.withheld)},
        left_out=known.left_out.get(name, reported),
        population=description.population,
        usable=known.usable.get(name),
    )


def _distinctions(federation: Federation, history: RunHistory, decision: OperatingPoint) -> tuple[Distinction, ...]:
    pairs, judgements = federation.plan.model.task.pairs, decision.judgements or repeat(None)
    return tuple(
        Distinction(
            pair.title, held_by, taught_by, judged.verdict if judged else None, judged.auroc if judged else None
        )
        for pair, held_by, taught_by, judged in zip(pairs, *pair_contributors(federation, history), judgements)
    )


def _balancing(settings: Settings) -> tuple[str, ...]:
    """Private training has no use for the recipe's weights. It weights the classes unless it trains within sites."""
    recipe, is_private = settings.recipe, settings.privacy.on
    methods = {
        "each site's class shares were added to the logits in training": recipe.within_site,
        "classes were weighted in the loss": not recipe.within_site if is_private else recipe.class_weights,
        f"films were resampled ({recipe.training_set})": recipe.training_set != "raw" and not is_private,
    }
    return tuple(method for method, was_used in methods.items() if was_used)


def _score_at_sites(
    federation: Federation, request: Evaluate, absent: dict[str, Reason]
) -> tuple[SiteResults, Group | None, dict[str, float | None]]:
    """The results, those of the training sites with the lungs blanked, and the ε that each site says it has spent."""
    calls, external = request.decision.calls(federation.plan.model.task), federation.roster.external
    replies = federation.query(request, lambda: federation.roster.described)
    scores = dict(sorted(replies.ok.items()))
    inside = {name: each for name, each in scores.items() if name not in external}
    results = SiteResults(
        pooled_group(federation, request, inside),
        {name: Group(calls, [each]) for name, each in inside.items()},
        {name: Group(calls, [each]) for name, each in scores.items() if name in external},
        {name: explain(why) for name, why in (absent | replies.failures).items() if name not in scores},
    )
    blanking = replace(request, blank_lungs=True)
    without_lungs = federation.query(blanking, list(inside), quorum=False)
    blanked = None if without_lungs.failures else pooled_group(federation, blanking, without_lungs.ok)
    spent = {name: getattr(each, "epsilon", None) for name, each in (scores | without_lungs.ok).items()}
    return results, blanked, spent


def final_test(
    settings: Settings,
    request: Evaluate,
    federation: Federation,
    history: RunHistory,
    known: KnownFilms,
    absent: dict[str, Reason],
    notes: Sequence[str] = (),
) -> tuple[RunResults, ScoreHistograms | None]:
    """Also the sum of the sites' scores, which only the report's curves are drawn from."""
    plan, decision, task, recipe = request.plan, request.decision, settings.task, settings.recipe
    test, blanked, spent = _score_at_sites(federation, request, absent)
    descriptions, trained = dict(sorted(history.descriptions.items())), plan.study.job == "train"
    judged = (site for line in history.rounds for site in line.get("val_by_site", {}).values())
    results = RunResults(
        job="train" if trained else "evaluate",
        run=plan.run,
        version=cxrfed.__version__,
        earlier=tuple(history.earlier),
        start=history.earlier[0].start if history.earlier else settings.model.start,
        extended_after=tuple(history.extended_after),
        cancelled=history.cancelled,
        rounds=len(history.rounds),
        kept_round=history.kept_round,
        kept_by=_FIGURE_NAMES[recipe.keep_by] if any(recipe.keep_by in site for site in judged) else None,
        given_up=tuple((event.round, event.why) for event in history.given_up),
        balancing=_balancing(settings) if trained else (),
        classes=task.names,
        task=task,
        thresholds=decision.thresholds,
        calibrated=decision.calibrated,
        base_rates={name: rate for name, rate in zip(task.classes, decision.base_rates) if name in task.names},
        synthetic=known.synthetic or any(each.synthetic for each in history.earlier),
        pooled_sources=isinstance(settings, Simulation) and settings.partition.by not in ("folder", "column"),
        secure_aggregation=plan.secure,
        min_contributors=plan.min_contributors,
        privacy=Guarantee(plan.privacy.delta, {n: spent.get(n) for n in descriptions}) if plan.privacy.on else None,
        distinctions=_distinctions(federation, history, decision) if trained else (),
        limits=tuple(describe_limits(task, decision)),
        test=test.summary(),
        notes=(*notes_on_patient_ids(history), *notes_on_kept_round(history), *notes_on_results(test, plan), *notes),
        exposures=tuple(exposures(plan, [line["contributors"] for line in history.rounds])),
        untested=test.untested,
        shortcut=audit(
            {name: np.array(descriptions[name].films[0]) for name in test.sites},
            test.together.metrics,
            {name: each.metrics for name, each in test.sites.items()},
            blanked.metrics if blanked else None,
        ),
        contributions=contributions(history) if trained else {},
        data={name: _site_data(name, each, task.labels, known) for name, each in descriptions.items()},
        left_out=known.left_out_before_dealing,
    )
    return results, test.together.pooled
