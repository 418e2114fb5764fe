"""Text files and workbooks as rows of cells, within stated limits."""

import csv
import io
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from cxrfed.client.images import archives
from cxrfed.client.labels.packed import MAX_BYTES, located, plain_name, read_bytes
from cxrfed.common.errors import InputError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 1_000
MAX_LINE = 100_000
MAX_WORKSHEETS = 200
HEADER_WITHIN = 50
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in the order of preference
# What UTF-8 text holds, and a Windows-1252 file, read as UTF-8, does not give by chance.
_SIGN_OF_UTF8 = re.compile("[\x80-\u017f\u2000-\u20ff\ufeff]|[^\0-\x7f\ufffd]{2}")
_EXCEL_DIGITS = 15
_NAME_ENCODING = "Save it as CSV UTF-8, or set `encoding:` in site.yaml (for read-reports, --encoding)."
_DAMAGED = "is damaged, or locked with a password. Save it again as .xlsx."
# What sqlcmd, SQL*Plus, psql, mysql and db2 print around a result: rules, counts and prompts.
_DECORATION = re.compile(
    r"(?=[-=─+|:,;\s┌┬┐├┼┤└┴┘]+$).*[-=─]{3}.*"
    r"|\(?(\d+|no) (rows?|record\(s\)|row\(s\))( affected| selected| in set.*)?[.)]?|empty set \(.*"
    r"|```\w*|\(\d+ (zeile|ligne|fila|rig)[ \w]*\)"
    r"|(sql|mysql|\d+)>( .*)?|(completion time|elapsed): .*|changed database context to .*",
    re.IGNORECASE,
)
_RULE_OF_COLUMNS = re.compile(r"\s*-+( +-+)+\s*")
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")

Cells = Iterator[tuple[int, list[str]]]  # each row with its number
# Reads a table from its start. Given how many columns are needed, it may leave the others out.
Table = Callable[[int], Cells]


class _UnclosedQuote(InputError):
    """Under a wrong delimiter, a sound file may seem to have one."""


def first_rows(table: Table, width: int) -> Cells:
    """Where a header may be. An unclosed quotation mark is reported when the table that was chosen is read."""
    with suppress(_UnclosedQuote):
        yield from islice(table(width), HEADER_WITHIN)


def _suffix(path: Path) -> str:
    return plain_name(located(path)).suffix.lower()


def is_workbook(path: Path) -> bool:
    return _suffix(path) in (".xlsx", ".xlsm")


@archives.kept_open()
def read_tables(path: Path, encoding: str | None) -> list[Table]:
    """A workbook's sheets, or a text file as each delimiter divides it."""
    if _suffix(path) in (".xls", ".ods", ".xlsb"):
        raise InputError(f"{path}: is in a format that cxrfed does not read. Save it as .xlsx or CSV.")
    if is_workbook(path):
        return _worksheets(path)
    # As UTF-8 it takes a quarter of the memory that StringIO would.
    text = read_text(path, encoding).encode(errors="replace")
    _require_few_rows(path, text)
    tables: list[Table] = [partial(_delimited, path, text, delimiter) for delimiter in _DELIMITERS]
    if rule := next(filter(_RULE_OF_COLUMNS.fullmatch, islice(_lines(path, text), HEADER_WITHIN)), None):
        tables.append(partial(_aligned, path, text, [dashes.start() for dashes in re.finditer("-+", rule)]))
    return tables


