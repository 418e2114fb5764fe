"""The page and the lines that `monitor` writes. They show no film and no patient."""

import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from cxrfed.client.inference.shift import FEWEST
from cxrfed.client.inference.targets import describe_rates
from cxrfed.client.inference.trial import spelt_day
from cxrfed.common.figures import describe_limits
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.storage import write_whole

TITLE = "The silent trial at"
_WEEKS_SHOWN = 104
HOW_TO_ACCEPT = "An alarm stays until you have understood it, and run monitor once with --accept."


def describe_alarms(summary: dict[str, Any]) -> list[str]:
    return [f"{alarm['text']} First reported on {spelt_day(alarm['raised'])}." for alarm in summary["alarms"]]


def _verdict(summary: dict[str, Any]) -> str:
    """That no change was found is said only of new films that could be tested."""
    if count := len(summary["alarms"]):
        return "There is an alarm." if count == 1 else f"There are {count} alarms."
    if summary["accepted"]:
        return "The alarms were accepted."
    if not summary["new"]:
        return f"No new film was scored. The last came on {spelt_day(summary['last_new'])}."
    if not any(scanner["tested"] for scanner in summary["scanners"].values()):
        return "There are too few films to look for a shift yet."
    return "No change was found."


def _notes(summary: dict[str, Any]) -> Iterator[str]:
    yield from (f"Accepted: {alarm['text']}" for alarm in summary["accepted"])
    for name, scanner in summary["scanners"].items():
        if not scanner["tested"]:
            yield f"{name}: not tested for a shift yet. That needs {FEWEST} patients, and {FEWEST} more in a later run."
    if summary["unreadable"]:
        yield f"{summary['unreadable']:,} files cannot be read. `flwr-client check` lists them."
    if summary["opted_out"]:
        yield f"{summary['opted_out']:,} files of patients who opted out were left out."


def describe_trial(summary: dict[str, Any]) -> Iterator[str]:
    yield _verdict(summary)
    yield f"Scored {summary['new']:,} new films; {summary['films']:,} in all."
    for row in summary["left_out"]:
        yield "Left out of {scanner}: {new:,} new files, {files:,} in all ({cause}).".format_map(row)
    for name, rates in summary["findings"].items():
        yield f"{name}:"
        yield from describe_rates(rates)
    yield from _notes(summary)
    yield f"Report: {summary['report']}"


def _by_week(weeks: list[dict[str, Any]], spans: list[Sequence[float]], title: str) -> str:
    """`spans` has the low end, the middle and the high end for each row of `weeks`."""
    scanners, lines = sorted({row["scanner"] for row in weeks}), []
    days, (low, middle, high) = np.array([row["week"] for row in weeks], "datetime64[D]"), np.transpose(spans)
    with plots.chart() as plot:
        (panel,) = plot.panels
        for number, scanner in enumerate(scanners):
            own = [row["scanner"] == scanner for row in weeks]
            panel.vlines(days[own], low[own], high[own], f"C{number}", alpha=0.3, linewidth=4)
            lines += panel.plot(days[own], middle[own], marker="o", markersize=4, **plots.line_style(number))
        panel.set(title=title, xlim=days[[0, -1]] + np.array([-4, 4]), ylim=(-0.03, 1.03))
        panel.xaxis.set_major_locator(dates := AutoDateLocator(minticks=2, maxticks=6))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(dates))
        plots.add_legend(plot, lines, scanners)
        panel.figure.subplots_adjust(right=0.94)  # for a year at the last tick
    return plot.address


def _charts(weeks: list[dict[str, Any]], finding: str) -> dict[str, str]:
    rows = [row["findings"][finding] for row in weeks]
    spans = {
        "Share flagged": [[row["flagged"][end] for end in ("low", "value", "high")] for row in rows],
        f"Probability of {finding}": [row["quartiles"] for row in rows],
    }
    return {title: _by_week(weeks, own, title) for title, own in spans.items()}


def write_page(summary: dict[str, Any], record: ModelRecord, site: Path, path: Path) -> None:
    shown = sorted({row["week"] for row in summary["weeks"]})[-_WEEKS_SHOWN:]
    weeks = [row for row in summary["weeks"] if row["week"] >= shown[0]]
    page = render(
        "cxrfed.client.inference",
        "monitor.html",
        heading=TITLE,
        site=site.resolve().name,
        today=datetime.date.today().isoformat(),
        synthetic=record.synthetic,
        record=record,
        summary=summary,
        weeks=weeks,
        verdict=_verdict(summary),
        alarms=describe_alarms(summary),
        how_to_accept=HOW_TO_ACCEPT,
        notes=[*_notes(summary), *describe_limits(record.task, record)],
        charts={finding: _charts(weeks, finding) for finding in summary["findings"]},
    )
    write_whole(path, page, private=True)
