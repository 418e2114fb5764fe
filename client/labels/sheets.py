"""Label sheets to rows: tables by film or by patient and date, and the COVIDx lists."""

import datetime
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from cxrfed.client.config.site_file import Column, SiteFile
from cxrfed.client.labels.dates import AmbiguousDates, read_dates
from cxrfed.client.labels.tables import HEADER_WITHIN, MAX_COLUMNS, Table, is_workbook, read_tables, read_text
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.labels.words import MARKS, Statement, word_filter, word_key
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task
from cxrfed.common.task.task import squash

# In the order of preference.
COLUMN_NAMES: dict[Column, tuple[str, ...]] = {
    "file": ("file", "filename", "path", "filepath", "image", "imagepath", "imagename", "imagefile", "imageindex"),
    "uid": ("sopinstanceuid", "uid", "seriesinstanceuid", "studyinstanceuid"),
    "accession": ("accession", "accessionnumber", "accessionno"),
    "label": ("label", "labels", "class", "diagnosis", "finding", "findinglabels", "findings", "result"),
    "reader": ("reader", "readerid", "radid", "radiologist", "radiologistid", "annotator", "annotatorid", "rater"),
    "patient_id": ("patientid", "patient", "mrn"),
    "date": ("collectiondate", "collected", "specimendate", "sampledate", "testdate", "date"),
    "split": ("split", "set", "subset"),
    "view": ("view", "viewposition", "projection"),
    "modality": ("modality",),
    "sex": ("sex", "gender", "patientsex", "patientgender"),
    "age": ("age", "patientage"),
    "group": (),  # only by name: the column by which a simulation makes sites
}
_FILM_COLUMNS: tuple[Column, ...] = ("file", "uid", "accession")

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
    day: datetime.date | None = None
    skip: str = ""
    flaw: str = ""
    # Published lists and trees have no validation split, so some of their training patients form one.
    may_validate: bool = False

    @property
    def film(self) -> str:
        return self.file or self.uid or self.accession

    @property
    def said(self) -> tuple[Statement, ...]:
        return self.statements or (Statement((self.label,)),)


@dataclass(frozen=True)
class _Header:
    number: int
    cells: list[str]
    columns: dict[Column, int]
    findings: dict[str, int]  # a column for each
    filters: list[tuple[int, list[Callable[[str], bool]]]]
    lacks: str  # why the row will not do as the header

    @property
    def used(self) -> list[int]:
        return [*self.columns.values(), *self.findings.values(), *(index for index, _ in self.filters)]


def column_key(name: str) -> str:
    return squash(name.strip("\ufeff#:*. "))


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


def holds_labels(path: Path, vocabulary: Vocabulary) -> bool:
    """Whether a table has the header of a label sheet for this task."""
    site_file = vocabulary.site_file
    try:
        headers = [_find_header(table, vocabulary) for table in read_tables(path, site_file.encoding)]
    except InputError:
        return False
    is_told = site_file.label or "label" in site_file.columns or vocabulary.task.findings
    return any(header and not header.lacks and (is_told or "label" in header.columns) for header in headers)


def read_sheet(path: Path, site_file: SiteFile, vocabulary: Vocabulary | None = None) -> list[Row]:
    """The vocabulary tells which columns are for findings."""
    if is_covidx_list(path):
        return list(_covidx_rows(path, read_text(path, site_file.encoding)))
    table, header = _label_table(path, vocabulary or Vocabulary(site_file, default_task()))
    rows = list(_rows(path, table, header, site_file))
    if "date" in header.columns:
        try:
            days = read_dates((row.date for row in rows), site_file.date_order)
        except AmbiguousDates as error:
            raise InputError(f"{path}: {error}") from None
        for row in rows:
            row.is_result = True
            row.day = days.get(row.date)
    return _merged(rows) if site_file.several_rows_per_film else rows


def _label_table(path: Path, vocabulary: Vocabulary) -> tuple[Table, _Header]:
    tables = read_tables(path, vocabulary.site_file.encoding)
    found = [(table, header) for table in tables if (header := _find_header(table, vocabulary))]
    if not found:
        raise InputError(
            f"{path}: has no header row with a film column (file, accession or uid) and a label column in its first "
            f"{HEADER_WITHIN} rows and {MAX_COLUMNS:,} columns. Add one, or name your columns under `columns:` in "
            "site.yaml."
        )
    if is_workbook(path) and sum(not header.lacks for _, header in found) > 1:
        raise InputError(f"{path}: holds more than one table of labels. Keep one in the file.")
    table, header = max(found, key=lambda pair: (not pair[1].lacks, len(pair[1].used)))
    if header.lacks:
        raise InputError(f"{path}: {header.lacks}")
    names = [column_key(cell) for cell in header.cells]
    if twice := [header.cells[index] for index in header.used if names.count(names[index]) > 1]:
        raise InputError(f"{path}: has two columns named {twice[0]!r}. Rename or remove one.")
    return table, header


