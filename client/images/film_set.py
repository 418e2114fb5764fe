"""Films as training and scoring see them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cxrfed.common.records.population import Population


@dataclass(frozen=True)
class FilmSet:
    """One element a film in each array. The pixels stay in the cache until a batch needs them."""

    caches: np.ndarray
    ids: np.ndarray
    labels: np.ndarray  # [film, topic]; see common.task
    patients: np.ndarray
    moves: np.ndarray | None = None  # how each film is turned, zoomed and flipped for training
    strata: np.ndarray | None = None  # alike for films that another task or data set would keep together
    subgroups: np.ndarray | None = None  # [film, attribute]; see common.metrics.subgroups
    keys: np.ndarray | None = None  # of the pictures, the same from job to job
    blocks: np.ndarray | None = None  # [film, topic], at a hospital; see client.patients.blocks

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: np.ndarray | slice) -> "FilmSet":
        fields: dict[str, Any] = {name: None if each is None else each[which] for name, each in vars(self).items()}
        return FilmSet(**fields)

    @property
    def patient_count(self) -> int:
        return len(np.unique(self.patients))

    def pixels(self) -> np.ndarray:
        """[film, row, column] in 8 bits."""
        return np.stack([cache.pixels(int(number)) for cache, number in zip(self.caches, self.ids)])

    def batches(self, size: int) -> Iterator["FilmSet"]:
        return (self[start : start + size] for start in range(0, len(self), size))


def _joined(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present = [each for each in arrays if each is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None


def pool(sets: Sequence[FilmSet]) -> FilmSet:
    """Join sets that have no patient in common."""
    return FilmSet(
        np.concatenate([films.caches for films in sets]),
        np.concatenate([films.ids for films in sets]),
        np.concatenate([films.labels for films in sets]),
        np.concatenate([films.patients * len(sets) + index for index, films in enumerate(sets)]),
        strata=_joined([films.strata for films in sets]),
        subgroups=_joined([films.subgroups for films in sets]),
        keys=_joined([films.keys for films in sets]),
        blocks=_joined([films.blocks for films in sets]),
    )


@dataclass(frozen=True)
class SiteFilms:
    splits: dict[str, FilmSet]
    left_out: int = 0
    test_only: bool = False
    knows_patients: bool = True
    division: str = ""  # a hash of which patient is in which split
    not_frontal: int = 0  # labelled films that were left out by their look
    causes: Counter[str] = field(default_factory=Counter)  # all files that are not used, which a simulation reports
    dataset: Population = field(default_factory=Population)  # as far as its filter says
    few: dict[str, tuple[int, ...]] | None = None  # with blocks, by split: the labels to report as too few to count
