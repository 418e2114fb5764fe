"""The groups of patients that a site's replies may describe.

Every count and score that leaves covers whole blocks of at least `min_patients` patients, and the blocks are the same
whatever a run asks for. So no difference between two replies describes fewer. A group too small for one block is
still trained on, but is counted and scored nowhere.
"""

from dataclasses import dataclass

import numpy as np

from cxrfed.client.images.film_set import FilmSet, SiteFilms, pool
from cxrfed.common.config.training import LocalTrainConfig

MIN_PATIENTS = 5  # unless the site's policy says otherwise
_NEVER_HELD_OUT = -1


@dataclass(frozen=True)
class Share:
    """The films that a run trains, validates or tests on."""

    films: FilmSet
    is_counted: np.ndarray  # [film]

    @property
    def counted(self) -> FilmSet:
        return self.films[self.is_counted]

    @property
    def withheld(self) -> tuple[int, ...]:
        """The labels that have films beside the counted ones."""
        return tuple(np.unique(self.films.labels[~self.is_counted]).tolist())


def groups_of(films: FilmSet, min_patients: int) -> np.ndarray:
    """[film]: its group's number, or -1 if that is too small. Labels that a run's classes merge stay apart."""
    findings = films.labels if films.finest is None else films.finest
    groups = np.unique(np.stack([films.labels, findings], axis=1), axis=0, return_inverse=True)[1].ravel()
    sizes = np.bincount(np.unique(np.stack([groups, films.patients], axis=1), axis=0)[:, 0])
    return np.where(sizes[groups] >= min_patients, groups, -1)


def _blocks(films: FilmSet, groups: np.ndarray, min_patients: int) -> list[tuple[int, np.ndarray]]:
    """The label and patients of each block that may be held out.

    A patient in several groups would tie their folds together, so the block that has such patients never is.
    """
    memberships = np.unique(np.stack([groups, films.patients], axis=1)[groups >= 0], axis=0)
    known, times = np.unique(memberships[:, 1], return_counts=True)
    blocks = []
    for group in np.unique(memberships[:, 0]):
        patients = np.random.default_rng(0).permutation(memberships[memberships[:, 0] == group, 1])
        is_tied = np.isin(patients, known[times > 1])
        free = patients[~is_tied][max(0, min_patients - is_tied.sum()) if is_tied.any() else 0 :]
        if len(free) >= min_patients:
            label = int(films.labels[groups == group][0])
            blocks += [(label, block) for block in np.array_split(free, len(free) // min_patients)]
    return blocks


def _folds(films: FilmSet, groups: np.ndarray, count: int, min_patients: int) -> np.ndarray:
    """[film]. Blocks are dealt out label by label, and a label's only block stays to be trained on."""
    blocks = _blocks(films, groups, min_patients)
    fold_of = np.full(films.patients.max(initial=0) + 1, _NEVER_HELD_OUT)
    for label in {label for label, _ in blocks}:
        dealt = [patients for other, patients in blocks if other == label]
        if len(dealt) > 1:
            for number, patients in enumerate(dealt):
                fold_of[patients] = number % count
    return fold_of[films.patients]


def shares(films: SiteFilms, recipe: LocalTrainConfig, min_patients: int = MIN_PATIENTS) -> dict[str, Share]:
    """By split. Training and validation films change places as the recipe asks; test films never do."""
    groups = {name: groups_of(split, min_patients) for name, split in films.splits.items()}
    own = {name: Share(split, groups[name] >= 0) for name, split in films.splits.items()}
    if recipe.validate and not recipe.folds:
        return own
    both = pool([films.splits["train"], films.splits["val"]])
    group = np.concatenate([2 * groups["train"], 2 * groups["val"] + 1])  # still negative where too small
    held = np.zeros(len(both), bool)
    if recipe.folds:
        held = _folds(both, group, recipe.folds, min_patients) == recipe.fold
    return own | {"train": Share(both[~held], group[~held] >= 0), "val": Share(both[held], group[held] >= 0)}
