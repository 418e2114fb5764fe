"""Figures from metrics.json, written for people."""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.models.metadata import ModelRecord, OperatingPoint, Verdict
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import Task
from cxrfed.common.terminal import print_table

_NAMED_SITES = 5
_COLUMNS = 4
SYNTHETIC = "Synthetic: this model was trained on generated phantoms, not on real films."


def listed(names: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)


def which_sites(names: Sequence[str], of: Collection[str]) -> str:
    """In a line, however many they are."""
    others = sorted(set(of) - set(names))
    if len(names) <= _NAMED_SITES:
        return ", ".join(names) or "no site"
    if len(others) > _NAMED_SITES:
        return f"{len(names)} of the {len(names) + len(others)} sites"
    return f"every site but {listed(others)}" if others else f"all {len(names)} sites"


def with_interval(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} ({estimate.low:.2f}–{estimate.high:.2f})"


def lead_figure(task: Task) -> tuple[str, str]:
    """The AUROC within sites that reports lead with: its key in a summary, and what it compares."""
    if task.healthy is None:
        return "mean_auroc", task.pairs[0].title if len(task.pairs) == 1 else "mean"
    if task.classes[task.healthy].casefold() in ("normal", "healthy", "no finding"):
        return "healthy_against_sick", "healthy against sick"
    return "healthy_against_sick", task.pairs[0].title


_LIMITS = {
    Verdict.NOT_LEARNT: "The model can't {tell}: no site had enough patients of both. {instead}",
    Verdict.WITHHELD: (
        "The model can't {tell}: too few sites had enough patients of both for a secure sum to hide their updates, "
        "so that part was withheld. {instead}"
    ),
    Verdict.UNSUPPORTED: "The model can't {tell}: no comparison within sites shows that it does{measured}. {instead}",
    Verdict.UNCONFIRMED: "The model seems to {tell}, but on too few validation patients to be sure{measured}.",
    Verdict.UNCHECKED: "It has not been checked on validation films that the model can {tell}.",
}


def _instead(task: Task, calls: Calls, sides: np.ndarray) -> str:
    names = [f'"{calls.names[index]}"' for index in calls.possible if calls.covers[index][sides.any(axis=0)].all()]
    return f"So it answers {listed(names, 'or')}." if names else "So each of its answers leaves both open."


def describe_limits(task: Task, decision: OperatingPoint) -> list[str]:
    """A sentence or two for each pair of answers that the model is not shown to tell apart. Findings share theirs."""
    lines, findings = [], defaultdict(list)
    for pair, sides, judgement in zip(task.pairs, task.contrasts, decision.judgements):
        measured = f"; validation AUROC {with_interval(judgement.auroc)}" if judgement.auroc else ""
        if task.questions[pair.question].is_finding:
            findings[judgement.verdict].append((pair.title, measured))
        elif judgement.verdict in _LIMITS:
            tell = "tell {} from {}".format(*map(task.spelt, pair.answers))
            instead = _instead(task, decision.calls(task), sides)
            lines.append(_LIMITS[judgement.verdict].format(tell=tell, measured=measured, instead=instead))
    for verdict in (each for each in _LIMITS if each in findings):
        names, figures = zip(*findings[verdict])
        which = "that finding nor rules it" if len(names) == 1 else "these findings nor rules them"
        lines.append(
            _LIMITS[verdict]
            .replace("patients of both", "patients with and without it")
            .format(
                tell=f"tell whether a film shows {listed(names, 'or')}",
                measured=figures[0] * (len(names) == 1),
                instead=f"So it neither calls {which} out.",
            )
        )
    return lines


def describe_thresholds(thresholds: dict[str, float]) -> list[str]:
    calls = [f"{name} from a probability of {value:.3g}" for name, value in list(thresholds.items())[:1]]
    calls += [f"{name} from {value:.3g}" for name, value in list(thresholds.items())[1:]]
    return [f"A film is called {listed(calls)}."] * bool(calls)


def describe_decision(record: ModelRecord) -> str:
    calibrated = f"Probabilities are {'' if record.calibrated else 'not '}calibrated."
    return "\n".join(
        [" ".join([*describe_thresholds(record.thresholds), calibrated]), *describe_limits(record.task, record)]
    )


def _is_one_sided(summary: Mapping[str, Any]) -> bool:
    """On such films a model that flags every one has a balanced accuracy of 1."""
    rates = ((value, summary["specificity"].get(name)) for name, value in summary["sensitivity"].items())
    return bool(summary.get("classes_left_out")) and all(None in pair for pair in rates)


