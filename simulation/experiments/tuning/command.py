"""`flwr-sim tune`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from cxrfed.common.config.settings import Tuning
from cxrfed.common.errors import Problems
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.terminal import printable
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.outcome import print_outcome
from cxrfed.simulation.experiments.sweep import Sweeper, open_sweep
from cxrfed.simulation.experiments.testing import ScoredTest, held_out, score_run
from cxrfed.simulation.experiments.tuning.pipeline import Pipeline, Tuned
from cxrfed.simulation.experiments.tuning.report import write_tuning
from cxrfed.simulation.run import checked_sites, output_folder


def run_pipelines(
    plans: Sequence[tuple[str, Tuning, Path]], words: Sequence[str], sweep: Sweeper
) -> list[tuple[Tuned, dict[str, ScoredTest]]]:
    """Each plan has a name, settings and a folder. Recipe settings among the user's `words` are not searched."""
    fixed = {word.lstrip("+").partition("=")[0].removeprefix("recipe.") for word in words}
    pipelines = [Pipeline(settings, fixed, out, sweep, f"{name}, ") for name, settings, out in plans]
    held_out(sweep.env, RunFolder(plans[0][2], plans[0][1]))
    found = []
    for pipeline, (_, settings, out) in zip(pipelines, plans):
        tuned = pipeline.run()
        found.append((tuned, score_run(sweep.env, tuned.run)))
        write_tuning(out, settings, *found[-1])
    return found


def tune(words: Sequence[str]) -> None:
    problems = Problems()
    settings = parse_settings(Tuning, ["recipe=imbalance", "rounds=30", *words], problems)
    out, seeds = output_folder(settings, problems), settings.every_seed
    plans = [(f"seed {seed}", dataclasses.replace(settings, seed=seed), out.path / f"seed-{seed}") for seed in seeds]
    with checked_sites(settings, problems) as env, out.claimed(), open_sweep(env) as sweep:
        found = run_pipelines(plans, words, sweep)
    for (name, _, folder), (tuned, _) in zip(plans, found):
        print(f"Chosen with {name}:", *(f"recipe.{key}={value:g}" for key, value in tuned.reading.chosen.items()))
        print_outcome(tuned.run)
        print(printable(f"The search: {folder / 'report.html'}"))
