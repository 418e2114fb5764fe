"""The list of patients who opted out, and the files that are theirs."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile, named_path, read_site_file
from cxrfed.client.images.cache import Entry
from cxrfed.client.images.film import Header
from cxrfed.client.labels.headers import COLUMN_NAMES, NAME_OR_ID, column_key, is_name, possible_headers, require_ids
from cxrfed.client.labels.identifiers import bare_id, is_rounded, loose_id, normal_id, possible_ids
from cxrfed.client.labels.matching import Matcher, unread_entry
from cxrfed.client.labels.sheets import Row
from cxrfed.client.labels.tables import MAX_COLUMNS, Table, is_workbook, read_tables
from cxrfed.client.patients.history import name_key
from cxrfed.client.patients.identity import Headers
from cxrfed.client.state import State
from cxrfed.common.errors import InputError

_LIKE_A_LIST = re.compile(r"^(?![.~]).*opt(ed)?.?out.*\.(csv|tsv|txt|xlsx)$", re.IGNORECASE)
_STOPS = "Nothing is done until the opt-out list can be read."
_AFTER_A_WORD = re.compile(r"[^\d\s]+\s+(\d\S*)")  # as in `MRN: 4101`
_EXAMPLES = 10


class OptOutError(InputError):
    """Stops the client."""


def _numbers(patient_id: str) -> tuple[str, str, str]:
    """An id's letters, all its digits, and its longest run of them."""
    runs = re.findall(r"\d+", normal_id(patient_id))
    letters = re.sub(r"^mrn?|^id|\d", "", loose_id(patient_id))
    return letters, "".join(runs).lstrip("0"), max(runs, key=len, default="").lstrip("0")


class OptOutList:
    """Ids are compared without their punctuation, since missing a patient is worse than losing one.

    For the same reason an id that nearly matches, as H0004102 does 4102, is in the list until site.yaml denies it.
    """

    def __init__(self, ids: Sequence[str] = (), site_file: SiteFile | None = None, path: Path = Path()) -> None:
        self._count = len(set(map(normal_id, ids)))
        ids = [*ids, *(each for text in ids for each in possible_ids(text) - {normal_id(text)})]
        self.ids = {normal_id(text) for text in ids}
        self._loose = {loose_id(text) for text in ids}
        self._path, self._site_file = path, site_file or SiteFile()
        differs = self._site_file.opt_out_differs.items()
        self._differ = {(loose_id(listed), loose_id(other)) for listed, others in differs for other in others}
        self._by_number: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        for text in ids:
            letters, whole, part = _numbers(text)
            self._by_number["whole", whole].append((text, letters))
            self._by_number["part", part].append((text, letters))
        self._near: dict[str, str] = {}

    def __len__(self) -> int:
        return self._count

    def __contains__(self, patient_id: str) -> bool:
        return bool(self._loose and patient_id) and (self._has(patient_id) or bool(self._nearly(patient_id)))

    def _has(self, patient_id: str) -> bool:
        return any(loose_id(each) in self._loose for each in possible_ids(bare_id(patient_id)))

    def _nearly(self, patient_id: str) -> str:
        """A listed id that is this one with a prefix, suffix or check digit more or less."""
        if patient_id not in self._near:
            letters, whole, part = _numbers(patient_id)
            keys = [("whole", whole), ("whole", part), ("part", whole)] if whole else []
            near = (
                text
                for key in keys
                for text, own in self._by_number.get(key, ())
                if (own in letters or letters in own) and (loose_id(text), loose_id(patient_id)) not in self._differ
            )
            self._near[patient_id] = next(near, "")
        return self._near[patient_id]

    def require_settled(self, ids: Collection[set[str]]) -> None:
        """`ids`: those that the site has for each file or row."""
        if not self._loose:
            return
        settled = {each for own in ids if any(map(self._has, own)) for each in own}
        others = sorted({each for own in ids for each in own} - settled - {""})
        if all(map(is_name, self.ids)) and others and not any(map(is_name, [*others, *settled])):
            raise OptOutError(f"{self._path}: lists names, but this site knows its patients by ids. List their ids.")
        near = (
            [] if self._site_file.opt_out_by_number else [(self._nearly(each), each) for each in others if each in self]
        )
        if near:
            listed, own = near[0]
            raise OptOutError(
                *(
                    f"{self._path}: lists {listed}, which nearly matches the patient {own}."
                    for listed, own in near[:_EXAMPLES]
                ),
                f"{self._path}: nothing is done until each near match is settled ({len(near):,} in all). If it is "
                f"the same patient, list {own} too, or put `opt_out_by_number: true` in site.yaml for all. If it is "
                f"another, put `opt_out_differs: {{'{listed}': '{own}'}}` there.",
            )


