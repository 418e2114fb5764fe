"""The list of patients who opted out, and the files that are theirs."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile, named_path, read_site_file
from cxrfed.client.images.cache import Entry
from cxrfed.client.images.film import Header
from cxrfed.client.labels.identifiers import is_rounded, loose_id, normal_id
from cxrfed.client.labels.matching import Matcher, unread_entry
from cxrfed.client.labels.sheets import COLUMN_NAMES, Row, column_key
from cxrfed.client.labels.tables import HEADER_WITHIN, MAX_COLUMNS, Table, is_workbook, read_tables
from cxrfed.client.patients.history import name_key
from cxrfed.client.patients.identity import Headers
from cxrfed.client.state import State
from cxrfed.common.errors import InputError

_STOPS = "Nothing is done until the opt-out list can be read."
_AFTER_A_WORD = re.compile(r"[^\d\s]+\s+(\d\S*)")  # as in `MRN: 4101`


class OptOutError(InputError):
    """Stops the client."""


class OptOutList:
    """Ids are compared without their punctuation, since missing a patient is worse than losing one."""

    def __init__(self, ids: Sequence[str] = ()) -> None:
        self.ids = {normal_id(text) for text in ids}
        self._loose = {loose_id(text) for text in ids}

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, patient_id: str) -> bool:
        return bool(self._loose and patient_id) and loose_id(patient_id) in self._loose


def read_opt_out(site: Path, site_file: SiteFile, state: State | None = None) -> OptOutList:
    """Raises InputError unless every entry of a named list is understood.

    With `state`, a list that once held patients may not be an empty file, which is what a failed export leaves.
    """
    if not site_file.opt_out:
        return OptOutList()
    path = named_path(site, site_file.opt_out)
    own_name = site_file.columns.get("patient_id")
    names = {*COLUMN_NAMES["patient_id"], *([column_key(own_name)] if isinstance(own_name, str) else [])}
    try:
        tables = read_tables(path, site_file.encoding)
        if not is_workbook(path):
            tables = [_best_delimiter(tables, names)]
        listed = OptOutList([text for table in tables for text in _ids(path, table, names)])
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


def _header(table: Table, names: set[str]) -> tuple[int, list[int], int]:
    """The header's row number, its columns of ids, and its width; or nothing but the width of the first rows."""
    widest = 0
    for number, cells in islice(table(MAX_COLUMNS), HEADER_WITHIN):
        width = sum(map(bool, cells))
        if columns := [index for index, cell in enumerate(cells) if cell and column_key(cell) in names]:
            return number, columns, width
        widest = max(widest, width)
    return 0, [], widest


def _best_delimiter(tables: list[Table], names: set[str]) -> Table:
    def merit(table: Table) -> tuple[bool, int]:
        _, columns, width = _header(table, names)
        return bool(columns), width

    return max(tables, key=merit)


def _ids(path: Path, table: Table, names: set[str]) -> list[str]:
    header_number, columns, width = _header(table, names)
    ids: list[str] = []
    for number, cells in table(MAX_COLUMNS if not columns else max(columns) + 1):
        filled = [cell for cell in cells if cell]
        # Above the header there may be a title, or ids that were added in the wrong place.
        if number == header_number or not filled or (number < header_number and not _is_one_word(filled)):
            continue
        if width > 1 and columns and number > header_number:
            filled = [cells[index] for index in columns if index < len(cells) and cells[index]]
        elif len(filled) > 1 or _holds_several(filled[0]):
            raise InputError(
                f"{path}: row {number} has several cells, and no header says which is the patient's id. Keep one id a "
                "line, or name that column patient_id or MRN."
            )
        if not any(map(normal_id, filled)) or any(map(is_rounded, filled)):
            held = repr(filled[0]) if filled else "nothing"
            raise InputError(
                f"{path}: row {number} has {held} in place of a patient id. Give the id as text, with all its digits, "
                "or remove the row."
            )
        ids += filter(normal_id, filled)
        if number > 1:
            ids += [match[1] for cell in filled if (match := _AFTER_A_WORD.fullmatch(cell))]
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


def first_guess(
    listed: OptOutList, names: list[str], rows: Sequence[Row], site_file: SiteFile
) -> Callable[[str, Header], bool]:
    """Tells, before a file is decoded, whether its header, its path or a row gives it to a listed patient."""
    theirs = [row for row in rows if row.film and row.patient_id in listed]
    matcher = Matcher([unread_entry(name) for name in names] if theirs else [])
    files = {entry.name for row in theirs for entry in matcher.find(row).entries}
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
    for row, match in zip(by_film, Matcher(entries).find_all(by_film)[0]):
        if not match.is_ambiguous or row.patient_id in listed:
            for entry in match.entries:
                ids[entry.name].add(normal_id(row.patient_id))

    direct = [
        entry for entry in entries if entry.header.patient in listed or any(map(listed.__contains__, ids[entry.name]))
    ]
    aliases = {patient for entry in direct for patient in ids[entry.name]} - headers.shared_ids - {""}
    studies = {headers.study(entry) for entry in direct} - {""}
    names = {entry.name for entry in entries if ids[entry.name] & aliases or headers.study(entry) in studies}
    # A picture whose row has since been deleted is still that patient's.
    names |= {name for name, known in ids.items() if not any(known) and name_key(name) in remembered}
    found = {loose_id(patient) for patient in aliases if patient in listed}
    return OptedOut(frozenset(names | {entry.name for entry in direct}), frozenset(aliases), len(found))
