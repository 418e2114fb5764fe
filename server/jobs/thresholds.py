"""The thresholds that a run sets from its sites' validation films."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.common.figures import listed
from cxrfed.common.metrics.thresholds import threshold_at, threshold_for_f1, thresholded_classes
from cxrfed.common.models.metadata import OperatingPoint
from cxrfed.common.protocol.messages import BinScores, Evaluate, Request, Weights
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.roster import Roster
from cxrfed.server.jobs.pooling import summed_histograms

Ask = Callable[[Request, Collection[str]], dict[str, Any]]


def check_threshold(settings: Settings, roster: Roster) -> None:
    task = settings.task
    if isinstance(settings.threshold, float) and not roster.films("val")[list(task.focus)].any():
        raise InputError(
            f"threshold={settings.threshold}: no site has enough validation patients of "
            f"{listed([task.classes[index] for index in task.focus], 'or')} to report on. "
            "Add some, or start anew with threshold=none."
        )


def find_thresholds(
    settings: Settings, kept: Weights, decision: OperatingPoint, rates: np.ndarray, federation: Federation, ask: Ask
) -> tuple[dict[str, float], list[str]]:
    """By answer, and notes on those that could not be set. `rates` are the classes' base rates."""
    task, rule, plan, trainers = settings.task, settings.threshold, federation.plan, federation.roster.trainers
    if plan.privacy.on or not (classes := thresholded_classes(decision.calls(task), rule)):
        return {}, []
    if isinstance(rule, str):
        request = BinScores(plan, kept, "val", decision=decision, for_threshold=True)
        total = summed_histograms(federation, request, trainers, partly=True)
        found = {task.classes[i]: threshold_for_f1(total, i, rates[i]) for i in classes} if total else {}
    else:
        replies = ask(Evaluate(plan, kept, "val", decision=decision, sensitivity=rule), trainers)
        # The lowest of the sites' own cuts reaches that sensitivity at every one of them.
        by_answer = zip(task.answers, zip(*(reply.cuts for reply in replies.values() if reply.cuts)))
        found = {name: threshold_at(min(edges)) for name, cuts in by_answer if (edges := set(cuts) - {None})}
    thresholds = {name: value for name, value in found.items() if value}
    unset = [task.classes[i] for i in classes if thresholds.keys().isdisjoint(np.array(task.answers)[task.path(i)])]
    who = "too few sites for a secure sum" if plan.min_contributors > 1 else "no site"
    note = f"No threshold is set for {listed(unset)}: {who} had validation results both with and without it."
    return thresholds, [note] if unset else []
