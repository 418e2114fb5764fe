"""Dealing one data set's patients out to sites."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from cxrfed.client.labels.inventory import Film
from cxrfed.common.config.settings import Partition
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import UNKNOWN, Task

log = logging.getLogger(__name__)

T = TypeVar("T", int, str)
_MAX_GROUPS, _MAX_NAME = 1000, 64
_BLANK = "(blank)"


def _commonest(values: list[T]) -> T:
    return min(Counter(values).items(), key=lambda item: (-item[1], item[0]))[0]


def _by_column(patients: Sequence[list[Film]], column: str) -> list[str]:
    if mixed := sum(len({film.group for film in films}) > 1 for films in patients):
        log.info(f"{mixed} patients have several values of {column}. Each goes whole to the site of their commonest.")
    names = [_commonest([film.group for film in films]) or _BLANK for films in patients]
    if set(names) == {_BLANK} or len(set(names)) > _MAX_GROUPS:
        raise InputError(
            f"partition.column={column}: needs a sheet with 1 to {_MAX_GROUPS} values in it. Choose another."
        )
    if long := next((name for name in names if len(name) > _MAX_NAME), None):
        raise InputError(f"partition.column={column}: {long[:20]}... is over {_MAX_NAME} characters. Shorten it.")
    return names


def _main_labels(patients: Sequence[list[Film]], task: Task) -> list[int]:
    """Each patient's commonest. A film with several findings counts for the rarest, which is the hardest to spread."""
    totals = Counter(label for films in patients for film in films for label in film.labels)

    def main(film: Film) -> int:
        known = [label for label in film.labels if label != UNKNOWN]
        present = [label for label in known if label in task.named]
        return min(present, key=totals.__getitem__) if present else known[0]

    return [_commonest([main(film) for film in films]) for films in patients]


def _by_chance(patients: Sequence[list[Film]], partition: Partition, task: Task) -> list[str]:
    """Each label is spread evenly, or by shares drawn for it. Every split gets the same shares."""
    count, strata = partition.sites, defaultdict(list)
    for index, (films, label) in enumerate(zip(patients, _main_labels(patients, task))):
        strata[label, films[0].split].append(index)
    places, dealt = np.zeros(len(patients), int), 0
    for (label, _), members in sorted(strata.items()):
        members.sort(key=lambda index: hashlib.sha256(b"%d " % partition.seed + patients[index][0].person).digest())
        if partition.by == "even":
            places[members] = (dealt + np.arange(len(members))) % count
            dealt += len(members)
        else:
            shares = np.random.default_rng([partition.seed, label]).dirichlet([partition.alpha] * count)
            places[members] = np.searchsorted(np.cumsum(shares)[:-1], (np.arange(len(members)) + 0.5) / len(members))
    return [f"site-{place + 1:0{len(str(count))}}" for place in places]


def deal(patients: Sequence[list[Film]], partition: Partition, task: Task) -> list[str]:
    """The name of each patient's site."""
    if partition.column:
        return _by_column(patients, partition.column)
    names = _by_chance(patients, partition, task)
    if empty := partition.sites - len(set(names)):
        log.info(f"{empty} of the {partition.sites} sites got no patient, and are left out.")
    return names
