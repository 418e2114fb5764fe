"""Training films a second, against a plain PyTorch loop that decodes and augments with Pillow in float32.

python -m benchmarks.throughput [DEVICE]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

from client.device import choose_device
from client.training.loop import make_optimizer, train_stage
from common.config import Simulation
from common.labels import DEFAULT_CLASSES
from common.models.network import Classifier, Head, stage_targets
from common.overrides import parse_settings
from common.protocol import Plan, Train, Weights
from simulation.phantoms import Scanner, draw
from simulation.sites import SimulatedSite


def plain_epoch(folder: Path, settings: Simulation, device: torch.device) -> Callable[[], float]:
    backbone = timm.create_model(settings.model.backbone, num_classes=0)
    model = torch.nn.Sequential(backbone, Head(backbone.num_features, 3, (0.7, 0.5))).to(device).train()
    steps = [
        transforms.Resize((settings.model.side,) * 2),
        transforms.RandomAffine(15, scale=(1, 1.2)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    films = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(films, settings.recipe.batch_size, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def epoch() -> float:
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        return loss.item()

    return epoch


def our_epoch(folder: Path, settings: Simulation, device: torch.device) -> Callable[[], float]:
    films = SimulatedSite("site", (folder,), evaluate_only=True).read_films(settings, settings.spec).splits["test"]
    stage, recipe = Classifier(settings.spec, settings.recipe.dropout).to(device).stages[0], settings.recipe
    request = Train(Plan("", settings.spec, recipe, 0), Weights("", np.zeros(0)), 1, 1e-4, (1.0,) * 6)
    return lambda: train_stage(
        stage, make_optimizer(stage, recipe, 1e-4), films, stage_targets(settings.spec)[0], request, 0
    )


def seconds(epoch: Callable[[], float]) -> float:
    epoch()
    started = time.monotonic()
    epoch()
    return time.monotonic() - started


if __name__ == "__main__":
    device = choose_device(sys.argv[1] if sys.argv[1:] else "auto")
    count, models = (48, ["b0"]) if device.type == "cpu" else (1600, ["b0", "b3"])
    with tempfile.TemporaryDirectory() as scratch:
        site, random = Path(scratch, "site"), np.random.default_rng(0)
        for number in range(count):
            (folder := site / DEFAULT_CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(draw(number % 3, Scanner(), random)[0]).resize((360, 300)).save(folder / f"{number}.jpg")
        for model in models:
            for name, loop, recipe in (
                ("plain loop", plain_epoch, "fedavg"),
                ("cxrfed", our_epoch, "fedavg"),
                ("cxrfed", our_epoch, "default"),
            ):
                settings = parse_settings(Simulation, [f"model={model}", f"recipe={recipe}", f"state={scratch}/state"])
                print(
                    f"{model}, {name}, {recipe}: {count / seconds(loop(site, settings, device)):.1f} films a second",
                    flush=True,
                )
