"""A finished run, told in the terminal."""

from pathlib import Path
from typing import Protocol

from cxrfed.common.config.settings import Settings
from cxrfed.common.figures import SYNTHETIC, describe_thresholds, print_results, with_interval
from cxrfed.common.terminal import NOT_A_DEVICE, one_line, print_table
from cxrfed.common.verdict import print_verdict
from cxrfed.server.report.results import read_results


class FinishedFolder(Protocol):
    path: Path
    model: Path
    report: Path
    settings: Settings


def print_lines(*lines: str) -> None:
    for line in lines:
        print(one_line(line))


def print_outcome(folder: FinishedFolder) -> None:
    results = read_results(folder.path)
    if results.synthetic:
        print(SYNTHETIC)
    print_verdict(results.verdict())
    print_lines(*describe_thresholds(results.thresholds), "")
    tested = f"round {results.kept_round}" if results.kept_round else "the model"
    print(f"Test results of {tested}, with 95% intervals:")
    within = results.test.leading.rows(results.task)
    print_table(
        ["between films of one site", "AUROC"],
        ([title, with_interval(each) if each else "–"] for title, each in within.items()),
    )
    print()
    print_results(results.test.rows, results.task)
    print_lines(*results.notes_on_films, *results.notes, *(results.shortcut.caveats if results.shortcut else ()))
    if results.privacy:
        each = ", ".join(
            f"{name} {'unknown' if value is None else round(value, 2)}"
            for name, value in results.privacy.epsilon.items()
        )
        print_lines(f"These figures count patients, and their intervals include the privacy noise. ε spent: {each}.")
    model = folder.settings.init if results.is_evaluation else folder.model
    print_lines(f"Report: {folder.report}", f"Model:  {model}", NOT_A_DEVICE)
