"""Plots, as addresses that hold their own picture."""

import base64
import io
import math
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageOps

from cxrfed.common.metrics.histograms import ScoreHistograms

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Okabe and Ito's colours, which colour-blind readers can tell apart.
    "axes.prop_cycle": "cycler(color=['#0072B2', '#E69F00', '#D55E00', '#009E73', '#CC79A7', '#56B4E9'])",
}


# Matplotlib's styles are global, and the console draws in a thread beside a job.
_DRAWING = threading.Lock()


@dataclass
class Plot:
    panels: Any
    address: str = ""


@contextmanager
def two_panels() -> Iterator[Plot]:
    with _DRAWING, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so a letter that Matplotlib's font lacks does no harm.
        warnings.filterwarnings("ignore", "Glyph")
        canvas = Figure(figsize=(8.6, 3.2), layout="constrained")
        plot = Plot(canvas.subplots(1, 2))
        yield plot
        picture = io.BytesIO()
        canvas.savefig(picture, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    plot.address = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def picture(grey: Image.Image) -> str:
    small, file = ImageOps.contain(grey, (320, 320)), io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


LEARNING = ({"val_auroc": "Validation AUROC within sites"}, {"train_loss": "Training loss"})


def _style(number: int) -> dict[str, Any]:
    """There are six colours, so later lines differ in their dashes."""
    return {"color": f"C{number}", "linestyle": ("-", "--", ":", "-.")[number // 6 % 4]}


def _legend(plot: Plot, lines: Sequence[Any], names: Sequence[str]) -> None:
    figure = plot.panels[0].figure
    # A row has room for about 105 letters, and a sample of the line takes six.
    columns = min(len(names), 4, max(1, 105 // (max(map(len, names)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(names) / columns))
    figure.legend(lines, names, loc="outside lower center", ncols=columns)


def _can_be_drawn(value: float | None) -> bool:
    return value is not None and abs(value) < 1e30


def by_round(
    runs: Mapping[str, Sequence[Mapping[str, Any]]], series: Sequence[Mapping[str, str]], kept: int | None = None
) -> str | None:
    """Two panels from lines of rounds.jsonl. `series` has each panel's keys, and what they are called."""
    lines: dict[str, Any] = {}
    with two_panels() as plot:
        for panel, named in zip(plot.panels, series):
            for (run, rounds), (key, title) in product(runs.items(), named.items()):
                if points := [(line["round"], line[key]) for line in rounds if _can_be_drawn(line.get(key))]:
                    name = run or title
                    style = _style([*lines, name].index(name))
                    (lines[name],) = panel.plot(*zip(*points), marker="o" if len(points) <= 30 else "", ms=4, **style)
            if kept is not None:
                marker = panel.axvline(kept, color="grey", linestyle=":")
            panel.set(title=next(iter(named.values())) if len(named) == 1 else "", xlabel="round")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if drawn := bool(lines):
            lines |= {} if kept is None else {"the round that was kept": marker}
            _legend(plot, list(lines.values()), list(lines))
    return plot.address if drawn else None


def reliability(histograms: ScoreHistograms, classes: tuple[str, ...]) -> str | None:
    """Stated probability against true share."""
    tables = {classes[index]: table for index in range(len(classes)) if (table := histograms.reliability(index))}
    if not tables:
        return None
    with two_panels() as plot:
        panel, spare = plot.panels
        panel.plot([0, 1], [0, 1], ":", color="grey")
        keys = []
        for number, (films, said, seen) in enumerate(tables.values()):
            marker = "osD^"[number // 6 % 4]
            panel.scatter(said, seen, 8 + 250 * films / films.sum(), f"C{number}", marker=marker, alpha=0.75)
            keys.append(Line2D([], [], color=f"C{number}", marker=marker, linestyle=""))
        panel.set(xlabel="probability given", ylabel="true share", xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
        spare.legend(keys, list(tables), loc="center left", ncols=math.ceil(len(keys) / 10))
        spare.set_axis_off()
    return plot.address


def curves(histograms: ScoreHistograms, classes: tuple[str, ...], *, exact: bool = True) -> str | None:
    """For each class that has films on both sides: ROC and, from `exact` histograms only, precision-recall."""
    drawable = {classes[index]: curve for index in range(len(classes)) if (curve := histograms.curves(index))}
    if not drawable:
        return None
    with two_panels() as plot:
        roc, precision = plot.panels
        roc.plot([0, 1], [0, 1], ":", color="grey")
        lines = []
        for number, (false, sensitivity, ppv) in enumerate(drawable.values()):
            # Smooth curves have thousands of points that the eye cannot tell apart.
            shown = np.flatnonzero(np.diff(np.rint(200 * (false + sensitivity)), prepend=0))
            lines += roc.plot([0, *false[shown]], [0, *sensitivity[shown]], **_style(number))
            precision.step([0, *sensitivity[shown]], [ppv[shown[0]], *ppv[shown]], **_style(number))
        limits = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
        roc.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity", **limits)
        precision.set(title="Precision–recall", xlabel="sensitivity", ylabel="PPV", **limits)
        precision.set_visible(exact)
        _legend(plot, lines, list(drawable))
    return plot.address
