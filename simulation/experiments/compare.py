"""`flwr-sim compare`: the same films trained on alone, together, pooled, and with each site left out."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.paired import paired_auroc_difference, paired_difference
from cxrfed.common.config.settings import Comparison
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import SYNTHETIC, figure, lead_figure, without
from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.pages.render import render
from cxrfed.common.storage import write_record, write_whole
from cxrfed.common.terminal import NOT_A_DEVICE, print_table, printable
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.experiments.summaries import mean_summary
from cxrfed.simulation.experiments.sweep import Job, open_sweep
from cxrfed.simulation.experiments.testing import Tested, score_run, together
from cxrfed.simulation.run import checked_sites, output_folder
from cxrfed.simulation.sites import SimulatedSite, pooled

log = logging.getLogger(__name__)

_ALL = "all sites"


@dataclass(frozen=True)
class Arm:
    name: str
    folder: str
    sites: tuple[SimulatedSite, ...]

    def settings(self, shared: Comparison, seed: int) -> Comparison:
        """Only the federation keeps to the rules of secure sums. The other arms ask what their films could give."""
        secure = self.name == "federation" and shared.secure_aggregation
        return dataclasses.replace(shared, seed=seed, secure_aggregation=secure)


def _arms(sites: list[SimulatedSite], leave_one_out: bool) -> Iterator[Arm]:
    yield Arm("federation", "federation", tuple(sites))
    yield Arm("pooled", "pooled", (pooled(sites),))
    for site in sites:
        yield Arm(f"{site.name} alone", f"alone-{quote(site.name, safe=' ')}", (site,))
    for site in sites if leave_one_out else []:
        yield Arm(
            f"without {site.name}",
            f"without-{quote(site.name, safe=' ')}",
            tuple(other for other in sites if other is not site),
        )


def _verdict(films: FilmSet, paired: dict[str, Any], key: str) -> str:
    """By AUROC where the site has healthy and sick films, since balanced accuracy also turns on base rates."""
    patients = [
        films[(films.labels == label).any(axis=1)].patient_count for label in np.unique(films.labels) if label >= 0
    ]
    if sum(count >= MIN_PATIENTS for count in patients) < 2:
        return f"cannot tell: fewer than two of its labels have {MIN_PATIENTS} test patients"
    judged = paired[key] if paired[key] and min(patients) >= MIN_PATIENTS else paired
    return "yes" if judged["low"] > 0 else "no, it did harm" if judged["high"] < 0 else "no clear difference"


def _signed(estimate: Estimate | None) -> dict[str, float] | None:
    return {"difference": estimate.value, "low": estimate.low, "high": estimate.high} if estimate else None


def _summary_of_all(parts: list[Tested], whole: Tested) -> dict[str, Any]:
    """Over the films together, but for the AUROCs that never compare two sites."""
    summary = whole.metrics.summary()
    within = Metrics.of_sites([part.metrics.tally for part in parts], whole.metrics.calls).summary()
    for key in ("healthy_against_sick", "mean_auroc", "pairs"):
        summary[key], summary["intervals"][key] = within[key], within["intervals"][key]
    return summary


def _compare(settings: Comparison, out: Path, problems: Problems) -> dict[str, Any]:
    spec, key, seeds = settings.spec, lead_figure(settings.task)[0], settings.every_seed
    with checked_sites(settings, problems) as env:
        held = {site: site.read_films(env.settings, spec).splits for site in env.sites}
        trainers = [site for site in env.sites if len(held[site]["train"])]
        tests = {site.name: splits["test"] for site, splits in held.items() if len(splits["test"])}
        inside = [site.name for site in trainers if site.name in tests]
        if len(trainers) < 2 or not inside or _ALL in tests:
            raise InputError(
                f"{settings.data}: a comparison needs two training sites, test films, and no site named {_ALL!r}."
            )
        jobs = {
            (arm.name, seed): Job(
                f"seed {seed}, {arm.name}",
                RunFolder(out / f"seed-{seed}" / arm.folder, arm.settings(settings, seed)),
                arm.sites,
                is_optional=arm.name != "federation",
            )
            for seed in seeds
            for arm in _arms(trainers, settings.leave_one_out)
        }
        with RunFolder(out, settings).claimed(), open_sweep(env) as sweep:
            sweep.run(list(jobs.values()))
        log.info("Scoring every model at every site.")
        summaries: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
        scored: dict[tuple[str, str], list[ScoredFilms]] = defaultdict(list)
        for (arm_name, _), job in jobs.items():
            if not job.done:
                continue
            tested = score_run(env, job.folder, tests)
            parts = [tested[name] for name in inside]
            whole = together(parts)
            for name, each in ({_ALL: whole} | tested).items():
                summaries[arm_name][name].append(
                    _summary_of_all(parts, whole) if name == _ALL else each.metrics.summary()
                )
                scored[arm_name, name].append(each.scored)

    def against(other: str, site: str) -> dict[str, Any]:
        first, second = scored["federation", site], scored[other, site]
        places = np.repeat(np.arange(len(inside)), [len(tests[name]) for name in inside]) if site == _ALL else None
        return {
            **(_signed(paired_difference(first, second)[2]) or {}),
            key: _signed(paired_auroc_difference(first, second, places)),
        }

    federation = RunFolder(out / f"seed-{seeds[0]}" / "federation", settings).read_metrics()
    joining = {name: against(f"{name} alone", name) for name in inside if f"{name} alone" in summaries}
    return {
        "seeds": seeds,
        "synthetic": env.synthetic,
        "external": [site.name for site in env.sites if site.evaluate_only],
        "matrix": {arm: {name: mean_summary(each) for name, each in row.items()} for arm, row in summaries.items()},
        "joining": {name: paired | {"helped": _verdict(tests[name], paired, key)} for name, paired in joining.items()},
        "cannot_train_alone": [name for name in inside if name not in joining],
        "against_pooled": against("pooled", _ALL),
        "findings": [*federation.get("limits", []), *(federation["shortcut"] or {}).get("findings", [])],
    }


def run_comparison(settings: Comparison, problems: Problems) -> None:
    out = output_folder(settings, problems).path
    found = _compare(settings, out, problems)
    write_record(out / "compare.json", found)
    lead, root = lead_figure(settings.task)
    values = {"settings": settings, "lead": lead, "root": root, **found}
    write_whole(out / "report.html", render("cxrfed.simulation.experiments", "compare.html", **values))

    print(printable("\n".join([SYNTHETIC] * found["synthetic"] + found["findings"])))
    places = found["matrix"]["federation"]
    for title, key in (
        (f"AUROC within sites, {root},", lead),
        ("Balanced accuracy", "balanced_accuracy"),
    ):
        print(printable(f"{title} on test films, seeds {list(found['seeds'])}:"))
        rows = [[arm, *(figure(cell, key)[0] for cell in row.values())] for arm, row in found["matrix"].items()]
        if key == "balanced_accuracy" and any(map(without, places.values())):
            rows.append(["", *map(without, places.values())])
        print_table(["trained on", *places], rows)
    print("The federation less the site alone:")
    signed = "{difference:+.2f} ({low:+.2f} to {high:+.2f})".format_map
    print_table(
        ["site", f"{root} AUROC", "balanced accuracy", "did joining help?"],
        (
            [
                name,
                signed(row[lead]) if row[lead] else "–",
                signed(row),
                row["helped"],
            ]
            for name, row in found["joining"].items()
        ),
    )
    for name in found["cannot_train_alone"]:
        print(printable(f"{name} cannot train a model alone: it has too few patients, or only one class."))
    print(printable(f"Report: {out / 'report.html'}\n{NOT_A_DEVICE}"))
