"""One summary from several seeds' results on the same films."""

from collections.abc import Mapping, Sequence
from typing import Any

from cxrfed.common.figures import estimate_in, figure_name, figures_in
from cxrfed.common.intervals import over_seeds
from cxrfed.common.metrics.summary import BY_CLASS


def mean_summary(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """It has a figure only if every seed has it, and an accuracy only if they give the same answers."""
    fullest = max(summaries, key=lambda each: len(each["confusion_columns"]))
    alike = all(each["confusion_columns"] == fullest["confusion_columns"] for each in summaries)
    mean = {key: fullest[key] for key in ("n", "healthy", "focus", "classes_left_out", "confusion_columns")}
    mean |= {name: {} for name in (*BY_CLASS, "pairs", "sd")}
    mean["intervals"] = {name: {} for name in (*BY_CLASS, "pairs")}
    for name, label in figures_in(fullest):
        values, intervals = (mean[name], mean["intervals"][name]) if label else (mean, mean["intervals"])
        values[label or name] = intervals[label or name] = None
        seeds = [found for each in summaries if (found := estimate_in(each, name, label))]
        if len(seeds) == len(summaries) and (alike or label or not name.endswith("accuracy")):
            estimate, mean["sd"][figure_name(name, label)] = over_seeds(seeds)
            values[label or name], intervals[label or name] = estimate.value, [estimate.low, estimate.high]
    return mean | {"balanced_accuracy_by_seed": [each["balanced_accuracy"] for each in summaries]}
