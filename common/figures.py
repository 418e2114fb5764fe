"""Figures from metrics.json, written for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.models.metadata import ModelRecord, OperatingPoint, Verdict
from cxrfed.common.task.calls import UNDECIDED
from cxrfed.common.task.task import Task
from cxrfed.common.terminal import print_table, table_width

SYNTHETIC = "Synthetic: this model was trained on generated phantoms, not on real films."


def listed(names: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)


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


def describe_limits(task: Task, decision: OperatingPoint) -> list[str]:
    """A sentence or two for each pair of answers that the model is not shown to tell apart."""
    lines, calls = [], decision.calls(task)
    for pair, sides, judgement in zip(task.pairs, task.contrasts, decision.judgements):
        if judgement.verdict not in _LIMITS:
            continue
        instead = f'So it answers "{UNDECIDED}".'
        if task.questions[pair.question].is_finding:
            tell, instead = (
                f"tell whether a film shows {pair.title}",
                "So it neither calls that finding nor rules it out.",
            )
        else:
            tell = "tell {} from {}".format(*map(task.spelt, pair.answers))
            if names := [f'"{calls.names[i]}"' for i in calls.possible if calls.covers[i][sides.any(axis=0)].all()]:
                instead = f"So it answers {listed(names, 'or')}."
            else:
                instead = "So each of its answers leaves both open."
        measured = f"; validation AUROC {with_interval(judgement.auroc)}" if judgement.auroc else ""
        lines.append(_LIMITS[judgement.verdict].format(tell=tell, measured=measured, instead=instead))
    return lines


def describe_thresholds(thresholds: dict[str, float]) -> list[str]:
    return [f"A film is called {name} from a probability of {value:.3g}." for name, value in thresholds.items()]


def describe_decision(record: ModelRecord) -> str:
    calibrated = f"Probabilities are {'' if record.calibrated else 'not '}calibrated."
    return "\n".join(
        [" ".join([*describe_thresholds(record.thresholds), calibrated]), *describe_limits(record.task, record)]
    )


def figure(summary: dict[str, Any], name: str, label: str | None = None) -> tuple[str, str]:
    """A value and its interval. A dash also stands for a figure that an older metrics.json lacks."""
    value, interval = summary.get(name), summary["intervals"].get(name)
    if label is not None:
        value, interval = (summary.get(name) or {}).get(label), (interval or {}).get(label)
    return ("–", "") if value is None else (f"{value:.2f}", f"({interval[0]:.2f}–{interval[1]:.2f})")


def without(summary: dict[str, Any]) -> str:
    """What accuracy and balanced accuracy leave out, to be shown wherever they are."""
    left_out = summary.get("classes_left_out")
    return f"without {listed(left_out)}" if left_out and summary["n"] else ""


def focus_of(task: Task, summary: dict[str, Any]) -> list[str]:
    """The calls that short tables single out. An older metrics.json has only classes."""
    return summary.get("focus") or [task.classes[index] for index in task.focus]


def headline(task: Task, summary: dict[str, Any]) -> dict[str, tuple[str, str | None]]:
    """By title: the figures that short tables show, each with its class if it has one."""
    key, title = lead_figure(task)
    figures: dict[str, tuple[str, str | None]] = {
        f"{title} AUROC": (key, None),
        "accuracy": ("accuracy", None),
        "balanced accuracy": ("balanced_accuracy", None),
    }
    if len(task.topics) == 1:
        (focus,) = focus_of(task, summary)
        figures |= {f"{focus} {name}": (name.lower(), focus) for name in ("sensitivity", "specificity", "PPV")}
        if len(task.classes) > 2:
            ranked = task.classes[task.focus[0]]
            figures[f"{ranked} AUROC"] = "auroc", ranked
    return figures


def within_rows(within: dict[str, Any], task: Task) -> dict[str, Estimate | None]:
    """By title: the AUROCs that reports lead with, from `test.within` in metrics.json."""
    key, title = lead_figure(task)
    rows = {title: within[key]}
    if within["worst_site"]:
        rows[f"the same at the worst site, {within['worst_site']['name']}"] = within["worst_site"]["auroc"]
    if task.has_follow_ups:
        sick = [
            index for index in task.named if index != task.healthy and task.class_contrast[index] >= len(task.pairs)
        ]
        rows |= {f"{task.classes[index]} against the rest": within["classes"][task.classes[index]] for index in sick}
    if len(task.pairs) > 1:
        rows |= dict(list(within.get("pairs", {}).items())[task.healthy is not None :])
    return {title: estimate and Estimate(**estimate) for title, estimate in rows.items()}


def _cell(summary: dict[str, Any], name: str, label: str | None) -> str | tuple[str, ...]:
    """On a narrow terminal each interval goes under its value."""
    parts = figure(summary, name, label)
    return " ".join(parts).strip() if table_width() >= 145 else parts


def print_results(rows: Iterable[tuple[str, dict[str, Any]]], task: Task) -> None:
    rows = list(rows)
    columns = headline(task, rows[0][1])
    print_table(
        ["", "films", *columns],
        (
            [
                (name, without(row)) if without(row) else name,
                row["n"],
                *(_cell(row, *each) for each in columns.values()),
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
            ([focus, *(_cell(summary, name.lower(), focus) for name in names)] for focus in focus_of(task, summary)),
        )
