"""cxrfed against the baseline in `stock/`, start to finish, with the same model, films, batch size and steps.

python -m benchmarks.race SITES simulated|deployed|loop|large [ROUNDS]
"""

import csv
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from PIL import Image

from benchmarks import baselines
from benchmarks.baselines import Timed, Work
from benchmarks.processes import deploy, output, read_rounds

_LARGE, _LARGE_FILMS = (4248, 3480), 120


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
    ours, lines = simulate(work, scratch), read_rounds(scratch / "run")
    for number, line in enumerate(lines, 1):
        # As long as a run that stopped there would take, its test and report included.
        seconds = ours - sum(later["seconds"] for later in lines[number:])
        print(f"cxrfed validates at {line['val_balanced_accuracy']:.3f} within {seconds:.0f} s", flush=True)
    flower = baselines.flower_simulated(work, scratch / "flower")
    for note in flower.notes:
        print(f"stock Flower validates at {note['val_balanced_accuracy']:.3f} after {note['time']:.0f} s")
    show("stock Flower", flower.seconds, ours)
    show("NVFlare", baselines.nvflare_simulated(work, scratch / "nvflare").seconds, ours)


def deployed(work: Work, scratch: Path) -> None:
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
    theirs = baselines.plain_loop(work, scratch / "loop").seconds
    show("the training loop alone", theirs, simulate(work, scratch, "recipe=fedavg"))


def _enlarged(site: Path, folder: Path, count: int) -> Path:
    """An even sample of a site's training and validation films."""
    with (site / "labels.csv").open(newline="") as sheet:
        rows = [row for row in csv.DictReader(sheet) if row["split"] != "test"]
    rows = rows[:: len(rows) // count][:count]
    for row in rows:
        (folder / row["file"]).parent.mkdir(parents=True, exist_ok=True)
        Image.open(site / row["file"]).resize(_LARGE, Image.Resampling.BICUBIC).save(folder / row["file"], quality=95)
    with (folder / "labels.csv").open("w", newline="") as sheet:
        writer = csv.DictWriter(sheet, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder


def large(work: Work, scratch: Path) -> None:
    count = _LARGE_FILMS // len(work.sites)
    work = replace(work, sites=[_enlarged(site, scratch / "sites" / site.name, count) for site in work.sites])
    flower = baselines.flower_simulated(work, scratch / "flower")
    simulate(work, scratch)
    show("stock Flower's last round", _last_round(flower), read_rounds(scratch / "run")[-1]["seconds"])


if __name__ == "__main__":
    races = {"simulated": (simulated, 5), "deployed": (deployed, 5), "loop": (loop, 3), "large": (large, 2)}
    race, rounds = races[sys.argv[2]]
    if race is simulated and not baselines.NVFLARE.exists():
        sys.exit("NVFlare is not installed. Run `make nvflare`.")
    sites = sorted(site for site in Path(sys.argv[1]).iterdir() if site.is_dir())
    with tempfile.TemporaryDirectory() as folder:
        race(Work(sites, int(sys.argv[3]) if sys.argv[3:] else rounds), Path(folder))
