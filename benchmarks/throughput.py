"""Training films a second, against the baseline's loop, on generated films in batches of 32.

On a GPU it also times the default job, with the default sizes and level. Only a GPU takes --compile.

python -m benchmarks.throughput [DEVICE] [--compile]
"""

import argparse
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.processes import spread
from benchmarks.stock.quickstart import task
from cxrfed.client.device import choose_device, has_bfloat16
from cxrfed.client.training.accelerate import SWITCH
from cxrfed.client.training.loop import make_optimizer, train_stage
from cxrfed.client.training.loss import Loss
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.network import Classifier
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import Plan, Train, Weights
from cxrfed.simulation.phantoms import PhantomSite, write_site
from cxrfed.simulation.sites import SimulatedSite

Epoch = Callable[[], float]

_REPEATS = 3
_SIDES = {"b0": 224, "b3": 300}  # the paper's


def write_films(folder: Path, patients: int) -> Path:
    """Three fifths of each class's patients are for training. The films have the size and format of the real sites'."""
    site = write_site(folder, PhantomSite((patients,) * 3))
    for file in site.glob("images/*"):
        Image.open(file).resize((360, 300)).save(file.with_suffix(".jpg"), quality=90)
        file.unlink()
    sheet = site / "labels.csv"
    sheet.write_text(sheet.read_text().replace(".png", ".jpg"))
    return site


def settings_for(site: Path, model: str, *words: str) -> Simulation:
    sizes = [f"model={model}", f"model.side={_SIDES[model]}", "recipe.batch_size=32", "recipe.min_steps=1"]
    sizes.append("model.weights=imagenet")  # as the baseline's
    return parse_settings(Simulation, [*words, *sizes, "recipe.lung_crop=false", f"state={site.parent}/state"])


def default_settings(site: Path) -> Simulation:
    return parse_settings(Simulation, [f"state={site.parent}/state"])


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


def convolution_share(epoch: Epoch) -> float:
    """Of a CPU's time in PyTorch's operators. A matrix product counts, since it stands for a pointwise convolution."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        epoch()
    times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    return sum(time for name, time in times.items() if re.search("conv|mm$", name)) / sum(times.values())


def cases(device: torch.device, compiled: bool) -> list[tuple[str, list[str]]]:
    """Each with its value of the switch. Compiling takes minutes, so it is timed on the baseline's layers alone."""
    levels = ["on", *(["cuda", *["compile"] * compiled] if device.type == "cuda" else [])]
    precisions = ["float32", *["bfloat16"] * has_bfloat16(device)]
    return [
        (level, [f"recipe={recipe}", f"recipe.precision={precision}"])
        for level, recipe, precision in product(levels, ("fedavg", "default"), precisions)
        if (level, recipe) != ("compile", "default")
    ]


def main(device: torch.device, compiled: bool) -> None:
    patients, models = (35, ["b0"]) if device.type == "cpu" else (800, ["b0", "b3"])
    with tempfile.TemporaryDirectory() as scratch:
        site = write_films(Path(scratch, "site"), patients)
        count = len(task.Films(str(site), "train", 32))
        for model in models:
            epochs = {("off", "the baseline"): plain_epoch(site, settings_for(site, model), device)}
            for level, words in cases(device, compiled):
                epochs[level, " ".join(words)] = our_epoch(site, settings_for(site, model, *words), device)
            # The CPU's site is so small that `min_steps` would shrink the default batches.
            if device.type != "cpu" and model == "b0":
                epochs["on", "every default"] = our_epoch(site, default_settings(site), device)
            times = defaultdict(list)
            # In turns, so that a change in the machine's pace reaches all of them.
            for _, (level, name) in product(range(1 + _REPEATS), epochs):
                os.environ[SWITCH] = level
                times[level, name].append(seconds(epochs[level, name], device))
            for (level, name), (first, *later) in times.items():
                os.environ[SWITCH] = level
                rates, ratios = count / np.array(later), np.array(times["off", "the baseline"][1:]) / later
                share = f"; {convolution_share(epochs[level, name]):.0%} convolutions" if device.type == "cpu" else ""
                print(
                    f"{model}, {name}, {SWITCH}={level}: {spread(rates)} films a second, {spread(ratios, 2)} times "
                    f"the baseline, after a first epoch of {first:.1f} s{share}",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("device", nargs="?", default="auto")
    parser.add_argument("--compile", action="store_true")
    asked = parser.parse_args()
    main(choose_device(asked.device), asked.compile)
