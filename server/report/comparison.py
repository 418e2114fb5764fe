"""`flwr-server compare`: finished runs side by side in one page."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from cxrfed.common.config.loading import flatten
from cxrfed.common.config.migrations import read_stored_settings
from cxrfed.common.config.settings import OPERATIONAL
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import figure, focus_of, lead_figure
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.storage import read_record, write_whole
from cxrfed.common.task.migrations import task_of
from cxrfed.common.verdict import of_run
from cxrfed.server.jobs.rounds_file import read_rounds

_CALLS_BY_SITE = 4
MAX_RUNS = 14
_MARK = "<title>Runs side by side</title>"
_OF_AN_EVALUATION = ("init", "sites", "task", "privacy.mode", "privacy.epsilon")

Cells = list[tuple[str, str]]  # [run]: a value and its interval


@dataclass(frozen=True)
class FinishedRun:
    name: str
    settings: dict[str, Any]  # by dotted name
    metrics: dict[str, Any]
    rounds: list[dict[str, Any]]

    @property
    def is_evaluation(self) -> bool:
        return self.settings.get("kind") == "evaluation"

    @property
    def tested(self) -> dict[str, Any]:
        return self.metrics["test"]["sites"] | self.metrics["test"]["external"]

    @property
    def warnings(self) -> list[str]:
        return list(of_run(self.metrics).warnings)

    @property
    def protection(self) -> str:
        privacy = self.metrics["privacy"]
        spent = [epsilon for epsilon in privacy["epsilon"].values() if epsilon is not None] if privacy else []
        parts = ["secure sums"] * self.metrics["secure_aggregation"] + ([f"ε ≤ {max(spent):.2f}"] if spent else [])
        return ", ".join(parts) or "none"


def _read(folder: Path, name: str) -> FinishedRun:
    if not (folder / "metrics.json").is_file() or not (folder / "config.yaml").is_file():
        raise InputError(f"{folder}: holds no finished run. Give its `out` folder; `flwr-server cancel` can finish it.")
    if (folder / "extension.json").exists():
        raise InputError(f"{folder}: is being extended. Wait for that, or give its copy in {folder / 'earlier'}.")
    metrics = read_record(folder / "metrics.json", dict, "Restore it from a backup.")
    if not {"test", "classes", "shortcut", "privacy"} <= metrics.keys():
        raise InputError(f"{folder}: holds no results of a single run. Give the folder of a run or an evaluation.")
    settings = read_stored_settings(folder / "config.yaml")
    return FinishedRun(
        name, dict(flatten(settings | {"task": ", ".join(task_of(settings).names)})), metrics, read_rounds(folder)
    )


def _read_all(folders: Sequence[Path]) -> list[FinishedRun]:
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if not 2 <= len(paths) <= MAX_RUNS:
        raise InputError(f"compare takes 2 to {MAX_RUNS} different runs, and was given {len(paths)}.")
    runs, problems = [], Problems()
    for path in paths:
        namesakes = [other.parent for other in paths if (other.anchor, other.name) == (path.anchor, path.name)]
        with problems:
            runs.append(_read(path, path.relative_to(os.path.commonpath(namesakes)).as_posix()))
    problems.raise_any()
    return runs


def _cells(summaries: Sequence[dict[str, Any] | None], name: str, label: str | None = None) -> Cells:
    return [
        figure(summary, name, label) if summary and (not label or label in summary[name]) else ("–", "")
        for summary in summaries
    ]


def _figures(
    runs: Sequence[FinishedRun], summaries: Sequence[dict[str, Any] | None], *, brief: bool = False
) -> dict[str, Cells]:
    """By title. Runs with other classes get rows of their own, since their figures answer other questions."""
    rows = {"films tested": [(f"{summary['n']:,}" if summary else "–", "") for summary in summaries]}
    tasks = [task_of(run.metrics) for run in runs]
    for key, title in dict.fromkeys(map(lead_figure, tasks)):
        chosen = [summary if lead_figure(task) == (key, title) else None for summary, task in zip(summaries, tasks)]
        rows[f"AUROC within sites, {title}"] = _cells(chosen, key)
    rows["balanced accuracy"] = _cells(summaries, "balanced_accuracy")
    calls = dict.fromkeys(name for run, task in zip(runs, tasks) for name in focus_of(task, run.metrics["test"]["all"]))
    # Each site's figures for each of many findings are in the runs' own reports.
    for focus in () if brief and len(calls) > _CALLS_BY_SITE else calls:
        for name, title in (("auroc", "AUROC"), ("sensitivity", "sensitivity"), ("specificity", "specificity")):
            rows[f"{focus} {title}"] = _cells(summaries, name, focus)
    return {title: cells for title, cells in rows.items() if any(value != "–" for value, _ in cells)}


def _by_site(runs: Sequence[FinishedRun]) -> dict[str, dict[str, Cells]]:
    tables = {}
    for site in sorted({site for run in runs for site in run.tested}):
        roles = [
            "external" if site in run.metrics["test"]["external"] else "took part" if site in run.tested else "–"
            for run in runs
        ]
        figures = _figures(runs, [run.tested.get(site) for run in runs], brief=True)
        tables[site] = {"its part in the model": [(role, "") for role in roles]} | figures
    return tables


def _whose_films_differ(runs: Sequence[FinishedRun]) -> list[str]:
    """The sites at which they certainly do. No film's identity leaves a site, so equal counts prove nothing."""
    differing = []
    for site in sorted({site for run in runs for site in run.tested}):
        counts: dict[object, set[object]] = defaultdict(set)
        for run in runs:
            # Noise, other classes, or a withheld group change the counts of the very same films.
            if (row := run.tested.get(site)) and not (run.metrics["privacy"] or row.get("withheld")):
                films = {label: sum(each) for label, each in zip(row["confusion_rows"], row["confusion"]) if any(each)}
                counts[frozenset(run.metrics["classes"])].add(frozenset(films.items()))
        if any(site not in run.tested for run in runs) or any(len(each) > 1 for each in counts.values()):
            differing.append(site)
    return differing


