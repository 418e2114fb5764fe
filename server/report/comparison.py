"""`flwr-server compare`: finished runs side by side in one page."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cxrfed.common import intervals
from cxrfed.common.config.migrations import read_stored_settings
from cxrfed.common.config.settings import OPERATIONAL
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import describe_difference, estimate_in, figure, lead_figure, listed
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.summary import MetricsSummary
from cxrfed.common.pages import plots
from cxrfed.common.pages.files import write_files
from cxrfed.common.pages.render import render
from cxrfed.common.parsing.loading import flatten
from cxrfed.common.storage import is_vacant, write_whole
from cxrfed.common.task.calls import UNDECIDED
from cxrfed.common.task.task import Task
from cxrfed.server.report.films import films_section, role_of
from cxrfed.server.report.results import RunResults, read_results
from cxrfed.server.report.rounds_file import read_rounds
from cxrfed.server.report.tables import results_by_model_csv

_CALLS_BY_SITE = 4
_NOISE = 5  # patients by which a private count of the very same films may be off
MAX_RUNS = 14
_MARK = "<title>Runs side by side</title>"
_OF_AN_EVALUATION = ("init", "sites", "task", "privacy.mode", "privacy.epsilon")

_Rows = dict[str, list[tuple[str, str]]]  # by title, [run]: a value and its interval


@dataclass(frozen=True)
class FinishedRun:
    name: str
    settings: dict[str, Any]  # by dotted name
    results: RunResults
    rounds: list[dict[str, Any]]

    @property
    def tested(self) -> dict[str, MetricsSummary]:
        return self.results.test.by_site

    @property
    def protection(self) -> str:
        privacy, parts = self.results.privacy, ["secure sums"] if self.results.secure_aggregation else []
        if privacy and (spent := [epsilon for epsilon in privacy.epsilon.values() if epsilon is not None]):
            parts.append(f"ε ≤ {max(spent):.2f}")
        return ", ".join(parts) or "none"


def _read(folder: Path, name: str) -> FinishedRun:
    if not (folder / "metrics.json").is_file() or not (folder / "config.yaml").is_file():
        raise InputError(f"{folder}: holds no finished run. Give its `out` folder; `flwr-server cancel` can finish it.")
    if (folder / "extension.json").exists():
        raise InputError(f"{folder}: is being extended. Wait for that, or give its copy in {folder / 'earlier'}.")
    settings = read_stored_settings(folder / "config.yaml")
    if settings.get("kind") == "counting":
        raise InputError(f"{folder}: holds a count, and no results. Give the folder of a run or an evaluation.")
    results = read_results(folder)
    return FinishedRun(
        name, dict(flatten(settings | {"task": ", ".join(results.classes)})), results, read_rounds(folder)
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


def _scored_over(task: Task, summary: MetricsSummary) -> str:
    """A mean over two answers is not one over three."""
    unnamed = {*summary["classes_left_out"], UNDECIDED, *(f"no {name}" for name in task.findings)}
    return "; ".join(name for name in summary["confusion_columns"] if name not in unnamed)


def _figures(runs: Sequence[FinishedRun], summaries: Sequence[MetricsSummary | None], *, brief: bool = False) -> _Rows:
    """Runs with other answers get rows of their own, since their figures answer other questions."""
    rows: _Rows = defaultdict(lambda: [("–", "")] * len(runs))
    given = [(place, run.results, each) for place, (run, each) in enumerate(zip(runs, summaries)) if each]
    for place, results, summary in given:
        rows[f"{results.unit} tested"][place] = f"{summary['n']:,}", ""
    for place, results, summary in given:
        key, title = lead_figure(results.task)
        rows[f"AUROC within sites, {title}"][place] = figure(summary, key)
    for place, results, summary in given:
        title = f"balanced accuracy over: {_scored_over(results.task, summary)}"
        rows[title][place] = figure(summary, "balanced_accuracy")
    calls = dict.fromkeys(name for run in runs for name in run.results.test.all["focus"])
    # Each site's figures for each of many findings are in the runs' own reports.
    for focus in () if brief and len(calls) > _CALLS_BY_SITE else calls:
        for name, title in (("auroc", "AUROC"), ("sensitivity", "sensitivity"), ("specificity", "specificity")):
            for place, _, summary in given:
                rows[f"{focus} {title}"][place] = figure(summary, name, focus)
    return {title: cells for title, cells in rows.items() if any(value != "–" for value, _ in cells)}


def _by_site(runs: Sequence[FinishedRun], site: str) -> _Rows:
    roles = [(role_of(run.results, site) if site in run.tested else "not tested", "") for run in runs]
    return {"its part": roles} | _figures(runs, [run.tested.get(site) for run in runs], brief=True)


def _how_films_differ(runs: Sequence[FinishedRun], site: str) -> str:
    """Empty unless their counts do. No film's identity leaves a site, so equal counts prove nothing."""
    if absent := [run.name for run in runs if site not in run.tested]:
        return f"not tested by {listed(absent)}"
    is_noisy = any(run.results.privacy for run in runs)
    sizes = [run.tested[site]["n"] for run in runs]
    if max(sizes) - min(sizes) > (max(_NOISE, max(sizes) / 10) if is_noisy else 0):
        said = (f"about {n:,} patients" if run.results.privacy else f"{n:,} films" for run, n in zip(runs, sizes))
        return " against ".join(dict.fromkeys(said))
    counts = defaultdict(set)
    for classes, summary in ((run.results.classes, run.tested[site]) for run in runs if not run.results.privacy):
        by_label = zip(summary["confusion_rows"], map(sum, summary["confusion"]))
        counts[frozenset(classes)].add(frozenset((label, films) for label, films in by_label if films))
    return "other labels" if any(len(each) > 1 for each in counts.values()) else ""


