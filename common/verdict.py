"""What a clinician should know of a model in a minute. The terminal, the card and the reports all show this."""

from collections.abc import Mapping, Sequence
from typing import Any

from cxrfed.common.figures import estimate_in, figure, lead_figure, listed, rated_calls, with_interval
from cxrfed.common.records.metadata import Brief
from cxrfed.common.task.calls import UNDECIDED
from cxrfed.common.task.task import Task
from cxrfed.common.terminal import one_line, print_table

_Summary = Mapping[str, Any]  # a `MetricsSummary`, to which a hospital's own report adds
_Subgroups = Mapping[str, Mapping[str, _Summary]]  # by attribute and subgroup
_Rate = tuple[str, str, str]

COLUMNS = ("of 100 with it, found", "of 100 without it, cleared")
NOT_MEASURED, NOT_CALLED = "not measured", "not called"
_LITTLE_GAIN = 0.15  # on guessing, in balanced accuracy
_TELLING_WIDTH = 0.5  # of an AUROC's interval; a wider one comes from a handful of films


def _answers(task: Task, summary: _Summary) -> str:
    said = [name for name in summary["confusion_columns"] if name != UNDECIDED]
    sentences = []
    if classes := [f'"{name}"' for name in said if name.removeprefix("no ") not in task.findings]:
        sentences.append(f"The model answers {listed(classes, 'or')} for each chest film.")
    if found := [name for name in said if name in task.findings]:
        sentences.append(f"The model says whether a chest film shows {listed(found, 'or')}.")
    return " ".join(sentences) or f'The model answers "{UNDECIDED}" for every film.'


def _per_cent(share: float) -> int:
    """Rounded as the tables round it, so that 0.905 is not 90 here and 0.91 there."""
    return round(100 * round(share, 2))


def _of_100(summary: _Summary, name: str, label: str) -> str:
    found = estimate_in(summary, name, label)
    return f"{_per_cent(found.value)} ({_per_cent(found.low)} to {_per_cent(found.high)})" if found else NOT_MEASURED


def _rates(task: Task, summary: _Summary, where: str = "") -> list[_Rate]:
    """A side is shown even if the other has no patients, since it may be the one that shows a useless model."""
    rows = ((title, *(_of_100(summary, *each) for each in pair)) for title, pair in rated_calls(task, summary).items())
    return [(title + where, found, cleared) for title, found, cleared in rows if {found, cleared} != {NOT_MEASURED}]


def _has_both_sides(task: Task, summary: _Summary) -> bool:
    return any(NOT_MEASURED not in row for row in _rates(task, summary))


def _half_measured(rates: list[_Rate]) -> list[str]:
    if names := [row[0] for row in rates if NOT_MEASURED in row[1:]]:
        return [
            f"Only one side could be measured for {'; '.join(names)}. That cannot show that the model is good: one "
            "that flags every film finds all 100, and one that flags none clears all 100."
        ]
    return []


def _guessing(task: Task, sites: Mapping[str, _Summary]) -> list[str]:
    """Sites with films on both sides whose balanced accuracy is not shown to beat chance."""
    named: dict[bool, list[str]] = {True: [], False: []}
    for name, summary in sites.items():
        calls = len(summary["confusion_columns"]) - len(summary["classes_left_out"])
        chance = 1 / max(calls, 1) if len(task.topics) == 1 else 0.5
        if (score := summary["balanced_accuracy"]) is not None and chance < 1 and _has_both_sides(task, summary):
            low, high = summary["intervals"]["balanced_accuracy"]
            if low <= chance or score < chance + 0.05:
                named[score < chance + 0.05 or high < chance + _LITTLE_GAIN].append(f"{name} ({score:.2f})")
    claims = {True: "no better than guessing", False: "not shown to be better than guessing, on so few films"}
    return [
        f"By balanced accuracy, its calls are {claims[is_sure]} at {listed(names)}."
        for is_sure, names in named.items()
        if names
    ]


def _weak_calls(task: Task, summary: _Summary) -> list[str]:
    """One weak call among several hides in their balanced accuracy."""
    rated, weak = rated_calls(task, summary), []
    for name, pair in rated.items() if len(rated) > 1 else ():
        found, cleared = (estimate_in(summary, *each) for each in pair)
        if found and cleared and (found.value + cleared.value) / 2 < 0.5 + _LITTLE_GAIN:
            weak.append(f"{name} (of 100 it finds {_per_cent(found.value)} and clears {_per_cent(cleared.value)})")
    if not weak:
        return []
    return [f"Its calls are little better than a coin toss, which finds 50 and clears 50, for {listed(weak)}."]


