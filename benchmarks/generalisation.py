"""Does a recipe learn the disease, or the hospital?

python -m benchmarks.generalisation SITES EXTERNAL OUT [SETTING=VALUE ...]   the figures of docs/results.md
python -m benchmarks.generalisation SITES choose OUT [SETTING=VALUE ...]     to compare recipes: scores no test film

The same command resumes.
"""

import csv
import json
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from cxrfed.client.device import choose_device
from cxrfed.client.images.film_set import FilmSet, pool
from cxrfed.client.inference.scoring import score
from cxrfed.common.config.loading import parse_settings
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import Problems
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.vector import load_vector
from cxrfed.common.terminal import show_log
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation import phantoms
from cxrfed.simulation.run import checked_sites
from cxrfed.simulation.sites import open_site

NORMAL, PNEUMONIA, COVID = range(3)
# The sites with healthy and sick films, and the class of which the skew trial keeps a tenth at each.
THINNED = {"bethesda": "pneumonia", "guangzhou": "normal"}
LEFT_OUT = [f"without-{site}" for site in THINNED]
TRIALS = ["federation", *LEFT_OUT, "pooled", *(f"alone-{site}" for site in THINNED), "skew", "phantoms", "private"]
SEEDS = (0, 1, 2)
Figures = dict[str, float]


def _read_sheet(site: Path) -> list[dict[str, str]]:
    with (site / "labels.csv").open(newline="") as sheet:
        return list(csv.DictReader(sheet))


