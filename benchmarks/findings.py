"""Several findings a film: the federation against pooled training and each part alone, and its heatmaps against boxes.

python -m benchmarks.findings FINDINGS OUT [choose] [ARM ...] [SETTING=VALUE ...]

FINDINGS holds sites/ and boxes.csv. An arm is `federation`, `pooled` or a part's name, and without any, all are run.
Every model is scored within sites, on all parts' test films or, with `choose`, their validation films. The same command
resumes.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.boxes import grid, inside, read_boxes
from benchmarks.sheets import read_sheet
from cxrfed.client.images.decode import prepare, read_film
from cxrfed.client.inference.heatmaps import grad_cam, peaks
from cxrfed.client.inference.loading import open_model
from cxrfed.client.scoring.scores import score, scored_films
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import Problems
from cxrfed.common.figures import with_interval
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.terminal import show_log
from cxrfed.simulation.run import simulate
from cxrfed.simulation.sites import read_site

NAMES = ["cardiomegaly", "effusion", "pneumothorax", "atelectasis"]
_GRID = grid((0, 0, 1, 1), 100).reshape(-1, 2)


def trained(out: Path, words: list[str]) -> Predictor:
    if not (out / "metrics.json").exists():
        simulate(parse_settings(Simulation, [f"findings=[{','.join(NAMES)}]", f"out={out}", *words]), Problems())
    return open_model(out / "model", "auto")


def within_sites(model: Predictor, sites: list[Path], split: str) -> Metrics:
    held = [read_site(site, Simulation(), model.spec).by_split().splits[split] for site in sites]
    return Metrics.of_sites([scored_films(model, each, score(model, each)).tally() for each in held], model.calls)


def pointing(model: Predictor, root: Path, sites: list[Path], split: str) -> None:
    """The fixed guess is the point that lies in most boxes of the other splits' films."""
    films = {site / row["file"]: row["split"] for site in sites for row in read_sheet(site / "labels.csv")}
    boxes, task, preprocessing = read_boxes(root), model.spec.task, model.spec.preprocessing
    print(f"| finding | boxed {split} films | the heatmap's peak | a fixed guess |\n|---|---|---|---|")
    for name in NAMES:
        boxed = {file: boxes[file.name][name] for file in films if name in boxes[file.name]}
        votes = np.sum([inside(_GRID, own) for file, own in boxed.items() if films[file] != split], axis=0)
        hits = []
        for file in (file for file in boxed if films[file] == split):
            grey = read_film(file)[1]
            evidence = grad_cam(model, prepare(grey, preprocessing), task.members[[task.classes.index(name)]])
            (peak,) = peaks(evidence, grey, preprocessing)
            hits.append(inside(np.array([peak or (-1, -1), _GRID[votes.argmax()]]), boxed[file]))
        print(f"| {name} | {len(hits)} |", " | ".join(f"{share:.0%}" for share in np.mean(hits, axis=0)), "|")


def main(root: str, out: str, *words: str) -> None:
    show_log()
    sites, split = sorted(Path(root, "sites").iterdir()), "val" if "choose" in words else "test"
    arms = {"federation": [f"data={root}/sites"], "pooled": [f"data={root}/sites", "partition=pooled"]}
    arms |= {site.name: [f"data={site}"] for site in sites}
    settings, chosen = [word for word in words if "=" in word], [arm for arm in arms if arm in words] or arms
    models = {arm: trained(Path(out, arm).resolve(), [*arms[arm], *settings]) for arm in chosen}
    print("| trained on | mean |", " | ".join(NAMES), "|\n" + "|---" * (len(NAMES) + 2) + "|")
    for arm, model in models.items():
        found = within_sites(model, sites, split)
        print(
            f"| {arm} | {with_interval(found.mean_auroc())} |",
            " | ".join(f"{each.value:.2f}" for each in found.pair_aurocs()),
            "|",
        )
    pointing(next(iter(models.values())), Path(root), sites, split)


if __name__ == "__main__":
    main(*sys.argv[1:])