def _uncalled(task: Task, summary: _Summary) -> tuple[list[_Rate], list[str]]:
    """A row for each finding that the model does not call, and what these films say for it all the same."""
    names = [name for name in task.findings if name not in summary["confusion_columns"]]
    aurocs = {name: estimate_in(summary, "pairs", name) for name in names}
    rows = [(name, NOT_CALLED, NOT_CALLED) for name in names]
    if not (
        ranked := [f"{with_interval(each)} for {name}" for name, each in aurocs.items() if each and each.low > 0.5]
    ):
        return rows, []
    return rows, [
        f"On these test films it does rank what it does not call, with an AUROC of {listed(ranked)}. A hospital can "
        "confirm that on its own films, with `flwr-client calibrate`, and then gets calls."
    ]


def _weakest_group(task: Task, subgroups: _Subgroups, where: str = "") -> list[str]:
    """The subgroup with the lowest AUROC, beside the best one of its kind."""
    (key, title), gaps = lead_figure(task), []
    for attribute, groups in subgroups.items():
        aurocs = {
            name: each
            for name, summary in groups.items()
            if name != "unknown" and (each := estimate_in(summary, key)) and each.high - each.low <= _TELLING_WIDTH
        }
        if len(ranked := sorted(aurocs, key=lambda name: aurocs[name].value)) > 1:
            worst, best = ranked[0], ranked[-1]
            line = (
                f"Its weakest group{where} is {attribute} {worst}: {title} AUROC {with_interval(aurocs[worst])}, "
                f"against {with_interval(aurocs[best])} for {best}."
            )
            gaps.append((aurocs[worst].value, line))
    return [min(gaps)[1]] if gaps else []


def _outside(task: Task, external: Mapping[str, _Summary]) -> str:
    key, title = lead_figure(task)
    if not (tested := {name: estimate_in(each, key) for name, each in external.items() if each["n"]}):
        return "It has not been tested at a hospital outside the federation, and may do much worse there."
    line = f"It was tested at {listed(list(tested))}, which did not train it."
    if measured := [f"{with_interval(each)} at {name}" for name, each in tested.items() if each]:
        line += f" Its {title} AUROC was {listed(measured)}."
    if lacking := [name for name, each in tested.items() if not each]:
        line += f" The films at {listed(lacking)} give no {title} AUROC."
    return line


def of_sites(
    task: Task,
    together: _Summary,
    inside: Mapping[str, _Summary],
    external: Mapping[str, _Summary],
    warnings: Sequence[str],
    subgroups: _Subgroups | None = None,
    external_subgroups: _Subgroups | None = None,
) -> Brief:
    """`together` is of the sites `inside` the federation that made the model."""
    sites, (key, title) = {**inside, **external}, lead_figure(task)
    main = together if inside else max(external.values(), key=lambda each: each["n"], default=together)
    rates, elsewhere, named = _rates(task, together) if inside else [], [], list(external)
    ranked = {name: each for name, each in sites.items() if each[key] is not None}
    if len(ranked) > 1:
        worst = min(ranked, key=lambda name: ranked[name][key])
        elsewhere.append(f"It ranks films worst at {worst}: {title} AUROC {' '.join(figure(ranked[worst], key))}.")
    called = {name: each["balanced_accuracy"] for name, each in sites.items() if _has_both_sides(task, each)}
    if len(called := {name: score for name, score in called.items() if score is not None}) > 1:
        worst = min(called, key=called.__getitem__)
        score = " ".join(figure(sites[worst], "balanced_accuracy"))
        elsewhere.append(f"Its calls are worst at {worst}: balanced accuracy {score}.")
        named.insert(0, worst)
    # With many findings, rows for each site would bury the rest.
    for name in dict.fromkeys(named) if not inside or len(task.topics) == 1 else ():
        rates += _rates(task, sites[name], f", at {name}")
    uncalled, promising = _uncalled(task, main)
    return Brief(
        answers=_answers(task, main),
        warnings=(*warnings, *_guessing(task, sites), *_weak_calls(task, main), *_half_measured(rates)),
        rates=(*rates, *uncalled),
        rates_of="Patients' test films in the federation, unless a row names a site" if inside else "Patients' films",
        elsewhere=(
            *promising,
            *elsewhere,
            *_weakest_group(task, subgroups or {}),
            *_weakest_group(task, external_subgroups or {}, " at the external sites"),
            _outside(task, external),
        ),
    )


def of_hospital(task: Task, name: str, summary: _Summary) -> Brief:
    """From `flwr-client evaluate`."""
    rates, (uncalled, promising) = _rates(task, summary), _uncalled(task, summary)
    doubts = (*_guessing(task, {name: summary}), *_weak_calls(task, summary), *_half_measured(rates))
    return Brief(
        answers=_answers(task, summary),
        warnings=(*summary["limits"], *doubts),
        rates=(*rates, *uncalled),
        rates_of="This hospital's films",
        elsewhere=(*promising, *_weakest_group(task, summary["by"])),
    )


def print_verdict(verdict: Brief) -> None:
    for line in (verdict.answers, *verdict.warnings):
        print(one_line(line))
    if verdict.rates:
        print(f"\n{verdict.rates_of}:")
        print_table(["", *COLUMNS], verdict.rates)
        print()
    for line in verdict.elsewhere:
        print(one_line(line))
