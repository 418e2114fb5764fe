"""Text files and workbooks as rows of cells, within stated limits."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from cxrfed.common.errors import InputError

MAX_BYTES = 256_000_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 1_000
MAX_LINE = 100_000
MAX_WORKSHEETS = 200
HEADER_WITHIN = 50
_DELIMITERS = ",;\t|"
_EXCEL_DIGITS = 15
_DAMAGED = "is damaged, or locked with a password. Save it again as .xlsx."

Cells = Iterator[tuple[int, list[str]]]  # each row with its number
# Reads a table from its start. Given how many columns are needed, it may leave the others out.
Table = Callable[[int], Cells]


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_tables(path: Path, encoding: str | None) -> list[Table]:
    """A workbook's sheets, or a text file as each delimiter divides it."""
    if path.suffix.lower() in (".xls", ".ods", ".xlsb"):
        raise InputError(f"{path}: is in a format that cxrfed does not read. Save it as .xlsx or CSV.")
    if is_workbook(path):
        return _worksheets(path)
    text = read_text(path, encoding)
    return [partial(_delimited, path, text, delimiter) for delimiter in _DELIMITERS]


def _read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path}: is missing. Restore it, or correct its name in site.yaml.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is over the limit of {MAX_BYTES:,} bytes. Keep only the columns in use.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error


def read_text(path: Path, encoding: str | None) -> str:
    """In the named encoding, or else by the byte-order mark, as UTF-8, or as Windows-1252."""
    content = _read_bytes(path)
    remedy = "Save it as CSV UTF-8, or set `encoding:` in site.yaml."
    text: str | None
    if encoding:
        try:
            text = content.decode(encoding)
        except UnicodeError:
            raise InputError(f"{path}: is not in the encoding {encoding}. {remedy}") from None
    else:
        text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup if content else ""
    if text is None or "\0" in text:
        raise InputError(f"{path}: is not text in a known encoding. {remedy}")
    return text.removeprefix("\ufeff")


def _too_long(path: Path) -> InputError:
    return InputError(f"{path}: has rows past the limit of {MAX_ROWS:,}. Delete those that are not in use.")


def _delimited(path: Path, text: str, delimiter: str, width: int) -> Cells:
    def lines() -> Iterator[str]:
        for line in io.StringIO(text, newline=""):
            if len(line) > MAX_LINE:
                raise InputError(f"{path}: has a line of over {MAX_LINE:,} characters. Keep only the columns in use.")
            yield line
        # Comes back as an empty row, unless an unclosed quotation mark has swallowed the rest.
        yield "\n"

    number, cells, unclosed = 0, [""], False
    try:
        for number, cells in enumerate(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 1):
            if number > MAX_ROWS + 1:
                raise _too_long(path)
            yield number, [cell.strip() for cell in cells]
    except csv.Error:
        number, unclosed = number + 1, True
    if (cells or unclosed) and (delimiter in text or delimiter == _DELIMITERS[0]):
        raise InputError(f"{path}: is not valid CSV: row {number} never ends. Look for an unclosed quotation mark.")


def _worksheets(path: Path) -> list[Table]:
    import openpyxl

    content = io.BytesIO(_read_bytes(path))
    try:
        with zipfile.ZipFile(content) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path}: unpacks to over {MAX_BYTES:,} bytes. Save it as CSV.")
        sheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path}: {_DAMAGED}") from error
    if len(sheets) > MAX_WORKSHEETS:
        raise InputError(f"{path}: has over {MAX_WORKSHEETS} worksheets. Save the one that is needed alone.")
    return [partial(_worksheet_cells, path, sheet) for sheet in sheets]


def _worksheet_cells(path: Path, sheet: Any, width: int) -> Cells:
    """openpyxl streams the rows and fills each to `width`, so a far cell costs nothing."""
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the table short
    previous = None
    try:
        for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
            if number > MAX_ROWS:
                raise _too_long(path)
            # One and the same tuple stands for every row that the file leaves out.
            if row is not previous:
                yield number, ["" if cell.value is None else _cell_text(cell) for cell in row]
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