def read_opt_out(site: Path, site_file: SiteFile, state: State | None = None) -> OptOutList:
    """Raises InputError unless every entry of a named list is understood.

    With `state`, a list that once held patients may not be an empty file, which is what a failed export leaves.
    """
    if not site_file.opt_out:
        if unnamed := min((name for name in os.listdir(site) if _LIKE_A_LIST.search(name)), default=None):
            raise OptOutError(
                f"{site / unnamed}: looks like an opt-out list, but is not in use. Put `opt_out: {unnamed}` in "
                f"site.yaml, or rename the file. {_STOPS}"
            )
        return OptOutList()
    path = named_path(site, site_file.opt_out)
    own_name = site_file.columns.get("patient_id")
    names = {*COLUMN_NAMES["patient_id"], *([column_key(own_name)] if isinstance(own_name, str) else [])}
    try:
        # Only a file of its own can be watched for changes.
        if not os.path.lexists(path) and any(map(os.path.isfile, path.parents)):
            raise InputError(f"{path}: is inside an archive. Name the archive itself, with nothing else in it.")
        tables = read_tables(path, site_file.encoding)
        if not is_workbook(path):
            tables = [_best_delimiter(tables, names)]
        listed = OptOutList([text for table in tables for text in _ids(path, table, names, site_file)], site_file, path)
        if state and listed:
            state.opt_out_mark(site).touch(0o600)
        elif state and state.opt_out_mark(site).exists() and not any(_header(table, names)[1] for table in tables):
            raise InputError(
                f"{path}: is empty, but held patients before. Restore it; if none is left, write MRN in it."
            )
        return listed
    except InputError as error:
        raise OptOutError(*(f"{line} {_STOPS}" for line in error.lines)) from error


def settings_stamp(site: Path) -> bytes:
    """A value that changes whenever site.yaml or its opt-out list does. Raises InputError if either is unreadable."""
    site_file = read_site_file(site)
    stamp = hashlib.sha256(repr(site_file).encode())
    if site_file.opt_out:
        path = named_path(site, site_file.opt_out)
        try:
            with path.open("rb") as file:
                stamp.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise OptOutError(
                f"{path}: the opt-out list cannot be read ({error.strerror}). Restore it, or correct `opt_out:` in "
                "site.yaml."
            ) from error
    return stamp.digest()


def _header(table: Table, names: set[str]) -> tuple[int, list[int], list[str]]:
    """The header's row number, its columns of ids, and its cells; or nothing but the widest of the first rows."""

    def columns(cells: list[str], among: Iterable[str]) -> list[int]:
        return [index for index, cell in enumerate(cells) if cell and column_key(cell) in among]

    widest: list[str] = []
    for stacks in possible_headers(table, names, lambda name: column_key(name) in names):
        for among in (names - {NAME_OR_ID}, names):
            for number, cells in stacks:
                if columns(cells, among):
                    return number, columns(cells, names), cells
        widest = max(widest, [cell for cell in stacks[0][1] if cell], key=len)
    return 0, [], widest


def _best_delimiter(tables: list[Table], names: set[str]) -> Table:
    def merit(table: Table) -> tuple[bool, int]:
        _, columns, cells = _header(table, names)
        return bool(columns), sum(map(bool, cells))

    return max(tables, key=merit)


def _ids(path: Path, table: Table, names: set[str], site_file: SiteFile) -> list[str]:
    header_number, columns, header = _header(table, names)
    ids: list[str] = []
    for number, cells in table(MAX_COLUMNS if not columns else max(columns) + 1):
        filled = [cell for cell in cells if cell]
        # Above the header there may be a title, or ids that were added in the wrong place.
        if number == header_number or not filled or (number < header_number and not _is_one_word(filled)):
            continue
        if sum(map(bool, header)) > 1 and columns and number > header_number:
            filled = [cells[index] for index in columns if index < len(cells) and cells[index]]
            if len(columns) > 1:
                filled = [cell for cell in filled if not is_name(cell)]
        elif len(filled) > 1 or (_holds_several(filled[0]) and not site_file.extract("patient_cell", filled[0])):
            raise InputError(
                f"{path}: row {number} has several cells, and no header says which is the patient's id. Keep one id a "
                "line, or name that column patient_id or MRN."
            )
        if filled and all(column_key(cell) in names for cell in filled):
            continue  # the header again, on a new page
        if not any(map(normal_id, filled)) or any(map(is_rounded, filled)):
            held = repr(filled[0]) if filled else "nothing"
            raise InputError(
                f"{path}: row {number} has {held} in place of a patient id. Give the id as text, with all its digits, "
                "or remove the row."
            )
        ids += filter(normal_id, (site_file.extract("patient_cell", cell) or bare_id(cell) for cell in filled))
        if number > 1:
            ids += [match[1] for cell in filled if (match := _AFTER_A_WORD.fullmatch(cell))]
    if len(columns) == 1 and "patient_id" not in site_file.columns:
        require_ids(path, header, columns[0], ids)
    return ids


