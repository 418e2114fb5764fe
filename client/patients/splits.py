"""Keeping training, validation and test apart: by patient, and by picture."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container

import scipy  # which loads each of its parts on first use

from cxrfed.client.images import dedup
from cxrfed.client.labels.inventory import Film, Inventory
from cxrfed.client.patients.history import film_keys, picture_key
from cxrfed.common.fields import SPLITS
from cxrfed.common.task.task import UNKNOWN, Task

_VALIDATION, _TEST = 0.15, 0.15


def drawn_split(person: bytes, given: str, *, may_validate: bool) -> str:
    """Depends on the patient alone, so adding films moves nobody."""
    draw = int.from_bytes(hashlib.sha256(person).digest()[:8]) / 2**64
    if given:
        return "val" if may_validate and given == "train" and draw < _VALIDATION else given
    return "val" if draw < _VALIDATION else "test" if draw >= 1 - _TEST else "train"


def _by_person(films: list[Film]) -> list[list[Film]]:
    groups = defaultdict(list)
    for film in films:
        groups[film.person].append(film)
    return list(groups.values())


def _same_pictures(films: list[Film], thumbnail: Callable[[int], bytes]) -> list[list[Film]]:
    copies = defaultdict(list)
    for film in films:
        copies[film.entry.digest].append(film)
    groups = list(copies.values())
    entries = [group[0].entry for group in groups]
    pairs = list(dedup.near_copies([entry.signature for entry in entries], lambda index: thumbnail(entries[index].id)))
    if pairs:
        same = scipy.cluster.hierarchy.DisjointSet({index for pair in pairs for index in pair})
        for pair in pairs:
            same.merge(*pair)
        for first, *others in map(sorted, same.subsets()):
            for index in others:
                groups[first] += groups[index]
                groups[index] = []
    return [group for group in groups if len(group) > 1]


def _report_two_labels(inventory: Inventory, task: Task, group: list[Film]) -> set[int]:
    known = ({film.labels[topic] for film in group} - {UNKNOWN} for topic in range(len(task.topics)))
    topic = next((topic for topic, each in enumerate(known) if not task.members[list(each)].all(axis=0).any()), None)
    if topic is None:
        return set()
    why = "is labelled {mine}, but the same picture is labelled {theirs} as {other}. Correct one label."
    if len({film.entry.name for film in group}) == 1:
        why += " If a film has a row for each finding or reader, put `several_rows_per_film: true` in site.yaml."
    names = dict(enumerate(task.labels))
    return inventory.report_mixed(
        group, lambda film: names.get(film.labels[topic], ""), "one picture with two labels", why
    )


def remove_leaks(inventory: Inventory, task: Task, thumbnail: Callable[[int], bytes], used: Container[int]) -> None:
    """Take out repeats, pictures with two labels, and pictures or patients in two splits.

    Of copies, the one that a run has `used` stays, so that the picture keeps its split.
    """
    dropped: set[int] = set()
    for group in _same_pictures(inventory.films, thumbnail):
        if corrected := next((film for film in group if film.corrected), None):
            for film in (film for film in group if not film.corrected):
                film.labels, film.corrected = corrected.labels, True
        mixed = _report_two_labels(inventory, task, group)
        why = "is in {mine}, but the same picture is in {theirs} as {other}. Keep it in one split."
        mixed |= inventory.report_mixed(group, lambda film: film.split, "one picture in two splits", why)
        dropped |= mixed
        kept, *repeats = sorted(
            group, key=lambda film: (picture_key(film) not in used, film.labels, not film.split, film.person)
        )
        if not mixed:
            for film in repeats:
                dropped.add(id(film))
                labels = tuple(new if old == UNKNOWN else old for old, new in zip(kept.labels, film.labels))
                # A film with two findings is rightly in two class folders.
                if labels == kept.labels:
                    how = "is listed twice, also" if film.entry is kept.entry else "is the same picture"
                    why = f"{how} as {kept.name}. It counts once; remove one of the two."
                    inventory.report(film.entry.name, film.row, "repeated picture", why, stops=False)
                kept.labels = labels

    why = "is in {mine}, but the same patient is in {theirs} with {other}. Keep each patient in one split."
    for group in _by_person(inventory.films):
        if len(group) > 1 and (group[0].patient or group[0].study):
            dropped |= inventory.report_mixed(group, lambda film: film.split, "one patient in two splits", why)
            given = next((film.split for film in group if film.split), "")
            for film in group:
                film.split = given
    inventory.films = [film for film in inventory.films if id(film) not in dropped]


def assign_splits(inventory: Inventory, used: dict[int, int], drawn: dict[int, int]) -> dict[int, int]:
    """A split that a run has used comes first, then the site's own, then the one first drawn, then a draw.

    Takes what `History.splits` gives, and returns the new draws.
    """
    has_validation = any(film.split == "val" for film in inventory.films)
    newly_drawn, held = {}, 0
    for group in _by_person(inventory.films):
        first, given = group[0], group[0].split
        keys = [key for film in group for key in film_keys(film)]
        split = drawn_split(first.person, given, may_validate=first.may_validate and not has_validation)
        if earlier := [used[key] for key in keys if key in used]:
            split = SPLITS[min(earlier)]
            held += given not in ("", split) and not (first.may_validate and (given, split) == ("train", "val"))
        elif not given and keys[0] in drawn:
            split = SPLITS[drawn[keys[0]]]
        elif not given and first.patient:
            newly_drawn[keys[0]] = SPLITS.index(split)
        for film in group:
            film.split = split
    inventory.held_in_earlier_split = held
    return newly_drawn
