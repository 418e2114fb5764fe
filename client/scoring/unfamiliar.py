"""The warning of stored models that know their training films' mean outline, or have a fitted head."""

import numpy as np
import torch
from torch import Tensor

from cxrfed.common.models.network import Classifier, Head
from cxrfed.common.records.metadata import OUTLINE_SIDE, ModelMetadata

# The correlation with the training films' mean outline.
_LEAST_LIKENESS = 0.25
UNLIKE = "unlike the training films"


def _standardised(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=-1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-6)


def outlines(pixels: np.ndarray) -> np.ndarray:
    """Where each film is light and dark, whatever its exposure."""
    coarse = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(pixels).double(), OUTLINE_SIDE)
    return _standardised(coarse.flatten(1).numpy())


def _distances(model: Classifier, features: Tensor) -> np.ndarray:
    """Mean squared standard scores. A fitted head's first BatchNorm holds the training films' mean and variance."""
    head = model.stages[0].head
    if not isinstance(head, Head):
        return np.zeros(len(features))
    state = head.norm0.state_dict()
    return ((features - state["running_mean"]).square() / state["running_var"]).mean(dim=1).cpu().numpy()


def warnings_for(model: Classifier, facts: ModelMetadata, pixels: np.ndarray, features: Tensor) -> list[str]:
    """One a film; empty if it looks familiar, or the model records nothing to compare it with.

    `features` are the first stage's.
    """

    def warning(likeness: float, distance: float) -> str:
        if likeness < -_LEAST_LIKENESS:
            return f"{UNLIKE}: it may be inverted, or not a chest film"
        if likeness < _LEAST_LIKENESS:
            return f"{UNLIKE}: it may be turned, cut off, or not a chest film"
        return f"{UNLIKE}: it may not be a radiograph" if distance > (facts.distance_limit or np.inf) else ""

    likenesses = outlines(pixels) @ np.array(facts.outline) if facts.outline else np.ones(len(pixels))
    return list(map(warning, likenesses, _distances(model, features)))
