"""`flwr-sim reproduce`."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cxrfed.client.training.selection import divided
from cxrfed.common.config.settings import Recipe, Reproduction
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import listed
from cxrfed.common.intervals import Estimate, over_seeds
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.task.task import Task
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.experiments.papers import sizes
from cxrfed.simulation.experiments.papers.experiments import (
    Paper,
    PaperTable,
    chosen_table,
    data_departure,
    read_paper,
    row_settings,
)
from cxrfed.simulation.experiments.papers.side_by_side import Line, SideBySide, publish
from cxrfed.simulation.experiments.sweep import SweepRun, open_sweep
from cxrfed.simulation.experiments.testing import ScoredTest, held_out, score_run
from cxrfed.simulation.experiments.tuning.command import run_pipelines
from cxrfed.simulation.run import SimulationEnv, checked_sites, output_folder

log = logging.getLogger(__name__)

FIGURES: dict[str | None, dict[str, Callable[[ScoredTest], Estimate | None]]] = {
    "efficientnet-x": {
        "Acc": lambda test: test.metrics.accuracy(),
        "SeC": lambda test: test.metrics.sensitivity(test.focus),
        "+PC": lambda test: test.metrics.ppv(test.focus),
    },
    "imbalance": {
        "AU-PRC": lambda test: test.metrics.auprc(test.focus),
        "AU-ROC": lambda test: test.metrics.auroc(test.focus),
        "specificity at 98% recall": ScoredTest.specificity_at_recall,
    },
}


def _table_of_sizes(paper: Paper, table: PaperTable, words: Sequence[str]) -> list[Line]:
    lines = []
    for row in table.rows.values():
        settings, departures = row_settings(paper, row, words)
        size = sizes.measure_size(settings.spec)
        figures = [
            ("stock backbone: parameters", row.published[0], size.stock_numbers),
            ("stock backbone: MB", row.published[1], size.stock_megabytes),
            ("X model: trainable parameters", None, size.trainable),
            ("X model: MB", None, size.megabytes),
            ("X model: million MACs", None, size.macs / 1e6),
        ]
        lines += [Line(row.name, "", name, theirs, ours, departures=departures) for name, theirs, ours in figures]
    return lines


def _by_label(labels: np.ndarray, task: Task) -> dict[str, int]:
    return {name: count for name, count in zip(task.labels, task.count(labels).tolist()) if count}


def _data_departures(paper: Paper, table: PaperTable, env: SimulationEnv, out: RunFolder) -> tuple[list[str], str]:
    """Also what may be claimed of the figures."""
    settings, task = env.settings, env.settings.task
    held = [divided(site.read_films(settings, settings.spec), Recipe(validate=False)) for site in env.sites]
    training = _by_label(np.concatenate([films.splits["train"].labels for films in held]), task)
    found = data_departure("The training set has", training, paper.training_films)
    claim = "The training set has the paper's size and classes."
    if found:
        smaller = sum(training.values()) < sum(paper.training_films.values())
        claim = (
            f"This is not the paper reproduced: it was trained on {'a smaller' if smaller else 'another'} training set."
        )
    for name, films in held_out(env, out).items():
        found += data_departure(
            f"The test set ({name}) has", _by_label(films.labels, task), table.test_films or paper.test_films
        )
    return found, claim


def _in_percent(seeds: Sequence[Estimate | None]) -> list[float | None]:
    """The mean and its interval, if every seed has the figure."""
    if len(found := [each for each in seeds if each]) < len(seeds):
        return [None] * 3
    return [100 * number for number in dataclasses.astuple(over_seeds(found)[0])]


def _train_rows(
    rows: dict[str, Reproduction], out: Path, env: SimulationEnv, words: Sequence[str]
) -> dict[tuple[str, int], tuple[RunFolder, dict[str, ScoredTest]]]:
    plans = {
        (key, seed): (f"{key}, seed {seed}", dataclasses.replace(settings, seed=seed), out / key / f"seed-{seed}")
        for key, settings in rows.items()
        for seed in settings.every_seed
    }
    with open_sweep(env) as sweep:
        if any(settings.paper == "imbalance" for settings in rows.values()):
            found = run_pipelines(list(plans.values()), words, sweep)
            return {key: (tuned.run, tests) for key, (tuned, tests) in zip(plans, found)}
        jobs = {
            key: SweepRun(name, RunFolder(path, settings), env.sites) for key, (name, settings, path) in plans.items()
        }
        sweep.run(list(jobs.values()))
    return {key: (job.folder, score_run(env, job.folder)) for key, job in jobs.items()}


def _run_table(
    paper: Paper, table: PaperTable, words: Sequence[str], out: RunFolder, settings: Reproduction, problems: Problems
) -> SideBySide:
    planned = {key: row_settings(paper, row, words) for key, row in table.rows.items() if not row.quoted}
    if not planned:
        raise InputError("rows: names only other people's models, which are quoted and not run. Add one of ours.")
    for each, _ in planned.values():
        with problems:
            check_backbone(each.spec)
    with checked_sites(dataclasses.replace(settings, model=next(iter(planned.values()))[0].model), problems) as env:
        if settings.table == "8" and not any(site.evaluate_only for site in env.sites):
            raise InputError("table=8: tests at another hospital. Give its films as external=DIR.")
        departures, claim = _data_departures(paper, table, env, out)
        log.info("\n".join([claim, *departures]))
        # A sweep of days should not end at a model whose weights cannot be had.
        for each in {each.model: each for key, (each, _) in planned.items() if not (out.path / key).exists()}.values():
            starting_model(each)
        with out.claimed():
            found = _train_rows({key: each for key, (each, _) in planned.items()}, out.path, env, words)

    page = SideBySide(f"{paper.title}: {table.title}", claim, [*departures, *paper.departures], synthetic=env.synthetic)
    figures = FIGURES[settings.paper]
    for key, row in table.rows.items():
        if row.quoted:
            page.lines += [
                Line(f"{row.name} (quoted)", "", name, theirs, None) for name, theirs in zip(figures, row.published)
            ]
            continue
        runs = [found[key, seed] for seed in settings.every_seed]
        backbone = planned[key][0].model.backbone
        swapped = backbone != row_settings(paper, row, [])[0].model.backbone
        title = f"{row.name}, run as {backbone}" if swapped else row.name
        for place in runs[0][1]:
            for (name, figure), theirs in zip(figures.items(), row.published):
                seeds = {seed: figure(tests[place]) for seed, (_, tests) in zip(settings.every_seed, runs)}
                ours, low, high = _in_percent(list(seeds.values()))
                page.lines.append(Line(title, place, name, theirs, ours, low, high, planned[key][1]))
                if ours is None and any(seeds.values()):
                    lacking = listed([str(seed) for seed, each in seeds.items() if not each])
                    page.departures.append(f"{title} has no mean {name} on {place}, since seed {lacking} gives none.")
        page.runs[title] = runs
    return page


def reproduce(words: Sequence[str]) -> None:
    name = next((word.removeprefix("paper=") for word in reversed(words) if word.startswith("paper=")), None)
    if name not in FIGURES:
        raise InputError("paper: choose paper=efficientnet-x or paper=imbalance.")
    paper, problems = read_paper(str(name)), Problems()
    settings = parse_settings(Reproduction, [*paper.settings, *words])
    table, out = chosen_table(paper, settings), output_folder(settings, problems)
    if settings.table == "4":
        problems.raise_any()
        page = SideBySide(
            f"{paper.title}: {table.title}", "", list(sizes.EXPLANATION), _table_of_sizes(paper, table, words)
        )
    else:
        page = _run_table(paper, table, words, out, settings, problems)
    with out.claimed():
        publish(page, settings.every_seed, out.path)