def _is_one_word(cells: list[str]) -> bool:
    return len(cells) == 1 and len(cells[0].split()) == 1 and any(map(str.isdigit, cells[0]))


def _holds_several(cell: str) -> bool:
    """As in `4101 Jane Doe` or `4101;4102`. A title or heading does not start with a number."""
    patient = normal_id(cell)
    words = patient.replace(";", " ").replace("|", " ").split()
    return len(words) > 1 and any(map(str.isdigit, words[0])) and (";" in cell or not words[1].isdigit())


@dataclass(frozen=True)
class OptedOut:
    """What an export holds of the listed patients."""

    names: frozenset[str] = frozenset()  # of files
    ids: frozenset[str] = frozenset()  # every id that sheet and headers give them
    patients: int = 0  # how many of the listed ids were found
    ids_by_file: Sequence[set[str]] = ()  # of all the export's files, for `require_settled`


def first_guess(
    listed: OptOutList, names: list[str], rows: Sequence[Row], site_file: SiteFile
) -> Callable[[str, Header], bool]:
    """Tells, before a file is decoded, whether its header, its path or a row gives it to a listed patient."""
    rows = [row for row in rows if row.film]
    theirs = [row for row in rows if row.patient_id in listed]
    matches = Matcher([unread_entry(name) for name in names], site_file).find_all(rows)[0] if theirs else []
    own = {match for row, match in zip(rows, matches) if row.patient_id in listed}
    files = {entry.name for match in own for entry in match.entries}
    numbers = {normal_id(row.film) for row in theirs} - {""}

    def is_theirs(name: str, header: Header) -> bool:
        own_numbers = (header.accession, header.study_uid, header.series_uid, header.instance_uid)
        return (
            name in files
            or header.patient in listed
            or site_file.extract("patient_id", name) in listed
            or (bool(numbers) and any(normal_id(number) in numbers for number in own_numbers if number))
        )

    return is_theirs


def find_opted_out(
    listed: OptOutList, entries: Sequence[Entry], rows: Sequence[Row], site_file: SiteFile, remembered: set[int]
) -> OptedOut:
    """The listed patients' files, also those tied to them only by a pseudonym or a study."""
    headers = Headers(entries)
    ids: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        ids[entry.name] = {headers.patient(entry), normal_id(site_file.extract("patient_id", entry.name))}
    by_film = [row for row in rows if row.film]
    matches, _ = Matcher(entries, site_file).find_all(by_film)
    # Where many listed patients' rows fit the same files, one of them is enough to withhold those.
    ambiguous = {match: row for row, match in zip(by_film, matches) if match.is_ambiguous and row.patient_id in listed}
    for row, match in zip(by_film, matches):
        if not match.is_ambiguous or ambiguous.get(match) is row:
            for entry in match.entries:
                ids[entry.name] |= possible_ids(row.patient_id)

    direct = [
        entry for entry in entries if entry.header.patient in listed or any(map(listed.__contains__, ids[entry.name]))
    ]
    aliases = {patient for entry in direct for patient in ids[entry.name]} - headers.shared_ids - {""}
    studies = {headers.study(entry) for entry in direct} - {""}
    names = {entry.name for entry in entries if ids[entry.name] & aliases or headers.study(entry) in studies}
    # A picture whose row has since been deleted is still that patient's.
    names |= {name for name, known in ids.items() if not any(known) and name_key(name) in remembered}
    found = {loose_id(patient) for patient in aliases if patient in listed}
    return OptedOut(
        frozenset(names | {entry.name for entry in direct}), frozenset(aliases), len(found), list(ids.values())
    )
