"""Evening out the classes over the whole federation: by weights in the loss, or by resampling."""

import numpy as np

from cxrfed.common.config.training import Recipe
from cxrfed.common.protocol.messages import MAX_RESAMPLE_RATIO
from cxrfed.common.task.task import Task


def label_weights(films: np.ndarray, task: Task) -> np.ndarray:
    """Weights under which each of a topic's classes counts equally over the whole federation."""
    # A coarse label's films are taken to divide as the finely labelled ones do.
    shares = task.members * (films[: len(task.classes)] + 1e-6)
    shares /= shares.sum(axis=1, keepdims=True)
    by_class = films @ shares
    present = by_class >= 0.01
    even = task.topic_classes @ by_class / np.maximum(task.topic_classes @ present.astype(int), 1)
    return shares @ (present * even[task.topic_of] / np.maximum(by_class, 1))


def resample_ratios_for(films: np.ndarray, task: Task, recipe: Recipe) -> tuple[float, ...]:
    """Luz et al.'s training sets over the whole federation, as films to train on for each film held."""
    if recipe.training_set == "raw":
        return ()
    size, is_focus = recipe.class_size, np.arange(len(task.labels)) == task.focus[0]
    wanted = (
        size if recipe.training_set == "balanced" else np.where(is_focus, films + size, np.minimum(films, 4 * size))
    )
    return tuple(np.minimum(wanted / np.maximum(films, 1), MAX_RESAMPLE_RATIO).tolist())
