"""Radiologists' boxes around findings."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.sheets import read_sheet

Boxes = dict[str, list[np.ndarray]]  # by finding: left, top, right and bottom, as shares of the film


def read_boxes(findings: Path) -> dict[str, Boxes]:
    """By the name of the film's file."""
    boxes: dict[str, Boxes] = defaultdict(lambda: defaultdict(list))
    for row in read_sheet(findings / "boxes.csv"):
        box = np.array([float(row[edge]) for edge in ("left", "top", "right", "bottom")])
        boxes[Path(row["file"]).name][row["finding"].casefold()].append(box)
    return boxes


def inside(points: np.ndarray, boxes: list[np.ndarray]) -> np.ndarray:
    """[...], from points [..., x or y]."""
    return np.any([((points >= box[:2]) & (points <= box[2:])).all(axis=-1) for box in boxes], axis=0)


def grid(region: tuple[float, float, float, float], side: int) -> np.ndarray:
    """[row, column, x or y]: the centres of the pixels that a region of a film is resized to."""
    start, end = np.reshape(region, (2, 2))
    return start + np.stack(np.meshgrid(*[(np.arange(side) + 0.5) / side] * 2), axis=-1) * (end - start)
