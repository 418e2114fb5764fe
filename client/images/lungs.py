"""The lung finder: a U-Net that marks the lungs in a 64-pixel copy of a film. lungs.md credits its training data.

A model names the version that cropped its films, so nothing that moves a box may change without a new version.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from cxrfed.client.images import fixed_point

VERSION = 1
SIDE = 64
Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the film
WHOLE_FILM: Box = (0.0, 0.0, 1.0, 1.0)
CENTRES = ((np.arange(SIDE) + 0.5) / SIDE)[None, None, None]  # of the mask's pixels
_ALONG = 3  # a mask's sums are [film, 1, 1, place], since OpenCV runs exports well only in four dimensions

# Each edge of the box leaves this share of the lungs outside, so that a stray speck does not move it.
TAIL = 0.01
# As shares of that box. The masks end at the diaphragm's dome and the heart, and lung lies behind both.
SIDE_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.08, 0.10, 0.18
# Below the smallest lungs in the training masks, as a share of the film.
LEAST_AREA = 0.03
# Between two lungs lies the mediastinum. One lung alone has over a fifth of its area in the middle fifth of its box.
MOST_IN_MIDDLE = 0.2
# Where the lungs lie in a frontal film, generously.
_USUAL_ROWS, _USUAL_COLUMNS = slice(7, 54), slice(8, 56)


def unet(maps: Any, layer: Callable[[str, Any, int], Any], enlarge: Callable[[Any], Any]) -> Any:
    """Features at half the input's size. Training brings its own `layer` and `enlarge`."""
    skips = []
    for side in (32, 16, 8, 4):
        maps = layer(f"at{side}", layer(f"to{side}", maps, 2), 1)
        skips.append(maps)
    maps = layer("bottom", skips.pop(), 1)
    for side in (8, 16, 32):
        maps = layer(f"up{side}", enlarge(maps) + skips.pop(), 1)
    return maps


def cut(grey: Image.Image, box: Box, side: int) -> np.ndarray:
    """The box as a square. Bilinear, since Pillow's area filter takes whole pixels and jumps as a box moves."""
    left, top, right, bottom = box
    width, height = grey.size
    # One axis at a time: releases of Pillow differ in which they take first, and it rounds in between.
    narrowed = grey.resize((side, height), Image.Resampling.BILINEAR, (width * left, 0, width * right, height))
    return np.asarray(
        narrowed.resize((side, side), Image.Resampling.BILINEAR, (0, height * top, side, height * bottom))
    )


def shrink(grey: Image.Image) -> np.ndarray:
    return cut(grey, WHOLE_FILM, SIDE)


def find_lungs(small: np.ndarray, version: int = VERSION) -> np.ndarray:
    """How surely each pixel of a shrunk film is lung, from 0 to 1."""
    network = fixed_point.packaged(f"lungs-{version}")
    features = unet(network.standardise(small[None]), network.layer, network.enlarge)
    # The last layer gives each cell's four pixels as four channels.
    cells = network.convolve("mask", features).reshape(SIDE // 2, SIDE // 2, 2, 2)
    logits = cells.swapaxes(1, 2).reshape(SIDE, SIDE).astype(np.float64)
    return (logits / 4 + 0.5).clip(0, 1)


def _quantile(profile: Any, share: float) -> Any:
    """Where that share of a profile's sum lies before, as a share of its length."""
    before = profile.cumsum(_ALONG) - profile
    parts = (share * profile.sum(_ALONG, keepdims=True) - before) / profile.clip(1e-9)
    return parts.clip(0, 1).mean(_ALONG, keepdims=True)


def find_edges(columns: Any, rows: Any, centres: Any) -> tuple[list[Any], Any]:
    """The box around both lungs with its margins, and whether a pair of lungs was found at all.

    `columns` and `rows` are a mask's sums, and `centres` is CENTRES: all in NumPy, or in PyTorch for an export.
    """
    left, right = _quantile(columns, TAIL), _quantile(columns, 1 - TAIL)
    top, bottom = _quantile(rows, TAIL), _quantile(rows, 1 - TAIL)
    width, height, area = right - left, bottom - top, columns.sum(_ALONG, keepdims=True)
    in_middle = ((width / 10 - abs(centres - (left + right) / 2)) * SIDE + 0.5).clip(0, 1)
    spare_area = area - LEAST_AREA * SIDE**2
    spare_in_middle = MOST_IN_MIDDLE * area - (columns * in_middle).sum(_ALONG, keepdims=True)
    edges = [
        left - SIDE_MARGIN * width,
        top - TOP_MARGIN * height,
        right + SIDE_MARGIN * width,
        bottom + BOTTOM_MARGIN * height,
    ]
    # The lesser of the two, since OpenCV has no "and".
    return [edge.clip(0, 1) for edge in edges], spare_area.clip(max=spare_in_middle) >= 0


def lung_box(mask: np.ndarray) -> Box | None:
    edges, found = find_edges(mask.sum(0)[None, None, None], mask.sum(1)[None, None, None], CENTRES)
    return tuple(edge.item() for edge in edges) if found.item() else None


def blank_lungs(pixels: np.ndarray) -> np.ndarray:
    """Prepared films [film, row, column] with their lungs mid-grey, or their whole middle if no lungs are found."""
    blanked = pixels.copy()
    for film in blanked:
        mask = find_lungs(shrink(Image.fromarray(film)))
        if lung_box(mask) is None:
            mask[_USUAL_ROWS, _USUAL_COLUMNS] = 1
        # Widened, because disease along the pleura would otherwise show at the mask's edge.
        widened = Image.fromarray((mask * 255).astype(np.uint8)).filter(ImageFilter.MaxFilter(5))
        film[np.asarray(widened.resize(film.shape[::-1], Image.Resampling.BILINEAR)) > 127] = 128
    return blanked
