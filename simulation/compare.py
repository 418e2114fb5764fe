"""`flwr-sim compare`: the same films trained on alone, together, pooled, and with each site left out."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from client.data.film_set import FilmSet, pool
from client.device import choose_device
from client.inference.scoring import score, tally
from common.config import Comparison
from common.errors import InputError, Problems
from common.figures import SYNTHETIC, focus_class
from common.labels import label_members
from common.metrics import Metrics, balanced_accuracy
from common.models.folder import load_model
from common.models.network import decide
from common.pages.render import render
from common.storage import write_record, write_whole
from common.terminal import NOT_A_DEVICE, print_table, printable, say
from server.run_folder import RunFolder, default_out
from simulation.run import checked_sites
from simulation.sites import SimulatedSite
from simulation.summaries import mean_summary

_RESAMPLES = 2000
_ALL = "all sites"


@dataclass(frozen=True)
class Arm:
    name: str
    folder: str
    sites: tuple[SimulatedSite, ...]


def _arms(sites: list[SimulatedSite], leave_one_out: bool) -> Iterator[Arm]:
    yield Arm("federation", "federation", tuple(sites))
    yield Arm("pooled", "pooled", (SimulatedSite("pooled", tuple(site.folders[0] for site in sites)),))
    for site in sites:
        yield Arm(f"{site.name} alone", f"alone-{site.name}", (site,))
    for site in sites if leave_one_out else []:
        yield Arm(f"without {site.name}", f"without-{site.name}", tuple(other for other in sites if other is not site))


def paired_difference(
    films: FilmSet, first: np.ndarray, second: np.ndarray, classes: tuple[str, ...]
) -> dict[str, float]:
    """Of mean balanced accuracy, given predictions as [seed, film]. Patients are resampled, the same for both sides."""
    patients = np.unique(films.patients, return_inverse=True)[1]
    count, random = patients.max() + 1, np.random.default_rng(0)

    def difference(weights: np.ndarray) -> float:
        sides = []
        for predictions in (first, second):
            confusion = np.zeros(label_members(classes).shape)
            np.add.at(confusion, (films.labels, predictions), weights[patients])
            sides.append(balanced_accuracy(confusion, classes) or 0.0)
        return sides[0] - sides[1]

    resampled = [
        difference(np.bincount(random.integers(count, size=count), minlength=count)) for _ in range(_RESAMPLES)
    ]
    low, high = np.quantile(resampled, [0.025, 0.975])
    return {"difference": difference(np.ones(count)), "low": float(low), "high": float(high)}


def _verdict(films: FilmSet, paired: dict[str, float]) -> str:
    if len(np.unique(films.labels)) < 2:
        return "cannot tell: its test films have one label, which a model can always answer"
    return "yes" if paired["low"] > 0 else "no, it did harm" if paired["high"] < 0 else "no clear difference"


def _compare(settings: Comparison, out: Path, problems: Problems) -> dict[str, Any]:
    spec, classes, seeds = settings.spec, settings.classes, tuple(dict.fromkeys(settings.seeds or [settings.seed]))
    with checked_sites(settings, problems) as bench:
        held = {site: site.read_films(bench.settings, spec).splits for site in bench.sites}
        trainers = [site for site in bench.sites if len(held[site]["train"])]
        tests = {site.name: splits["test"] for site, splits in held.items() if len(splits["test"])}
        inside = [site.name for site in trainers if site.name in tests]
        if len(trainers) < 2 or not inside or _ALL in tests:
            raise InputError(
                f"{settings.data}: a comparison needs two training sites, test films, and no site named {_ALL!r}."
            )
        arms = list(_arms(trainers, settings.leave_one_out))
        scores: dict[str, dict[str, list[np.ndarray]]] = {arm.name: {name: [] for name in tests} for arm in arms}
        with RunFolder(out, settings).claimed():
            for number, (seed, arm) in enumerate(((seed, arm) for seed in seeds for arm in arms), 1):
                folder = RunFolder(out / f"seed-{seed}" / arm.folder, dataclasses.replace(settings, seed=seed))
                say(f"[{number}/{len(seeds) * len(arms)}] seed {seed}, {arm.name}{': done' * folder.finished}")
                if not folder.finished:
                    bench.train(folder, arm.sites)
                model = load_model(folder.model)[0].to(choose_device(settings.device))
                for name, films in tests.items():
                    scores[arm.name][name].append(score(model, films))

    tests = {_ALL: pool([tests[name] for name in inside])} | tests
    for by_site in scores.values():
        by_site[_ALL] = [np.concatenate(parts) for parts in zip(*(by_site[name] for name in inside))]

    def against(other: str, site: str) -> dict[str, float]:
        first, second = (np.stack([decide(each, spec) for each in scores[arm][site]]) for arm in ("federation", other))
        return paired_difference(tests[site], first, second, classes)

    joining = {name: against(f"{name} alone", name) for name in inside}
    return {
        "seeds": seeds,
        "synthetic": bench.synthetic,
        "external": [site.name for site in bench.sites if site.evaluate_only],
        "matrix": {
            arm: {
                name: mean_summary([Metrics(tally(spec, films, each), classes).summary() for each in by_site[name]])
                for name, films in tests.items()
            }
            for arm, by_site in scores.items()
        },
        "joining": {name: paired | {"helped": _verdict(tests[name], paired)} for name, paired in joining.items()},
        "against_pooled": against("pooled", _ALL),
        "findings": (RunFolder(out / f"seed-{seeds[0]}" / "federation", settings).read_metrics()["shortcut"] or {}).get(
            "findings", []
        ),
    }


def run_comparison(settings: Comparison, problems: Problems) -> None:
    out = Path(settings.out or default_out())
    with problems:
        RunFolder(out, settings).check_available()
    found = _compare(settings, out, problems)
    write_record(out / "compare.json", found)
    page = render("simulation", "compare.html", settings=settings, focus=focus_class(settings.classes), **found)
    write_whole(out / "report.html", page)

    print(printable("\n".join([SYNTHETIC] * found["synthetic"] + found["findings"])))
    print(f"Balanced accuracy on test films, mean of {len(found['seeds'])} seeds:")
    print_table(
        ["trained on", *map(printable, found["matrix"]["federation"])],
        ([arm, *(f"{cell['balanced_accuracy']:.2f}" for cell in row.values())] for arm, row in found["matrix"].items()),
    )
    print_table(
        ["site", "federation − alone", "did joining help?"],
        (
            [name, "{difference:+.2f} ({low:+.2f} to {high:+.2f})".format(**row), row["helped"]]
            for name, row in found["joining"].items()
        ),
    )
    print(printable(f"Report: {out / 'report.html'}\n{NOT_A_DEVICE}"))
