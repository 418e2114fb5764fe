"""The final test of the kept model, and metrics.json."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

import cxrfed
from cxrfed.common.config.fields import SPLITS, Start
from cxrfed.common.config.settings import Settings, Simulation
from cxrfed.common.figures import describe_limits
from cxrfed.common.models.metadata import Guarantee, ModelRecord, OperatingPoint
from cxrfed.common.protocol.messages import Description, Evaluate, Plan
from cxrfed.common.storage import to_plain
from cxrfed.server.federation.contributors import exposures
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Reason, explain
from cxrfed.server.jobs.calibration import pair_contributors
from cxrfed.server.jobs.checkpoint import History
from cxrfed.server.jobs.pooling import pooled_group
from cxrfed.server.report.contributions import contributions
from cxrfed.server.report.groups import Group, SiteResults
from cxrfed.server.report.notes import notes_on_kept_round, notes_on_patient_ids, notes_on_results
from cxrfed.server.report.shortcut import Audit, audit


def _holdings(description: Description, names: tuple[str, ...]) -> dict[str, Any]:
    return {
        "films": {
            split: {name: count for name, count in zip(names, counts) if count}
            for split, counts in zip(SPLITS, description.films)
        },
        "patients": dict(zip(SPLITS, description.patients)),
        "withheld": {split: [names[label] for label in labels] for split, labels in zip(SPLITS, description.withheld)},
        "left_out": description.left_out,
    }


@dataclass(frozen=True)
class Results:
    settings: Settings
    history: History
    test: SiteResults
    audit: Audit | None
    synthetic: bool
    plan: Plan
    guarantee: Guarantee | None
    decision: OperatingPoint
    holders: list[list[str]]  # [pair]: the sites that hold both its answers
    contributors: list[list[str]]  # [pair]: those of them whose updates for it are in the kept model
    notes: Sequence[str] = ()  # on the calibration
    evaluated: ModelRecord | None = None  # the model, if the job only tested it

    @property
    def start(self) -> Start | None:
        return self.history.earlier[0].start if self.history.earlier else self.settings.model.start

    def _pairs(self) -> list[dict[str, Any]]:
        return [
            {
                "title": pair.title,
                "held_by": held_by,
                "taught_by": trained_by,
                "verdict": judgement and judgement.verdict.value,
                "validation_auroc": judgement and judgement.auroc and to_plain(judgement.auroc),
            }
            for pair, held_by, trained_by, judgement in zip(
                self.settings.task.pairs, self.holders, self.contributors, self.decision.judgements or repeat(None)
            )
        ]

    @cached_property
    def metrics(self) -> dict[str, Any]:
        history, settings = self.history, self.settings
        parts = {} if self.evaluated else contributions(history)
        return {
            "job": self.plan.study.job,
            "run": self.plan.run,
            "earlier": [to_plain(each) for each in history.earlier],
            "start": self.start,
            "extended_after": history.extended_after,
            "cancelled": history.cancelled,
            "rounds": len(history.rounds),
            "kept_round": history.best_round,
            "version": cxrfed.__version__,
            "classes": settings.task.names,
            "task": to_plain(settings.task),
            "thresholds": self.decision.thresholds,
            "calibrated": self.decision.calibrated,
            "synthetic": self.synthetic,
            "pooled_sources": isinstance(settings, Simulation) and settings.partition.by not in ("folder", "column"),
            "secure_aggregation": self.plan.secure,
            "privacy": self.guarantee and to_plain(self.guarantee),
            "distinctions": [] if self.evaluated else self._pairs(),
            "limits": describe_limits(settings.task, self.decision),
            "test": self.test.summary(),
            "notes": [
                *notes_on_patient_ids(history),
                *notes_on_kept_round(history),
                *notes_on_results(self.test, self.plan),
                *self.notes,
            ],
            "exposures": exposures(self.plan, [line["contributors"] for line in history.rounds]),
            "untested": self.test.untested,
            "shortcut": self.audit and to_plain(self.audit),
            "contributions": {name: to_plain(each) for name, each in parts.items()},
            "data": {
                site: _holdings(each, settings.task.labels) for site, each in sorted(history.descriptions.items())
            },
        }


def score_at_sites(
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
    history: History,
    synthetic: bool,
    absent: dict[str, Reason],
    notes: Sequence[str] = (),
) -> Results:
    plan = request.plan
    test, blanked, spent = score_at_sites(federation, request, absent)
    training = {name: np.array(history.descriptions[name].films[0]) for name in test.sites}
    epsilon = {name: spent.get(name) for name in sorted(history.descriptions)}
    return Results(
        settings,
        history,
        test,
        audit(
            training,
            test.together.metrics,
            {name: each.metrics for name, each in test.sites.items()},
            blanked.metrics if blanked else None,
        ),
        synthetic,
        plan,
        Guarantee(plan.privacy.delta, epsilon) if plan.privacy.on else None,
        request.decision,
        *pair_contributors(federation, history),
        notes,
    )
