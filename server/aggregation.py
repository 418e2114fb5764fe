"""From the sites' updates to the next model."""

import numpy as np

from common.models.vector import Layout
from common.protocol import Update


class Mean:
    """FedAvg, stage by stage, weighted by the films each stage trained on. Holds one sum however many sites add."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sum = np.zeros(layout.size)
        self._films = np.zeros(len(layout.stages), int)

    def add(self, update: Update) -> None:
        self._films += update.films
        for part, films in zip(self._layout.stages, update.films):
            self._sum[part] += np.multiply(update.weights.vector[part], films, dtype=np.float64)

    def result(self, previous: np.ndarray) -> np.ndarray:
        vector = previous.copy()
        for part, films in zip(self._layout.stages, self._films):
            if films:
                vector[part] = self._sum[part] / films
        return _whole_integers(vector, self._layout)


class Median:
    """Coordinate by coordinate and unweighted, since a distrusted site can claim any number of films."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._updates: list[Update] = []

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def result(self, previous: np.ndarray) -> np.ndarray:
        vector = previous.copy()
        for index, part in enumerate(self._layout.stages):
            if trained := [update.weights.vector[part] for update in self._updates if update.films[index]]:
                vector[part] = np.median(trained, axis=0)
        return _whole_integers(vector, self._layout)


def _whole_integers(vector: np.ndarray, layout: Layout) -> np.ndarray:
    return np.rint(vector, out=vector, where=layout.is_integer)


def fedadam(
    previous: np.ndarray, averaged: np.ndarray, memory: dict[str, np.ndarray], rate: float, layout: Layout
) -> np.ndarray:
    """Reddi et al.'s server step; updates `memory`. Statistics stay averaged: a step can make one negative."""
    change = averaged - previous
    first = memory["first_moment"] = 0.9 * memory.get("first_moment", 0) + 0.1 * change
    second = memory["second_moment"] = 0.99 * memory.get("second_moment", 0) + 0.01 * change**2
    return np.where(layout.is_parameter, previous + rate * first / (np.sqrt(second) + 1e-4), averaged)
