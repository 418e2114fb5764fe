"""What `flwr-client adapt` adds to `calibrate`, with few local films, at a hospital that did not train the model.

    python -m benchmarks.adapting MODEL HOSPITAL [--local 50 200] [--draws 20]

MODEL tells normal from abnormal, as those of benchmarks.left_out do. The backbone sees each film once. Each draw then
gives both commands the same local patients, half of them abnormal, and tests on all the others.
"""

import argparse
import dataclasses
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.left_out import films_of
from benchmarks.sheets import write_site
from cxrfed.client.device import to_input
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.adapt import fit_last_layer
from cxrfed.client.inference.calibrate import fit_cutoff
from cxrfed.client.inference.cutoffs import RatePromise
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.targets import find_target
from cxrfed.client.scoring.scores import BATCH, judge_all, scored_films
from cxrfed.client.site.site import Site, open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.metrics.tally import exact_auroc
from cxrfed.common.metrics.thresholds import CONFIDENCE
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.terminal import print_table

SENSITIVITY = 0.9


def sampled_site(model: SavedModel, hospital: Path, count: int, scratch: Path) -> Site:
    """Of its training and validation patients, with one film each."""
    rows = list({row["patient_id"]: row for row in films_of(hospital) if row["split"] != "test"}.values())
    folder = scratch / hospital.name
    write_site(hospital, [rows[place] for place in np.random.default_rng(0).permutation(len(rows))[:count]], folder)
    own = Hospital(StateFolder(scratch / "state"), folder, simulated=True)
    return open_site(own, model.record.task, model.record.preprocessing)


class Numbers:
    """Stands in for the cache: a film's two pixels spell its number."""

    def pixels(self, number: int) -> np.ndarray:
        return np.array([divmod(number, 256)], np.uint8)


@torch.no_grad()
def with_stored_features(model: SavedModel, films: FilmSet) -> FilmSet:
    """Makes the model look up the features of the films that this returns."""
    (stage,) = model.network.stages
    stored = torch.cat([stage.features(to_input(batch.pixels(), model.device)) for batch in films.batches(BATCH)])
    stage.features = lambda inputs: stored[((255 * inputs).round().flatten(1) @ torch.tensor([256.0, 1])).long()]
    return dataclasses.replace(films, caches=np.full(len(films), Numbers()), ids=np.arange(len(films)))


def figures(model: SavedModel, films: FilmSet) -> list[float]:
    target, scored = find_target(model.record.task, None, ""), scored_films(model, films, judge_all(model, films)[0])
    odds, rates = scored.odds_of(target.classes), target.rates(scored)
    auroc = exact_auroc(*(odds[side] for side in target.sides(films.labels)))
    return [auroc, rates["sensitivity"]["value"], rates["specificity"]["value"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("hospital", type=Path)
    parser.add_argument("--films", type=int, default=600)
    parser.add_argument("--local", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--draws", type=int, default=20)
    given = parser.parse_args()
    model = open_model(given.model, "cpu")
    target, promise = find_target(model.record.task, None, ""), RatePromise("sensitivity", SENSITIVITY, CONFIDENCE)
    with tempfile.TemporaryDirectory() as scratch:
        site = sampled_site(model, given.hospital, given.films, Path(scratch))
        films = with_stored_features(model, site.film_set(site.films()))
    sides = [np.flatnonzero(side) for side in target.sides(films.labels)]
    print(f"{len(sides[0])} abnormal and {len(sides[1])} normal patients", flush=True)
    for size in given.local:
        random, found, refitted = np.random.default_rng(0), defaultdict(list), 0
        for _ in range(given.draws):
            local = np.isin(films.ids, [random.choice(side, size // 2, replace=False) for side in sides])
            adapted = fit_last_layer(model, site, films[local], SENSITIVITY)[1]
            refitted += bool(adapted.record.adaptation)
            calibrated = fit_cutoff(model, site, films[local], promise, target)[0]
            for name, each in (("as it came", model), ("calibrate", calibrated), ("adapt", adapted)):
                found[name].append(figures(each, films[~local]))
        found["adapt less calibrate"] = np.subtract(found["adapt"], found["calibrate"])
        print(f"{size} local films: adapt changed the last layer in {refitted} of {given.draws} draws")
        print_table(
            ["mean (lowest to highest)", "AUROC", "sensitivity", "specificity"],
            (
                [name, *(f"{each.mean():.3f} ({each.min():.3f} to {each.max():.3f})" for each in np.transpose(rows))]
                for name, rows in found.items()
            ),
        )
        kept = {name: sum(row[1] >= SENSITIVITY for row in found[name]) for name in ("calibrate", "adapt")}
        print(f"Draws with a sensitivity of {SENSITIVITY} or more: {kept}", flush=True)


if __name__ == "__main__":
    main()
