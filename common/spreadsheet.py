"""Users' text in files that a spreadsheet will open."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Also after a semicolon or tab, where spreadsheets in many countries start a new cell.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[ \t\r\"]*[=+\-@])")


def as_text(cell: str) -> str:
    """Put an apostrophe before anything that would be read as a formula."""
    return _FORMULA_START.sub(r"\1'", cell)


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows)
    )
    return text.getvalue()