def _write_thinned(site: Path, rare: str, folder: Path) -> None:
    seen: Counter[str] = Counter()
    rows = []
    for row in _read_sheet(site):
        seen[row["split"]] += row["label"] == rare
        if row["label"] != rare or seen[row["split"]] % 10 == 1:
            rows.append(row)
    (folder / "images").mkdir(parents=True)
    for row in rows:
        shutil.copyfile(site / row["file"], folder / row["file"])
    with (folder / "labels.csv").open("w", newline="") as sheet:
        writer = csv.DictWriter(sheet, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_trial_sites(sites: Path, folder: Path) -> None:
    if not (folder / "written").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for site, rare in THINNED.items():
            _write_thinned(sites / site, rare, folder / "skew" / site)
        phantoms.write_federation(folder / "phantoms", phantoms.SKEWED)
        phantoms.write_federation(folder / "unseen", phantoms.NEW_SCANNER | phantoms.EXTERNAL)
        (folder / "written").touch()


def _films(model: Classifier, site: Path, *splits: str) -> FilmSet:
    """Without splits, every film."""
    films = open_site(site, Simulation(), model.spec).by_split(test_only=not splits).splits
    return pool([films[split] for split in splits or ["test"]])


def _healthy_against_sick(model: Classifier, films: FilmSet, place: str) -> Figures:
    scores = score(model, films)
    sick = np.logaddexp(scores[:, PNEUMONIA], scores[:, COVID]) - scores[:, NORMAL]
    called = model.decide(scores)[films.labels == NORMAL]
    return {
        f"{place}: AUROC": roc_auc_score(films.labels != NORMAL, sick),
        f"{place}: healthy called COVID-19": np.mean(called == COVID),
        f"{place}: balanced accuracy": _balanced_accuracy(model.decide(scores) != NORMAL, films.labels != NORMAL),
    }


def _balanced_accuracy(called: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([np.mean(called[labels == label] == label) for label in np.unique(labels)]))


def _three_classes(model: Classifier, films: FilmSet, place: str, blank: bool = False) -> Figures:
    scores = score(model, films, blank=blank)
    called = model.decide(scores)
    return {
        f"{place}: accuracy": np.mean(called == films.labels),
        f"{place}: balanced accuracy": _balanced_accuracy(called, films.labels),
        f"{place}: COVID-19 sensitivity": np.mean(called[films.labels == COVID] == COVID),
        f"{place}: COVID-19 specificity": np.mean(called[films.labels != COVID] != COVID),
        f"{place}: COVID-19 AUROC": roc_auc_score(films.labels == COVID, scores[:, COVID]),
    }


def _castellon(model: Classifier, site: Path) -> Figures:
    opened = open_site(site, Simulation(), model.spec)
    views = {row["file"]: row["view"] for row in _read_sheet(site)}
    figures = {}
    for view in ("all", "AP", "PA"):
        films = opened.film_set([film for film in opened.films() if view in ("all", views[film.entry.name])])
        for blank in (False, True):
            area = roc_auc_score(films.labels == COVID, score(model, films, blank=blank)[:, COVID])
            figures[f"castellon, {view}{', lungs blanked' if blank else ''}: COVID-19 AUROC"] = area
    return figures


@dataclass(frozen=True)
class Trials:
    sites: Path
    external: Path | None  # None while a recipe is being chosen
    written: Path  # by write_trial_sites
    out: Path
    words: Sequence[str] = ()

    def settings(self, trial: str, seed: int) -> Simulation:
        kind, _, site = trial.partition("-")
        others = sorted(each.name for each in self.sites.iterdir() if each.is_dir() and each.name != site)
        words = {
            "federation": [f"external={self.external}"] if self.external else [],
            "without": [f"sites=[{','.join(others)}]"],
            "pooled": ["partition=pooled"],
            "alone": [f"data={self.sites / site}"],
            "skew": [f"data={self.written / 'skew'}"],
            "phantoms": [f"data={self.written / 'phantoms'}"],
            "private": ["privacy=dp", "privacy.epsilon=8"],
        }[kind]
        return parse_settings(Simulation, [f"data={self.sites}", "model.side=128", f"seed={seed}", *words, *self.words])

    def train(self, trial: str, seed: int) -> Classifier:
        settings = self.settings(trial, seed)
        folder = RunFolder(self.out / f"{trial}-{seed}", settings)
        with checked_sites(settings, Problems()) as env:
            env.train(folder, env.sites, tested=self.external is not None)
        if self.external:
            return load_model(folder.model)[0].to(choose_device(settings.device))
        model = Classifier(settings.spec)
        load_vector(model, folder.load_checkpoint().arrays["best"])
        return model.to(choose_device(settings.device))

    def measure(self, trial: str, model: Classifier) -> Figures:
        kind, _, named = trial.partition("-")
        splits = ("val", "test") if self.external else ("val",)
        figures: Figures = {}
        if kind == "phantoms":
            (scanner,) = phantoms.NEW_SCANNER if self.external else phantoms.EXTERNAL
            return _three_classes(model, _films(model, self.written / "unseen" / scanner), scanner)
        if kind == "skew":
            for split in splits:
                films = pool([_films(model, self.sites / site, split) for site in THINNED])
                called = model.decide(score(model, films))
                figures[f"both sites, {split}: balanced accuracy"] = _balanced_accuracy(called, films.labels)
            return figures
        for site in THINNED:
            held = splits[-1:]
            if kind == "without" and site == named:
                films = _films(model, self.sites / site, "train", "val")
                figures |= _healthy_against_sick(model, films, f"{site}, train and val")
            figures |= _healthy_against_sick(model, _films(model, self.sites / site, *held), f"{site}, {held[0]}")
        if self.external and kind in ("federation", "pooled"):
            tests = pool([_films(model, site, "test") for site in sorted(self.sites.iterdir()) if site.is_dir()])
            papers = _films(model, self.external / "covidx2-test")
            figures |= _three_classes(model, tests, "all sites") | _three_classes(model, papers, "covidx2-test")
            figures |= _castellon(model, self.external / "castellon")
        return figures

    def run(self, trial: str, seed: int) -> Figures:
        file = self.out / f"{trial}-{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(self.measure(trial, self.train(trial, seed))))
        return json.loads(file.read_text())


def main(sites: str, external: str, out: str, *words: str) -> None:
    show_log()
    folder = Path(out).resolve()
    choosing = external == "choose"
    trials = Trials(
        Path(sites).resolve(), None if choosing else Path(external).resolve(), folder / "sites", folder, words
    )
    write_trial_sites(trials.sites, trials.written)
    found = defaultdict(list)
    for trial in [*LEFT_OUT, "skew", "phantoms"] if choosing else TRIALS:
        for seed in SEEDS:
            for name, value in trials.run(trial, seed).items():
                found[f"{trial}, {name}"].append(value)
    for name, values in found.items():
        print(f"{name} {np.mean(values):.3f} (seeds: {', '.join(f'{value:.3f}' for value in values)})")


if __name__ == "__main__":
    main(*sys.argv[1:])
