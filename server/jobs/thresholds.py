"""The thresholds that a run sets from its sites' validation films."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.common.figures import listed
from cxrfed.common.metrics.thresholds import (
    CONFIDENCE,
    answers_to_cut,
    patients_needed,
    threshold_at,
    threshold_for_f1,
    thresholded_classes,
)
from cxrfed.common.protocol.messages import BinScores, Evaluate, Request, Weights
from cxrfed.common.records.metadata import OperatingPoint
from cxrfed.common.task.calls import Calls
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.roster import Roster
from cxrfed.server.jobs.pooling import summed_histograms

_USUAL_FLOOR = 5  # policy.min_patients, unless a site has set it

Ask = Callable[[Request, Collection[str]], dict[str, Any]]


def check_threshold(settings: Settings, roster: Roster) -> None:
    task = settings.task
    if isinstance(settings.threshold, float) and not roster.films("val")[list(task.focus)].any():
        raise InputError(
            f"threshold={settings.threshold}: no site has enough validation patients of "
            f"{listed([task.classes[index] for index in task.focus], 'or')} to report on. Add some, or start a new "
            "run with threshold=none."
        )


def _too_few(calls: Calls, index: int, sensitivity: float) -> str:
    needed = patients_needed(sensitivity, CONFIDENCE, _USUAL_FLOOR * len(answers_to_cut(calls, index)))
    cause = "no number of patients can promise a sensitivity of 1"
    if needed:
        cause = (
            f"to promise a sensitivity of {sensitivity:g} without giving away one patient's score, a site needs "
            f"{needed:,} validation patients with it (at a policy.min_patients of {_USUAL_FLOOR}), whose scores "
            "differ. No site that answered has them"
        )
    return (
        f"No threshold is set for {calls.task.classes[index]}: {cause}. "
        "Each hospital can set its own from far fewer patients, with `flwr-client calibrate`."
    )


def find_thresholds(
    settings: Settings, kept: Weights, decision: OperatingPoint, rates: np.ndarray, federation: Federation, ask: Ask
) -> tuple[dict[str, float], list[str]]:
    """By answer, and notes on those that could not be set. `rates` are the classes' base rates."""
    task, rule, plan, trainers = settings.task, settings.threshold, federation.plan, federation.roster.trainers
    calls = decision.calls(task)
    if plan.privacy.on or not (classes := thresholded_classes(calls, rule)):
        return {}, []
    if isinstance(rule, str):
        request = BinScores(plan, kept, "val", decision=decision, for_threshold=True)
        total = summed_histograms(federation, request, trainers, partly=True)
        best = {task.classes[i]: threshold_for_f1(total, i, rates[i]) if total else None for i in classes}
        unset = [name for name, value in best.items() if not value]
        who = "too few sites for a secure sum" if plan.min_contributors > 1 else "no site"
        note = f"No threshold is set for {listed(unset)}: {who} had validation results both with and without it."
        return {name: value for name, value in best.items() if value}, [note] if unset else []

    replies = ask(Evaluate(plan, kept, "val", decision=decision, sensitivity=rule), trainers)
    thresholds, notes = dict[str, float](), list[str]()
    for index in classes:
        answers = answers_to_cut(calls, index)
        cuts = {name: [reply.cuts[answer] for answer in answers] for name, reply in replies.items() if reply.cuts}
        if not (able := {name: own for name, own in cuts.items() if None not in own}):
            notes.append(_too_few(calls, index, rule))
            continue
        # The lowest of the sites' own cuts keeps the promise at every one of them.
        lowest = np.min(list(able.values()), axis=0)
        thresholds |= {task.answers[answer]: threshold_at(edge) for answer, edge in zip(answers, lowest)}
        if others := [name for name in trainers if name not in able]:
            notes.append(
                f"The sensitivity for {task.classes[index]} is not promised at {listed(sorted(others))}, where too "
                "few validation patients have it."
            )
    return thresholds, notes
