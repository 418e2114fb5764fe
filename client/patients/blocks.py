"""The blocks of patients that replies are made of, kept from job to job so that subtracting replies singles nobody out.

A block is a fixed set of films with one split and one label, of at least `min_patients` patients. Replies cover only
whole blocks. New patients therefore wait until they fill one, and a block that loses a film rests. All are trained on.

A job that tests on all of a site's films also makes blocks across the splits, of patients whose own split has too few.

When a block rests, so does one of every other label, even its last, or the counts would show that patient's diagnosis.
Once `min_patients` blocks have lost a film, each resting one gives up a patient for good, and the rest are dealt anew.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cxrfed.client.database import transaction
from cxrfed.client.images.film_set import FilmSet, SiteFilms, pool
from cxrfed.client.state import site_key
from cxrfed.common.task.catalogue import default_task
from cxrfed.common.task.task import UNKNOWN, Task

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS blocks (split TEXT, kind TEXT, films BLOB, former INTEGER);
CREATE TABLE IF NOT EXISTS labels (site TEXT, split TEXT, label TEXT, few INTEGER, PRIMARY KEY (site, split, label));
"""
_REMEDY = "It keeps counts from singling patients out: restore it from a backup, or remove it to start without that."

_ACROSS = "across"  # in place of a split

Block = tuple[int, ...]  # the keys of its pictures


@dataclass
class Dealt:
    """Of one split and one kind of film."""

    blocks: list[Block] = field(default_factory=list)  # the oldest first
    former: list[Block] = field(default_factory=list)  # a film that is only in these is never counted again


@dataclass
class Memory:
    dealt: dict[tuple[str, str], Dealt] = field(default_factory=lambda: defaultdict(Dealt))
    # By split and label: whether it had too few patients to count when it was first asked for. Were that brought up
    # to date, it would show one patient's coming or going.
    few: dict[tuple[str, str], bool] = field(default_factory=dict)


@contextmanager
def remembered(file: Path, site: Path) -> Iterator[Memory]:
    """Blocks go by their pictures, so they follow a folder that is moved or copied."""
    memory, name = Memory(), site_key(site)
    with transaction(file, _SCHEMA, _VERSION, _REMEDY) as database:
        database.execute("BEGIN IMMEDIATE")
        for split, kind, films, former in database.execute("SELECT * FROM blocks ORDER BY rowid"):
            dealt = memory.dealt[split, kind]
            (dealt.former if former else dealt.blocks).append(tuple(array("q", films)))
        labels = database.execute("SELECT split, label, few FROM labels WHERE site = ?", (name,))
        memory.few = {(split, label): bool(few) for split, label, few in labels}
        yield memory
        database.execute("DELETE FROM blocks")
        for place, dealt in memory.dealt.items():
            rows = [*((block, 0) for block in dealt.blocks), *((block, 1) for block in dealt.former)]
            packed = ((*place, array("q", films).tobytes(), former) for films, former in rows)
            database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", packed)
        flags = ((name, *place, few) for place, few in memory.few.items())
        database.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?, ?, ?)", flags)


def _cut(patients: Sequence[Block], min_patients: int) -> list[Block]:
    """Each patient's films into as many blocks as there can be."""
    count = len(patients) // min_patients
    return [tuple(key for films in patients[first::count] for key in films) for first in range(count)]


class _Kind:
    """The films of one kind that are here now, beside what was dealt before."""

    def __init__(self, dealt: Dealt, films: FilmSet, keys: np.ndarray, min_patients: int) -> None:
        self._dealt, self._min_patients = dealt, min_patients
        self._patient = dict(zip(keys.tolist(), films.patients.tolist()))
        self._subgroups = {} if films.subgroups is None else dict(zip(keys.tolist(), map(bytes, films.subgroups)))
        # A block that is gone altogether may be another site's, and is of enough patients anyway.
        here = [block for block in dealt.blocks if not self._patient.keys().isdisjoint(block)]
        intact = dict.fromkeys(block for block in here if all(key in self._patient for key in block))
        self.broken = [block for block in here if block not in intact]
        self.whole: list[Block] = []
        short: Block = ()
        for block in intact:
            short += block  # blocks are joined if the policy has come to demand larger ones
            if len(self._by_patient(short)) >= min_patients:
                self.whole.append(short)
                short = ()

    def _by_patient(self, keys: Sequence[int]) -> list[Block]:
        patients = defaultdict(list)
        for key in filter(self._patient.__contains__, keys):
            patients[self._patient[key]].append(key)
        return list(map(tuple, patients.values()))

    def _deal(self, patients: list[Block]) -> list[Block]:
        """Patients who are alike in sex, age band and view go together, so that those can be reported on."""
        pools = [patients]
        for attributes in (3, 2, 1):
            alike = defaultdict(list)
            for films in pools.pop():
                alike[self._subgroups.get(films[0], b"")[:attributes]].append(films)
            pools += [each for each in alike.values() if len(each) >= self._min_patients]
            pools.append([films for each in alike.values() if len(each) < self._min_patients for films in each])
        if len(pools[-1]) < self._min_patients:
            pools[-2:] = [pools[-2] + pools[-1]]
        return [block for group in pools for block in _cut(group, self._min_patients)]

    def _deal_anew(self, patients: list[Block], earlier: list[Block]) -> list[Block]:
        """No two who ever shared a block share one again, so that no new block nearly equals an old one."""
        past = defaultdict(set)
        for number, block in enumerate(earlier):
            for key in block:
                past[key].add(number)
        pools: list[tuple[set[int], list[Block]]] = []
        for films in patients:
            if not (group := next((group for group in pools if group[0].isdisjoint(past[films[0]])), None)):
                pools.append(group := (set(), []))
            group[0].update(past[films[0]])
            group[1].append(films)
        return [
            block for _, group in pools if len(group) >= self._min_patients for block in _cut(group, self._min_patients)
        ]

    def settle(self, resting: int, may_join: Sequence[int]) -> tuple[list[Block], bool]:
        """The blocks that count, while this many rest, and whether there are new patients among them."""
        dealt, fewest = self._dealt, self._min_patients
        spare = resting - len(self.broken)
        rest, counted = self.broken + self.whole[:spare], self.whole[spare:]
        stayers = [
            films for place, block in enumerate(rest) for films in self._by_patient(block)[place >= len(self.broken) :]
        ]
        added = []
        # Also where too few rest to be dealt anew: a block that came back whole would show that nobody had left it.
        if resting >= fewest:
            added = self._deal_anew(stayers, dealt.former + rest)
            undone = {key for block in rest for key in block}
            dealt.former += rest
            dealt.blocks = [block for block in dealt.blocks if block[0] not in undone]
        known = {self._patient.get(key) for block in (*dealt.blocks, *dealt.former) for key in block}
        waiting = self._by_patient([key for key in may_join if self._patient[key] not in known])
        joined = self._deal(waiting) if len(waiting) >= fewest else []
        dealt.blocks += added + joined
        return counted + added + joined, bool(joined)


