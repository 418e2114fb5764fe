"""Which of a site's films a recipe trains and validates on."""

import dataclasses

import numpy as np

from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.patients.groups import grouped_splits
from cxrfed.common.config.settings import Recipe
from cxrfed.common.protocol.sums import drawn


def folds_by_patient(films: FilmSet, count: int, seed: int = 0) -> np.ndarray:
    """Each film's fold. Patients are dealt out label by label, so every fold has its share of a rare one."""
    _, first, owners = np.unique(films.patients, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), *films.labels[first].T))
    return (np.argsort(order) % count)[owners]


def divided(films: SiteFilms, recipe: Recipe) -> SiteFilms:
    """As a site that counts groups of any size divides them."""
    return dataclasses.replace(
        films, splits={name: each.films for name, each in grouped_splits(films, recipe, 1).items()}
    )


def training_set(films: FilmSet, resample_ratios: tuple[float, ...], seed: int) -> FilmSet:
    """Luz et al.'s sets: a label is sampled down, or filled up with moved copies that stay the same in every epoch."""
    if not resample_ratios:
        return films
    random, positions, is_copy = np.random.default_rng(seed), [], []
    for label, wanted in enumerate(
        drawn(np.bincount(films.labels[:, 0], minlength=len(resample_ratios)), resample_ratios)
    ):
        held = random.permutation(np.flatnonzero(films.labels[:, 0] == label))
        positions.append(np.resize(held, wanted))
        is_copy.append(np.arange(wanted) >= len(held))
    copies = np.concatenate(is_copy)
    moves = np.where(copies[:, None], random.random((len(copies), 3)), [0.5, 0, 1])
    return dataclasses.replace(films[np.concatenate(positions)], moves=moves)
