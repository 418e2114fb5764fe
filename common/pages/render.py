"""Filling in a page. Everything put into one is escaped."""

import re
from functools import cache
from typing import Any

from bs4 import BeautifulSoup, Tag
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from cxrfed.common.figures import SYNTHETIC, figure, figure_name, headline, lead_figure, listed, started, without
from cxrfed.common.terminal import NOT_A_DEVICE
from cxrfed.common.verdict import COLUMNS

_FITS_A_PHONE, _FITS_PAPER = 3, 10  # columns


def column_titles(table: Tag) -> list[str]:
    titles: list[str] = []
    for row in table.select("thead tr"):
        cells = [
            cell.get_text(" ", strip=True)
            for cell in row.select("th")
            for _ in range(int(str(cell.get("colspan", "1"))))
        ]
        titles = [
            f"{above}: {title}" if above and title else above or title
            for above, title in zip(titles or [""] * len(cells), cells)
        ]
    return titles


def _label_cells(table: Tag) -> None:
    """A table that is too wide for a phone, or for paper, is shown as a block for each row, its cells named."""
    titles = column_titles(table)
    if len(titles) > _FITS_A_PHONE or table.select_one("td.words"):
        table["data-stacked"] = "always" if len(titles) > _FITS_PAPER else "narrow"
        for row in table.select("tbody tr"):
            for title, cell in zip(titles, row.find_all(["th", "td"], recursive=False)):
                cell["data-label"] = title


def _laid_out(html: str) -> str:
    page = BeautifulSoup(html, "html.parser")
    contents, headings = page.select_one("nav#contents"), page.select("h2")
    assert contents is not None
    for heading in headings if len(headings) > 2 else ():
        heading["id"] = re.sub(r"\W+", "-", heading.get_text().casefold()).strip("-")
        contents.append(page.new_tag("a", href=f"#{heading['id']}", string=heading.get_text()))
        heading.append(page.new_tag("a", attrs={"href": "#contents", "class": "back", "aria-label": "Contents"}))
    for table in page.select("table"):
        _label_cells(table)
    return str(page)


@cache
def _pages(package: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("cxrfed.common.pages")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    for each in (figure, figure_name, headline, lead_figure, listed, started, without):
        pages.globals[each.__name__] = each
    pages.globals.update(NOT_A_DEVICE=NOT_A_DEVICE, SYNTHETIC=SYNTHETIC, VERDICT_COLUMNS=COLUMNS)
    pages.filters["number"] = lambda value: "–" if value is None else f"{value:.2f}"
    return pages


def render(package: str, template: str, **values: Any) -> str:
    html = _pages(package).get_template(template).render(values)
    return _laid_out(html) if '<nav id="contents"' in html else html
