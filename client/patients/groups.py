"""The groups of patients that a site's replies may describe.

Every count and score that leaves covers whole blocks of at least `min_patients` patients, and the blocks are the same
whatever a run asks for. So no difference between two replies describes fewer. A group too small for one block is
still trained on, but is counted and scored nowhere. A hospital also keeps its blocks over time: see `patients.blocks`.
"""

from dataclasses import dataclass, replace

import numpy as np

from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.client.images.film_set import FilmSet, SiteFilms, pool
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.protocol.messages import PatientCounts
from cxrfed.common.task.task import UNKNOWN, Task

_NEVER_HELD_OUT = -1


@dataclass(frozen=True)
class GroupedFilms:
    """The films that a run trains, validates or tests on."""

    films: FilmSet
    groups: np.ndarray  # [film, topic], from `groups_of`
    few: tuple[int, ...] | None = None  # as in SiteFilms

    def __getitem__(self, which: np.ndarray) -> "GroupedFilms":
        return GroupedFilms(self.films[which], self.groups[which], self.few)

    @property
    def counted(self) -> FilmSet:
        """Without the labels that no reply may describe."""
        labels = np.where(self.groups >= 0, self.films.labels, UNKNOWN)
        return replace(self.films, labels=labels)[self.groups.max(axis=1) >= 0]

    @property
    def total(self) -> FilmSet:
        """The counted films of the topic that has most. All topics' together could be a few more, which would show."""
        is_counted = self.groups >= 0
        return self.films[is_counted[:, is_counted.sum(axis=0).argmax()]]

    @property
    def withheld(self) -> tuple[int, ...]:
        """The labels that have a group too small to be counted. Those that only make up a remainder are none."""
        if self.few is not None:
            return self.few
        labels, is_counted = self.films.labels, self.groups >= 0
        large = labels[is_counted & (labels.shape[1] > 1)]
        return tuple(np.setdiff1d(labels[~is_counted], np.append(large, UNKNOWN)).tolist())


def _numbered(rows: np.ndarray) -> np.ndarray:
    """[film]: equal rows get the same number."""
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()


def _sizes(groups: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """[film]: the number of patients in its group, or 0 if it has none."""
    base = patients.max(initial=0) + 1
    return np.bincount(np.unique((groups + 1) * base + patients) // base)[groups + 1] * (groups >= 0)


def _large(groups: np.ndarray, patients: np.ndarray, min_patients: int) -> np.ndarray:
    return np.where(_sizes(groups, patients) >= min_patients, groups, -1)


def large_groups(films: FilmSet, min_patients: int) -> np.ndarray:
    """[film, topic]: its group's number, or -1 if that is too small. A label's strata stay apart.

    Strata that are too small by themselves form one group.
    """
    columns = []
    for labels in films.labels.T:
        groups = labels
        if films.strata is not None and films.blocks is None:
            is_large = _sizes(_numbered(np.stack([labels, films.strata], axis=1)), films.patients) >= min_patients
            groups = _numbered(np.stack([labels, np.where(is_large, films.strata, -1)], axis=1))
        columns.append(_large(np.where(labels == UNKNOWN, -1, groups), films.patients, min_patients))
    return np.stack(columns, axis=1)


def _with_a_round_remainder(groups: np.ndarray, patients: np.ndarray, min_patients: int) -> np.ndarray:
    """Leaves out more of the largest group, until the patients left out are a multiple of `min_patients`.

    Subtracting two topics' totals then cannot show the size of a small group that one of them hides.
    """
    while len(left_out := np.unique(patients[groups < 0])) % min_patients and (groups >= 0).any():
        chosen = (_sizes(groups, patients) * ~np.isin(patients, left_out)).argmax()
        if patients[chosen] in left_out:
            break  # so is every other patient, with some film
        groups = _large(np.where(patients == patients[chosen], -1, groups), patients, min_patients)
    return groups


def groups_of(films: FilmSet, min_patients: int) -> np.ndarray:
    """[film, topic]: its group's number, or -1 if it is not counted."""
    if films.blocks is not None:
        return films.blocks
    groups = large_groups(films, min_patients)
    if groups.shape[1] == 1:
        return groups
    return np.stack([_with_a_round_remainder(each, films.patients, min_patients) for each in groups.T], axis=1)


def patients_by_label(films: FilmSet, task: Task) -> np.ndarray:
    return np.array([films[(films.labels == label).any(axis=1)].patient_count for label in range(len(task.labels))])


def count_patients(films: SiteFilms, task: Task, min_patients: int, datasets: tuple[str, ...] = ()) -> PatientCounts:
    """For `flwr-server count`. There is no total, from which a hidden group could be had by subtraction."""
    own = grouped_splits(films, LocalTrainConfig(), min_patients).values()
    patients = np.sum([patients_by_label(each.counted, task) for each in own], axis=0)
    withheld = sorted({label for each in own for label in each.withheld})
    return PatientCounts(tuple(patients.tolist()), tuple(withheld), min_patients, datasets)


def _blocks(films: FilmSet, groups: np.ndarray, min_patients: int) -> list[tuple[bytes, np.ndarray]]:
    """The labels and patients of each block that may be held out.

    A patient in several groups would tie their folds together, so the block that has such patients never is. With
    several topics one block of every group stays too, since a count adds that group to smaller ones.
    """
    memberships = np.unique(np.stack([groups, films.patients], axis=1)[groups >= 0], axis=0)
    known, times = np.unique(memberships[:, 1], return_counts=True)
    blocks = []
    for group in np.unique(memberships[:, 0]):
        patients = np.random.default_rng(0).permutation(memberships[memberships[:, 0] == group, 1])
        is_tied = np.isin(patients, known[times > 1])
        one_stays = is_tied.any() or films.labels.shape[1] > 1
        free = patients[~is_tied][max(0, min_patients - is_tied.sum()) * one_stays :]
        if len(free) >= min_patients:
            label = films.labels[groups == group][0].tobytes()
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


def grouped_splits(
    films: SiteFilms, recipe: LocalTrainConfig, min_patients: int = MIN_PATIENTS
) -> dict[str, GroupedFilms]:
    """By split. Training and validation films change places as the recipe asks; test films never do."""
    own = {
        name: GroupedFilms(split, groups_of(split, min_patients), films.few[name] if films.few else None)
        for name, split in films.splits.items()
    }
    if recipe.validate and not recipe.folds:
        return own
    # Still negative where too small.
    groups = np.concatenate([2 * own["train"].groups, 2 * own["val"].groups + 1])
    both = GroupedFilms(
        pool([films.splits["train"], films.splits["val"]]),
        groups,
        tuple(sorted({*films.few["train"], *films.few["val"]})) if films.few else None,
    )
    held = np.zeros(len(groups), bool)
    if recipe.folds:
        # A block's patients are alike in every topic, so that each count changes by whole blocks.
        kinds = groups if groups.shape[1] == 1 else np.where(groups >= 0, 2 * both.films.labels + groups % 2, -1)
        alike = np.where((groups >= 0).any(axis=1), _numbered(kinds), -1)
        held = _folds(both.films, alike, recipe.folds, min_patients) == recipe.fold
    return own | {"train": both[~held], "val": replace(both[held], few=())}
