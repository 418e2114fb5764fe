"""How many altered copies are recognised, and how many pairs of different films are mistaken for copies.

python -m benchmarks.pictures.copies CXR
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from cxrfed.client.images import dedup, lungs

Change = Callable[[Image.Image], Image.Image]


def toned(curve: Callable[[np.ndarray], np.ndarray]) -> Change:
    return lambda grey: grey.point(np.rint(curve(np.arange(256.0))).clip(0, 255).astype(int).tolist())


def halved_and_saved(grey: Image.Image) -> Image.Image:
    file = io.BytesIO()
    grey.resize((grey.width // 2, grey.height // 2)).save(file, "JPEG", quality=60)
    return Image.open(file)


CHANGES: dict[str, Change] = {
    **{f"brightness {step:+}": toned(lambda grey, step=step: grey + step) for step in (10, 40, -40)},
    **{f"contrast × {gain}": lambda grey, gain=gain: ImageEnhance.Contrast(grey).enhance(gain) for gain in (0.7, 1.4)},
    **{f"gamma {power}": toned(lambda grey, power=power: 255 * (grey / 255) ** power) for power in (0.5, 0.8, 1.25, 2)},
    "half the size, JPEG quality 60": halved_and_saved,
}


def pairs(pictures: list[Image.Image]) -> list[tuple[int, int]]:
    thumbnails = dedup.thumbnails(np.array([lungs.shrink(picture) for picture in pictures]))
    return list(dedup.near_copies(dedup.signatures(thumbnails), lambda index: thumbnails[index].tobytes()))


if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).glob("sites/*/images/*"))
    films = [Image.open(file).convert("L") for file in files]
    print(f"among {len(films)} films:", [(files[one].name, files[other].name) for one, other in pairs(films)])
    chosen = films[::12]
    for name, change in CHANGES.items():
        found = sum(other - one == len(chosen) for one, other in pairs([*chosen, *map(change, chosen)]))
        print(f"{name}: {found} of {len(chosen)}")