def read_text(path: Path, encoding: str | None) -> str:
    """In the named encoding, or else by the byte-order mark, as UTF-8, or as Windows-1252."""
    content = read_bytes(path)
    if encoding:
        try:
            text: str | None = content.decode(encoding)
        except UnicodeError:
            raise InputError(f"{path}: is not in the encoding {encoding}. {_NAME_ENCODING}") from None
    else:
        # Only whether the bytes fit counts, and not how odd the text looks, or what it says of itself.
        fitting = charset_normalizer.from_bytes(
            content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if not found or found.encoding == "cp1252":
            _refuse_damaged_utf8(path, content)
        text = str(found) if found else None
    if text is None or "\0" in text:
        raise InputError(f"{path}: is not text in UTF-8, Windows-1252 or marked UTF-16. {_NAME_ENCODING}")
    return text.removeprefix("\ufeff")


def _refuse_damaged_utf8(path: Path, content: bytes) -> None:
    """Read as Windows-1252, all its sound letters would turn into others."""
    text = content.decode(errors="replace")
    if "\0" not in text and _SIGN_OF_UTF8.search(text) and (stray := text.find("\ufffd")) >= 0:
        line = text.count("\n", 0, stray) + 1
        raise InputError(f"{path}: is partly UTF-8, but line {line} is not. Correct that line. {_NAME_ENCODING}")


def _too_long(path: Path) -> InputError:
    return InputError(f"{path}: has rows past the limit of {MAX_ROWS:,}. Delete those that are not in use.")


def _lines(path: Path, text: bytes) -> Iterator[str]:
    stream = io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")
    while line := stream.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{path}: has a line of over {MAX_LINE:,} characters. Keep only the columns in use.")
        yield line
    # An unclosed quotation mark in the last row swallows this too.
    yield "\n"


def _require_few_rows(path: Path, text: bytes) -> None:
    """Before any row is kept. A line that ends inside quotation marks ends no row."""
    if max(text.count(b"\n"), text.count(b"\r")) > MAX_ROWS:
        rows = quotes = 0
        for line in _lines(path, text):
            quotes += line.count('"')
            rows += quotes % 2 == 0
            if rows > MAX_ROWS + 1:
                raise _too_long(path)


def _tidied(cells: list[str]) -> list[str]:
    line = " ".join(cells).strip()
    return [] if _DECORATION.fullmatch(line) else list(map(str.strip, cells))


def _aligned(path: Path, text: bytes, starts: list[int], width: int) -> Cells:
    """Columns that a query tool has lined up with the dashes under its header."""
    spans = list(map(slice, [0, *starts[1:]], [*starts[1:], None]))
    for number, line in enumerate(_lines(path, text), 1):
        if any(line[start - 1 : start].strip() for start in starts[1:]):
            yield number, _tidied([line])  # not lined up, and cutting it would make other words
        else:
            yield number, [line[span].strip() for span in spans] if _tidied([line]) else []


def _delimited(path: Path, text: bytes, delimiter: str, width: int) -> Cells:
    number, taken = 0, list[str]()

    def lines() -> Iterator[str]:
        for line in _lines(path, text):
            taken.append(line)
            yield line

    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader(lines()):
            # A stray quotation mark swallows the rows up to the next one, which then ends no cell.
            if len(taken) > 1:
                next(reader(taken, strict=True))
            taken.clear()
            if (number := number + 1) > MAX_ROWS + 1:
                raise _too_long(path)
            yield number, _tidied(cells)
    except csv.Error:
        raise _UnclosedQuote(
            f"{path}: is not valid CSV: row {number + 1} never ends. Look for an unclosed quotation mark."
        ) from None


def _worksheets(path: Path) -> list[Table]:
    import openpyxl

    content = io.BytesIO(read_bytes(path))
    try:
        with zipfile.ZipFile(content) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path}: unpacks to over {MAX_BYTES:,} bytes. Save it as CSV.")
        sheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        merged = [_merged_down(path, sheet) for sheet in sheets[:MAX_WORKSHEETS]]
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path}: {_DAMAGED}") from error
    if not sheets:
        raise InputError(f"{path}: {_DAMAGED}")
    if len(sheets) > MAX_WORKSHEETS:
        raise InputError(f"{path}: has over {MAX_WORKSHEETS} worksheets. Save the one that is needed alone.")
    return [partial(_worksheet_cells, path, *each) for each in zip(sheets, merged)]


def _merged_down(path: Path, sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row: the column and last row of each merged cell. openpyxl gives none when it streams."""
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:
        xml = source.read()
    if xml.count(b"<row ") > MAX_ROWS:
        raise _too_long(path)
    merged = defaultdict(list)
    for column, first, last in _MERGED.findall(xml):
        merged[int(first)].append((column_index_from_string(column.decode()) - 1, int(last)))
    return merged


def _worksheet_cells(path: Path, sheet: Any, merged: dict[int, list[tuple[int, int]]], width: int) -> Cells:
    """openpyxl streams the rows and fills each to `width`, so a far cell costs nothing."""
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the table short
    previous = None
    spanning: dict[int, tuple[int, str]] = {}  # by column: a merged cell's last row and its text
    try:
        for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
            if number > MAX_ROWS:
                raise _too_long(path)
            # One tuple stands for every row that the file leaves out. The search for a header counts those.
            if row is not previous or number <= HEADER_WITHIN:
                cells = ["" if cell.value is None else _cell_text(cell) for cell in row]
                spanning |= {column: (last, cells[column]) for column, last in merged.get(number, ()) if column < width}
                # A row that holds nothing of its own only makes the one above it taller.
                for column, (last, text) in spanning.items() if any(cells) else ():
                    cells[column] = text if number <= last else cells[column]
                yield number, cells
            previous = row
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path}: {_DAMAGED}") from error


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float) or not float(value).is_integer():
        return str(value).strip()
    digits = str(int(value))
    if set(digits[_EXCEL_DIGITS:]) == {"0"}:
        return f"{value:.14E}"  # as Excel shows a number whose last digits it has dropped
    # A format such as 000000 shows the leading zeros that the number itself has lost.
    return digits.zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
