"""The picture judge: whether a picture is an upright frontal chest film, whatever its tags say.

lungs.md credits its training data. The cache keeps its verdicts, so new weights need a new version of the cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cxrfed.client.images import fixed_point

# The network's outputs, and what each says of a picture.
DOUBTS = {
    "frontal": "",
    "inverted": "looks inverted",
    "turned": "looks turned",
    "lateral": "looks like a lateral film",
    "ct": "looks like a CT slice",
    "mask": "looks like a mask",
    "other": "looks like no chest film",
}
STRIDES = {"to16": 4, "to8": 2, "at8": 1, "to4": 2, "at4": 1, "to2": 2, "to1": 2}
# How far another output must lead "frontal": the middle of the range that did best on held-out folds (0 to 2).
MARGIN = 1.0
_BATCH = 64  # fewer steps in Python, at each of which the threads that read films get in the way


def features(maps: Any, layer: Callable[[str, Any, int], Any]) -> Any:
    for name, stride in STRIDES.items():
        maps = layer(name, maps, stride)
    return maps


def logits(smalls: np.ndarray, network: fixed_point.Network | None = None) -> np.ndarray:
    """[picture, output] for pictures shrunk by `lungs.shrink`."""
    network = network or fixed_point.packaged("judge")
    scores = np.empty((len(smalls), len(DOUBTS)), np.float32)
    for start in range(0, len(smalls), _BATCH):
        maps = network.standardise(smalls[start : start + _BATCH])
        scores[start : start + _BATCH] = network.convolve("kind", features(maps, network.layer))[:, 0, 0]
    return scores


def doubts(smalls: np.ndarray) -> list[str]:
    """For each shrunk picture, why it is no upright frontal chest film. Empty if it may be one."""
    scores = logits(smalls)
    scores[:, 0] += MARGIN
    reasons = list(DOUBTS.values())
    return [reasons[kind] for kind in scores.argmax(axis=1)]


def leads(smalls: np.ndarray) -> np.ndarray:
    """By how much each shrunk picture passes as an upright frontal chest film. It is doubted below 0."""
    scores = logits(smalls)
    return scores[:, 0] + MARGIN - scores[:, 1:].max(axis=1)
