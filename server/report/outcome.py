"""A finished run, told in the terminal."""

from typing import Any

from cxrfed.common.figures import (
    SYNTHETIC,
    describe_thresholds,
    print_results,
    with_interval,
    within_rows,
)
from cxrfed.common.task.migrations import task_of
from cxrfed.common.task.task import Task
from cxrfed.common.terminal import NOT_A_DEVICE, one_line, print_table
from cxrfed.common.verdict import of_run, print_verdict
from cxrfed.server.jobs.run_folder import RunFolder


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        print(one_line(line))


def print_test(test: dict[str, Any], task: Task) -> None:
    """From `test` in metrics.json. A run that 0.2.1 finished has no figures within sites."""
    only_external = test["external"] and not test["sites"]
    if "within" in test:
        rows = within_rows(test["external_within" if only_external else "within"], task).items()
        print_table(
            ["between films of one site", "AUROC"],
            ([title, with_interval(each) if each else "–"] for title, each in rows),
        )
        print()
    external = [(f"{name} (external)", row) for name, row in test["external"].items()]
    inside = [] if only_external else [*test["sites"].items(), ("all sites", test["all"])]
    print_results([*inside, *external], task)


def print_outcome(folder: RunFolder) -> None:
    metrics = folder.read_metrics()
    audit = metrics["shortcut"] or {}
    _print_lines([SYNTHETIC] * metrics["synthetic"])
    print_verdict(of_run(metrics))
    _print_lines([*describe_thresholds(metrics["thresholds"]), ""])
    is_evaluation = metrics.get("job") == "evaluate"
    tested = "the model" if is_evaluation or not metrics["kept_round"] else f"round {metrics['kept_round']}"
    print(f"Test results of {tested}, with 95% intervals:")
    print_test(metrics["test"], task_of(metrics))
    _print_lines(metrics.get("notes", []) + audit.get("caveats", []))
    if metrics["privacy"]:
        each = ", ".join(
            f"{name} {'unknown' if value is None else round(value, 2)}"
            for name, value in metrics["privacy"]["epsilon"].items()
        )
        _print_lines([f"These figures count patients, and their intervals include the privacy noise. ε spent: {each}."])
    model = folder.settings.init if is_evaluation else folder.model
    _print_lines([f"Report: {folder.report}", f"Model:  {model}", NOT_A_DEVICE])
