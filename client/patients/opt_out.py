"""One folder's list of the patients who opted out."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile, find_site_file, named_path
from cxrfed.client.labels.headers import COLUMN_NAMES, NAME_OR_ID, column_key, is_name, possible_headers, require_ids
from cxrfed.client.labels.identifiers import bare_id, is_rounded, loose_id, normal_id, possible_ids
from cxrfed.client.labels.tables import MAX_COLUMNS, Table, is_workbook, read_tables
from cxrfed.common.errors import InputError

_LIKE_A_LIST = re.compile(r"^(?![.~]).*opt(ed)?.?out.*\.(csv|tsv|txt|xlsx)$", re.IGNORECASE)
_STOPS = "Nothing is done until the opt-out list can be read."
_AFTER_A_WORD = re.compile(r"[^\d\s]+\s+(\d\S*)")  # as in `MRN: 4101`
_EXAMPLES = 10


class OptOutError(InputError):
    """Stops the client."""


def _numbers(patient_id: str) -> tuple[str, str, str]:
    """An id's letters, all its digits, and its longest run of them."""
    if patient_id.isascii() and patient_id.isdigit():
        return "", patient_id.lstrip("0"), patient_id.lstrip("0")
    runs = re.findall(r"\d+", normal_id(patient_id))
    letters = re.sub(r"^mrn?|^id|\d", "", loose_id(patient_id))
    return letters, "".join(runs).lstrip("0"), max(runs, key=len, default="").lstrip("0")


class OptOutList:
    """Ids are compared without their punctuation, since missing a patient is worse than losing one.

    For the same reason an id that nearly matches, as H0004102 does 4102, is in the list until site.yaml denies it.
    """

    def __init__(self, ids: Sequence[str] = (), path: Path = Path(), site_files: Sequence[SiteFile] = ()) -> None:
        self.patients = set(map(normal_id, ids))
        ids = [*ids, *(each for text in ids for each in possible_ids(text) - {normal_id(text)})]
        self.ids = {normal_id(text) for text in ids}
        self._loose = {loose_id(text) for text in ids}
        self._path, self.by_number = path, any(each.opt_out_by_number for each in site_files)
        differs = [pair for each in site_files for pair in each.opt_out_differs.items()]
        self._differ = {(loose_id(listed), loose_id(other)) for listed, others in differs for other in others}
        self._by_number: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        for text in ids:
            letters, whole, part = _numbers(text)
            self._by_number["whole", whole].append((text, letters))
            self._by_number["part", part].append((text, letters))

    def __len__(self) -> int:
        return len(self.patients)

    def __contains__(self, patient_id: str) -> bool:
        return bool(self._loose and patient_id) and (self.has(patient_id) or bool(self.nearly(patient_id)))

    def has(self, patient_id: str) -> bool:
        return any(loose_id(each) in self._loose for each in possible_ids(bare_id(patient_id)))

    def nearly(self, patient_id: str) -> str:
        """A listed id that is this one with a prefix, suffix or check digit more or less."""
        letters, whole, part = _numbers(patient_id)
        keys = [("whole", whole), ("whole", part), ("part", whole)] if whole else []
        near = (
            text
            for key in keys
            for text, own in self._by_number.get(key, ())
            if (own in letters or letters in own) and (loose_id(text), loose_id(patient_id)) not in self._differ
        )
        return next(near, "")

    def require_settled(self, settled: Collection[str], others: Collection[str], doubtful: Collection[str]) -> None:
        """A site's ids: those of patients who are surely listed, the others, and those of them that may be."""
        if all(map(is_name, self.ids)) and others and not any(map(is_name, [*others, *settled])):
            raise OptOutError(f"{self._path}: lists names, but this site knows its patients by ids. List their ids.")
        near = [] if self.by_number else [(listed, each) for each in sorted(doubtful) if (listed := self.nearly(each))]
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


def read_opt_out(
    site: Path, site_file: SiteFile, *, also_settled_by: SiteFile | None = None, had_patients: bool = False
) -> OptOutList:
    """Raises InputError unless every entry of a named list is understood.

    A list that `had_patients` may not be an empty file, which is what a failed export leaves.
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
        ids = [text for table in tables for text in _ids(path, table, names, site_file)]
        listed = OptOutList(ids, path, [site_file, also_settled_by or site_file])
        if had_patients and not listed and not any(_header(table, names)[1] for table in tables):
            raise InputError(
                f"{path}: is empty, but held patients before. Restore it; if none is left, write MRN in it."
            )
        return listed
    except InputError as error:
        raise OptOutError(*(f"{line} {_STOPS}" for line in error.lines)) from error


def site_file_at(site: Path) -> Path:
    """Where its site.yaml is, or would be. A folder that may be entered but not listed has it under the usual name."""
    with suppress(InputError):
        return find_site_file(site) or site / "site.yaml"
    return site / "site.yaml"


def may_name_a_list(site_file: Path) -> bool:
    """Other programs have files named site.yaml too, and those must stop nothing."""
    return os.path.isfile(site_file) and bool(re.search(rb"opt.?out", site_file.read_bytes().replace(b"\0", b""), re.I))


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