def _kinds(task: Task, films: FilmSet, topic: int) -> np.ndarray:
    """[film]: its finest label, so that runs whose classes differ count the same blocks. Empty where unknown."""
    labels = films.labels[:, topic]
    kinds = np.array([*task.labels, ""], object)[labels]
    if films.finest is None:
        return kinds
    return np.where(
        (films.finest == UNKNOWN) | (labels == UNKNOWN), kinds, np.array(default_task().labels)[films.finest]
    )


def deal_blocks(
    memory: Memory, task: Task, split: str, films: FilmSet, may_join: np.ndarray, min_patients: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Each label's block, [film, topic], or -1; and the labels to report as having too few patients.

    `may_join`, [film, topic], marks the labels that could be counted if the site had never answered before.
    """
    assert films.keys is not None
    numbers, grown = np.full(films.labels.shape, -1), set()
    places = {key: place for place, key in enumerate(films.keys.tolist())}
    for topic in range(len(task.topics)):
        names = _kinds(task, films, topic)
        kinds = {
            name: _Kind(memory.dealt[split, name], films[names == name], films.keys[names == name], min_patients)
            for name in sorted(set(names) - {""})
        }
        resting, count = sum(len(kind.broken) for kind in kinds.values()), 0
        for name, kind in kinds.items():
            blocks, has_grown = kind.settle(resting, films.keys[(names == name) & may_join[:, topic]].tolist())
            grown |= set(films.labels[names == name, topic].tolist() * has_grown)
            for number, block in enumerate(blocks, count):
                numbers[[places[key] for key in block], topic] = number
            count += len(blocks)
    uncounted = set(films.labels[numbers < 0].tolist())
    for label, name in enumerate(task.labels):
        if (split, name) not in memory.few or label in grown:
            memory.few[split, name] = label in uncounted
    return numbers, tuple(label for label, name in enumerate(task.labels) if memory.few[split, name])


def _were_dealt(memory: Memory, task: Task, films: FilmSet, splits: Collection[str]) -> np.ndarray:
    """[film, topic]: whether it is, or ever was, in a block of these splits."""
    assert films.keys is not None
    dealt = {
        (kind, key)
        for (split, kind), each in memory.dealt.items()
        if split in splits
        for block in (*each.blocks, *each.former)
        for key in block
    }
    found = np.zeros(films.labels.shape, bool)
    for topic in range(len(task.topics)) if dealt else ():
        found[:, topic] = [place in dealt for place in zip(_kinds(task, films, topic), films.keys.tolist())]
    return found


def in_blocks(
    memory: Memory,
    task: Task,
    own: Mapping[str, FilmSet],
    used: SiteFilms,
    may_join: Callable[[FilmSet], np.ndarray],
    min_patients: int,
) -> SiteFilms:
    """The films that a job uses, with their blocks. Those are dealt from all of the site's `own` films, by split."""
    numbers, few, count = dict[int, np.ndarray](), {}, 0

    def deal(split: str, films: FilmSet, free: np.ndarray) -> None:
        nonlocal count
        assert films.keys is not None
        blocks, few[split] = deal_blocks(memory, task, split, films, free, min_patients)
        for key, row in zip(films.keys.tolist(), blocks):
            numbers[key] = np.where(row < 0, numbers.get(key, -1), row + count)
        count += blocks.max(initial=-1) + 1

    # No film is in a block of both sorts, or the two could differ by one patient.
    for split, films in own.items():
        deal(split, films, may_join(films) & ~_were_dealt(memory, task, films, [_ACROSS]))
    if used.test_only:
        films = pool(list(own.values()))
        left = replace(films, labels=np.where(_were_dealt(memory, task, films, own), UNKNOWN, films.labels))
        deal(_ACROSS, left, may_join(left))
        few = {"train": (), "val": (), "test": few[_ACROSS]}

    def sizes(blocks: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(column + 1, minlength=count + 1) for column in blocks.T])

    topics = np.arange(len(task.topics))
    whole, splits = sizes(np.array(list(numbers.values()), int).reshape(-1, len(topics))), {}
    for split, films in used.splits.items():
        assert films.keys is not None
        blocks = np.array([numbers[key] for key in films.keys.tolist()], int).reshape(-1, len(topics))
        splits[split] = replace(films, blocks=np.where((sizes(blocks) == whole)[topics, blocks + 1], blocks, -1))
    return replace(used, splits=splits, few=few)
