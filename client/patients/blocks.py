"""The blocks of patients that replies are made of, kept from job to job so that subtracting replies singles nobody out.

A block is a fixed set of films with one split, of at least `min_patients` patients. A reply about a label covers only
blocks that lie wholly within that label and the job's data set. New patients therefore wait until they fill one, and a
block that loses a film rests. All are trained on.

When a block rests, so does one of every other label, even its last, or the counts would show that patient's diagnosis.
Once `min_patients` blocks have lost a film, each resting one gives up a patient for good, and the rest are dealt anew.

A later data set, or finer classes, can cut through blocks. The patients inside then get blocks of their own, in which
no two have shared one before. Each such block differs from any sum of the earlier ones by `min_patients` or more.

A job that tests on all of a site's films also makes blocks across the splits, of patients whose own split has too few.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from cxrfed.client.images.film_set import FilmSet, SiteFilms, pool
from cxrfed.client.patients.groups import groups_of
from cxrfed.client.patients.register import register
from cxrfed.client.state import StateFolder
from cxrfed.common.task.task import UNKNOWN, Task

_ACROSS = "across"  # in place of a split

Keys = tuple[int, ...]  # of pictures


@dataclass(eq=False)
class Block:
    label: str  # for which it was dealt
    of_classes: bool  # then every task of classes uses it, where each finding has blocks of its own
    films: Keys
    former: bool = False  # a film that is only in such blocks is never counted again


@dataclass
class Memory:
    blocks: dict[str, list[Block]] = field(default_factory=lambda: defaultdict(list))  # by split, the oldest first
    # By split and label: whether it had too few patients to count when it was first asked for. Were that brought up
    # to date, it would show one patient's coming or going.
    few: dict[tuple[str, str], bool] = field(default_factory=dict)

    def for_label(self, split: str, task: Task, label: int) -> list[Block]:
        name, of_classes = task.labels[label], len(task.topics) == 1
        return [each for each in self.blocks[split] if each.label == name or (of_classes and each.of_classes)]


@contextmanager
def remembered(state: StateFolder, dataset: str) -> Iterator[Memory]:
    """Blocks go by their pictures, so they hold in all of a hospital's folders, and for all its coordinators."""
    memory = Memory()
    with register(state) as database:
        database.execute("BEGIN IMMEDIATE")
        for split, label, of_classes, films, former in database.execute("SELECT * FROM blocks ORDER BY rowid"):
            memory.blocks[split].append(Block(label, bool(of_classes), tuple(array("q", films)), bool(former)))
        labels = database.execute("SELECT split, label, few FROM labels WHERE site = ?", (dataset,))
        memory.few = {(split, label): bool(few) for split, label, few in labels}
        yield memory
        database.execute("DELETE FROM blocks")
        for split, blocks in memory.blocks.items():
            rows = (
                (split, each.label, each.of_classes, array("q", each.films).tobytes(), each.former) for each in blocks
            )
            database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)", rows)
        flags = ((dataset, *place, few) for place, few in memory.few.items())
        database.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?, ?, ?)", flags)


def _cut(patients: Sequence[Keys], min_patients: int) -> list[Keys]:
    """Each patient's films into as many blocks as there can be."""
    count = len(patients) // min_patients
    return [tuple(key for films in patients[first::count] for key in films) for first in range(count)]


def _films_of(blocks: Iterable[Block]) -> Keys:
    return tuple(key for block in blocks for key in block.films)


def _keys(films: FilmSet) -> list[int]:
    assert films.keys is not None
    return films.keys.tolist()


