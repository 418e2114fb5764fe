"""A page's tables and charts as files, for a paper. They are taken from the page, so they say what it says."""

import base64
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from bs4 import BeautifulSoup, SoupStrainer, Tag

from cxrfed.common.pages.render import column_titles
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import whole_folder


def _text(cell: Tag) -> str:
    """Without the dashes that a spreadsheet garbles."""
    return re.sub(r"(?<=\d)–(?=\d)", " to ", " ".join(cell.get_text(" ").split())).replace("–", "").replace("−", "-")


def _rows(table: Tag) -> Iterator[list[str]]:
    """A row of one cell heads those below it, and so is put before their names."""
    heading = ""
    for row in table.select("tbody tr"):
        name, *cells = map(_text, row.select("th, td"))
        if cells:
            yield [heading + name, *cells]
        else:
            heading = f"{name}: "


def _write(folder: Path, suffix: str, files: list[tuple[str, bytes]]) -> None:
    with whole_folder(folder, replace=True) as draft:
        for name, content in files:
            # The names hold those of sites, which may hold anything.
            stem = re.sub(r"[\W_]+", "-", name.casefold()).strip("-")[:50]
            while (draft / f"{stem}{suffix}").exists():
                stem += "-2"
            (draft / f"{stem}{suffix}").write_bytes(content)


def write_files(html: str, tables: Path, figures: Path, more_tables: Mapping[str, str]) -> None:
    """Writes what the page marks with `data-file`. `more_tables` are CSV already."""
    page = BeautifulSoup(html, "html.parser", parse_only=SoupStrainer(attrs={"data-file": True}))
    shown = [(str(each["data-file"]), as_csv(column_titles(each), _rows(each))) for each in page.select("table")]
    _write(tables, ".csv", [(name, text.encode()) for name, text in (*more_tables.items(), *shown)])
    charts = [(str(each["data-file"]), str(each["src"]).partition(",")[2]) for each in page.select("img")]
    _write(figures, ".svg", [(name, base64.b64decode(content)) for name, content in charts])