def _differences(runs: Sequence[FinishedRun]) -> dict[str, list[str]]:
    """An evaluation has few settings of its own, and an older run lacks the newer ones."""
    rows = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = {
            run.name: value if isinstance(value := run.settings[key], str) else json.dumps(value, ensure_ascii=False)
            for run in runs
            if key in run.settings and (key in _OF_AN_EVALUATION or not run.is_evaluation)
        }
        if len(set(values.values())) > 1 and key not in (*OPERATIONAL, "study"):
            rows[key] = [values.get(run.name, "–").replace("null", "unset") for run in runs]
    return rows


def _render(runs: Sequence[FinishedRun]) -> str:
    return render(
        "cxrfed.server.report",
        "comparison.html",
        runs=runs,
        synthetic=any(run.metrics["synthetic"] for run in runs),
        films_differ=_whose_films_differ(runs),
        together=_figures(runs, [run.metrics["test"]["all"] if run.metrics["test"]["sites"] else None for run in runs]),
        by_site=_by_site(runs),
        differences=_differences(runs),
        charts=plots.by_round({run.name: run.rounds for run in runs}, plots.LEARNING),
    )


def write_comparison(folders: Sequence[Path], out: Path) -> None:
    if out.exists() and not (out.is_file() and _MARK.encode() in out.read_bytes()):
        raise InputError(f"{out}: is not an earlier comparison, so it was kept. Choose another --out.")
    runs = _read_all(folders)
    try:
        page = _render(runs)
    except (KeyError, TypeError, ValueError, AttributeError, UndefinedError) as error:
        raise InputError(
            "The metrics.json of one of these runs is damaged. Restore it, or leave that run out."
        ) from error
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, page)
