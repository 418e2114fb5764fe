"""Users' text in files that a spreadsheet will open."""

import re

# Also after a semicolon or tab, where spreadsheets in many countries start a new cell.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[ \t\r\"]*[=+\-@])")


def as_text(cell: str) -> str:
    """Put an apostrophe before anything that would be read as a formula."""
    return _FORMULA_START.sub(r"\1'", cell)
