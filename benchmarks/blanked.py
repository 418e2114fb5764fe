"""What a model of the paper's recipe rests on: its scores with the lungs blanked, and the films moved or resized.

python -m benchmarks.blanked EXTERNAL MODEL...
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from cxrfed.client.device import to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.loading import open_model
from cxrfed.client.scoring.scores import BATCH, score, scored_films
from cxrfed.client.training.augment import augment
from cxrfed.common.config.settings import Simulation
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.models.predictor import Predictor
from cxrfed.simulation.sites import read_site

_TRAINING_SIDE = 256  # COVID-QU-Ex's, from which nearly all the normal and pneumonia training films come


def films_of(site: Path, model: Predictor) -> FilmSet:
    return read_site(site, Simulation(), model.spec).by_split(test_only=True).splits["test"]


def write_resized(site: Path, folder: Path) -> Path:
    """Stored without loss, so that only the resizing differs."""
    (folder / "images").mkdir()
    shutil.copyfile(site / "labels.csv", folder / "labels.csv")
    for file in site.glob("images/*"):
        resized = Image.open(file).resize((_TRAINING_SIDE, _TRAINING_SIDE), Image.Resampling.LANCZOS)
        resized.save(folder / "images" / file.name, "PNG")
    return folder


@torch.no_grad()
def score_moved(model: Predictor, films: FilmSet) -> np.ndarray:
    """Turned, zoomed and flipped, which changes the framing and not the disease."""
    torch.manual_seed(0)
    scores = [model(augment(to_input(batch.pixels(), model.device), "paper")) for batch in films.batches(BATCH)]
    return torch.cat(scores).cpu().double().numpy()


def show(external: Path, folder: Path, scratch: Path) -> None:
    model = open_model(folder, "auto")
    (focus,) = model.spec.task.focus
    for site in sorted(each for each in external.iterdir() if each.is_dir()):
        films = films_of(site, model)
        resized = films_of(write_resized(site, Path(tempfile.mkdtemp(dir=scratch))), model)
        ways = {
            "as they are": (films, score(model, films)),
            "lungs blanked": (films, score(model, films, blank=True)),
            "moved": (films, score_moved(model, films)),
            "resized": (resized, score(model, resized)),
        }
        for way, scored in ways.items():
            counts = scored_films(model, *scored).tally()
            metrics = Metrics(counts, model.calls)
            figures = {
                "Acc": metrics.accuracy(),
                "SeC": metrics.sensitivity(focus),
                "+PC": metrics.ppv(focus),
                f"{model.spec.task.classes[focus]} AUROC": metrics.auroc(focus),
            }
            shown = [
                f"{name} {each.value:.3f} ({each.low:.3f}–{each.high:.3f})" for name, each in figures.items() if each
            ]
            confusion = counts.confusion[counts.films > 0].astype(int).tolist()
            print(f"{folder}, {site.name}, {way}:", "; ".join(shown), confusion, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for argument in sys.argv[2:]:
            show(Path(sys.argv[1]), Path(argument), Path(temporary))
