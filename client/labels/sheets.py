"""Label sheets to rows: tables by film or by patient and date, and the COVIDx lists."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.labels.dates import AmbiguousDates, read_dates
from cxrfed.client.labels.headers import FILM_COLUMNS, IN_UTC, SheetHeader, find_header, require_ids
from cxrfed.client.labels.identifiers import bare_id, without_decimals
from cxrfed.client.labels.tables import Table, read_text
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.labels.words import MARKS, Statement, word_key
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task

FILTERED = "left out by `only:`"
_NO_CELLS: Mapping[str, str] = {}
LIST_NAME = re.compile(r"(train|val|test)\w*\.txt", re.IGNORECASE)
_COVIDX_ROW = re.compile(r"(.+?)\s+(\S+\.(?:png|jpe?g|dcm))\s+(\S+)(?:\s+\S+)?", re.IGNORECASE)
_COVIDX_START = re.compile(rb"[ \t]\S{1,300}\.(png|jpe?g|dcm)[ \t]+\S", re.IGNORECASE)


@dataclass(slots=True)
class Row:
    where: str
    file: str = ""
    uid: str = ""
    accession: str = ""
    label: str = ""
    reader: str = ""
    patient_id: str = ""
    date: str = ""
    split: str = ""
    view: str = ""
    modality: str = ""
    sex: str = ""
    age: str = ""
    group: str = ""
    statements: tuple[Statement, ...] = ()  # in place of `label`, when they come from several columns or rows
    is_result: bool = False  # of a sheet by patient and date
    is_correction: bool = False
    day: datetime.date | None = None
    other_days: tuple[datetime.date, ...] = ()  # see `Day.others`
    cells: Mapping[str, str] = field(default_factory=lambda: _NO_CELLS)  # by `column_key`: what data sets filter by
    skip: str = ""
    flaw: str = ""
    # Published lists and trees have no validation split, so some of their training patients form one.
    may_validate: bool = False

    @property
    def film(self) -> str:
        return self.file or self.uid or self.accession

    @property
    def said(self) -> tuple[Statement, ...]:
        return self.statements or _saying(self.label)


@lru_cache(1024)
def _saying(label: str) -> tuple[Statement]:
    return (Statement((label,)),)


def is_covidx_list(path: Path) -> bool:
    """Lines of `patient file label`. A list of bare names under such a name is a split list."""
    if not LIST_NAME.fullmatch(path.name):
        return False
    try:
        with path.open("rb") as file:
            start = file.read(4096).replace(b"\0", b"")
    except OSError:
        return True  # reading it as a sheet names the cause
    return "covidx" in path.name.lower() or _COVIDX_START.search(start) is not None


def why_no_labels(path: Path, vocabulary: Vocabulary) -> str:
    """Why a table is no label sheet for this task, as a line of an error. Empty if it is one."""
    try:
        _, header = find_header(path, vocabulary)
    except InputError as error:
        return error.lines[0]
    is_of_classes = all(map(vocabulary.knows, header.findings)) or "label" in vocabulary.site_file.columns
    if not is_of_classes and not vocabulary.task.findings:
        return f"{path}: has a column for each of {', '.join(header.findings)}. Check with `--findings` or `--task`."
    return ""


def read_sheet(path: Path, site_file: SiteFile) -> list[Row]:
    return open_sheet(path, Vocabulary(site_file, default_task()))[0]


def open_sheet(path: Path, vocabulary: Vocabulary) -> tuple[list[Row], SheetHeader | None]:
    site_file = vocabulary.site_file
    if is_covidx_list(path):
        return list(_covidx_rows(path, read_text(path, site_file.encoding))), None
    table, header = find_header(path, vocabulary)
    rows = _read_rows(path, table, header, site_file)
    if "patient_id" in header.columns and "patient_id" not in site_file.columns:
        require_ids(path, header.cells, header.columns["patient_id"], [row.patient_id for row in rows])
    if "date" in header.columns:
        zone = ZoneInfo(site_file.time_zone) if site_file.time_zone else None
        in_utc = IN_UTC.search(header.cells[header.columns["date"]]) is not None
        try:
            days = read_dates((row.date for row in rows), site_file.date_order, zone, in_utc=in_utc)
        except AmbiguousDates as error:
            raise InputError(f"{path}: {error}") from None
        for row in rows:
            row.is_result = True
            row.day, row.other_days = days.get(row.date, (None, ()))
    return _merged(rows) if site_file.several_rows_per_film else rows, header


def read_split_table(path: Path, vocabulary: Vocabulary) -> list[Row]:
    return _read_rows(path, *find_header(path, vocabulary, of_splits=True), vocabulary.site_file)


def _read_rows(path: Path, table: Table, header: SheetHeader, site_file: SiteFile) -> list[Row]:
    rows = list(_rows(path, table, header, site_file))
    for column in header.columns.keys() & {*FILM_COLUMNS, "patient_id"}:
        whole = without_decimals([getattr(row, column) for row in rows])
        for row in rows if whole else ():
            setattr(row, column, whole.get(cell := getattr(row, column), cell))
    return rows


def _rows(path: Path, table: Table, header: SheetHeader, site_file: SiteFile) -> Iterator[Row]:
    used = header.used
    width, name, header_width = max(used) + 1, path.name, 0
    keys = itemgetter(*(header.columns[column] for column in (*FILM_COLUMNS, "patient_id") if column in header.columns))
    known: dict[Statement, tuple[Statement]] = {}  # rows that say the same share one copy
    for number, cells in table(width):
        if number <= header.number:
            header_width = len(cells)
            continue
        cells += [""] * (width - len(cells))
        # Sheets joined end to end repeat the header.
        if not any(map(cells.__getitem__, used)) or keys(cells) == keys(header.cells):
            continue
        values: dict[str, Any] = {column: cells[index] for column, index in header.columns.items()}
        row = Row(f"{name} row {number}", **values)
        row.label = site_file.label or row.label
        row.patient_id = site_file.extract("patient_cell", row.patient_id) or bare_id(row.patient_id)
        row.uid, row.accession = bare_id(row.uid), bare_id(row.accession)
        if header.for_datasets:
            row.cells = {key: cells[index] for key, index in header.for_datasets.items()}
        if header.findings:
            marks = tuple((finding, cells[index]) for finding, index in header.findings.items())
            statement = Statement((row.label,) if "label" in values else (), marks)
            row.statements = known.setdefault(statement, (statement,))
        if "film" in site_file.patterns and row.film:
            column = next(column for column in FILM_COLUMNS if getattr(row, column))
            setattr(row, column, site_file.extract("film", row.film) or row.film)
        if any(cells[max(header_width, len(header.cells)) :]):
            row.flaw = "has more cells than the header. Put quotation marks around a cell that holds the separator."
        elif header.filters and not all(
            any(fits(cells[index]) for fits in choices) for index, choices in header.filters
        ):
            row.skip = FILTERED
        yield row


def _merged(rows: list[Row]) -> list[Row]:
    """One row for each film, with a statement for each reader."""
    films: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        films[row.where if row.flaw or row.skip or not row.film else (row.film, row.patient_id, row.split)].append(row)
    for group in films.values():
        by_reader: dict[str, list[Statement]] = defaultdict(list)
        for row in group:
            # A row that denies findings is a whole reading, and not one finding of several.
            is_whole = any(MARKS.get(word_key(cell)) == "absent" for _, cell in row.said[0].marks)
            by_reader[row.reader or (row.where if is_whole else "")] += row.said
        group[0].statements = tuple(
            Statement(
                tuple(dict.fromkeys(cell for each in own for cell in each.cells)),
                tuple(dict.fromkeys(mark for each in own for mark in each.marks)),
            )
            for own in by_reader.values()
        )
    return [group[0] for group in films.values()]


def _covidx_rows(path: Path, text: str) -> Iterator[Row]:
    split = path.name.lower().removesuffix(".txt").partition("_")[0].rstrip("0123456789")
    for number, line in enumerate(text.splitlines(), 1):
        where = f"{path.name} row {number}"
        if len(line) < 1000 and (match := _COVIDX_ROW.fullmatch(line.strip())):
            patient, file, label = match.groups()
            label = {"positive": "covid-19", "negative": "non-covid"}.get(label, label)
            yield Row(where, file, label=label, patient_id=patient, split=split, may_validate=True)
        elif line.strip():
            yield Row(where, flaw="is not of the form `patient file label`. Correct the row.")
