"""`flwr-sim compare`: the same films trained on alone, together, pooled, and with each site left out."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from cxrfed.common.config.settings import Comparison
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import lead_figure, listed
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.results import ALL_SITES
from cxrfed.simulation.experiments.differences import PairedReport, PairedTable, as_record, publish_differences
from cxrfed.simulation.experiments.scoreboard import Outcome, Paired, Scoreboard
from cxrfed.simulation.experiments.seeds import BySeed, train_seeds
from cxrfed.simulation.experiments.sweep import SweepRun, open_sweep
from cxrfed.simulation.run import checked_sites, output_folder
from cxrfed.simulation.sites import SimulatedSite, pooled

_FEDERATION, _POOLED, _MEAN = "federation", "pooled", "mean of these sites"
_HELPED = {
    Outcome.BETTER: "yes",
    Outcome.WORSE: "no, it did harm",
    Outcome.MAYBE_BETTER: "cannot tell: it may have helped",
    Outcome.MAYBE_WORSE: "cannot tell: it may have done harm",
}
_JOINING = {
    Outcome.BETTER: "helped",
    Outcome.WORSE: "did harm",
    Outcome.MIXED: "raised one figure and lowered the other",
    Outcome.MAYBE_BETTER: "is not shown to have helped, though it may have",
    Outcome.MAYBE_WORSE: "may have done harm, though that is not shown",
    Outcome.SIMILAR: "made no clear difference",
    Outcome.UNMEASURED: "could not be judged",
}


def _arms(
    every: Sequence[SimulatedSite], sites: list[SimulatedSite], settings: Comparison, out: Path
) -> dict[str, BySeed]:
    """`sites` are those that train. The federation's run is tested at `every` one, and so describes all the films."""
    arms = {_FEDERATION: (_FEDERATION, list(every)), _POOLED: (_POOLED, [pooled(sites)])}
    arms |= {f"{site.name} alone": (f"alone-{quote(site.name, safe=' ')}", [site]) for site in sites}
    for site in sites if settings.leave_one_out else ():
        others = [other for other in sites if other is not site]
        arms[f"without {site.name}"] = f"without-{quote(site.name, safe=' ')}", others

    def run(name: str, seed: int) -> SweepRun:
        # Only the federation keeps to the rules of secure sums. The other arms ask what their films could give.
        secure = name == _FEDERATION and settings.secure_aggregation
        folder, members = arms[name]
        own = RunFolder(
            out / f"seed-{seed}" / folder, dataclasses.replace(settings, seed=seed, secure_aggregation=secure)
        )
        return SweepRun(f"seed {seed}, {name}", own, members, is_optional=name != _FEDERATION, may_diverge=True)

    return {name: {seed: run(name, seed) for seed in settings.every_seed} for name in arms}


def _at_new_sites(board: Scoreboard, alone: Mapping[str, str]) -> dict[str, Paired]:
    """A federation that never saw a site, against the mean of the models that its members could train alone."""
    rows = {}
    for site in board.sites:
        federation = _FEDERATION if site in board.external else f"without {site}"
        others = [model for name, model in alone.items() if name != site]
        # Without this site, a single member would be compared with itself.
        if federation in board.matrix and len(others) > (site not in board.external):
            rows[site] = board.paired(federation, others, site)
    return rows


def _with_mean(rows: dict[str, Paired]) -> dict[str, Paired]:
    return rows | {_MEAN: Paired.mean(list(rows.values()))} if len(rows) > 1 else rows


def _clause(rows: Mapping[str, Paired]) -> str:
    mean = Paired.mean(list(rows.values()))
    clause = _JOINING[mean.outcome] + (f" ({mean.in_short})" if mean.in_short else "")
    harmed = [name for name, each in rows.items() if each.outcome is Outcome.WORSE]
    return f"{clause}, and did harm at {listed(harmed)}" if harmed and mean.outcome is not Outcome.WORSE else clause


def run_comparison(settings: Comparison, problems: Problems) -> None:
    out = output_folder(settings, problems)
    with checked_sites(settings, problems) as env:
        held = {site: site.read_films(env.settings, settings.spec).splits for site in env.sites}
        chosen = [site for site in env.sites if not settings.sites or site.name in settings.sites]
        trainers = [site for site in chosen if len(held[site]["train"])]
        has_tests = any(len(held[site]["test"]) for site in trainers)
        if len(trainers) < 2 or not has_tests or ALL_SITES in (site.name for site in env.sites):
            raise InputError(
                f"{settings.data}: a comparison needs two training sites, test films, and no site named {ALL_SITES!r}."
            )
        with out.claimed(), open_sweep(env) as sweep:
            models, notes = train_seeds(sweep, _arms(env.sites, trainers, settings, out.path))
        board = Scoreboard(env, models)

    alone = {site.name: f"{site.name} alone" for site in trainers if f"{site.name} alone" in models}
    unable = [site.name for site in trainers if site.name not in alone]
    home = {name: board.paired(_FEDERATION, [alone[name]], name) for name in board.inside if name in alone}
    away = _at_new_sites(board, alone)
    against_pooled = board.paired(_FEDERATION, [_POOLED], ALL_SITES) if _POOLED in models else Paired(None, None)
    tables = [
        PairedTable(
            name="at home",
            title="At the hospitals that trained it",
            first="federation",
            second="site alone",
            rows=_with_mean(home),
            asked="did joining help?",
            outcomes=_HELPED,
            remarks=[
                "A site is judged only on its own classes, so this gives no credit for a disease that it has not seen.",
                *(f"{name} cannot train a model alone: it has too few patients, or only one class." for name in unable),
            ],
        ),
        PairedTable(
            name="elsewhere",
            title="At hospitals that did not train it",
            first="federation",
            second="one site alone",
            rows=_with_mean(away),
            asked="did joining help?",
            outcomes=_HELPED,
            remarks=[
                "“One site alone” is the mean of the other sites' own models. At a training site, the federation is "
                "the one without that site."
                if away
                else "Nothing could be compared here. That needs external=DIR, or three sites that can train alone."
            ],
        ),
        PairedTable(
            name="against pooled",
            title="Against all films in one place",
            first="federation",
            second="pooled",
            rows={ALL_SITES: against_pooled},
            remarks=["The pooled model may raise its balanced accuracy by recognising the sites."],
            asked="the federation is",
        ),
    ]
    model = settings.model
    report = PairedReport(
        title="Did joining help?",
        answer=f"At the hospitals that trained, joining {_clause(home)}; at those that did not, it {_clause(away)}.",
        tables=tables,
        notes=[*notes, *board.notes],
        warnings=board.first.warnings,
        about=f"{model.backbone} at {model.side} pixels; recipe {settings.recipe.name}, {settings.rounds} rounds.",
    )
    key = lead_figure(settings.task)[0]
    record = {
        name: {site: as_record(each, key) | {"helped": table.says(each)} for site, each in rows.items()}
        for name, table, rows in (("joining", tables[0], home), ("elsewhere", tables[1], away))
    }
    more = {"cannot_train_alone": unable, "against_pooled": as_record(against_pooled, key)}
    publish_differences(out.path, report, board, record | more)
