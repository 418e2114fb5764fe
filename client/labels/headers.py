"""Which column of a table holds what."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from cxrfed.client.config.site_file import Column
from cxrfed.client.images import archives
from cxrfed.client.labels.tables import HEADER_WITHIN, MAX_COLUMNS, Table, first_rows, is_workbook, read_tables
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.labels.words import quoted, word_filter
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import squash

NAME_OR_ID = "patient"  # a column so named may hold either
# In the order of preference.
COLUMN_NAMES: dict[Column, tuple[str, ...]] = {
    "file": ("file", "filename", "path", "filepath", "image", "imagepath", "imagename", "imagefile", "imageindex"),
    "uid": ("sopinstanceuid", "uid", "seriesinstanceuid", "studyinstanceuid"),
    "accession": ("accession", "accessionnumber", "accessionno"),
    "label": ("label", "labels", "class", "diagnosis", "finding", "findinglabels", "findings", "result"),
    "reader": ("reader", "readerid", "radid", "radiologist", "radiologistid", "annotator", "annotatorid", "rater"),
    "patient_id": (
        *("patientid", "mrn", "patientmrn", "medicalrecordnumber", "patientnumber", "patientno"),
        *("subject.reference", "patient.reference", NAME_OR_ID),
    ),
    "date": (
        *("collectiondate", "collected", "specimendate", "sampledate", "testdate", "date"),
        *("collectiondatetime", "collectiontime", "collectedat", "effectivedatetime"),
    ),
    "split": ("split", "set", "subset"),
    "view": ("view", "viewposition", "projection"),
    "modality": ("modality",),
    "sex": ("sex", "gender", "patientsex", "patientgender"),
    "age": ("age", "patientage"),
    "group": (),  # only by name: the column by which a simulation makes sites
}
FILM_COLUMNS: tuple[Column, ...] = ("file", "uid", "accession")
_KEY_COLUMNS: tuple[Column, ...] = (*FILM_COLUMNS, "patient_id")
_USUAL_NAMES = {name for names in COLUMN_NAMES.values() for name in names}
# Too vague for a label sheet, but a table of splits has nothing else that they could mean.
_VAGUE_NAMES = {"file": ("dicomid", "imageid"), "accession": ("studyid",), "patient_id": ("subjectid", "subject")}
IN_UTC = re.compile(r"[\s_(\[]+(utc|gmt)[)\]]?$", re.IGNORECASE)
_MAY_BE_ID = re.compile(r"id|(pat|hosp|nhs|record|chart|person|subject|mr).*(id|no|nr|num|number)")
DATE_CELL = ""  # the key of a film's date in `Row.cells`
_STUDY_DATES = ("studydate", "examdate", "examinationdate", "acquisitiondate", "imagedate")
_EXCEL_COLUMNS = 16_384
_MOST_ROWS = 3
_SHOWN = 20


@dataclass(frozen=True)
class SheetHeader:
    number: int  # of its last row
    cells: list[str]
    columns: dict[Column, int]
    lacks: str  # why it will not do
    findings: dict[str, int] = field(default_factory=dict)  # a column for each
    filters: list[tuple[int, list[Callable[[str], bool]]]] = field(default_factory=list)
    for_datasets: dict[str, int] = field(default_factory=dict)  # see `Row.cells`

    @property
    def used(self) -> list[int]:
        return [
            *self.columns.values(),
            *self.findings.values(),
            *(index for index, _ in self.filters),
            *self.for_datasets.values(),
        ]

    def summary(self) -> dict[str, object]:
        return {
            "header_row": self.number,
            "columns": {column: self.cells[index] for column, index in self.columns.items()},
            "findings": list(self.findings),
            "unused": [cell for index, cell in enumerate(self.cells) if cell and index not in self.used],
        }


def column_key(name: str) -> str:
    return squash(IN_UTC.sub("", name[:200]).strip("\ufeff#:*. "))


def named(cells: Sequence[str]) -> str:
    names = [quoted(cell) for cell in cells if cell]
    return ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")


def is_name(text: str) -> bool:
    """As in `Doe, Jane` or `DOE^JANE`."""
    return not any(map(str.isdigit, text)) and re.search(r"\w[\s,^]+\w", text[:200]) is not None


def require_ids(path: Path, cells: list[str], column: int, values: Sequence[str]) -> None:
    """Refuses a column `Patient` that holds names, if another may hold the ids."""
    others = [cell for cell in cells if _MAY_BE_ID.fullmatch(column_key(cell))]
    if column_key(cells[column]) == NAME_OR_ID and others and sum(map(is_name, values)) > len(set(values) - {""}) / 2:
        raise InputError(
            f"{path}: has names in the column {cells[column]!r}, and perhaps the ids in {others[0]!r}. Say which is "
            f"the patient's id in site.yaml, as in `columns: {{patient_id: {others[0]}}}`."
        )


def _stacked(upper: list[str], lower: list[str], keys: Container[str], is_known: Callable[[str], bool]) -> list[str]:
    """Two rows as one header. A heading stands over the columns up to the next."""
    names, heading = [], ""
    for above, below in zip_longest(upper, lower, fillvalue=""):
        heading = above or heading
        if not below or below == above or below.startswith(("(", "[")):
            names.append(above)
            continue
        # Under the heading of a film or patient, an unknown word is data and not more of the header.
        alone = above if column_key(above) not in keys else ""
        names.append(next(filter(is_known, (f"{heading} {below}".strip(), below, alone)), below))
    return names


def possible_headers(
    table: Table, keys: Container[str], is_known: Callable[[str], bool]
) -> Iterator[list[tuple[int, list[str]]]]:
    """For each of the first rows: itself, and it together with the one or two below.

    `keys` are the names of the columns that say which film or patient a row is of.
    """
    rows = []
    for number, cells in first_rows(table, _EXCEL_COLUMNS):
        # Far to the right, only a column that is known by its name counts.
        far = {
            cell for cell in set(cells[MAX_COLUMNS:_EXCEL_COLUMNS]) if re.search(r"[^\W\d]", cell) and is_known(cell)
        }
        cells = cells if far else cells[:MAX_COLUMNS]
        if any(cells):
            rows.append((number, cells[: max(i for i, cell in enumerate(cells) if cell) + 1]))
    for start, first in enumerate(rows):
        stacks = [first]
        for number, cells in rows[start + 1 : start + _MOST_ROWS]:
            stacks.append((number, _stacked(stacks[-1][1], cells, keys, is_known)))
        yield stacks


def _nearest_header(table: Table, vocabulary: Vocabulary, *, of_splits: bool) -> SheetHeader:
    """The first that will do, or else the row that comes nearest."""
    site_file = vocabulary.site_file
    own = [each for names in site_file.columns.values() for each in ([names] if isinstance(names, str) else names)]
    known = _USUAL_NAMES | set(map(column_key, [*own, *site_file.only]))
    keys = {column_key(str(name)) for column, name in site_file.columns.items() if column in _KEY_COLUMNS}
    keys |= {name for column in _KEY_COLUMNS for name in (*COLUMN_NAMES[column], *_VAGUE_NAMES.get(column, ()))}
    single = [SheetHeader(0, [], {}, "is empty. Export it again.")]
    for stacks in possible_headers(
        table, keys, lambda name: column_key(name) in known or vocabulary.heads_column(name)
    ):
        headers = [(_as_split_header if of_splits else _as_header)(*stack, vocabulary) for stack in stacks]
        if complete := [header for header in headers if not header.lacks]:
            # A row with a value under the film's or patient's column is data, whatever else it holds.
            naming = complete[0].columns.keys() & _KEY_COLUMNS
            return max((each for each in complete if naming <= each.columns.keys()), key=lambda each: len(each.used))
        single.append(headers[0])
    return max(single, key=lambda header: (len(header.columns), len(header.cells)))


@archives.kept_open()
def find_header(path: Path, vocabulary: Vocabulary, *, of_splits: bool = False) -> tuple[Table, SheetHeader]:
    """Of a label sheet, or of a table of splits. Raises InputError if it has none."""
    tables = read_tables(path, vocabulary.site_file.encoding)
    found = [(table, _nearest_header(table, vocabulary, of_splits=of_splits)) for table in tables]
    if is_workbook(path) and sum(not header.lacks for _, header in found) > 1:
        raise InputError(f"{path}: holds more than one table of labels. Keep one in the file.")
    table, header = max(found, key=lambda pair: (not pair[1].lacks, len(pair[1].columns), len(pair[1].cells)))
    if header.lacks:
        seen = f" Row {header.number} comes nearest, with {named(header.cells)}." if header.cells else ""
        raise InputError(f"{path}: {header.lacks}{seen}")
    names = [column_key(cell) for cell in header.cells]
    if twice := [header.cells[index] for index in header.used if names.count(names[index]) > 1]:
        raise InputError(f"{path}: has two columns named {twice[0]!r}. Rename or remove one.")
    return table, header


def _places(cells: list[str]) -> dict[str, int]:
    return {column_key(cell): index for index, cell in reversed(list(enumerate(cells))) if cell}


def _as_split_header(number: int, cells: list[str], vocabulary: Vocabulary) -> SheetHeader:
    places, columns = _places(cells), {}
    wanted: tuple[Column, ...] = (*_KEY_COLUMNS, "split")
    for column in wanted:
        own = column_key(str(vocabulary.site_file.columns.get(column, "")))
        if present := [name for name in (own, *COLUMN_NAMES[column], *_VAGUE_NAMES.get(column, ())) if name in places]:
            columns[column] = places[present[0]]
    lacks = "has no header row with a split column beside one for the film or patient. Name them split and file."
    return SheetHeader(number, cells, columns, "" if "split" in columns and len(columns) > 1 else lacks)


def _as_header(number: int, cells: list[str], vocabulary: Vocabulary) -> SheetHeader:
    site_file, task, places = vocabulary.site_file, vocabulary.task, _places(cells)
    chosen = {column: name for column, name in site_file.columns.items() if isinstance(name, str)}
    listed = [name for names in site_file.columns.values() if not isinstance(names, str) for name in names]
    taken = {column_key(name) for column, name in chosen.items() if column != "group"} | set(map(column_key, listed))
    columns: dict[Column, int] = {}
    for column, usual in COLUMN_NAMES.items():
        wanted = [column_key(chosen[column])] if column in chosen else [name for name in usual if name not in taken]
        if present := [places[name] for name in wanted if name in places]:
            columns[column] = present[0]
    findings = {name: places[column_key(name)] for name in listed if column_key(name) in places}
    if not site_file.label and "label" not in site_file.columns:
        heads = {cell.strip("\ufeff#:*.? "): index for index, cell in enumerate(cells) if index not in columns.values()}
        if "label" not in columns or any(map(vocabulary.names_finding, heads)):
            findings = {name: index for name, index in heads.items() if vocabulary.heads_column(name)}
    if listed or site_file.label or (findings and len(task.findings) == len(task.topics)):
        columns.pop("label", None)
    if not site_file.several_rows_per_film:
        columns.pop("reader", None)
    # A laboratory has accession numbers of its own, so naming the date outweighs a film column found by its name.
    by_date = "date" in chosen and not chosen.keys() & set(FILM_COLUMNS)
    for column in FILM_COLUMNS if by_date else ():
        columns.pop(column, None)
    names_films = any(column in columns for column in FILM_COLUMNS)
    asked = [name for dataset in site_file.datasets.values() for name in dataset.only]
    for_datasets = {column_key(name): places[column_key(name)] for name in asked if column_key(name) in places}
    if any(dataset.date for dataset in site_file.datasets.values()):
        dated = [places[name] for name in _STUDY_DATES if name in places and "date" not in chosen]
        dated += [columns["date"]] if names_films and "date" in columns else []
        for_datasets |= {DATE_CELL: dated[0]} if dated else {}
    if names_films:
        columns.pop("date", None)
    elif "patient_id" not in columns and "subject" in places:  # FHIR's word
        columns["patient_id"] = places["subject"]

    lacks = ""
    if missing := [
        name for name in (*chosen.values(), *listed, *site_file.only, *asked) if column_key(name) not in places
    ]:
        lacks = f"has no column {missing[0]!r}. Correct that name in site.yaml, or set `encoding:` there."
    elif named_ids := [name for name in asked if places[column_key(name)] in map(columns.get, _KEY_COLUMNS)]:
        lacks = (
            f"has ids in {named_ids[0]!r}, which a data set may not filter by, since the coordinator is told its "
            "filter. Add a column that marks its films, and name that in site.yaml."
        )
    elif not names_films and not columns.keys() >= {"patient_id", "date"}:
        lacks = (
            "has no header row with a film column (file, accession or uid), or with a patient and a date, in its "
            f"first {HEADER_WITHIN} rows. Name that column in site.yaml, as in `columns: {{file: NAME}}`."
        )
    elif "label" not in columns and not findings and not site_file.label:
        lacks = (
            "has no header row with a label column. Name that column in site.yaml, as in `columns: {label: NAME}`. "
            f"If all its films have one label, write that there, as in `label: {task.classes[task.focus[0]]}`. If it "
            "holds reports, run `flwr-client read-reports`."
        )
    filters = [
        (places[column_key(name)], [word_filter(value) for value in values])
        for name, values in site_file.only.items()
        if column_key(name) in places
    ]
    return SheetHeader(number, cells, columns, lacks, findings, filters, for_datasets)
