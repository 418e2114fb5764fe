"""`flwr-sim compare recipes=[a,b]`: two recipes against each other, paired by patient."""

from collections.abc import Sequence
from functools import partial

from cxrfed.common.config.settings import Comparison, Sweep
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import lead_figure
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.results import ALL_SITES
from cxrfed.simulation.experiments.differences import PairedReport, PairedTable, as_record, publish_differences
from cxrfed.simulation.experiments.scoreboard import Outcome, Paired, Scoreboard
from cxrfed.simulation.experiments.seeds import seed_runs, train_seeds
from cxrfed.simulation.experiments.sweep import open_sweep
from cxrfed.simulation.run import checked_sites, output_folder

_MUST_AGREE = ("task", "data", "external", "partition", "sites")
_PHRASES = {
    Outcome.BETTER: "is better than",
    Outcome.WORSE: "is worse than",
    Outcome.MIXED: "is better by one figure, and worse by the other, than",
    Outcome.MAYBE_BETTER: "may be, but is not shown to be, better than",
    Outcome.MAYBE_WORSE: "may be, but is not shown to be, worse than",
    Outcome.SIMILAR: "does not clearly differ from",
    Outcome.UNMEASURED: "has too few test patients to be compared with",
}


def _recipe_settings(settings: Comparison, words: Sequence[str], out: RunFolder) -> dict[str, Sweep]:
    """Each recipe has a folder as `flwr-sim run seeds=` makes it, whose settings it goes on with."""
    keys = {word: word.lstrip("+").partition("=")[0] for word in words}
    if unused := sorted({"recipe", "leave_one_out"} & set(keys.values())):
        raise InputError(f"{unused[0]}: has no effect beside recipes=. Leave it out.")
    shared = [word for word in words if keys[word] != "recipes"]
    recipes = {
        name: parse_settings(Sweep, [*shared, f"recipe={name}", f"out={out.path / f'recipe-{name}'}"])
        for name in settings.recipes or ()
    }
    first, second = recipes.values()
    if differing := [key for key in _MUST_AGREE if getattr(first, key) != getattr(second, key)]:
        raise InputError(f"recipes: these two differ in {differing[0]}, so they have no test in common. Make it agree.")
    return recipes


def compare_recipes(settings: Comparison, words: Sequence[str], problems: Problems) -> None:
    out = output_folder(settings, problems)
    problems.raise_any()
    recipes = _recipe_settings(settings, words, out)
    (first, second), folders = recipes, {name: output_folder(each, problems) for name, each in recipes.items()}
    with checked_sites(recipes[first], problems) as env:
        if ALL_SITES in (site.name for site in env.sites):
            raise InputError(f"{settings.data}: has a site named {ALL_SITES!r}, as their total is. Rename its folder.")
        with out.claimed(), folders[first].claimed(), folders[second].claimed(), open_sweep(env) as sweep:
            runs = {name: seed_runs(name, each, folders[name].path, env.sites) for name, each in recipes.items()}
            models, notes = train_seeds(sweep, runs)
        board = Scoreboard(env, models)

    home = {place: board.paired(first, [second], place) for place in (*board.inside, ALL_SITES)}
    away = {place: board.paired(first, [second], place) for place in board.external}
    table = partial(PairedTable, first=first, second=second, asked=f"{first} is")
    tables = [table(name="at home", title="At the federation's sites", rows=home)]
    overall = {"at the federation's sites": home[ALL_SITES]}
    if away:
        tables.append(table(name="elsewhere", title="At the external sites", rows=away))
        overall["at the external sites"] = Paired.mean(list(away.values()))
    clauses = [
        f"{_PHRASES[each.outcome]} {second} {where}" + (f" ({each.in_short})" if each.in_short else "")
        for where, each in overall.items()
    ]
    report = PairedReport(
        title=f"Is recipe {first} better than {second}?",
        answer=f"Recipe {first} {'; it '.join(clauses)}.",
        tables=tables,
        notes=[*notes, *board.notes],
        warnings=[f"{name}: {line}" for name, results in board.first_runs.items() for line in results.warnings],
        about=" ".join(
            f"{name}: {each.model.backbone} at {each.model.side} pixels, from {each.model.start} weights, "
            f"{each.rounds} rounds."
            for name, each in recipes.items()
        ),
    )
    key = lead_figure(board.task)[0]
    differences = {place: as_record(each, key) | {"outcome": each.outcome} for place, each in (home | away).items()}
    publish_differences(out.path, report, board, {"recipes": [first, second], "differences": differences})
