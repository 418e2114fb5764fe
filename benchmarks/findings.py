"""Several findings a film: the federation against pooled training and each part alone, and its heatmaps against boxes.

python -m benchmarks.findings FINDINGS OUT [SETTING=VALUE ...]

FINDINGS holds sites/ and boxes.csv. Every model is scored within sites, on all parts' test films.
The same command resumes.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from cxrfed.client.images.decode import prepare, read_film, region
from cxrfed.client.inference.heatmaps import grad_cam, on_film
from cxrfed.client.inference.scoring import score, scored_films
from cxrfed.common.config.loading import parse_settings
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import Problems
from cxrfed.common.figures import with_interval
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.terminal import show_log
from cxrfed.simulation.run import simulate
from cxrfed.simulation.sites import open_site

NAMES = ["cardiomegaly", "effusion", "pneumothorax", "atelectasis"]
_GRID = np.stack(np.meshgrid(*[(np.arange(100) + 0.5) / 100] * 2), axis=-1).reshape(-1, 2)


def trained(out: Path, words: list[str]) -> Classifier:
    if not (out / "metrics.json").exists():
        simulate(parse_settings(Simulation, [f"findings=[{','.join(NAMES)}]", f"out={out}", *words]), Problems())
    return load_model(out / "model")[0]


def within_sites(model: Classifier, sites: list[Path]) -> Metrics:
    tests = [open_site(site, Simulation(), model.spec).by_split().splits["test"] for site in sites]
    return Metrics.of_sites([scored_films(model, each, score(model, each)).tally() for each in tests], model.calls)


def _inside(points: np.ndarray, boxes: list[np.ndarray]) -> np.ndarray:
    return np.any([((points >= box[:2]) & (points <= box[2:])).all(axis=-1) for box in boxes], axis=0)


def pointing(model: Classifier, root: Path, sites: list[Path]) -> None:
    """The fixed guess is the point that lies in most boxes of the films that are not test films."""
    films = {}
    for site in sites:
        with (site / "labels.csv").open(newline="") as sheet:
            films |= {Path(row["file"]).name: (site / row["file"], row["split"]) for row in csv.DictReader(sheet)}
    boxes: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    with (root / "boxes.csv").open(newline="") as sheet:
        for row in csv.DictReader(sheet):
            box = np.array([float(row[edge]) for edge in ("left", "top", "right", "bottom")])
            boxes[row["finding"].casefold()][Path(row["file"]).name].append(box)
    task, preprocessing = model.spec.task, model.spec.preprocessing
    print("| finding | boxed test films | the heatmap's peak | a fixed guess | box centre inside the crop |")
    print("|---|---|---|---|---|")
    for name in NAMES:
        others = [each for film, each in boxes[name].items() if films[film][1] != "test"]
        guess, hits = _GRID[np.sum([_inside(_GRID, each) for each in others], axis=0).argmax()], []
        for film, own in ((film, each) for film, each in boxes[name].items() if films[film][1] == "test"):
            grey = read_film(films[film][0])[1]
            evidence = grad_cam(model, prepare(grey, preprocessing), task.members[task.classes.index(name)])
            heat = on_film(evidence, grey, preprocessing)
            peak = (np.array(np.unravel_index(heat.argmax(), heat.shape))[::-1] + 0.5) / grey.size
            seen = _inside((own[0][:2] + own[0][2:]) / 2, [np.array(region(grey, preprocessing))])
            hits.append((_inside(peak, own), _inside(guess, own), seen))
        print(f"| {name} | {len(hits)} |", " | ".join(f"{share:.0%}" for share in np.mean(hits, axis=0)), "|")


def main(root: str, out: str, *words: str) -> None:
    show_log()
    sites = sorted(Path(root, "sites").iterdir())
    arms = {"federation": [f"data={root}/sites"], "pooled": [f"data={root}/sites", "partition=pooled"]}
    arms |= {site.name: [f"data={site}"] for site in sites}
    models = {arm: trained(Path(out, arm).resolve(), [*own, *words]) for arm, own in arms.items()}
    print("| trained on | mean |", " | ".join(NAMES), "|\n" + "|---" * (len(NAMES) + 2) + "|")
    for arm, model in models.items():
        found = within_sites(model, sites)
        print(
            f"| {arm} | {with_interval(found.mean_auroc())} |",
            " | ".join(f"{each.value:.2f}" for each in found.pair_aurocs()),
            "|",
        )
    pointing(models["federation"], Path(root), sites)


if __name__ == "__main__":
    main(*sys.argv[1:])
