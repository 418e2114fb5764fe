"""`flwr-sim run seeds=[...]`: the same run with several seeds, and what they give together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cxrfed.common.config.settings import Simulation, Sweep
from cxrfed.common.errors import Failure, Problems
from cxrfed.common.figures import SYNTHETIC, estimate_in, figure, figure_name, headline, lead_figure, listed
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.records.metadata import fields_of
from cxrfed.common.storage import read_record, write_record
from cxrfed.common.task.calls import UNDECIDED
from cxrfed.common.terminal import NOT_A_DEVICE, print_table
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.films import films_section
from cxrfed.server.report.outcome import print_lines
from cxrfed.server.report.results import RunResults
from cxrfed.server.report.tables import films_csv, results_csv, write_report
from cxrfed.simulation.experiments.summaries import mean_summary
from cxrfed.simulation.experiments.sweep import Sweeper, SweepRun, open_sweep
from cxrfed.simulation.run import checked_sites, output_folder
from cxrfed.simulation.sites import SimulatedSite

BySeed = dict[int, SweepRun]


def names_seeds(words: Sequence[str]) -> bool:
    return any(word.lstrip("+").startswith("seeds=") for word in words)


def seed_runs(name: str, settings: Sweep, out: Path, sites: Sequence[SimulatedSite]) -> BySeed:
    """Each is a run as `flwr-sim run seed=N` makes it."""
    runs = {}
    for seed in settings.every_seed:
        folder = out / f"seed-{seed}"
        own = replace(Simulation(**fields_of(settings, Simulation)), seed=seed, out=str(folder))
        runs[seed] = SweepRun(f"seed {seed}, {name}", RunFolder(folder, own), sites, may_diverge=True)
    return runs


def train_seeds(sweep: Sweeper, models: Mapping[str, BySeed]) -> tuple[dict[str, dict[int, RunFolder]], list[str]]:
    """The models that could be trained, each with the seeds that all of them finished; and notes on the other seeds."""
    seeds = list(next(iter(models.values())))
    diverged = sweep.run([runs[seed] for seed in seeds for runs in models.values()])
    failed = [(seed, name) for seed in seeds for name, runs in models.items() if runs[seed].name in diverged]
    notes = [
        f"Seed {seed} is left out of every figure, since its training of {name} diverged." for seed, name in failed
    ]
    seeds = [seed for seed in seeds if seed not in dict(failed)]
    if not seeds:
        raise Failure(*notes, "No seed is left. Lower recipe.learning_rate, and choose another `out`.")
    whole = {name: runs for name, runs in models.items() if all(runs[seed].done for seed in seeds)}
    return {name: {seed: runs[seed].folder for seed in seeds} for name, runs in whole.items()}, notes


def notes_on_answers(name: str, by_seed: Mapping[int, RunResults]) -> list[str]:
    """Names each seed that learnt nothing, or less than another."""
    answers = {seed: results.test.all["confusion_columns"] for seed, results in by_seed.items()}
    most, notes = max(len(set(each) - {UNDECIDED}) for each in answers.values()), []
    for seed, own in answers.items():
        if set(own) == {UNDECIDED}:
            notes.append(f'With seed {seed}, {name} failed: it answers "{UNDECIDED}" for every film.')
        elif len(set(own) - {UNDECIDED}) < most:
            said = listed([f'"{each}"' for each in own if each != UNDECIDED], "or")
            notes.append(f"With seed {seed}, {name} learnt less than with another seed: it answers only {said}.")
    return notes


def run_seeds(settings: Sweep, problems: Problems) -> RunFolder:
    """Returns the folder, with seeds.json and the report in it."""
    out = output_folder(settings, problems)
    with checked_sites(settings, problems) as env, out.claimed(), open_sweep(env) as sweep:
        trained, notes = train_seeds(sweep, {"the model": seed_runs("the model", settings, out.path, env.sites)})
    by_seed = {seed: folder.results() for seed, folder in trained["the model"].items()}
    first, key = next(iter(by_seed.values())), lead_figure(settings.task)[0]
    warnings = [f"Seed {seed}: {line}" for seed, each in by_seed.items() for line in each.verdict().warnings]
    if differing := notes_on_answers("the model", by_seed):
        notes += [*differing, "A mean is given only for the figures that every seed has, on the same answers."]
    places = [dict(results.test.places) for results in by_seed.values()]
    means = {name: mean_summary([each[name] for each in places]) for name in places[0]}
    rows = [(shown, means[name]) for (name, _), (shown, _) in zip(first.test.places, first.test.rows)]
    aurocs = {name: [auroc] for name, each in rows if (auroc := estimate_in(each, key))}
    page = render(
        "cxrfed.simulation.experiments",
        "seeds.html",
        name=out.path.name,
        first=first,
        by_seed=by_seed,
        synthetic=first.synthetic,
        notes=notes,
        warnings=warnings,
        rows=rows,
        chart=aurocs and plots.intervals(aurocs, ["mean"], "AUROC", 0.5),
        films=films_section(first),
    )
    write_report(out.path, page, {"results": results_csv(means.items()), "films": films_csv(first)})
    found = {"seeds": list(by_seed), "synthetic": first.synthetic, "means": means, "warnings": warnings, "notes": notes}
    write_record(out.path / "seeds.json", found)
    return out


def read_seeds(out: RunFolder) -> dict[str, Any]:
    return read_record(out.path / "seeds.json", dict, "Give the command again.")


def print_seeds(out: RunFolder) -> None:
    found = read_seeds(out)
    if found["synthetic"]:
        print(SYNTHETIC)
    print(f"Test results over seeds {found['seeds']}, with 95% intervals that include the spread between them:")
    rows = []
    for site, summary in found["means"].items():
        for title, each in headline(out.settings.task, summary).items():
            if estimate_in(summary, *each):
                deviation = summary["sd"][figure_name(*each)]
                rows.append([site, title, *figure(summary, *each), "–" if deviation is None else f"{deviation:.3f}"])
    print_table(["site", "figure", "mean", "", "sd"], rows)
    print_lines(*found["warnings"], *found["notes"], f"Report: {out.report}", NOT_A_DEVICE)
