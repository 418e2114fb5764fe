"""Which films a row means."""

import dataclasses
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from cxrfed.client.images.cache import Entry
from cxrfed.client.images.decode import FILM_SUFFIXES, STRAY
from cxrfed.client.images.film import Header
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.sheets import Row

EXCLUDED = "left out by `exclude:`"
_NO_FILMS = (STRAY, EXCLUDED, "looks like a mask")


def unread_entry(name: str, skipped: str = "") -> Entry:
    """Stands for a file that is known only by its name."""
    return Entry(-1, name, skipped, "", Header(), (0, 0), b"", b"")


def tidy_path(text: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", text).replace("\\", "/"))


def _without_suffix(path: str) -> str:
    stem, suffix = posixpath.splitext(path)
    return stem if suffix in FILM_SUFFIXES else path


def _folded(path: str) -> str:
    return tidy_path(path).casefold()


@dataclasses.dataclass(frozen=True, slots=True)
class Match:
    entries: Sequence[Entry] = ()
    is_study: bool = False  # the entries belong together; otherwise more than one is ambiguous

    @property
    def is_ambiguous(self) -> bool:
        return len(self.entries) > 1 and not self.is_study


class Matcher:
    """A path matches only if it and the file's own path are equal, or one is the end of the other."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._by_name = {entry.name: entry for entry in entries}
        self._indexes: dict[Callable, dict[str, list[Entry]]] = {}

    def find(self, row: Row) -> Match:
        # A row that names a file means that file, not another one of the same study.
        if not row.file:
            return self._by_number(row.uid or row.accession)
        if row.file in self._by_name:
            return Match((self._by_name[row.file],))
        if found := self._by_path(row.file):
            return Match([entry for entry in found if (entry.skipped or entry.doubt) not in _NO_FILMS] or found[:1])
        return self._by_number(row.file)

    def find_all(self, rows: Sequence[Row]) -> tuple[list[Match], str]:
        """Each row's match, and the folder that was dropped from all of them to find any."""
        matches = [self.find(row) for row in rows]
        if len(rows) < 2 or any(match.entries for match in matches):
            return matches, ""
        paths = [tidy_path(row.file) for row in rows]
        # The folder that holds the whole export was renamed, as from D:\export to images.
        shared = posixpath.commonprefix([posixpath.dirname(path) + "/" for path in paths]).rpartition("/")[0]
        if not shared or self._look(_folders, posixpath.basename(shared).casefold()):
            return matches, ""
        moved = [self.find(dataclasses.replace(row, file=tidy_path(row.file)[len(shared) + 1 :])) for row in rows]
        return (moved, shared) if all(len(match.entries) == 1 for match in moved) else (matches, "")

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
            parts = path.split("/")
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
            return Match(found, _one_study(found))
        # Spreadsheets drop the leading zeros of a file's name too.
        return Match(self._look(_numeric_name, number))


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


def _numeric_name(entry: Entry) -> list[str]:
    stem = posixpath.basename(_without_suffix(entry.name.casefold()))
    return [normal_id(stem)] if stem.isdigit() else []
