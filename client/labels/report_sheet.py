"""A sheet of report text to a sheet of findings."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import dropwhile, zip_longest
from pathlib import Path

from cxrfed.client.labels.report_evidence import UNCHANGED, describes_chest
from cxrfed.client.labels.report_phrases import Finding
from cxrfed.client.labels.report_reading import EMPTY, NOT_ENGLISH, read_report
from cxrfed.client.labels.report_rows import reports_in
from cxrfed.client.labels.report_sentences import is_aside
from cxrfed.client.labels.sources import receipt_of
from cxrfed.client.labels.tables import HEADER_WITHIN, MAX_COLUMNS, Cells, first_rows, is_workbook, read_tables
from cxrfed.common.errors import InputError
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import write_whole
from cxrfed.common.task.task import squash

_MANY_UNREAD, _SHARE_UNREAD = 10, 0.25  # both together point to a fault in the export
_NEGATIVE_NUMBER = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]{1,6})?")


@dataclass
class Summary:
    rows: int = 0
    reports: int = 0
    marks: Counter[tuple[str, int]] = field(default_factory=Counter)  # by finding and mark
    unread: dict[str, list[int]] = field(default_factory=dict)  # each report's first row, by cause

    def causes(self) -> list[str]:
        return [f"{cause} ({len(rows):,} reports, the first in row {rows[0]})" for cause, rows in self.unread.items()]


def _table(sheet: Path, columns: Sequence[str], encoding: str | None) -> tuple[list[str], Cells]:
    """The header that has these columns, and the rows below it."""
    found, nearest = [], [""]
    for table in read_tables(sheet, encoding):
        for number, cells in first_rows(table, MAX_COLUMNS):
            names = [cell for cell in cells if cell]
            if names and set(map(squash, columns)) <= set(map(squash, names)):
                found.append((cells[: max(index for index, cell in enumerate(cells) if cell) + 1], number, table))
                break
            nearest = max(nearest, names, key=lambda each: len(set(map(squash, each)) & set(map(squash, columns))))
    if not found:
        missing = ", ".join(repr(name) for name in columns if squash(name) not in map(squash, nearest))
        raise InputError(f"{sheet}: has no column {missing} in its first {HEADER_WITHIN} rows. Correct --text.")
    if is_workbook(sheet) and len(found) > 1:
        raise InputError(f"{sheet}: has more than one worksheet of reports. Keep one in the file.")
    header, last, table = max(found, key=lambda each: len(each[0]))
    return header, dropwhile(lambda row: row[0] <= last, table(MAX_COLUMNS))


def _hash(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest().encode()


def _check_target(out: Path, sheet: Path) -> None:
    if is_workbook(out) or not out.parent.is_dir():
        raise InputError(f"{out}: cannot be written as CSV. Give a name that ends in .csv, in a folder that exists.")
    if out.exists() and out.samefile(sheet):
        raise InputError(f"{out}: is the sheet of reports itself, so it was kept. Choose another name for --csv.")
    if out.is_file() and (
        not out.stat().st_size or (receipt_of(out).is_file() and receipt_of(out).read_bytes() == _hash(out))
    ):
        return
    if out.exists():
        raise InputError(
            f"{out}: was not written by read-reports, or may have been corrected since, so it was kept. Choose another "
            "name, or remove it."
        )


def _whole_rows(sheet: Path, header: list[str], rows: Cells, first_text: int) -> Cells:
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{sheet}: row {number} has more cells than the header. Name every column, and put quotation "
                "marks around a report that holds the separator."
            )
        if 0 < len(cells) <= first_text and " " in cells[0] and describes_chest([cells[0][:200].lower()]):
            raise InputError(
                f"{sheet}: row {number} seems to be a line of the report above it. Export the sheet with quotation "
                "marks around each report."
            )
        cells = [cell for _, cell in zip_longest(header, cells[: len(header)], fillvalue="")]
        if any(cells) and cells != header:
            yield number, cells


def _require_most_read(sheet: Path, columns: Sequence[str], summary: Summary, allow_unread: bool) -> None:
    foreign = summary.unread.get(NOT_ENGLISH, [])
    unread = sum(len(rows) for cause, rows in summary.unread.items() if cause != UNCHANGED)
    if summary.reports == len(summary.unread.get(EMPTY, [])):
        raise InputError(f"{sheet}: has no report text under {', '.join(columns)}. Check the columns given to --text.")
    if allow_unread:
        return
    if len(foreign) >= max(summary.reports - unread, 1):
        raise InputError(
            f"{sheet}: {len(foreign):,} of {summary.reports:,} reports are in a language other than English, the first "
            f"in row {foreign[0]}. Only English can be read. Remove those rows, and label their films in another way."
        )
    if unread >= _MANY_UNREAD and unread > _SHARE_UNREAD * summary.reports:
        raise InputError(
            f"{sheet}: {unread:,} of {summary.reports:,} reports could not be read: {'; '.join(summary.causes())}. "
            "Look at those rows, and check --text. If the export is sound, add --allow-unread to mark them -1."
        )


def label_sheet(
    sheet: Path,
    columns: Sequence[str],
    findings: Sequence[Finding],
    out: Path,
    encoding: str | None = None,
    *,
    allow_unread: bool = False,
) -> Summary:
    if all(map(is_aside, columns)):
        raise InputError("--text: names no column that describes the film. Name the findings or the impression.")
    if not sheet.is_file():
        raise InputError(f"{sheet}: is missing, or is not a file. Correct the path.")
    _check_target(out, sheet)
    header, rows = _table(sheet, columns, encoding)
    kept = [index for index, name in enumerate(header) if squash(name) not in map(squash, columns)]
    read = [index for index, name in enumerate(header) if index not in kept and not is_aside(name)]
    added = [name for finding in findings for name in (finding.name, f"{finding.name}_sentence")]
    if twice := [header[index] for index in kept if squash(header[index]) in map(squash, added)]:
        raise InputError(f"{sheet}: already has a column {twice[0]!r}, which would be added. Rename or remove it.")
    numbered = list(_whole_rows(sheet, header, rows, read[0]))
    summary = Summary(rows=len(numbered))
    # A negative number is no formula, and must stay a number.
    result: list[list[object]] = [
        [Decimal(cells[i]) if _NEGATIVE_NUMBER.fullmatch(cells[i]) else cells[i] for i in kept] for _, cells in numbered
    ]
    for report in reports_in(header, [cells for _, cells in numbered], read, kept):
        answers, cause = read_report(report.texts, findings, may_conflict=report.may_conflict)
        summary.reports += 1
        summary.marks.update((finding.name, mark) for finding, (mark, _) in zip(findings, answers))
        if cause:
            summary.unread.setdefault(cause, []).append(numbered[min(report.rows)][0])
        for place in report.rows:
            result[place] += [part for answer in answers for part in answer]
    _require_most_read(sheet, columns, summary, allow_unread)
    text = as_csv([*(header[index] for index in kept), *added], result)
    _check_target(out, sheet)  # it may have been corrected meanwhile
    write_whole(out, text, private=True)
    write_whole(receipt_of(out), _hash(out), private=True)
    return summary
