"""cxrfed against the baseline in `stock/`, start to finish, on a quarter of the sites' films.

python -m benchmarks.race SITES [simulated] [nvflare] [deployed] [loop] [large] [threads]
"""

import csv
import json
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from PIL import Image

from benchmarks import baselines
from benchmarks.baselines import Timed, Work
from benchmarks.processes import CORES, deploy, output, read_rounds

_SAMPLED = 4  # one film in so many, reckoned to keep all the races together under 40 minutes on two cores
_LARGE = (4248, 3480)
_LARGE_FILMS = 120


def simulate(work: Work, scratch: Path, *words: str) -> float:
    """With nothing cached. It also tests the model and writes the report, which the baselines do not."""
    started, places = time.monotonic(), [f"out={scratch}/run", f"state={scratch}/state"]
    output("flwr-sim", "run", f"data={work.sites[0].parent}", *places, *work.settings, *words)
    return time.monotonic() - started


def show(name: str, theirs: float, ours: float) -> None:
    print(
        f"{name}: {theirs:.1f} s against cxrfed's {ours:.1f} s, which is {theirs / ours:.2f} times as fast", flush=True
    )


def _last_round(timed: Timed) -> float:
    return timed.notes[-1]["time"] - timed.notes[-2]["time"]


def simulated(work: Work, scratch: Path) -> None:
    ours = simulate(work, scratch)
    flower = baselines.flower_simulated(work, scratch / "flower")
    show("stock Flower", flower.seconds, ours)
    show("its last round", _last_round(flower), read_rounds(scratch / "run")[-1]["seconds"])


def nvflare(work: Work, scratch: Path) -> None:
    show("NVFlare", baselines.nvflare_simulated(work, scratch / "nvflare").seconds, simulate(work, scratch))


def deployed(work: Work, scratch: Path) -> None:
    for site in work.sites:
        # So that no part is withheld, and cxrfed does all the work that the baseline does.
        (site / "site.yaml").write_text("policy: {allow_unhidden_parts: true}")
    started = time.monotonic()
    lines = deploy(scratch, work.sites, *work.settings, client=[sys.executable, "-m", "benchmarks.timed_client"])
    ours, shares = time.monotonic() - started, []
    for file in scratch.glob("*.times"):
        (start, inside_before), *_, (end, inside) = json.loads(file.read_text())
        shares.append(1 - (inside - inside_before) / (end - start))
    print(
        f"At the site that sets the pace, {min(shares):.1%} of a round is outside the network and optimiser", flush=True
    )
    flower = baselines.flower_deployed(work, scratch / "flower")
    show("stock Flower", flower.seconds, ours)
    show("its last round", _last_round(flower), lines[-1]["seconds"])


def loop(work: Work, scratch: Path) -> None:
    work = replace(work, batch_size=16)
    plain = baselines.plain_loop(work, scratch / "loop")
    show("the training loop alone", plain.seconds, simulate(work, scratch, "recipe=fedavg"))
    show("its last round", _last_round(plain), read_rounds(scratch / "run")[-1]["seconds"])


def threads(work: Work, scratch: Path) -> None:
    """Not against the baseline: sites side by side, against one site at a time on every core."""
    apart, together = scratch / "apart", scratch / "together"
    show("one site at a time", simulate(work, together, f"threads={CORES}"), simulate(work, apart))
    show("its last round", *(read_rounds(each / "run")[-1]["seconds"] for each in (together, apart)))


def _read_sheet(site: Path) -> list[dict[str, str]]:
    with (site / "labels.csv").open(newline="") as sheet:
        return list(csv.DictReader(sheet))


def _write_site(site: Path, rows: list[dict[str, str]], folder: Path, size: tuple[int, int] | None = None) -> Path:
    for row in rows:
        (folder / row["file"]).parent.mkdir(parents=True, exist_ok=True)
        if size:
            Image.open(site / row["file"]).resize(size, Image.Resampling.BICUBIC).save(folder / row["file"], quality=95)
        else:
            shutil.copyfile(site / row["file"], folder / row["file"])
    with (folder / "labels.csv").open("w", newline="") as sheet:
        writer = csv.DictWriter(sheet, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder


def large(work: Work, scratch: Path) -> None:
    count = _LARGE_FILMS // len(work.sites)
    sites = []
    for site in work.sites:
        rows = [row for row in _read_sheet(site) if row["split"] != "test"]
        sites.append(_write_site(site, rows[:: len(rows) // count][:count], scratch / "sites" / site.name, _LARGE))
    simulated(replace(work, sites=sites), scratch)


RACES = {
    "simulated": (simulated, 3),
    "nvflare": (nvflare, 3),
    "deployed": (deployed, 2),
    "loop": (loop, 2),
    "large": (large, 2),
    "threads": (threads, 2),
}


def main(folder: Path, names: list[str]) -> None:
    if "nvflare" in names and not baselines.NVFLARE.exists():
        sys.exit("NVFlare is not installed. Run `make nvflare`.")
    for name in names:
        race, rounds = RACES[name]
        print(f"{name}, {rounds} rounds", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            sites = [
                _write_site(site, _read_sheet(site)[::_SAMPLED], Path(scratch, "sample", site.name))
                for site in sorted(folder.iterdir())
                if site.is_dir()
            ]
            race(Work(sites, rounds), Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(RACES))
