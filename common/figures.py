"""Figures from metrics.json, written for people."""

from collections.abc import Iterable
from typing import Any

from common.labels import COVID, find_label
from common.models.facts import Decision
from common.terminal import print_table, table_width

SYNTHETIC = "Synthetic: this model was trained on generated phantoms, not on real films."


def focus_class(classes: tuple[str, ...]) -> str:
    """The class that short tables single out."""
    index = find_label(COVID, classes)
    return classes[-1 if index is None else index]


def describe_decision(decision: Decision) -> str:
    called = [
        f"A film is called {name} from a probability of {value:.3g}." for name, value in decision.thresholds.items()
    ]
    return " ".join([*called, f"Probabilities are {'' if decision.calibration else 'not '}calibrated."])


def figure(summary: dict[str, Any], name: str, label: str | None = None) -> tuple[str, str]:
    """A value and its interval."""
    value, interval = summary[name], summary["intervals"][name]
    if label is not None:
        value, interval = value[label], interval[label]
    return ("–", "") if value is None else (f"{value:.2f}", f"({interval[0]:.2f}–{interval[1]:.2f})")


def print_results(rows: Iterable[tuple[str, dict[str, Any]]], classes: tuple[str, ...]) -> None:
    focus = focus_class(classes)
    columns = {
        "accuracy": ("accuracy", None),
        "balanced accuracy": ("balanced_accuracy", None),
        f"{focus} sensitivity": ("sensitivity", focus),
        f"{focus} PPV": ("ppv", focus),
        f"{focus} AUROC": ("auroc", focus),
    }
    # On a narrow terminal each interval goes under its value.
    between = " " if table_width() >= 125 else "\n"
    print_table(
        ["", "films", *columns],
        (
            [name, row["n"], *(between.join(figure(row, *column)).strip() for column in columns.values())]
            for name, row in rows
        ),
    )
