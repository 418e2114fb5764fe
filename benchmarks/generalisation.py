"""Does a recipe learn the disease, and do its calls hold at the next hospital?

python -m benchmarks.generalisation SITES EXTERNAL OUT [TRIAL-SEED ...] [SETTING=VALUE ...]   docs/results.md
python -m benchmarks.generalisation SITES choose OUT [TRIAL-SEED ...] [SETTING=VALUE ...]     scores no test film

Without trials it runs each with three seeds. The same command resumes, and prints all that OUT holds.
"""

import json
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.sheets import read_sheet, write_site
from cxrfed.client.device import choose_device
from cxrfed.client.images.film_set import FilmSet, pool
from cxrfed.client.inference.loading import open_model
from cxrfed.client.scoring.scores import score, scored_films
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import Problems
from cxrfed.common.metrics.calibration import base_rates, with_base_rates
from cxrfed.common.metrics.thresholds import CONFIDENCE, one_each, rank_for
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.vector import load_vector
from cxrfed.common.terminal import show_log
from cxrfed.server.jobs.frozen_weights import resumed_model
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.run import checked_sites
from cxrfed.simulation.sites import read_site

NORMAL, PNEUMONIA, COVID = range(3)
# The sites with healthy and sick films, and the class of which the skew trial keeps a tenth at each.
THINNED = {"bethesda": "pneumonia", "guangzhou": "normal"}
ALONE = [f"alone-{site}" for site in THINNED]
TRIALS = ["federation", *ALONE, "skew", "small", "joined", "pooled", "private"]
SEEDS = (0, 1, 2)
SMALL = 50  # training films of each class
HEALTHY_FILMS, SPECIFICITY, DRAWS = 30, 0.7, 500  # as in `calibrate --specificity`

Figures = dict[str, float]


def _numbered(site: Path) -> list[tuple[int, dict[str, str]]]:
    """Each row, with its place among those of its label and split."""
    seen: Counter[tuple[str, str]] = Counter()
    return [
        (seen.update([key := (row["label"], row["split"])]) or seen[key] - 1, row)
        for row in read_sheet(site / "labels.csv")
    ]


def write_trial_sites(sites: Path, folder: Path) -> None:
    if (folder / "written").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    for site, rare in THINNED.items():
        rows = [row for place, row in _numbered(sites / site) if row["label"] != rare or place % 10 == 0]
        write_site(sites / site, rows, folder / "skew" / site)
    # Three sites: 100 of bethesda's training films, and guangzhou's patients in two halves.
    rows = [row for place, row in _numbered(sites / "bethesda") if place < (SMALL if row["split"] == "train" else 20)]
    write_site(sites / "bethesda", rows, folder / "joined" / "small")
    rows = read_sheet(sites / "guangzhou/labels.csv")
    patients = sorted({row["patient_id"] for row in rows})
    for half in (0, 1):
        own = set(patients[half::2])
        write_site(sites / "guangzhou", [row for row in rows if row["patient_id"] in own], folder / f"joined/{half}")
    (folder / "written").touch()


def _films(model: Predictor, site: Path, *splits: str) -> FilmSet:
    """Without splits, every film."""
    films = read_site(site, Simulation(), model.spec).by_split(test_only=not splits).splits
    return pool([films[split] for split in splits or ["test"]])


def _balanced_accuracy(called: np.ndarray, is_sick: np.ndarray) -> float:
    return float(called[is_sick].mean() + 1 - called[~is_sick].mean()) / 2


