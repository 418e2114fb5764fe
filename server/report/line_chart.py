"""Learning curves as coordinates for charts.html. Matplotlib's styles are global, which rules it out in a thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.ticker import MaxNLocator

# Okabe and Ito's, as in the reports.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#1c2630")
_FIGURES = {
    "val_auroc": "Validation AUROC within sites",
    "val_balanced_accuracy": "Validation balanced accuracy",
    "train_loss": "Training loss",
}


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    dashed: bool
    points: list[tuple[float, float]]  # as shares of the chart's width and height


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    kept: float | None  # where the kept round is, as a share of the width
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _can_be_drawn(value: float | None) -> bool:
    return value is not None and abs(value) < 1e30


def _chart(
    title: str, series: Sequence[tuple[str, list[tuple[int, float]]]], is_share: bool, kept: int | None
) -> Chart:
    rounds, values = zip(*(point for _, points in series for point in points))
    last = max(*rounds, 2)
    low, high = (min(*values, 0.5), 1.0) if is_share else (0.0, max(*values, 1e-9))
    y_ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
    x_ticks = {1, *(round(tick) for tick in MaxNLocator(6, integer=True).tick_values(1, last) if 1 < tick <= last)}

    def place(number: float, value: float) -> tuple[float, float]:
        return (number - 1) / (last - 1), float((value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]))

    lines = [
        Line(name, _COLOURS[index % len(_COLOURS)], index >= len(_COLOURS), [place(*at) for at in points])
        for index, (name, points) in enumerate(series)
        if points
    ]
    caption, (name, points) = "", series[0]
    if not name:
        number, value = next((point for point in points if point[0] == kept), points[-1])
        caption = f"{value:.3f} in round {number}, {'which was kept' if number == kept else 'the latest'}"
    return Chart(
        title,
        caption,
        place(kept, 0)[0] if kept and kept in rounds else None,
        lines,
        [(place(tick, 0)[0], str(tick)) for tick in sorted(x_ticks)],
        [(place(1, tick)[1], f"{tick:.3g}") for tick in y_ticks],
    )


def learning_charts(runs: Mapping[str, Sequence[Mapping[str, Any]]], kept: int | None = None) -> list[Chart]:
    """A chart for each figure that some run has, from the lines of each run's rounds.jsonl.

    A run without a name is shown alone, with the value of its `kept` round or else of its latest.
    """
    charts = []
    for key, title in _FIGURES.items():
        series = [
            (name, [(line["round"], line[key]) for line in lines if _can_be_drawn(line.get(key))])
            for name, lines in runs.items()
        ]
        if any(points for _, points in series):
            charts.append(_chart(title, series, key != "train_loss", kept))
    return charts
