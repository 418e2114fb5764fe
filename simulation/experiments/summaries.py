"""One summary from several seeds' results on the same films."""

from typing import Any

import numpy as np

_SAME_FOR_EVERY_SEED = ("n", "confusion_rows", "withheld", "healthy")
# These follow from the calls, which may differ by seed.
_OF_THE_FIRST_SEED = ("confusion_columns", "focus", "classes_left_out")


def over_seeds(values: list[Any]) -> Any:
    """The mean of those that are defined. Intervals are averaged too: more seeds do not make more patients."""
    if isinstance(values[0], dict):
        return {key: over_seeds([each.get(key) for each in values]) for key in values[0]}
    defined = [each for each in values if each is not None]
    return np.mean(defined, axis=0).tolist() if defined else None


def mean_summary(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    alike = all(each["confusion_columns"] == summaries[0]["confusion_columns"] for each in summaries)
    kept = (*_SAME_FOR_EVERY_SEED, *_OF_THE_FIRST_SEED, *["confusion"] * (not alike))
    fixed = {key: summaries[0][key] for key in kept if key in summaries[0]}
    means = over_seeds([{key: value for key, value in each.items() if key not in fixed} for each in summaries])
    return fixed | means | {"balanced_accuracy_by_seed": [each["balanced_accuracy"] for each in summaries]}
