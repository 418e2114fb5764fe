"""`flwr-client evaluate`."""

from pathlib import Path
from typing import Any

from client.data.findings import Film
from client.data.site import Site
from client.inference.scoring import score, tally
from client.state import State
from common.errors import InputError
from common.labels import SPLITS
from common.metrics import Metrics
from common.models.folder import ModelRecord
from common.models.network import Classifier
from common.terminal import say


def chosen_films(record: ModelRecord, folder: Path, state: State, split: str) -> tuple[Site, str, list[Film]]:
    if split not in ("auto", "all", *SPLITS):
        raise InputError(f"--split {split}: unknown. Choose auto, all, train, val or test.")
    site = Site(folder, state, record.classes, record.preprocessing)
    site.require_usable()
    if split == "auto":
        trained_here = (state.run_folder(folder, record.run) / "trained").exists()
        split = "test" if site.names_test_split or trained_here else "all"
    films = site.films(None if split == "all" else split)
    if not films:
        raise InputError(f"{folder}: has no films in its {split} split. Choose another --split.")
    say(f"Using {len(films)} films ({split})." + (f" {site.left_out} files were left out." if site.left_out else ""))
    return site, split, films


def evaluate_site(model: Classifier, record: ModelRecord, folder: Path, state: State, split: str) -> dict[str, Any]:
    site, split, films = chosen_films(record, folder, state, split)
    film_set = site.film_set(films)
    summary = Metrics(tally(model.spec, film_set, score(model, film_set)), record.classes).summary()
    return summary | {"split": split, "left_out": site.left_out, "synthetic": record.synthetic}