def _calibrated(odds: np.ndarray, is_sick: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
    """On the patients who were not drawn: the mean balanced accuracy, and the share of promises kept."""
    random, healthy, found = np.random.default_rng(0), one_each(patients, ~is_sick), []
    for _ in range(DRAWS):
        drawn = random.choice(healthy, HEALTHY_FILMS, replace=False)
        called = odds > np.sort(odds[drawn])[-rank_for(HEALTHY_FILMS, SPECIFICITY, CONFIDENCE)]
        rest = ~np.isin(patients, patients[drawn])
        found.append(
            (_balanced_accuracy(called[rest], is_sick[rest]), 1 - called[rest & ~is_sick].mean() >= SPECIFICITY)
        )
    return tuple(np.mean(found, axis=0))


def _healthy_against_sick(model: Predictor, films: FilmSet, place: str, *, calibrate: bool = False) -> Figures:
    """At castellon and covidx2-test too, the films that are not pneumonia or COVID-19 are healthy."""
    scored = scored_films(model, films, score(model, films))
    odds, is_sick = -scored.odds[:, NORMAL], np.isin(films.labels[:, 0], [PNEUMONIA, COVID])
    called = scored.predictions[:, 0] != NORMAL
    figures = {"AUROC": roc_auc_score(is_sick, odds)}
    if model.calls.is_alone[NORMAL]:
        figures |= {
            "balanced accuracy": _balanced_accuracy(called, is_sick),
            "sensitivity": called[is_sick].mean(),
            "specificity": 1 - called[~is_sick].mean(),
        }
    if calibrate:
        false, found, _ = roc_curve(is_sick, odds)
        figures["balanced accuracy at the best cut-off"] = (1 + (found - false).max()) / 2
        figures["balanced accuracy after calibrate"], figures["promises kept"] = _calibrated(
            odds, is_sick, films.patients
        )
    return {f"{place}: {name}": value for name, value in figures.items()}


@dataclass(frozen=True)
class Trials:
    sites: Path
    external: Path | None  # None while a recipe is being chosen
    written: Path  # by write_trial_sites
    out: Path
    words: Sequence[str] = ()

    def settings(self, trial: str, seed: int) -> Simulation:
        kind, _, site = trial.partition("-")
        words = {
            "federation": [f"external={self.external}"] if self.external else [],
            "pooled": ["partition=pooled"],
            "alone": [f"data={self.sites / site}"],
            "skew": [f"data={self.written / 'skew'}"],
            "small": [f"data={self.written / 'joined/small'}"],
            "joined": [f"data={self.written / 'joined'}"],
            "private": ["privacy=dp", "privacy.epsilon=8"],
        }[kind]
        return parse_settings(Simulation, [f"data={self.sites}", f"seed={seed}", *words, *self.words])

    def train(self, trial: str, seed: int) -> Predictor:
        settings = self.settings(trial, seed)
        folder = RunFolder(self.out / f"{trial}-{seed}", settings)
        if not folder.finished:
            with checked_sites(settings, Problems()) as env:
                env.train(folder, env.sites, tested=self.external is not None)
        if self.external:
            return open_model(folder.model, settings.device)
        model, checkpoint = resumed_model(folder), folder.load_checkpoint()
        load_vector(model, checkpoint.arrays["kept"])
        films = np.sum(
            [each.films[0] for each in checkpoint.history.descriptions.values() if any(each.weights)], axis=0
        )
        return Predictor(
            model.to(choose_device(settings.device)), with_base_rates(settings.task, base_rates(films, settings.task))
        )

    def measure(self, trial: str, model: Predictor) -> Figures:
        held, figures = "test" if self.external else "val", {}
        if trial == "skew":
            films = pool([_films(model, self.sites / site, held) for site in THINNED])
            return _healthy_against_sick(model, films, f"both sites, {held}")
        for site in THINNED:
            if trial in ALONE and not trial.endswith(site):
                films = _films(model, self.sites / site, "train", "val")
                figures |= _healthy_against_sick(model, films, f"{site}, left out", calibrate=True)
            else:
                figures |= _healthy_against_sick(model, _films(model, self.sites / site, held), f"{site}, {held}")
        for site in sorted(self.external.iterdir()) if self.external else ():
            figures |= _healthy_against_sick(model, _films(model, site), site.name)
        return figures

    def run(self, trial: str, seed: int) -> None:
        file = self.out / f"{trial}-{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(self.measure(trial, self.train(trial, seed))))


def main(sites: str, external: str, out: str, *words: str) -> None:
    show_log()
    folder, choosing = Path(out).resolve(), external == "choose"
    settings, named = [word for word in words if "=" in word], [word for word in words if "=" not in word]
    trials = Trials(
        Path(sites).resolve(), None if choosing else Path(external).resolve(), folder / "sites", folder, settings
    )
    write_trial_sites(trials.sites, trials.written)
    every = [f"{trial}-{seed}" for seed in SEEDS for trial in ([*ALONE, "skew", "small"] if choosing else TRIALS)]
    for trial, _, seed in (name.rpartition("-") for name in named or every):
        trials.run(trial, int(seed))
    found = defaultdict(list)
    for file in sorted(folder.glob("*.json")):
        for name, value in json.loads(file.read_text()).items():
            found[f"{file.stem.rpartition('-')[0]}, {name}"].append(value)
    for name, values in found.items():
        print(f"{name} {np.mean(values):.3f} (seeds: {', '.join(f'{value:.3f}' for value in values)})")


if __name__ == "__main__":
    main(*sys.argv[1:])