def estimate_in(summary: Mapping[str, Any], name: str, label: str | None = None) -> Estimate | None:
    """None also for a figure that an older metrics.json lacks."""
    value, interval = summary.get(name), summary["intervals"].get(name)
    if label is not None:
        value, interval = (summary.get(name) or {}).get(label), (interval or {}).get(label)
    elif name == "balanced_accuracy" and _is_one_sided(summary):
        value = None
    return None if value is None else Estimate(value, *interval)


def figure(summary: Mapping[str, Any], name: str, label: str | None = None) -> tuple[str, str]:
    """A value and its interval, or a dash."""
    found = estimate_in(summary, name, label)
    return (f"{found.value:.2f}", f"({found.low:.2f}–{found.high:.2f})") if found else ("–", "")


def without(summary: Mapping[str, Any]) -> str:
    """What accuracy and balanced accuracy leave out, to be shown wherever they are."""
    left_out = summary.get("classes_left_out")
    return f"without {listed(left_out)}" if left_out and summary["n"] else ""


def focus_of(task: Task, summary: Mapping[str, Any]) -> list[str]:
    """The calls that short tables single out. An older metrics.json has only classes."""
    return summary.get("focus") or [task.classes[index] for index in task.focus]


Figure = tuple[str, str | None]  # a key of a summary, and its class if it has one


def rated_calls(task: Task, summary: Mapping[str, Any]) -> dict[str, tuple[tuple[str, str], tuple[str, str]]]:
    """By what is looked for: the figures that are its sensitivity and its specificity."""
    rated = {name: (("sensitivity", name), ("specificity", name)) for name in focus_of(task, summary)}
    if task.healthy is None or not task.has_follow_ups:
        return rated
    healthy = task.classes[task.healthy]
    rated.pop(task.spelt(task.answers.index(task.questions[0].positive or healthy)), None)
    return {str(task.questions[0].positive): (("specificity", healthy), ("sensitivity", healthy))} | rated


def headline(task: Task, summary: Mapping[str, Any]) -> dict[str, Figure]:
    """By title: the figures that a table of sites shows."""
    key, title = lead_figure(task)
    figures: dict[str, Figure] = {f"{title} AUROC": (key, None), "balanced accuracy": ("balanced_accuracy", None)}
    for name, (sensitivity, specificity) in rated_calls(task, summary).items() if len(task.topics) == 1 else ():
        figures |= {f"{name} sensitivity": sensitivity, f"{name} specificity": specificity}
    return figures


def within_rows(within: dict[str, Any], task: Task) -> dict[str, Estimate | None]:
    """By title: the AUROCs that reports lead with, from `test.within` in metrics.json."""
    key, title = lead_figure(task)
    rows = {title: within[key]}
    if task.has_follow_ups:
        sick = [
            index for index in task.named if index != task.healthy and task.class_contrast[index] >= len(task.pairs)
        ]
        rows |= {f"{task.classes[index]} against the rest": within["classes"][task.classes[index]] for index in sick}
    if len(task.pairs) > 1:
        rows |= dict(list(within.get("pairs", {}).items())[task.healthy is not None :])
    return {title: estimate and Estimate(**estimate) for title, estimate in rows.items()}


def print_results(rows: Iterable[tuple[str, dict[str, Any]]], task: Task) -> None:
    """Within 80 columns: each interval goes under its value, and each heading has a line for each word."""
    rows = list(rows)
    columns = list(headline(task, rows[0][1]).items())
    for start in range(0, len(columns), _COLUMNS):
        titles, figures = zip(*columns[start : start + _COLUMNS])
        print_table(
            ["", "films", *(tuple(textwrap.wrap(title, 11, break_long_words=False)) for title in titles)],
            (
                [
                    (*textwrap.wrap(name, 20), *textwrap.wrap(without(row), 20)),
                    row["n"],
                    *(figure(row, *each) for each in figures),
                ]
                for name, row in rows
            ),
        )


def print_findings(title: str, summary: dict[str, Any], task: Task) -> None:
    """A row for each topic of a task that has several."""
    if len(task.topics) > 1:
        names = ("sensitivity", "specificity", "PPV")
        print()
        print_table(
            [title, *names],
            (
                [focus, *(" ".join(figure(summary, name.lower(), focus)) for name in names)]
                for focus in focus_of(task, summary)
            ),
        )
