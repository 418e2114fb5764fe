"""The results by sex, age band and view that a site may share.

The coordinator also has the totals, so it can work out whatever is left over. Among the films of each label, every
subgroup therefore has at least `min_patients` patients, and so has the rest, unless there is none. With several
findings, the same holds for the films of a subgroup that count for one finding and not for another.
"""

import dataclasses
from itertools import combinations

import numpy as np

from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.patients.groups import large_groups
from cxrfed.common.metrics.subgroups import AGE_LIMITS, OTHER, SUBGROUPS
from cxrfed.common.metrics.tally import ScoredFilms, Tally
from cxrfed.common.protocol.messages import SubgroupScores
from cxrfed.common.records.population import Population
from cxrfed.common.task.task import UNKNOWN


def _is_small(patients: np.ndarray, min_patients: int) -> bool:
    return 0 < len(np.unique(patients)) < min_patients


def _without_small_cells(codes: np.ndarray, patients: np.ndarray, min_patients: int) -> np.ndarray:
    """Small subgroups join the rest, and then the smallest others, until that is large enough too."""
    codes = codes.copy()
    sizes = {code: len(np.unique(patients[codes == code])) for code in np.unique(codes) if code != OTHER}
    for code in sorted(sizes, key=sizes.__getitem__):
        if sizes[code] < min_patients or _is_small(patients[codes == OTHER], min_patients):
            codes[codes == code] = OTHER
    return codes


def _unions(codes: np.ndarray) -> list[np.ndarray]:
    """[film] for each set of films whose results can be had by adding or subtracting those of these subgroups."""
    present = np.unique(codes)
    return [np.isin(codes, some) for size in range(1, len(present)) for some in combinations(present, size)]


def _nearly_coincide(one: np.ndarray, other: np.ndarray, patients: np.ndarray, min_patients: int) -> bool:
    """As when all the women and one man had PA films: subtracting would single him out."""
    return any(
        not (inner & ~outer).any() and _is_small(patients[outer & ~inner], min_patients)
        for inner in _unions(one)
        for outer in _unions(other)
    )


def _of_whole_blocks(codes: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """A block is in a subgroup with all its films or with none, since blocks come and go from job to job."""
    mixed = np.flatnonzero(np.bincount(np.unique(np.stack([blocks + 1, codes], axis=1), axis=0)[:, 0]) > 1) - 1
    return np.where(np.isin(blocks, mixed), OTHER, codes)


def shareable_subgroups(films: FilmSet, min_patients: int) -> np.ndarray:
    """[attribute, film, topic]: the subgroup in whose results each label counts, or OTHER."""
    shared = np.full((len(SUBGROUPS), *films.labels.shape), OTHER)
    if films.subgroups is None or not len(films):
        return shared
    by_topic = large_groups(films, min_patients).T
    is_counted = by_topic >= 0
    for topic in np.argsort(-is_counted.sum(axis=1), kind="stable"):
        groups = by_topic[topic]
        for attribute, own in enumerate(films.subgroups.T):
            codes = shared[attribute, :, topic]
            own = own if films.blocks is None else _of_whole_blocks(own, films.blocks[:, topic])
            differences = is_counted[(shared[attribute] != OTHER).any(axis=0)] != is_counted[topic]
            cells = (each & (own == code) for each in differences for code in np.unique(own))
            if any(_is_small(films.patients[cell], min_patients) for cell in cells):
                continue
            for group in np.unique(groups[groups >= 0]):
                inside = groups == group
                patients = films.patients[inside]
                large = _without_small_cells(own[inside], patients, min_patients)
                earlier = shared[:attribute, inside, topic]
                if not any(_nearly_coincide(large, each, patients, min_patients) for each in earlier):
                    codes[inside] = large
            # Another topic's totals would show how many of a subgroup this one leaves out.
            if films.labels.shape[1] > 1 and (codes != own)[groups >= 0].any():
                codes[:] = OTHER
    return shared


def subgroup_scores(films: FilmSet, scored: ScoredFilms, min_patients: int) -> tuple[SubgroupScores, ...]:
    leading = scored.task.leading_pairs

    def tally(inside: np.ndarray) -> Tally:
        return dataclasses.replace(scored, labels=np.where(inside, scored.labels, UNKNOWN)).tally().only(leading)

    return tuple(
        SubgroupScores(attribute, int(code), tally(codes == code))
        for attribute, codes in enumerate(shareable_subgroups(films, min_patients))
        for code in np.unique(codes[codes != OTHER])
    )


def population_of(films: FilmSet, by_filter: Population, min_patients: int) -> Population:
    """Narrowed to the age bands and views in which enough of these patients are, if few enough are in none."""

    def held(attribute: str) -> list[int]:
        assert films.subgroups is not None
        codes = films.subgroups[:, list(SUBGROUPS).index(attribute)]
        large = [int(code) for code in np.unique(codes) if films[codes == code].patient_count >= min_patients]
        return [] if OTHER in large else large

    if films.subgroups is None:
        return by_filter
    bands, edges, (low, high) = held("age"), (0, *AGE_LIMITS, np.inf), by_filter.ages
    if bands and max(low, edges[bands[0]]) < min(high, edges[bands[-1] + 1]):
        low, high = max(low, edges[bands[0]]), min(high, edges[bands[-1] + 1])
    views = {SUBGROUPS["view"][code] for code in held("view")} & {*by_filter.views} or by_filter.views
    return Population.within(by_filter.dataset, (low, high), views)
