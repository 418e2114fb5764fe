"""Train the lung finder, and measure the packaged one on the films that training leaves out.

python -m benchmarks.pictures.lung_finder LUNGS [--train FILE.safetensors]

LUNGS holds images/ and masks/ of the same names.
"""

import argparse
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pictures import layers, variation
from cxrfed.client.images import lungs

CREDIT = "Trained on the lung masks of COVID-QU-Ex (Tahir et al. 2021). See lungs.md."
CHANNELS = {
    **{"to32": (1, 16), "at32": (16, 16), "to16": (16, 32), "at16": (32, 32), "to8": (32, 48), "at8": (48, 48)},
    **{"to4": (48, 64), "at4": (64, 64), "bottom": (64, 48), "up8": (48, 32), "up16": (32, 16), "up32": (16, 16)},
}
STEPS, REAL, DRAWN, EMPTY = 2600, 21, 2, 1


def films_and_masks(folder: Path, held_out: bool) -> list[tuple[Path, Path]]:
    masks = {file.stem: file for file in (folder / "masks").iterdir()}
    films = sorted((folder / "images").iterdir())
    return [(film, masks[film.stem]) for film in films if (zlib.crc32(film.stem.encode()) % 8 == 0) == held_out]


def read(file: Path) -> np.ndarray:
    return np.array(Image.open(file).convert("L").resize((96, 96), Image.Resampling.BILINEAR))


def train(folder: Path, file: Path) -> None:
    torch.manual_seed(0)
    pairs = torch.tensor(np.array([[read(film), read(mask)] for film, mask in films_and_masks(folder, False)])) / 255
    drawn = torch.cat(variation.drawn_chests(600, 96), dim=1)
    empty = functional.pad(variation.blotches(600, 96), (0, 0, 0, 0, 0, 1))
    network = nn.ModuleDict({name: layers.block(*channels) for name, channels in CHANNELS.items()})
    network["mask"] = nn.Conv2d(16, 4, 3, padding=1)

    def next_loss() -> Tensor:
        sources = ((pairs, REAL), (drawn, DRAWN), (empty, EMPTY))
        batch = torch.cat([source[torch.randint(len(source), (count,))] for source, count in sources])
        batch[:8, :1] = variation.white_out(batch[:8, :1], batch[:8, 1:], 1)
        pictures, masks = variation.move(batch, lungs.SIDE).split(1, dim=1)
        features = lungs.unet(
            layers.standardise(variation.expose(pictures)),
            lambda name, maps, stride: layers.run_block(network, name, maps, stride),
            lambda maps: functional.interpolate(maps, scale_factor=2),
        )
        logits = functional.pixel_shuffle(network["mask"](features), 2)
        found = logits.sigmoid()
        dice = (2 * (found * masks).sum(dim=(2, 3)) + 20) / ((found + masks).sum(dim=(2, 3)) + 20)
        return functional.binary_cross_entropy_with_logits(logits, masks) + 1 - dice.mean()

    layers.fit(network, next_loss, STEPS, 6e-3)
    layers.save(network, file, CREDIT)


def measure(folder: Path) -> None:
    results = defaultdict(list)
    for film, mask in films_and_masks(folder, True):
        truth = np.asarray(Image.open(mask).convert("L")) > 127
        found = lungs.find_lungs(lungs.shrink(Image.open(film).convert("L")))
        box = lungs.lung_box(found)
        enlarged = np.asarray(Image.fromarray(found).resize(truth.shape[::-1], Image.Resampling.BILINEAR)) > 0.5
        left, top, right, bottom = np.rint(np.array(box or lungs.WHOLE_FILM) * (truth.shape[::-1] * 2)).astype(int)
        dice = 2 * (enlarged & truth).sum() / (enlarged.sum() + truth.sum())
        kept = truth[top:bottom, left:right].sum() / truth.sum()
        for group in ("all", film.stem.rsplit("-", 1)[0]):
            results[group].append((dice, kept, box is None))
    for group, rows in sorted(results.items()):
        dice, kept, missed = np.array(rows).T
        print(
            f"{group}: {len(rows)} films; Dice {dice.mean():.3f}, least {dice.min():.3f}; "
            f"share of the lungs in the box {kept.mean():.4f}, least {kept.min():.3f}; no box {missed.sum():.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lungs", type=Path)
    parser.add_argument("--train", type=Path)
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments.lungs, arguments.train)
    else:
        measure(arguments.lungs)
