"""Training films a second, against the baseline's loop, on generated films in batches of 32.

python -m benchmarks.throughput [DEVICE]
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.stock.quickstart import task
from cxrfed.client.device import choose_device
from cxrfed.client.training.accelerate import SWITCH
from cxrfed.client.training.loop import make_optimizer, train_stage
from cxrfed.client.training.loss import Loss
from cxrfed.common.config.loading import parse_settings
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import Plan, Train, Weights
from cxrfed.simulation.phantoms import PhantomSite, write_site
from cxrfed.simulation.sites import SimulatedSite

Epoch = Callable[[], float]


def write_films(folder: Path, patients: int) -> Path:
    """Three fifths of each class's patients are for training. The films have the size and format of the real sites'."""
    site = write_site(folder, PhantomSite((patients,) * 3))
    for file in site.glob("images/*"):
        Image.open(file).resize((360, 300)).save(file.with_suffix(".jpg"), quality=90)
        file.unlink()
    sheet = site / "labels.csv"
    sheet.write_text(sheet.read_text().replace(".png", ".jpg"))
    return site


def settings_for(site: Path, model: str, recipe: str) -> Simulation:
    words = [f"model={model}", f"recipe={recipe}", "recipe.batch_size=32", "recipe.min_steps=1", "recipe.epochs=1"]
    return parse_settings(Simulation, [*words, "recipe.lung_crop=false", f"state={site.parent}/state"])


def plain_epoch(site: Path, settings: Simulation, device: torch.device) -> Epoch:
    # On a CPU, loader processes would only take cores from the network.
    workers = 0 if device.type == "cpu" else min(8, os.cpu_count() or 1)
    loader = task.training_films(str(site), settings.model.side, settings.recipe.batch_size, workers)
    model = task.Net(settings.model.backbone).to(device)

    def epoch() -> float:
        with torch.backends.cudnn.flags(enabled=True):  # PyTorch's own defaults
            return task.train(model, loader)

    return epoch


def our_epoch(site: Path, settings: Simulation, device: torch.device) -> Epoch:
    spec = settings.spec
    recipe = settings.recipe
    films = SimulatedSite("site", (site,)).read_films(settings, spec).splits["train"]
    stage = Classifier(spec, recipe.dropout).to(device).stages[0]
    request = Train(Plan("", spec, recipe.local, 0), Weights("", np.zeros(0)), 1, 1e-4, (1.0,) * 6)
    loss = Loss(spec.task.members, spec.task.topic_classes)
    return lambda: train_stage(stage, make_optimizer(stage, recipe, 1e-4), films, loss, request, 0)


def seconds(epoch: Epoch, device: torch.device) -> float:
    """On one CPU thread this is CPU time, which other work on the machine changes less."""
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.monotonic
    started = clock()
    epoch()
    return clock() - started


def main(device: torch.device) -> None:
    patients, models = (35, ["b0"]) if device.type == "cpu" else (800, ["b0", "b3"])
    with tempfile.TemporaryDirectory() as scratch:
        site = write_films(Path(scratch, "site"), patients)
        count = len(task.Films(str(site), "train", 32))
        for model in models:
            cases = [("baseline", plain_epoch, "fedavg", "off")]
            for level in ["on", "cuda"] if device.type == "cuda" else ["on"]:
                for recipe in ("fedavg", "default"):
                    cases.append((f"recipe={recipe} with {SWITCH}={level}", our_epoch, recipe, level))
            for name, loop, recipe, level in cases:
                os.environ[SWITCH] = level
                epoch = loop(site, settings_for(site, model, recipe), device)
                first, *later = (seconds(epoch, device) for _ in range(4))
                rate = count / statistics.median(later)
                print(f"{model}, {name}: {rate:.1f} films a second, after a first epoch of {first:.1f} s", flush=True)


if __name__ == "__main__":
    main(choose_device(sys.argv[1] if sys.argv[1:] else "auto"))