class _Label:
    """The films of one label that a job may count, beside the blocks that were dealt before."""

    def __init__(
        self, name: str, blocks: list[Block], films: FilmSet, labelled: set[int], present: set[int], floor: int
    ):
        """The site has the `present` films, and those `labelled` so, whether or not the job's data set does."""
        self._floor = floor
        self._patient = patient = dict(zip(_keys(films), films.patients.tolist()))
        self._subgroups = {} if films.subgroups is None else dict(zip(patient, map(bytes, films.subgroups)))
        # A block that is gone altogether may be another site's, and is of enough patients anyway.
        self._earlier = [block for block in blocks if not patient.keys().isdisjoint(block.films)]
        inside, damaged, self._cut = list[Block](), list[Block](), list[Block]()
        for block in (block for block in self._earlier if not block.former):
            outside = [key for key in block.films if key not in patient]
            has_left = (labelled if block.label == name else present).isdisjoint(outside)
            (inside if not outside else damaged if has_left else self._cut).append(block)
        taken: set[int] = set()

        def claim(block: Block) -> bool:
            if is_free := taken.isdisjoint(block.films):
                taken.update(block.films)
            return is_free

        self._whole: list[list[Block]] = []
        short: list[Block] = []
        for block in filter(claim, inside):
            short.append(block)  # blocks are joined if the policy has come to demand larger ones
            if len(self._by_patient(_films_of(short))) >= floor:
                self._whole.append(short)
                short = []
        self.broken = [[block] for block in filter(claim, damaged)]

    def _by_patient(self, keys: Iterable[int]) -> list[Keys]:
        patients = defaultdict(list)
        for key in filter(self._patient.__contains__, keys):
            patients[self._patient[key]].append(key)
        return list(map(tuple, patients.values()))

    def _deal(self, patients: list[Keys]) -> list[Keys]:
        """Patients who are alike in sex, age band and view go together, so that those can be reported on."""
        if len(patients) < self._floor:
            return []
        pools = [patients]
        for attributes in (3, 2, 1):
            alike = defaultdict(list)
            for films in pools.pop():
                alike[self._subgroups.get(films[0], b"")[:attributes]].append(films)
            pools += [each for each in alike.values() if len(each) >= self._floor]
            pools.append([films for each in alike.values() if len(each) < self._floor for films in each])
        if len(pools[-1]) < self._floor:
            pools[-2:] = [pools[-2] + pools[-1]]
        return [block for group in pools for block in _cut(group, self._floor)]

    def _deal_anew(self, patients: list[Keys]) -> list[Keys]:
        """No two who ever shared a block share one again, so that no new block nearly equals an old one."""
        past = defaultdict(set)
        for number, block in enumerate(self._earlier if patients else ()):
            for key in filter(self._patient.__contains__, block.films):
                past[self._patient[key]].add(number)
        pools: list[tuple[set[int], list[Keys]]] = []
        for films in patients:
            own = past[self._patient[films[0]]]
            if not (group := next((group for group in pools if group[0].isdisjoint(own)), None)):
                pools.append(group := (set(), []))
            group[0].update(own)
            group[1].append(films)
        return [block for _, group in pools if len(group) >= self._floor for block in _cut(group, self._floor)]

    def _cut_off(self) -> list[Keys]:
        """The patients all of whose blocks reach outside this label or data set."""
        cut = set(self._cut)
        held = {self._patient.get(key) for key in _films_of(block for block in self._earlier if block not in cut)}
        return self._by_patient(
            key for key in dict.fromkeys(_films_of(self._cut)) if self._patient.get(key) not in held
        )

    def settle(self, resting: int, groups: Iterable[list[int]]) -> tuple[list[Keys], list[Keys], bool]:
        """The earlier blocks that count while this many rest, the new ones, and whether any has new patients."""
        spare = resting - len(self.broken)
        added = self._deal_anew(self._cut_off())
        # Also where too few rest to be dealt anew: a block that came back whole would show that nobody had left it.
        if resting >= self._floor:
            rest = self.broken + self._whole[:spare]
            kept = (self._by_patient(_films_of(each))[place >= len(self.broken) :] for place, each in enumerate(rest))
            added += self._deal_anew([films for patients in kept for films in patients])
            for block in (block for each in rest for block in each):
                block.former = True
        known = {self._patient.get(key) for key in _films_of(self._earlier)}
        waiting = (self._by_patient(key for key in group if self._patient[key] not in known) for group in groups)
        joined = [block for patients in waiting for block in self._deal(patients)]
        return list(map(_films_of, self._whole[spare:])), added + joined, bool(joined)


