"""Telling paired differences: in the terminal, and as a page with its tables and its figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cxrfed.common.figures import SYNTHETIC, lead_figure
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import write_record
from cxrfed.common.terminal import NOT_A_DEVICE, print_table
from cxrfed.server.report.films import films_section
from cxrfed.server.report.outcome import print_lines
from cxrfed.server.report.tables import films_csv, results_by_model_csv, write_report
from cxrfed.simulation.experiments.scoreboard import Outcome, Paired, Scoreboard


@dataclass(frozen=True, kw_only=True)
class PairedTable:
    name: str  # short, for the figure and the files
    title: str
    first: str  # what the two sides are called
    second: str
    rows: Mapping[str, Paired]  # by place
    remarks: Sequence[str] = ()
    asked: str = "the first is"  # heads the column of outcomes
    outcomes: Mapping[Outcome, str] = field(default_factory=dict)  # in its words, where those are not their own

    def says(self, paired: Paired) -> str:
        return self.outcomes.get(paired.outcome, paired.outcome.value)


@dataclass(frozen=True, kw_only=True)
class PairedReport:
    title: str
    answer: str  # to the title, in a sentence
    tables: Sequence[PairedTable]
    notes: Sequence[str]  # on seeds that failed
    warnings: Sequence[str]
    about: str  # the models' settings


def as_record(paired: Paired, key: str) -> dict[str, Any]:
    """For compare.json: the difference in balanced accuracy, with that in AUROC under its `key`."""
    gaps = (each and each.over_seeds() for each in paired.figures)
    auroc, balanced = (g and {"difference": g[0].value, "low": g[0].low, "high": g[0].high, "sd": g[1]} for g in gaps)
    return (balanced or {}) | {key: auroc}


def _differences_csv(tables: Sequence[PairedTable], key: str) -> str:
    rows = []
    for table in tables:
        for place, paired in table.rows.items():
            for name, each in zip((key, "balanced_accuracy"), paired.figures):
                if each:
                    gap, deviation = each.over_seeds()
                    rows.append([place, name, gap.value, deviation, gap.low, gap.high, table.name, *each.means])
    return as_csv(["site", "figure", "mean", "sd", "low", "high", "comparison", "first", "second"], rows)


def _print(report: PairedReport, board: Scoreboard, page: Path) -> None:
    if board.first.synthetic:
        print(SYNTHETIC)
    print_lines(report.answer, *report.notes, *report.warnings)
    for table in report.tables:
        print_lines("", f"{table.title}: {table.first} less {table.second}")
        rows = []
        for place, paired in table.rows.items():
            cells = [(f"{a} − {b} = {gap}", interval) if interval else "–" for a, b, gap, interval in paired.cells]
            rows.append([place, *cells, table.says(paired)])
        print_table(["", f"{lead_figure(board.task)[1]} AUROC", "balanced accuracy", table.asked], rows)
        print_lines(*table.remarks)
    print_lines("", *board.method, f"Report: {page}", NOT_A_DEVICE)


def publish_differences(out: Path, report: PairedReport, board: Scoreboard, record: Mapping[str, Any]) -> None:
    """`record` is what compare.json holds beside the matrix."""
    key = lead_figure(board.task)[0]
    gaps = {
        f"{table.name}: {place}" if len(report.tables) > 1 else place: [
            f.over_seeds()[0] if f else None for f in paired.figures
        ]
        for table in report.tables
        for place, paired in table.rows.items()
        if any(paired.figures)
    }
    axis = f"difference: to the right, {report.tables[0].first} is better"
    page = render(
        "cxrfed.simulation.experiments",
        "compare.html",
        name=out.name,
        report=report,
        board=board,
        synthetic=board.first.synthetic,
        chart=gaps and plots.intervals(gaps, ["AUROC", "balanced accuracy"], axis, 0),
        films=films_section(board.first),
    )
    tables = {
        "results": results_by_model_csv({model: row.items() for model, row in board.matrix.items()}),
        "differences": _differences_csv(report.tables, key),
        "films": films_csv(board.first),
    }
    write_report(out, page, tables)
    shared = {"answer": report.answer, "seeds": board.seeds, "synthetic": board.first.synthetic}
    shared |= {"external": board.external, "notes": [*report.notes, *board.method], "findings": report.warnings}
    write_record(out / "compare.json", {**shared, "matrix": board.matrix, **record})
    _print(report, board, out / "report.html")
