"""Which films a row means."""

import dataclasses
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.archives import unpacked_name
from cxrfed.client.images.film import FILM_SUFFIXES, NO_HEADER, STRAY, Entry
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.sheets import Row

EXCLUDED = "left out by `exclude:`"
_NO_FILMS = (STRAY, EXCLUDED, "looks like a mask")
_MOST_FOLDERS = 256  # of a row's path, which is far more than a film's can have
_MOST_FILMS_OF_A_ROW = 100  # more share an anonymiser's constant


def unread_entry(name: str, skipped: str = "") -> Entry:
    """Stands for a file that is known only by its name."""
    return Entry(-1, name, skipped, "", NO_HEADER, (0, 0), b"", b"")


def tidy_path(text: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", text).replace("\\", "/"))


def _without_suffix(path: str) -> str:
    path = unpacked_name(path)
    stem, suffix = posixpath.splitext(path)
    return stem if suffix in FILM_SUFFIXES else path


def _folded(path: str) -> str:
    return tidy_path(path).casefold()


@dataclasses.dataclass(slots=True, eq=False)
class Match:
    """Rows that mean the same files share one, so that it can be dealt with once."""

    entries: Sequence[Entry] = ()
    is_study: bool = False  # the entries belong together; otherwise more than one is ambiguous

    @property
    def is_ambiguous(self) -> bool:
        return len(self.entries) > 1 and not self.is_study


class Matcher:
    """A path matches only if it and the file's own path are equal, or one is the end of the other."""

    def __init__(self, entries: Sequence[Entry], site_file: SiteFile) -> None:
        self._entries, self._site_file = entries, site_file
        self._matches: dict[tuple[int, Callable], Match] = {}
        self._by_name = {entry.name: entry for entry in entries}
        self._indexes: dict[Callable, dict[str, list[Entry]]] = {}

    def find(self, row: Row) -> Match:
        if "study" in self._site_file.patterns and (found := self._look(self._study_in_path, normal_id(row.film))):
            return self._shared(found, _as_study)
        # A row that names a file means that file, not another one of the same study.
        if not row.file:
            return self._by_number(row.uid or row.accession)
        if row.file in self._by_name:
            return Match((self._by_name[row.file],))
        if found := self._by_path(row.file):
            return self._shared(found, _as_namesakes)
        return self._by_number(row.file)

    def _study_in_path(self, entry: Entry) -> list[str]:
        return [normal_id(self._site_file.extract("study", entry.name))]

    def _shared(self, found: list[Entry], as_match: Callable[[list[Entry]], Match]) -> Match:
        """`found` is a list of an index, which lives as long as the matcher."""
        if not found:
            return Match()
        if (id(found), as_match) not in self._matches:
            self._matches[id(found), as_match] = as_match(found)
        return self._matches[id(found), as_match]

    def find_all(self, rows: Sequence[Row]) -> tuple[list[Match], str]:
        """Each row's match. If no row finds a film, one other way is tried for all, and the text says which."""
        plain = [row for row in rows if not row.is_correction]
        matches, how = [self.find(row) for row in plain], ""
        if plain and not any(match.entries for match in matches):
            matches, how = self._moved(plain) or self._by_part_of_path(plain) or (matches, "")
        in_order = iter(matches)
        return [self._corrected(row) if row.is_correction else next(in_order) for row in rows], how

    def _corrected(self, row: Row) -> Match:
        """Files get other names, and names other files, while a correction stands. So its UID has the last word."""
        match = self.find(row)
        if not match.entries and row.file.startswith("'"):  # as `review` keeps a name from being a formula
            match = self.find(dataclasses.replace(row, file=row.file[1:]))
        if not (row.file and row.uid):
            return match
        own = [each for each in match.entries if row.uid.casefold() in _numbers(each) or not each.header.instance_uid]
        return Match(own, match.is_study) if own else self._by_number(row.uid)

    def _by_part_of_path(self, rows: Sequence[Row]) -> tuple[list[Match], str] | None:
        """The part that finds most rows' films, unless another finds as many but other films."""
        tried = []
        for how, (keys, as_match) in _PARTS.items() if "study" not in self._site_file.patterns else ():
            matches = [self._shared(self._look(keys, normal_id(_folded(row.film))), as_match) for row in rows]
            tried.append((sum(bool(match.entries) for match in matches), matches, how))
        most = max((count for count, _, _ in tried), default=0)
        best = [(matches, how) for count, matches, how in tried if count == most > 0]
        if not best or any(
            one.entries != other.entries for each, _ in best[1:] for one, other in zip(each, best[0][0])
        ):
            return None
        return best[0][0], (
            f"No row names a file, so each row took the films {best[0][1]}. If that is wrong, say where a path holds "
            "the row's id with `patterns: {study: ...}` in site.yaml."
        )

    def _moved(self, rows: Sequence[Row]) -> tuple[list[Match], str] | None:
        paths = [tidy_path(row.file) for row in rows]
        # The folder that holds the whole export was renamed, as from D:\export to images.
        shared = posixpath.commonprefix([posixpath.dirname(path) + "/" for path in paths]).rpartition("/")[0]
        if len(rows) < 2 or not shared or self._look(_folders, posixpath.basename(shared).casefold()):
            return None
        moved = [self.find(dataclasses.replace(row, file=tidy_path(row.file)[len(shared) + 1 :])) for row in rows]
        how = f"The sheet's folder {shared} is not here, so its films were found by the rest of their paths."
        return (moved, how) if all(len(match.entries) == 1 for match in moved) else None

    def namesake(self, row: Row) -> Entry | None:
        """A file of the row's name in some other folder."""
        name = posixpath.basename(_folded(row.file))
        return next(iter(self._look(_endings, name) or self._look(_endings, f"/{name}")), None)

    def has_accession(self, accession: str) -> bool:
        return bool(self._look(_accession, normal_id(accession)))

    def _look(self, keys: Callable[[Entry], Iterable[str]], key: str) -> list[Entry]:
        if keys not in self._indexes:
            self._indexes[keys] = defaultdict(list)
            for entry in self._entries:
                for each in set(keys(entry)) - {""}:
                    self._indexes[keys][each].append(entry)
        return self._indexes[keys].get(key, [])

    def _by_path(self, file: str) -> list[Entry]:
        if found := self._look(_path, tidy_path(file)):
            return found
        folded = _folded(file)
        for keys, path in ((_endings, folded), (_bare_endings, _without_suffix(folded))):
            # The row may start lower down than the site (the name alone), or higher up (D:\export\...).
            if found := self._look(keys, f"/{path}") or self._look(keys, path):
                return found
            parts = path.split("/")[-_MOST_FOLDERS:]
            for start in range(1, len(parts)):
                found = self._look(keys, "/" + "/".join(parts[start:]))
                # If the folder that would be dropped is in the export, the film is missing from it.
                if found and (parts[start - 1] in parts[start:] or not self._look(_folders, parts[start - 1])):
                    return found
        return []

    def _by_number(self, text: str) -> Match:
        if not (number := normal_id(text)):
            return Match()
        if found := self._look(_numbers, text.casefold()) or self._look(_accession, number):
            return self._shared(found, _as_study)
        # Spreadsheets drop the leading zeros of a file's name too.
        return Match(self._look(_numeric_name, number))


def _as_namesakes(found: list[Entry]) -> Match:
    return Match([entry for entry in found if (entry.skipped or entry.doubt) not in _NO_FILMS] or found[:1])


def _as_study(found: list[Entry]) -> Match:
    return Match(found, _one_study(found) and sum(not entry.skipped for entry in found) <= _MOST_FILMS_OF_A_ROW)


def _one_study(entries: list[Entry]) -> bool:
    """Anonymisers give many patients one number, and two systems may both have issued it."""
    headers = [entry.header for entry in entries]
    patients = {normal_id(header.patient) for header in headers} - {""}
    studies = {header.study_uid for header in headers} - {""}
    if len(patients) > 1 or len({header.birth_date for header in headers} - {""}) > 1:
        return False
    return len(studies) <= 1 or (len(patients) == 1 and len({header.study_date for header in headers}) == 1)


def _folders(entry: Entry) -> list[str]:
    return _folded(entry.name).split("/")[:-1]


def _path(entry: Entry) -> list[str]:
    return [tidy_path(entry.name)]


def _tails(path: str) -> list[str]:
    """The whole path, marked by a slash, and each of its endings."""
    parts = path.split("/")
    return [f"/{path}", *("/".join(parts[start:]) for start in range(1, len(parts)))]


def _endings(entry: Entry) -> list[str]:
    return _tails(_folded(entry.name))


def _bare_endings(entry: Entry) -> list[str]:
    return _tails(_without_suffix(_folded(entry.name)))


def _numbers(entry: Entry) -> list[str]:
    header = entry.header
    return [text.casefold() for text in (header.accession, header.instance_uid, header.series_uid, header.study_uid)]


def _accession(entry: Entry) -> list[str]:
    return [normal_id(entry.header.accession)] if entry.header.accession else []


def _up_to(level: int, entry: Entry) -> str:
    """The path up to the folder so many levels above the file; at level 0, up to the first _ or else - of its name."""
    path = _folded(entry.name)
    if level:
        return "/".join(path.split("/")[:-level])
    start = re.match(r"(.*/)?([^/_]+(?=_[^/]*$)|[^/-]+(?=-[^/]*$))", path)
    return start[0] if start else ""


def _part_keys(level: int, entry: Entry) -> list[str]:
    """The part as it is, with any folders above it, and without letters before a number, as in s59000001."""
    parts = _up_to(level, entry).split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return list(map(normal_id, (*tails, re.sub(r"^[a-z]+[ _-]?(?=\d+$)", "", parts[-1]))))


def _as_one_place(level: int, found: list[Entry]) -> Match:
    """Many patients have a folder named study1."""
    return _as_study(found) if len({_up_to(level, entry) for entry in found}) == 1 else Match(found)


_PARTS = {
    how: (partial(_part_keys, level), partial(_as_one_place, level))
    for level, how in enumerate(
        [
            "whose names start with its id",
            "in the folder of its id",
            "one folder below that of its id",
            "two folders below that of its id",
        ]
    )
}


def _numeric_name(entry: Entry) -> list[str]:
    stem = posixpath.basename(_without_suffix(entry.name.casefold()))
    return [normal_id(stem)] if stem.isdigit() else []