def deal_blocks(
    memory: Memory, task: Task, split: str, films: FilmSet, chosen: np.ndarray, may_join: np.ndarray, floor: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Each label's block, [film, topic], or -1; and the labels to report as having too few patients.

    `chosen`, [film], marks the job's data set. Only labels that `may_join`, [film, topic], enter a block as new.
    """
    keys = np.array(_keys(films), np.int64)
    numbers, groups, grown = np.full(films.labels.shape, -1), np.full(films.labels.shape, -1), set()
    groups[chosen] = groups_of(films[chosen], floor)
    places = {key: place for place, key in enumerate(keys.tolist())}
    for topic, column in enumerate(films.labels.T):
        present, labels = set(keys[column != UNKNOWN].tolist()), {}
        for label in sorted(set(column[chosen].tolist()) - {UNKNOWN}):
            earlier, has_it = memory.for_label(split, task, label), column == label
            labelled = set(keys[has_it].tolist())
            labels[label] = _Label(task.labels[label], earlier, films[has_it & chosen], labelled, present, floor)
        resting, count = sum(len(each.broken) for each in labels.values()), 0
        for label, each in labels.items():
            own = np.where((column == label) & may_join[:, topic], groups[:, topic], -1)
            old, new, has_grown = each.settle(
                resting, (keys[own == group].tolist() for group in np.unique(own[own >= 0]))
            )
            memory.blocks[split] += [Block(task.labels[label], len(task.topics) == 1, block) for block in new]
            if has_grown:
                grown.add(label)
            for number, block in enumerate(old + new, count):
                numbers[[places[key] for key in block], topic] = number
            count += len(old + new)
    uncounted = set(films.labels[(numbers < 0) & chosen[:, None]].tolist())
    for label, name in enumerate(task.labels):
        if (split, name) not in memory.few or label in grown:
            memory.few[split, name] = label in uncounted
    return numbers, tuple(label for label, name in enumerate(task.labels) if memory.few[split, name])


def _were_dealt(memory: Memory, task: Task, films: FilmSet, splits: Collection[str]) -> np.ndarray:
    """[film, topic]: whether it is, or ever was, in a block of these splits."""
    found = np.zeros(films.labels.shape, bool)
    for label in set(films.labels.ravel().tolist()) - {UNKNOWN}:
        if dealt := [key for split in splits for key in _films_of(memory.for_label(split, task, label))]:
            found |= (films.labels == label) & np.isin(_keys(films), dealt)[:, None]
    return found


def in_blocks(
    memory: Memory,
    task: Task,
    own: Mapping[str, FilmSet],
    used: SiteFilms,
    floor: int,
    dataset: Sequence[int] | None = None,
) -> SiteFilms:
    """The films that a job uses, with their blocks. Those are dealt from all of the site's `own` films, by split.

    `dataset` has the keys of the films in the job's data set, if it names one.
    """
    numbers, few, count = dict[int, np.ndarray](), {}, 0

    def deal(split: str, films: FilmSet, may_join: np.ndarray) -> None:
        nonlocal count
        chosen = np.ones(len(films), bool) if dataset is None else np.isin(_keys(films), dataset)
        blocks, few[split] = deal_blocks(memory, task, split, films, chosen, may_join, floor)
        for key, row in zip(_keys(films), blocks):
            numbers[key] = np.where(row < 0, numbers.get(key, -1), row + count)
        count += blocks.max(initial=-1) + 1

    # No film is in a block of both sorts, or the two could differ by one patient.
    for split, films in own.items():
        deal(split, films, ~_were_dealt(memory, task, films, [_ACROSS]))
    if used.test_only:
        films = pool(list(own.values()))
        left = replace(films, labels=np.where(_were_dealt(memory, task, films, own), UNKNOWN, films.labels))
        deal(_ACROSS, left, left.labels != UNKNOWN)
        few = {"train": (), "val": (), "test": few[_ACROSS]}

    def sizes(blocks: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(column + 1, minlength=count + 1) for column in blocks.T])

    topics = np.arange(len(task.topics))
    whole, splits = sizes(np.array(list(numbers.values()), int).reshape(-1, len(topics))), {}
    for split, films in used.splits.items():
        blocks = np.array([numbers[key] for key in _keys(films)], int).reshape(-1, len(topics))
        splits[split] = replace(films, blocks=np.where((sizes(blocks) == whole)[topics, blocks + 1], blocks, -1))
    return replace(used, splits=splits, few=few)
