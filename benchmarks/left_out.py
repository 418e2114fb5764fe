"""Healthy against abnormal at a hospital that did not train: what joining gains, and what the starting weights gain.

python -m benchmarks.left_out OUT HOSPITAL... [choose] [TRIAL ...] [SETTING=VALUE ...]

A trial is KIND:HOSPITAL:SEED, and without any, each is run with three seeds. The same command resumes, and prints all
that OUT holds. With `choose` it prints only figures of training and validation films, for comparing settings.

  federation, fedavg      the other hospitals train, with the default recipe or with plain FedAvg from ImageNet
  alone                   this hospital trains, and each other is scored
  small, small-imagenet   100 of its films train, and its others are scored
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import cxrfed
from benchmarks.sheets import Rows, read_sheet, write_site

KINDS = {
    "federation": [],
    "fedavg": ["recipe=fedavg"],
    "alone": [],
    "small": [],
    "small-imagenet": ["model.weights=imagenet"],
}
SMALL = {"train": 40, "val": 10}  # films of each class


def films_of(hospital: Path) -> Rows:
    rows = read_sheet(hospital / "labels.csv")
    return [row | {"label": "normal" if row["label"] == "normal" else "abnormal"} for row in rows]


def small_sample(rows: Rows, seed: int) -> Rows:
    random, chosen = np.random.default_rng(seed), []
    for (split, count), label in product(SMALL.items(), ("normal", "abnormal")):
        among = [row for row in rows if (row["split"], row["label"]) == (split, label)]
        chosen += [among[place] for place in random.permutation(len(among))[:count]]
    return chosen


def run_trial(trial: str, hospitals: dict[str, Path], folder: Path, words: Sequence[str]) -> None:
    """Writes each scored film's split, label, probability and call, as `predict` gives them."""
    kind, name, seed = trial.split(":")
    films = {each: films_of(path) for each, path in hospitals.items()}
    own, others = {name: films[name]}, {each: rows for each, rows in films.items() if each != name}
    training, scored = (own, others) if kind == "alone" else (others, own)
    if kind.startswith("small"):
        training = {name: small_sample(films[name], int(seed))}
        scored = {name: [row for row in films[name] if row not in training[name]]}
    if not (folder / "run/metrics.json").exists():
        for each, rows in training.items():
            write_site(hospitals[each], [row for row in rows if row["split"] != "test"], folder / "sites" / each)
        places = {"data": folder / "sites", "out": folder / "run", "state": folder / "state"}
        cxrfed.simulate("classes=[normal,abnormal]", *KINDS[kind], *words, seed=int(seed), **places)
    model, found = cxrfed.load_model(folder / "run/model"), {}
    for each, rows in scored.items():
        results = model.predict(hospitals[each] / row["file"] for row in rows)
        found[each] = [
            (row["split"], row["label"] == "abnormal", one.probabilities["abnormal"], one.prediction == "abnormal")
            for row, one in zip(rows, results, strict=True)
        ]
    (folder / "scores.json").write_text(json.dumps(found))


def show(out: Path, choosing: bool) -> None:
    parts = {"train and val": ("train", "val")}
    parts |= {} if choosing else {"test": ("test",), "all": ("train", "val", "test")}
    found = defaultdict(list)
    for file in sorted(out.glob("*/scores.json")):
        for (hospital, rows), (part, splits) in product(json.loads(file.read_text()).items(), parts.items()):
            _, truth, chances, calls = zip(*(row for row in rows if row[0] in splits))
            figures = roc_auc_score(truth, chances), balanced_accuracy_score(truth, calls), np.mean(calls)
            found[f"{file.parent.name.rpartition('_')[0]} at {hospital}, {part} films"].append(figures)
    for name, seeds in found.items():
        columns = zip(("AUROC", "balanced accuracy", "flagged"), np.transpose(seeds))
        print(f"{name}:", "; ".join(f"{title} {each.mean():.3f} {each.round(3).tolist()}" for title, each in columns))


def main(out: str, *words: str) -> None:
    settings = [word for word in words if "=" in word]
    trials = [word for word in words if word.partition(":")[0] in KINDS]
    hospitals = {Path(word).name: Path(word) for word in words if word not in ("choose", *settings, *trials)}
    for trial in trials or map(":".join, product(KINDS, hospitals, "012")):
        if not ((folder := Path(out, trial.replace(":", "_"))) / "scores.json").exists():
            run_trial(trial, hospitals, folder, settings)
    show(Path(out), "choose" in words)


if __name__ == "__main__":
    main(*sys.argv[1:])