def _find_header(table: Table, vocabulary: Vocabulary) -> _Header | None:
    """The first row that will do as the header, or else the one that comes nearest."""
    nearest = None
    for number, cells in islice(table(MAX_COLUMNS), HEADER_WITHIN):
        header = _as_header(number, cells[:MAX_COLUMNS], vocabulary)
        if not header.lacks:
            return header
        if len(header.used) > (len(nearest.used) if nearest else 0):
            nearest = header
    return nearest


def _as_header(number: int, cells: list[str], vocabulary: Vocabulary) -> _Header:
    site_file, task = vocabulary.site_file, vocabulary.task
    places = {column_key(cell): index for index, cell in reversed(list(enumerate(cells))) if cell}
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
        heads = {
            cells[index].strip("\ufeff#:*.? "): index for index in places.values() if index not in columns.values()
        }
        if "label" not in columns or any(map(vocabulary.names_finding, heads)):
            findings = {name: index for name, index in heads.items() if vocabulary.heads_column(name)}
    if listed or site_file.label or (findings and len(task.findings) == len(task.topics)):
        columns.pop("label", None)
    if not site_file.several_rows_per_film:
        columns.pop("reader", None)
    # A laboratory has accession numbers of its own, so naming the date outweighs a film column found by its name.
    by_date = "date" in chosen and not chosen.keys() & set(_FILM_COLUMNS)
    for column in _FILM_COLUMNS if by_date else ():
        columns.pop(column, None)
    names_films = any(column in columns for column in _FILM_COLUMNS)
    if names_films:
        columns.pop("date", None)

    lacks = ""
    if missing := [name for name in (*chosen.values(), *listed, *site_file.only) if column_key(name) not in places]:
        lacks = f"has no column {missing[0]!r}. Correct the name, or set `encoding:` in site.yaml."
    elif not names_films and not columns.keys() >= {"patient_id", "date"}:
        lacks = (
            "has no header row with a film column (file, accession or uid), or with a patient and a date. Name yours "
            "under `columns:` in site.yaml."
        )
    elif "label" not in columns and not findings and not site_file.label:
        lacks = (
            "has no header row with a label column. Name it under `columns:` in site.yaml, or give all its films one "
            f"label there, as in `label: {task.classes[task.focus[0]]}`."
        )
    filters = [
        (places[column_key(name)], [word_filter(value) for value in values])
        for name, values in site_file.only.items()
        if column_key(name) in places
    ]
    return _Header(number, cells, columns, findings, filters, lacks)


def _rows(path: Path, table: Table, header: _Header, site_file: SiteFile) -> Iterator[Row]:
    width, name = max(header.used) + 1, path.name
    known: dict[Statement, tuple[Statement]] = {}  # rows that say the same share one copy
    for number, cells in table(width):
        if number <= header.number or not any(cells):
            continue
        cells += [""] * (width - len(cells))
        values: dict[str, Any] = {column: cells[index] for column, index in header.columns.items()}
        # Sheets joined end to end repeat the header.
        if not any(values.values()) or cells[:width] == header.cells[:width]:
            continue
        row = Row(f"{name} row {number}", **values)
        row.label = site_file.label or row.label
        if header.findings:
            marks = tuple((finding, cells[index]) for finding, index in header.findings.items())
            statement = Statement((row.label,) if "label" in values else (), marks)
            row.statements = known.setdefault(statement, (statement,))
        if "film" in site_file.patterns and row.film:
            column = next(column for column in _FILM_COLUMNS if values.get(column))
            setattr(row, column, site_file.extract("film", row.film) or row.film)
        if any(cells[len(header.cells) :]):
            row.flaw = "has more cells than the header. Put quotation marks around a cell that holds the separator."
        elif not all(any(fits(cells[index]) for fits in choices) for index, choices in header.filters):
            row.skip = "left out by `only:`"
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
