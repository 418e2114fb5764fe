"""What a model of the paper's recipe rests on: its scores with the lungs blanked, and the films moved.

python -m benchmarks.blanked EXTERNAL MODEL...
"""

import sys
from pathlib import Path

import numpy as np
import torch

from cxrfed.client.device import to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.loading import open_model
from cxrfed.client.scoring.scores import BATCH, score, scored_films
from cxrfed.client.training.augment import augment
from cxrfed.common.config.settings import Simulation
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.models.predictor import Predictor
from cxrfed.simulation.sites import read_site


def films_of(site: Path, model: Predictor) -> FilmSet:
    return read_site(site, Simulation(), model.spec).by_split(test_only=True).splits["test"]


@torch.no_grad()
def score_moved(model: Predictor, films: FilmSet) -> np.ndarray:
    """Turned, zoomed and flipped, which changes the framing and not the disease."""
    torch.manual_seed(0)
    scores = [model(augment(to_input(batch.pixels(), model.device), "paper")) for batch in films.batches(BATCH)]
    return torch.cat(scores).cpu().double().numpy()


def show(external: Path, folder: Path) -> None:
    model = open_model(folder, "auto")
    (focus,) = model.spec.task.focus
    for site in sorted(each for each in external.iterdir() if each.is_dir()):
        films = films_of(site, model)
        ways = {
            "as they are": score(model, films),
            "lungs blanked": score(model, films, blank=True),
            "moved": score_moved(model, films),
        }
        for way, scores in ways.items():
            counts = scored_films(model, films, scores).tally()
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
    for argument in sys.argv[2:]:
        show(Path(sys.argv[1]), Path(argument))