def _ranking(runs: Sequence[FinishedRun], alike: Sequence[str]) -> tuple[str, dict[str, Estimate]]:
    """Which run is better, and each one's AUROC over those of these sites that give one for every run."""
    leads = {(*lead_figure(run.results.task), run.results.task.findings) for run in runs}
    if len(leads) > 1:
        return "These runs cannot be ranked, since they answer different questions.", {}
    ((key, title, _),) = leads
    aurocs = {site: [found for run in runs if (found := estimate_in(run.tested[site], key))] for site in alike}
    if not (sites := [site for site in alike if len(aurocs[site]) == len(runs)]):
        return "These runs cannot be ranked: no site gives an AUROC for each of them on the same films.", {}
    films, means = [min(run.tested[site]["n"] for run in runs) for site in sites], {}
    for place, run in enumerate(runs):
        # Over all its own sites, a run has that figure already.
        is_whole = {name for name, each in run.results.test.sites.items() if estimate_in(each, key)} == set(sites)
        own = estimate_in(run.results.test.all, key) if is_whole else None
        means[run.name] = own or intervals.weighted_mean([aurocs[site][place] for site in sites], films)
    first, second = sorted(means, key=lambda name: -means[name].value)[:2]
    gap = intervals.difference(means[first], means[second])
    answer = f"{first} ranks films better than {second if len(runs) == 2 else 'the others'}."
    if gap.low <= 0:
        answer = f"These films do not show whether {first} or {second} ranks films better."
    return (
        f"{answer} At {listed(sites)}, the {title} AUROC is {means[first].value:.2f} for {first} and "
        f"{means[second].value:.2f} for {second}: a difference of "
        f"{' '.join(describe_difference(means[first].value, means[second].value, gap))}."
    ), means


def _differences(runs: Sequence[FinishedRun]) -> dict[str, list[str]]:
    """An evaluation has few settings of its own, and an older run lacks the newer ones."""
    rows = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = {
            run.name: value if isinstance(value := run.settings[key], str) else json.dumps(value, ensure_ascii=False)
            for run in runs
            if key in run.settings and (key in _OF_AN_EVALUATION or not run.results.is_evaluation)
        }
        if len(set(values.values())) > 1 and key not in (*OPERATIONAL, "study"):
            rows[key] = [values.get(run.name, "–").replace("null", "unset") for run in runs]
    return rows


def write_comparison(folders: Sequence[Path], out: Path) -> str:
    """Returns the page's first sentences. Its tables and figures go into two folders beside it."""
    if out.exists() and not (out.is_file() and _MARK.encode() in out.read_bytes()):
        raise InputError(f"{out}: is not an earlier comparison, so it was kept. Choose another --out.")
    tables, figures = (out.with_name(f"{out.stem}-{kind}") for kind in ("tables", "figures"))
    for folder in (tables, figures):
        if not (out.exists() or is_vacant(folder)):
            raise InputError(f"{folder}: already holds files, so it was kept. Choose another --out.")
    runs = _read_all(folders)
    sites = {site: _how_films_differ(runs, site) for site in sorted({site for run in runs for site in run.tested})}
    differing = {site: how for site, how in sites.items() if how}
    answer, means = _ranking(runs, [site for site in sites if site not in differing])
    inside = {frozenset(run.results.test.sites) for run in runs}
    is_one_federation = len(inside) == 1 and differing.keys().isdisjoint(*inside)
    page = render(
        "cxrfed.server.report",
        "comparison.html",
        runs=runs,
        synthetic=any(run.results.synthetic for run in runs),
        answer=answer,
        ranking=means and plots.intervals({name: [each] for name, each in means.items()}, ["AUROC"], "AUROC", 0.5),
        differing=differing,
        together=_figures(runs, [run.results.test.all for run in runs]) if is_one_federation and any(inside) else {},
        by_site={site: _by_site(runs, site) for site in sites},
        differences=_differences(runs),
        charts=[plots.by_round({run.name: run.rounds for run in runs}, [series]) for series in plots.LEARNING],
        films=films_section(runs[0].results),
    )
    write_files(page, tables, figures, {"results": results_by_model_csv({r.name: r.results.test.places for r in runs})})
    write_whole(out, page)
    return answer
