"""Figures from metrics.json, written for people."""

import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.summary import BY_CLASS, OVERALL
from cxrfed.common.records.metadata import ModelRecord, OperatingPoint, Verdict
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import Task
from cxrfed.common.terminal import print_table

_NAMED_SITES = 5
_COLUMNS = 4
_DATED = re.compile(r"\d{8}-")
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


def describe_difference(first: float, second: float, difference: Estimate) -> tuple[str, str]:
    """A value and its interval. The value is that of the two figures as they are printed."""
    value = round(round(first, 2) - round(second, 2), 2)
    shown, low, high = (
        f"{round(each, 2) + 0.0:+.2f}".replace("-", "−").replace("+0.00", "0.00")
        for each in (value, min(value, difference.low), max(value, difference.high))
    )
    return shown, f"({low} to {high})"


def started(run: str) -> str:
    """The day with which a run's id begins; empty for a run that has none."""
    return time.strftime("%d %B %Y", time.strptime(run[:8], "%Y%m%d")).lstrip("0") if _DATED.match(run) else ""


def lead_figure(task: Task) -> tuple[str, str]:
    """The AUROC within sites that reports lead with: its key in a summary, and what it compares."""
    if task.healthy is None:
        return "mean_auroc", task.pairs[0].title if len(task.pairs) == 1 else "mean"
    if task.classes[task.healthy].casefold() in ("normal", "healthy", "no finding"):
        return "healthy_against_sick", "healthy against sick"
    return "healthy_against_sick", task.pairs[0].title


_LIMITS = {
    Verdict.NOT_LEARNT: "The model can't {tell}: no site had enough patients {both}. {instead}",
    Verdict.WITHHELD: (
        "The model can't {tell}: too few sites had enough patients {both} for a secure sum to hide their updates, "
        "so that part was withheld. {instead}"
    ),
    Verdict.UNSUPPORTED: "The model can't {tell}, as far as its validation films show{measured}. {instead}",
    Verdict.UNCONFIRMED: "The model seems to {tell}, but on too few validation patients to be sure{measured}.",
    Verdict.UNCHECKED: "It has not been checked on validation films that the model can {tell}.",
}


def _instead(task: Task, calls: Calls, sides: np.ndarray) -> str:
    names = [f'"{calls.names[index]}"' for index in calls.possible if calls.covers[index][sides.any(axis=0)].all()]
    return f"So it answers {listed(names, 'or')}." if names else "So each of its answers leaves both open."


def describe_limits(task: Task, decision: OperatingPoint) -> list[str]:
    """A sentence or two for each pair of answers that the model is not shown to tell apart. Findings share theirs."""
    lines, findings = [], defaultdict[Verdict, dict[str, Estimate | None]](dict)
    for pair, sides, judgement in zip(task.pairs, task.contrasts, decision.judgements):
        if task.questions[pair.question].is_finding:
            findings[judgement.verdict][pair.title] = judgement.auroc
        elif judgement.verdict in _LIMITS:
            lines.append(
                _LIMITS[judgement.verdict].format(
                    tell="tell {} from {}".format(*map(task.spelt, pair.answers)),
                    both="of both",
                    measured=f"; validation AUROC {with_interval(judgement.auroc)}" if judgement.auroc else "",
                    instead=_instead(task, decision.calls(task), sides),
                )
            )
    for verdict in (each for each in _LIMITS if each in findings):
        names = list(findings[verdict])
        figures = [f"{with_interval(auroc)} for {name}" for name, auroc in findings[verdict].items() if auroc]
        which = "that finding nor rules it" if len(names) == 1 else "these findings nor rules them"
        lines.append(
            _LIMITS[verdict].format(
                tell=f"tell whether a film shows {listed(names, 'or')}",
                both="with and without it",
                measured=f"; validation AUROC {listed(figures)}" if figures else "",
                instead=f"So it neither calls {which} out.",
            )
        )
    return lines


def describe_thresholds(thresholds: dict[str, float]) -> list[str]:
    calls = [f"{name} from a probability of {value:.3g}" for name, value in list(thresholds.items())[:1]]
    calls += [f"{name} from {value:.3g}" for name, value in list(thresholds.items())[1:]]
    return [f"A film is called {listed(calls)}."] if calls else []


def describe_decision(record: ModelRecord) -> str:
    calibrated = f"Probabilities are {'' if record.calibrated else 'not '}calibrated."
    return "\n".join(
        [" ".join([*describe_thresholds(record.thresholds), calibrated]), *describe_limits(record.task, record)]
    )


def _is_one_sided(summary: Mapping[str, Any]) -> bool:
    """On such films a model that flags every one has a balanced accuracy of 1."""
    rates = ((value, summary["specificity"].get(name)) for name, value in summary["sensitivity"].items())
    return bool(summary["classes_left_out"]) and all(None in pair for pair in rates)


def estimate_in(summary: Mapping[str, Any], name: str, label: str | None = None) -> Estimate | None:
    value, interval = summary[name], summary["intervals"].get(name)
    if label is not None:
        value, interval = value.get(label), (interval or {}).get(label)
    elif name == "balanced_accuracy" and _is_one_sided(summary):
        value = None
    return None if value is None or interval is None else Estimate(value, *interval)


Figure = tuple[str, str | None]  # a key of a summary, and its class if it has one


def figure_name(name: str, label: str | None = None) -> str:
    return f"{name}: {label}" if label else name


def figures_in(summary: Mapping[str, Any]) -> list[Figure]:
    by_class = [(name, label) for name in (*BY_CLASS, "pairs") for label in summary[name]]
    return [*((name, None) for name in OVERALL), *by_class]


def figure(summary: Mapping[str, Any], name: str, label: str | None = None) -> tuple[str, str]:
    """A value and its interval, or a dash."""
    found = estimate_in(summary, name, label)
    return (f"{found.value:.2f}", f"({found.low:.2f}–{found.high:.2f})") if found else ("–", "")


def without(summary: Mapping[str, Any]) -> str:
    """What accuracy and balanced accuracy leave out, to be shown wherever they are."""
    left_out = summary["classes_left_out"]
    return f"without {listed(left_out)}" if left_out and summary["n"] else ""


def rated_calls(task: Task, summary: Mapping[str, Any]) -> dict[str, tuple[tuple[str, str], tuple[str, str]]]:
    """By what is looked for: the figures that are its sensitivity and its specificity."""
    rated = {name: (("sensitivity", name), ("specificity", name)) for name in summary["focus"]}
    if task.healthy is None or not task.has_follow_ups:
        return rated
    healthy, sick = task.classes[task.healthy], task.questions[0].positive
    # A model that names no disease has a call for all of them. That can be scored at a site without healthy films.
    own = rated.pop(task.spelt(task.answers.index(sick or healthy)), None)
    return {str(sick): own or (("specificity", healthy), ("sensitivity", healthy))} | rated


def headline(task: Task, summary: Mapping[str, Any]) -> dict[str, Figure]:
    """By title: the figures that a table of sites shows."""
    key, title = lead_figure(task)
    figures: dict[str, Figure] = {f"{title} AUROC": (key, None), "balanced accuracy": ("balanced_accuracy", None)}
    for name, (sensitivity, specificity) in rated_calls(task, summary).items() if len(task.topics) == 1 else ():
        figures |= {f"{name} sensitivity": sensitivity, f"{name} specificity": specificity}
    return figures


def print_results(rows: Iterable[tuple[str, Mapping[str, Any]]], task: Task) -> None:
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
                for focus in summary["focus"]
            ),
        )
