"""Plots, as addresses that hold their own picture."""

import base64
import io
import math
import textwrap
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise, product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageOps

from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.histograms import ScoreHistograms

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cxrfed",  # so that equal plots give equal files
    "text.parse_math": False,
    "font.size": 10.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.subplot.left": 0.17,
    "legend.frameon": False,
    # Okabe and Ito's colours, which colour-blind readers can tell apart.
    "axes.prop_cycle": "cycler(color=['#0072B2', '#E69F00', '#D55E00', '#009E73', '#CC79A7', '#56B4E9'])",
}
_LETTERS = 46  # that fit across one panel

# Matplotlib's styles are global, and the console draws in a thread beside a job.
_DRAWING = threading.Lock()


@dataclass
class Plot:
    panels: Any
    address: str = ""


def _make_room_below(plot: Plot, inches: float) -> None:
    figure = plot.panels[0].figure
    figure.set_figheight(height := figure.get_figheight() + inches)
    if len(plot.panels) == 1:
        figure.subplots_adjust(right=0.97, top=1 - 0.3 / height, bottom=(0.55 + inches) / height)


@contextmanager
def chart(panels: int = 1, height: float = 3.2) -> Iterator[Plot]:
    """One panel is as wide as a phone, so that its text can be read there. A page puts several charts side by side."""
    with _DRAWING, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so a letter that Matplotlib's font lacks does no harm.
        warnings.filterwarnings("ignore", "Glyph")
        # Finding a layout takes longer than drawing, so one panel has fixed margins.
        canvas = Figure(figsize=(4.3 * panels, height), layout="constrained" if panels > 1 else None)
        plot = Plot(canvas.subplots(1, panels, squeeze=False)[0])
        _make_room_below(plot, 0)
        yield plot
        picture = io.BytesIO()
        canvas.savefig(picture, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    plot.address = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def picture(grey: Image.Image) -> str:
    small, file = ImageOps.contain(grey, (320, 320)), io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


LEARNING = ({"val_auroc": "Validation AUROC within sites"}, {"train_loss": "Training loss"})


def line_style(number: int) -> dict[str, Any]:
    """There are six colours, so later lines differ in their dashes."""
    return {"color": f"C{number}", "linestyle": ("-", "--", ":", "-.")[number // 6 % 4]}


def add_legend(plot: Plot, lines: Sequence[Any], names: Sequence[str]) -> None:
    # A sample of the line takes the room of six letters.
    room = _LETTERS * len(plot.panels)
    names = [textwrap.fill(name, room - 6) for name in names]
    columns = min(len(names), 4, max(1, room // (max(map(len, names)) + 6)))
    _make_room_below(plot, 0.1 + 0.23 * math.ceil(sum(len(name.splitlines()) for name in names) / columns))
    place = "lower center" if len(plot.panels) == 1 else "outside lower center"
    plot.panels[0].figure.legend(lines, names, loc=place, ncols=columns)


def _can_be_drawn(value: float | None) -> bool:
    return value is not None and abs(value) < 1e30


def by_round(
    runs: Mapping[str, Sequence[Mapping[str, Any]]], series: Sequence[Mapping[str, str]], kept: int | None = None
) -> str | None:
    """From lines of rounds.jsonl. `series` has each panel's keys, and what they are called."""
    if not any(_can_be_drawn(line.get(key)) for each in runs.values() for line in each for key in chain(*series)):
        return None
    lines: dict[str, Any] = {}
    with chart(len(series)) as plot:
        for panel, named in zip(plot.panels, series):
            for (run, rounds), (key, title) in product(runs.items(), named.items()):
                if points := [(line["round"], line[key]) for line in rounds if _can_be_drawn(line.get(key))]:
                    name = run or title
                    style = line_style([*lines, name].index(name))
                    (lines[name],) = panel.plot(*zip(*points), marker="o" if len(points) <= 30 else "", ms=4, **style)
            if kept is not None:
                marker = panel.axvline(kept, color="grey", linestyle=":")
            panel.set(title=next(iter(named.values())) if len(named) == 1 else "", xlabel="round")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        lines |= {} if kept is None else {"the round that was kept": marker}
        add_legend(plot, list(lines.values()), list(lines))
    return plot.address


def reliability(histograms: ScoreHistograms, classes: tuple[str, ...]) -> str | None:
    """Stated probability against true share."""
    tables = {classes[index]: table for index in range(len(classes)) if (table := histograms.reliability(index))}
    if not tables:
        return None
    with chart() as plot:
        (panel,) = plot.panels
        panel.plot([0, 1], [0, 1], ":", color="grey")
        keys = []
        for number, (films, said, seen) in enumerate(tables.values()):
            marker = "osD^"[number // 6 % 4]
            panel.scatter(said, seen, 8 + 250 * films / films.sum(), f"C{number}", marker=marker, alpha=0.75)
            keys.append(Line2D([], [], color=f"C{number}", marker=marker, linestyle=""))
        panel.set(xlabel="probability given", ylabel="true share", xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
        add_legend(plot, keys, list(tables))
    return plot.address


def curves(histograms: ScoreHistograms, classes: tuple[str, ...], *, exact: bool = True) -> dict[str, str]:
    """By name: ROC and, from `exact` histograms only, precision-recall. Each has the classes with both sides."""
    roc, precision = {}, {}
    for index, name in enumerate(classes):
        if curve := histograms.curves(index):
            # Smooth curves have thousands of points that the eye cannot tell apart.
            shown = np.flatnonzero(np.diff(np.rint(200 * (curve[0] + curve[1])), prepend=0))
            false, sensitivity, ppv = (each[shown] for each in curve)
            roc[name] = [0, *false], [0, *sensitivity]
            precision[name] = [0, *sensitivity], [ppv[0], *ppv]
    found = {"ROC": _curve(roc, "ROC", "1 − specificity", "sensitivity")} if roc else {}
    if precision and exact:
        found["precision-recall"] = _curve(precision, "Precision–recall", "sensitivity", "PPV", steps=True)
    return found


def _curve(points: Mapping[str, tuple[list, list]], title: str, x: str, y: str, *, steps: bool = False) -> str:
    with chart() as plot:
        (panel,) = plot.panels
        if not steps:
            panel.plot([0, 1], [0, 1], ":", color="grey")
        draw = panel.step if steps else panel.plot
        lines = [draw(*each, **line_style(number))[0] for number, each in enumerate(points.values())]
        panel.set(title=title, xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        add_legend(plot, lines, list(points))
    return plot.address


def intervals(rows: Mapping[str, Sequence[Estimate | None]], series: Sequence[str], axis: str, null: float) -> str:
    """A forest plot. Each row has an estimate for each of the `series`, and `null` is the value that means nothing."""
    titles = [textwrap.fill(title, _LETTERS, max_lines=2) for title in rows]
    heights = [0.8 + len(title.splitlines()) + 0.6 * len(series) for title in titles]  # in lines of text
    with chart(height=0.85 + 0.19 * sum(heights)) as plot:
        (panel,), top, keys = plot.panels, 0.0, {}
        panel.axvline(null, color="grey", linestyle=":")
        for title, height, estimates in zip(titles, heights, rows.values()):
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            panel.text(0, top, title, va="top", transform=panel.get_yaxis_transform(), bbox=backing)
            top += height
            panel.axhline(top - 0.3, color="#e3e8ec", linewidth=1, zorder=0)
            for number, each in enumerate(estimates):
                if each:
                    at = top - 0.6 * (len(series) - number) - 0.3
                    style = {"color": f"C{number}", "marker": "osD^"[number % 4], "markevery": [1]}
                    (keys[series[number]],) = panel.plot([each.low, each.value, each.high], [at] * 3, **style)
        panel.set(xlabel=axis, ylim=(top, 0), yticks=[])
        panel.figure.subplots_adjust(left=0.05)
        panel.spines["left"].set_visible(False)
        panel.locator_params(axis="x", nbins=6)
        if keys and len(series) > 1:
            add_legend(plot, list(keys.values()), list(keys))
    return plot.address


def flow(steps: Sequence[tuple[Sequence[str], bool]]) -> str:
    """A flow chart, from the top down. Each step has its lines of text, and whether it leaves the stream."""
    texts = [
        "\n".join(textwrap.fill(line, _LETTERS - 6 * leaves, subsequent_indent="\u00a0" * 3) for line in lines)
        for lines, leaves in steps
    ]
    tops = np.cumsum([0, *(len(text.splitlines()) + 2.2 for text in texts)])  # in lines of text
    with chart(height=0.175 * tops[-1]) as plot:
        (panel,), stream = plot.panels, []
        panel.set(position=(0, 0, 1, 1), xlim=(0, 1), ylim=(tops[-1] - 1.1, -1.1))
        panel.set_axis_off()
        arrow = {"arrowprops": {"arrowstyle": "-|>", "color": "#56636e", "shrinkA": 0, "shrinkB": 0}}
        for text, top, (_, leaves) in zip(texts, tops, steps):
            box = {"boxstyle": "round,pad=0.4", "facecolor": "#fdf4e8" if leaves else "#f1f5f8", "edgecolor": "#56636e"}
            panel.text(0.17 if leaves else 0.025, top, text, va="top", bbox=box)
            if leaves:
                panel.annotate("", (0.155, top + 0.5), (0.07, top + 0.5), **arrow)
            else:
                stream.append(top)
        for upper, lower in pairwise(stream):
            panel.annotate("", (0.07, lower - 0.35), (0.07, upper), zorder=1, **arrow)
    return plot.address
