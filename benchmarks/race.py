"""cxrfed against the baseline in `stock/`, start to finish. The sides take turns.

python -m benchmarks.race SITES [simulated] [deployed] [loop] [large] [auroc] [--repeats 3]
"""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

import numpy as np

from benchmarks import baselines
from benchmarks.baselines import Work
from benchmarks.processes import Timed, deploy, line, spread, watched
from benchmarks.sheets import read_sheet, write_site
from cxrfed.common.config.settings import Simulation
from cxrfed.common.parsing.loading import parse_settings

_SAMPLED = 4  # one film in so many, to keep the races of a fixed length short
_LARGE = (4248, 3480)
_LARGE_FILMS = 120
_GOAL = 0.92
_PATIENCE = 6  # times as long as cxrfed took to the goal, after which the baseline is stopped

Seconds = dict[str, tuple[float, float]]  # theirs, and cxrfed's


# The baseline's weights: the packaged ones have seen films of one site's hospital. Later words override the side.
_ALIKE = ("model.weights=imagenet", "model.side=128")


def simulate(work: Work, scratch: Path, *words: str, enough: Callable[[Timed], bool] | None = None) -> Timed:
    """With nothing cached. It also tests the model and writes the report, which the baselines do not."""
    places = [f"data={work.sites[0].parent}", f"out={scratch}/run", f"state={scratch}/state"]
    return watched(
        line("flwr-sim", "run", *places, *_ALIKE, *words), scratch / "run/rounds.jsonl", enough, stdout=DEVNULL
    )


def _last_round(timed: Timed) -> float:
    return timed.notes[-1]["time"] - timed.notes[-2]["time"]


def _against(name: str, theirs: Timed, ours: Timed) -> Seconds:
    return {name: (theirs.seconds, ours.seconds), f"{name}, last round": (_last_round(theirs), _last_round(ours))}


def simulated(work: Work, scratch: Path) -> Seconds:
    ours = simulate(work, scratch, *work.settings)
    flower = _against("stock Flower", baselines.flower_simulated(work, scratch / "flower"), ours)
    return flower | {"NVFlare": (baselines.nvflare_simulated(work, scratch / "nvflare").seconds, ours.seconds)}


def deployed(work: Work, scratch: Path) -> Seconds:
    for site in work.sites:
        # So that no part is withheld, and cxrfed does all the work that the baseline does.
        (site / "site.yaml").write_text("policy: {allow_unhidden_parts: true}")
    started = time.monotonic()
    lines = deploy(
        scratch, work.sites, *_ALIKE, *work.settings, client=[sys.executable, "-m", "benchmarks.timed_client"]
    )
    ours, shares = time.monotonic() - started, []
    for file in scratch.glob("*.times"):
        (start, inside_before), *_, (end, inside) = json.loads(file.read_text())
        shares.append(1 - (inside - inside_before) / (end - start))
    print(f"At the site that sets the pace, {min(shares):.1%} of a round is outside the network and optimiser")
    flower = baselines.flower_deployed(work, scratch / "flower")
    return {"stock Flower": (flower.seconds, ours), "its last round": (_last_round(flower), lines[-1]["seconds"])}


def loop(work: Work, scratch: Path) -> Seconds:
    work = replace(work, batch_size=16)
    ours = simulate(work, scratch, *work.settings, "recipe=fedavg")
    return _against("the training loop alone", baselines.plain_loop(work, scratch / "loop"), ours)


def auroc(work: Work, scratch: Path) -> Seconds:
    """Until the validation AUROC of healthy against sick, within sites, reaches the goal."""

    def reached(timed: Timed) -> bool:
        return any(each["val_healthy_against_sick"] >= _GOAL for each in timed.notes)

    ours = simulate(work, scratch, f"seed={work.seed}", enough=reached)
    if not reached(ours):
        sys.exit(f"cxrfed did not reach an AUROC of {_GOAL}.")
    weights = {site: each["auroc"][1] for site, each in ours.notes[-1]["val_by_site"].items() if "auroc" in each}

    def aurocs(timed: Timed) -> list[float]:
        by_round = [[each["aurocs"][site] for site in weights] for each in timed.notes]
        return [float(np.average(each, weights=list(weights.values()))) for each in by_round]

    def enough(timed: Timed) -> bool:
        return max(aurocs(timed), default=0) >= _GOAL or timed.seconds > _PATIENCE * ours.seconds

    defaults = parse_settings(Simulation, _ALIKE)
    alike = replace(work, side=defaults.spec.preprocessing.side, batch_size=defaults.recipe.batch_size)
    flower = baselines.flower_simulated(alike, scratch / "flower", enough)
    print("AUROC by round: cxrfed", [round(each["val_healthy_against_sick"], 3) for each in ours.notes], end="; ")
    print("stock Flower", [round(each, 3) for each in aurocs(flower)])
    name = "stock Flower" if max(aurocs(flower), default=0) >= _GOAL else "stock Flower, stopped short of the goal"
    return {name: (flower.seconds, ours.seconds)}


def large(work: Work, scratch: Path) -> Seconds:
    count = _LARGE_FILMS // len(work.sites)
    sites = []
    for site in work.sites:
        rows = [row for row in read_sheet(site / "labels.csv") if row["split"] != "test"]
        sites.append(write_site(site, rows[:: len(rows) // count][:count], scratch / "sites" / site.name, _LARGE))
    work = replace(work, sites=sites)
    ours = simulate(work, scratch, *work.settings)
    return _against("stock Flower", baselines.flower_simulated(work, scratch / "flower"), ours)


# Each with its rounds, and the one film in so many that it takes.
RACES = {
    "simulated": (simulated, 3, _SAMPLED),
    "deployed": (deployed, 2, _SAMPLED),
    "loop": (loop, 2, _SAMPLED),
    "large": (large, 2, _SAMPLED),
    "auroc": (auroc, 100, 1),
}


def run_race(folder: Path, name: str, repeats: int) -> None:
    race, rounds, step = RACES[name]
    seconds = defaultdict(list)
    for repeat in range(repeats):
        with tempfile.TemporaryDirectory() as scratch:
            sites = [
                write_site(site, read_sheet(site / "labels.csv")[::step], Path(scratch, "sample", site.name))
                for site in sorted(folder.iterdir())
                if site.is_dir()
            ]
            for rival, (theirs, ours) in race(Work(sites, rounds, seed=repeat), Path(scratch)).items():
                print(f"{name}, repeat {repeat + 1}, {rival}: {theirs:.1f} s against {ours:.1f} s", flush=True)
                seconds[rival].append((theirs, ours, theirs / ours))
    for rival, each in seconds.items():
        theirs, ours, ratios = zip(*each)
        print(f"{name}, {rival}: {spread(theirs)} s against cxrfed's {spread(ours)} s; {spread(ratios, 2)} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sites", type=Path)
    parser.add_argument("races", nargs="*", default=list(RACES))
    parser.add_argument("--repeats", type=int, default=3)
    asked = parser.parse_args()
    if "simulated" in asked.races and not baselines.NVFLARE.exists():
        sys.exit("NVFlare is not installed. Run `make nvflare`.")
    for each in asked.races:
        run_race(asked.sites, each, asked.repeats)
