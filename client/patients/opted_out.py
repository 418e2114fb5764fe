"""Who has opted out at a hospital, by all its folders' lists, and which files are theirs."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.cache import Owner
from cxrfed.client.images.film import Entry
from cxrfed.client.labels.identifiers import bare_id, loose_id, normal_id, possible_ids
from cxrfed.client.labels.matching import Matcher
from cxrfed.client.labels.sheets import Row
from cxrfed.client.patients.identity import Headers
from cxrfed.client.patients.opt_out import OptOutList
from cxrfed.client.patients.register import hashed_key

File = TypeVar("File", bound=Hashable)
_MOST_CANDIDATES = 1000  # a row that fits the same files as more patients than this stops training anyway


def listed_key(patient_id: str) -> int:
    return hashed_key(f"listed {loose_id(patient_id)}")


@dataclass(frozen=True)
class OptOuts:
    """`patient_id in opt_outs` is the one test of whether a patient may be used."""

    lists: Sequence[OptOutList] = ()  # those that can be read now
    keys: frozenset[int] = frozenset()  # of every list as it was last read
    aliases: frozenset[int] = frozenset()  # of the other ids that listed patients were found to have
    _answers: dict[str, bool] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        """The patients, counting those on several lists once."""
        read = {listed_key(each) for each in self.ids}
        return len({each for listed in self.lists for each in listed.patients}) + len(self.keys - read)

    def __bool__(self) -> bool:
        return bool(self.keys)

    def __contains__(self, patient_id: object) -> bool:
        if not (self.keys and isinstance(patient_id, str) and patient_id):
            return False
        if patient_id not in self._answers:
            keys = map(listed_key, possible_ids(bare_id(patient_id)) - {""})
            is_known = any(key in self.keys or key in self.aliases for key in keys)
            self._answers[patient_id] = is_known or any(each.nearly(patient_id) for each in self.lists)
        return self._answers[patient_id]

    def names(self, patient_id: str) -> bool:
        """Whether a list has this very id, or site.yaml counts it as one that it has."""
        return listed_key(patient_id) in self.keys or any(each.by_number and patient_id in each for each in self.lists)

    @property
    def ids(self) -> set[str]:
        return {each for listed in self.lists for each in listed.ids}

    @property
    def digest(self) -> bytes:
        """Changes whenever the lists may cover another patient."""
        return hashlib.sha256(repr((sorted(self.keys), any(each.by_number for each in self.lists))).encode()).digest()

    def require_settled(self, ids: Collection[Collection[str]]) -> None:
        """`ids`: those that the site has for each file or row."""
        if not self.lists:
            return
        found = {each for own in ids for each in own if each in self}
        sure = {each for each in found if any(listed.has(each) for listed in self.lists)}
        settled = {each for own in ids if not sure.isdisjoint(own) for each in own}
        others = {each for own in ids for each in own} - settled - {""}
        for listed in self.lists:
            listed.require_settled(settled, others, others & found)


def find_owners(entries: Sequence[Entry], rows: Sequence[Row], site_file: SiteFile) -> dict[str, Owner]:
    """By file: every id that its header, its path or a row gives it. A row that fits several files counts for all."""
    headers = Headers(entries)
    by_film = [row for row in rows if row.film and row.patient_id]
    by_match: dict[object, set[str]] = defaultdict(set)
    matches = Matcher(entries, site_file).find_all(by_film)[0]
    for row, match in zip(by_film, matches):
        by_match[match] |= possible_ids(row.patient_id)
    ids = {
        entry.name: {headers.patient(entry), normal_id(site_file.extract("patient_id", entry.name))}
        for entry in entries
    }
    candidates: dict[str, tuple[str, ...]] = {}
    for match in dict.fromkeys(matches):
        doubtful = tuple(sorted(by_match[match] - {""})[:_MOST_CANDIDATES]) if match.is_ambiguous else ()
        for entry in match.entries:
            if doubtful:
                candidates[entry.name] = (*candidates.get(entry.name, ()), *doubtful)
            else:
                ids[entry.name] |= by_match[match]
    owners = {}
    for entry in entries:
        shared = (entry.header.patient,) if entry.header.patient and not headers.patient(entry) else ()
        own = tuple(sorted(ids[entry.name] - {""}))
        owners[entry.name] = Owner(own, (*candidates.get(entry.name, ()), *shared), headers.study(entry))
    return owners


@dataclass(frozen=True)
class OptedOut(Generic[File]):
    """What some files hold of the patients who opted out."""

    files: frozenset[File] = frozenset()
    ids: frozenset[str] = frozenset()  # every id that sheet and headers give them
    aliases: frozenset[tuple[int, int]] = frozenset()  # the key of each such id, with that of the listed one
    patients: int = 0  # how many of the listed ids were found


def find_opted_out(opt_outs: OptOuts, owners: Mapping[File, Owner], nameless: Iterable[File] = ()) -> OptedOut[File]:
    """Their files, also those tied to them only by a pseudonym or a study. The `nameless` are known to be theirs."""
    direct = {file: own for file, own in owners.items() if any(map(opt_outs.__contains__, (*own.ids, *own.perhaps)))}
    ids = {each for own in direct.values() if any(map(opt_outs.__contains__, own.ids)) for each in own.ids}
    studies = {own.study for own in direct.values()} - {""}
    files = {file for file, own in owners.items() if own.study in studies or not ids.isdisjoint(own.ids)}
    pairs = {
        (each, listed) for own in direct.values() for listed in filter(opt_outs.names, own.ids) for each in own.ids
    }
    return OptedOut(
        frozenset({*direct, *files, *nameless}),
        frozenset(ids),
        frozenset((listed_key(each), listed_key(listed)) for each, listed in pairs if each != listed),
        len({loose_id(listed) for _, listed in pairs}),
    )
