"""The tables that programs read: one value a cell, unrounded."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cxrfed.common.figures import estimate_in, figure_name, figures_in
from cxrfed.common.pages.files import write_files
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import write_whole
from cxrfed.server.report.results import RunResults

Places = Iterable[tuple[str, Mapping[str, Any]]]  # sites and their summaries
RESULT_COLUMNS = ("site", "figure", "mean", "sd", "low", "high")


def _result_rows(places: Places) -> Iterable[list[object]]:
    """A summary over several seeds has `sd`."""
    for site, summary in places:
        for name, label in figures_in(summary):
            if found := estimate_in(summary, name, label):
                title = figure_name(name, label)
                yield [site, title, found.value, summary.get("sd", {}).get(title), found.low, found.high]


def results_csv(places: Places) -> str:
    return as_csv(RESULT_COLUMNS, _result_rows(places))


def results_by_model_csv(models: Mapping[str, Places]) -> str:
    rows = ([*row, model] for model, places in models.items() for row in _result_rows(places))
    return as_csv([*RESULT_COLUMNS, "model"], rows)


def films_csv(results: RunResults) -> str:
    """A group that is too small to be counted has no number."""
    rows = (
        [name, split, label, count]
        for name, site in results.data.items()
        for split, counts in site.films.items()
        for label, count in (dict.fromkeys(site.withheld.get(split, ())) | counts).items()
    )
    return as_csv(["site", "split", "label", results.unit], rows)


def write_report(folder: Path, html: str, tables: Mapping[str, str], *, private: bool = False) -> None:
    """report.html, with its tables and these others in tables/, and its charts in figures/."""
    write_files(html, folder / "tables", folder / "figures", tables)
    write_whole(folder / "report.html", html, private=private)
