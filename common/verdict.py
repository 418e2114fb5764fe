"""What a clinician should know of a model in a minute. The terminal, the card and the reports all show this."""

from collections.abc import Mapping
from typing import Any

from cxrfed.common.figures import estimate_in, figure, lead_figure, listed, rated_calls
from cxrfed.common.models.metadata import Brief
from cxrfed.common.task.calls import UNDECIDED
from cxrfed.common.task.migrations import task_of
from cxrfed.common.task.task import Task
from cxrfed.common.terminal import one_line, print_table

Summary = Mapping[str, Any]  # one entry of metrics.json

COLUMNS = ("of 100 with it, found", "of 100 without it, cleared")
NOT_MEASURED = "not measured"


def _answers(task: Task, summary: Summary) -> str:
    said = [name for name in summary.get("confusion_columns", task.names) if name != UNDECIDED]
    found = [name for name in said if name in task.findings]
    classes = [f'"{name}"' for name in said if name.removeprefix("no ") not in task.findings]
    sentences = [f"The model answers {listed(classes, 'or')} for each chest film."] * bool(classes)
    sentences += [f"The model says whether a chest film shows {listed(found, 'or')}."] * bool(found)
    return " ".join(sentences) or f'The model answers "{UNDECIDED}" for every film.'


def _of_100(summary: Summary, name: str, label: str) -> str:
    found = estimate_in(summary, name, label)
    return f"{100 * found.value:.0f} ({100 * found.low:.0f} to {100 * found.high:.0f})" if found else NOT_MEASURED


def _rates(task: Task, summary: Summary, where: str = "") -> list[tuple[str, str, str]]:
    """A side is shown even if the other has no patients, since it may be the one that shows a useless model."""
    rows = ((title, *(_of_100(summary, *each) for each in pair)) for title, pair in rated_calls(task, summary).items())
    return [(title + where, found, cleared) for title, found, cleared in rows if {found, cleared} != {NOT_MEASURED}]


def _has_both_sides(task: Task, summary: Summary) -> bool:
    return any(NOT_MEASURED not in row for row in _rates(task, summary))


def _half_measured(rates: list[tuple[str, str, str]]) -> list[str]:
    if names := [row[0] for row in rates if NOT_MEASURED in row[1:]]:
        return [
            f"Only one side could be measured for {'; '.join(names)}. That cannot show that the model is good: one "
            "that flags every film finds all 100, and one that flags none clears all 100."
        ]
    return []


def _guessing(task: Task, sites: Mapping[str, Summary]) -> list[str]:
    """Sites with films on both sides whose balanced accuracy is not shown to beat chance."""
    named: dict[bool, list[str]] = {True: [], False: []}
    for name, summary in sites.items():
        calls = len(summary.get("confusion_columns", task.classes)) - len(summary.get("classes_left_out", ()))
        chance = 1 / max(calls, 1) if len(task.topics) == 1 else 0.5
        if (score := summary["balanced_accuracy"]) is not None and chance < 1 and _has_both_sides(task, summary):
            low, high = summary["intervals"]["balanced_accuracy"]
            if low <= chance or score < chance + 0.05:
                named[score < chance + 0.05 or high < chance + 0.15].append(f"{name} ({score:.2f})")
    claims = {True: "no better than guessing", False: "not shown to be better than guessing, on so few films"}
    return [
        f"By balanced accuracy, its calls are {claims[is_sure]} at {listed(names)}."
        for is_sure, names in named.items()
        if names
    ]


def of_sites(
    task: Task, together: Summary, inside: Mapping[str, Summary], external: Mapping[str, Summary], warnings: list[str]
) -> Brief:
    """`together` is of the sites `inside`, which trained the model."""
    sites, (key, title) = {**inside, **external}, lead_figure(task)
    rates = _rates(task, together) if inside else []
    elsewhere = []
    ranked = {name: each for name, each in sites.items() if each.get(key) is not None}
    if len(ranked) > 1:
        worst = min(ranked, key=lambda name: ranked[name][key])
        elsewhere.append(f"It ranks films worst at {worst}: {title} AUROC {' '.join(figure(ranked[worst], key))}.")
    called = {name: each["balanced_accuracy"] for name, each in sites.items() if _has_both_sides(task, each)}
    if called := {name: score for name, score in called.items() if score is not None}:
        worst = min(called, key=called.__getitem__)
        if len(called) > 1:
            score = " ".join(figure(sites[worst], "balanced_accuracy"))
            elsewhere.append(f"Its calls are worst at {worst}: balanced accuracy {score}.")
        if not inside or (len(task.topics) == 1 and len(sites) > 1):
            rates += _rates(task, sites[worst], f", at {worst}")
    for name, each in external.items():
        if not inside or len(task.topics) == 1:
            rates += [row for row in _rates(task, each, f", at {name}") if NOT_MEASURED in row and row not in rates]
    if tested := [name for name, each in external.items() if each["n"]]:
        elsewhere.append(f"It was tested at {listed(tested)}, which did not train it.")
    else:
        elsewhere.append("It has not been tested at a hospital that did not train it, and may do much worse there.")
    of = "Patients' test films at the training sites, unless a row names one" if inside else "Patients' films"
    answers = _answers(task, together if inside else next(iter(external.values()), together))
    return Brief(
        answers, (*warnings, *_guessing(task, sites), *_half_measured(rates)), tuple(rates), of, tuple(elsewhere)
    )


def of_run(metrics: Mapping[str, Any]) -> Brief:
    """From metrics.json."""
    test, warnings = metrics["test"], [*metrics.get("limits", ()), *(metrics["shortcut"] or {}).get("findings", ())]
    if metrics.get("pooled_sources"):
        warnings.append(
            "This run's sites were made by pooling or dealing out films. Where those come from several hospitals, "
            "recognising the hospital can raise every figure, also those within sites."
        )
    return of_sites(task_of(metrics), test["all"], test["sites"], test["external"], warnings)


def of_hospital(task: Task, name: str, summary: Summary) -> Brief:
    """From `flwr-client evaluate`."""
    rates = _rates(task, summary)
    warnings = (*summary["limits"], *_guessing(task, {name: summary}), *_half_measured(rates))
    return Brief(_answers(task, summary), warnings, tuple(rates), "This hospital's films", ())


def print_verdict(verdict: Brief) -> None:
    for line in (verdict.answers, *verdict.warnings):
        print(one_line(line))
    if verdict.rates:
        print(f"\n{verdict.rates_of}:")
        print_table(["", *COLUMNS], verdict.rates)
        print()
    for line in verdict.elsewhere:
        print(one_line(line))
