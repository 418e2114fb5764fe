"""A paper's figures beside ours: on the terminal, in a page and in a CSV."""

from dataclasses import dataclass, field
from pathlib import Path

from cxrfed.common.figures import SYNTHETIC
from cxrfed.common.pages.render import render
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import write_whole
from cxrfed.common.terminal import NOT_A_DEVICE, print_table, printable
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.films import films_section
from cxrfed.server.report.tables import films_csv, results_by_model_csv, write_report
from cxrfed.simulation.experiments.summaries import mean_summary
from cxrfed.simulation.experiments.testing import ScoredTest


def _shown(value: float | None, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign},.{0 if isinstance(value, int) else 1}f}"


@dataclass(frozen=True)
class Line:
    row: str
    tested_on: str
    figure: str
    paper: float | None
    ours: float | None
    low: float | None = None
    high: float | None = None
    departures: list[str] = field(default_factory=list)

    @property
    def difference(self) -> float | None:
        return None if self.paper is None or self.ours is None else self.ours - self.paper

    @property
    def cells(self) -> list[str]:
        paper, difference = self.paper, self.difference
        if isinstance(self.ours, int) and paper is not None:
            paper, difference = round(paper), round(self.ours - paper)
        interval = "" if self.low is None else f" ({_shown(self.low)}–{_shown(self.high)})"
        return [self.figure, _shown(paper), _shown(self.ours) + interval, _shown(difference, "+")]


@dataclass
class SideBySide:
    title: str
    claim: str
    departures: list[str]
    lines: list[Line] = field(default_factory=list)
    runs: dict[str, list[tuple[RunFolder, dict[str, ScoredTest]]]] = field(default_factory=dict)  # by row, [seed]
    synthetic: bool = False


def publish(found: SideBySide, seeds: tuple[int, ...], out: Path) -> None:
    by_row = {line.row: line.departures for line in found.lines if line.tested_on or line.ours is not None}
    shared = [each for each in next(iter(by_row.values())) if all(each in others for others in by_row.values())]
    own = [f"{row}: {each}" for row, departures in by_row.items() for each in departures if each not in shared]
    departures = [*shared, *own, *found.departures]
    claims = [claim for claim in (SYNTHETIC if found.synthetic else "", found.claim) if claim]
    several = len({line.tested_on for line in found.lines} - {""}) > 1
    table = [
        [f"{line.row}, on {line.tested_on}" if several and line.tested_on else line.row, *line.cells]
        for line in found.lines
    ]
    for row, above in reversed(list(zip(table[1:], table))):
        if row[0] == above[0]:
            row[0] = ""

    header = ["row", "tested_on", "figure", "paper", "ours", "low", "high", "difference"]
    notes = [" ".join([*claims, *line.departures, *found.departures]) for line in found.lines]
    rows = [[*(getattr(line, name) for name in header), note] for line, note in zip(found.lines, notes)]
    tables = {"paper": as_csv([*header, "departures"], rows)}
    write_whole(out / "results.csv", tables["paper"])
    runs, means, first = {}, {}, None
    for name, by_seed in found.runs.items():
        run, first = by_seed[0][0], first or by_seed[0][0].results()
        summaries = {place: [tests[place].metrics.summary() for _, tests in by_seed] for place in by_seed[0][1]}
        runs[name] = run.report.relative_to(out).as_posix(), run.settings.task, summaries
        means[name] = [(place, mean_summary(each)) for place, each in summaries.items()]
    if first:
        tables |= {"results": results_by_model_csv(means), "films": films_csv(first)}
    page = render(
        "cxrfed.simulation.experiments.papers",
        "paper.html",
        found=found,
        table=table,
        departures=departures,
        runs=runs,
        seeds=seeds,
        synthetic=found.synthetic,
        first=first,
        films=first and films_section(first),
    )
    write_report(out, page, tables)

    print(printable("\n".join([found.title, *claims])))
    print_table(["", "", "paper", "ours", "difference"], table)
    print(printable("\n".join(["Where it differs from the paper:", *(f"- {each}" for each in departures)])))
    print(printable(f"Report: {out / 'report.html'}\nCSV:    {out / 'results.csv'}\n{NOT_A_DEVICE}"))
