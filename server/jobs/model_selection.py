"""What the coordinator decides between rounds: the rate, the round to keep, and when to stop."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cxrfed.common.config.training import Recipe
from cxrfed.common.intervals import Z
from cxrfed.server.jobs.checkpoint import RunHistory, SiteFigures


def learning_rate(recipe: Recipe, rounds: list[dict[str, Any]]) -> float:
    """The paper's rule: a tenth, whenever the loss has not fallen for `plateau_patience` rounds."""
    watched = "val_loss" if any(line["val_films"] for line in rounds) else "train_loss"
    rate, best, stalled = recipe.learning_rate, np.inf, 0
    for loss in (line[watched] for line in rounds):
        if loss is not None and recipe.plateau_patience is not None:
            best, stalled = (loss, 0) if loss < best else (best, stalled + 1)
            if stalled >= max(1, recipe.plateau_patience):
                rate, stalled = max(rate / 10, 1e-12), 0
    return rate


def within_sites(by_site: Mapping[str, SiteFigures], figure: str) -> float | None:
    """The weighted mean of the sites' own figures."""
    if not (parts := [site[figure] for _, site in sorted(by_site.items()) if figure in site]):
        return None
    values, weights = np.array(parts).T
    return round(float(np.average(values, weights=weights)), 6)


def beats_kept(new: Mapping[str, SiteFigures], kept: Mapping[str, SiteFigures], keep_by: str) -> bool:
    """At the sites that judged both rounds. A tie goes to the later round, but by AU-PRC to the earlier."""
    shared = new.keys() & kept.keys()
    now, before = (within_sites({name: each[name] for name in shared}, keep_by) for each in (new, kept))
    if now is None or before is None:
        return within_sites(new, keep_by) is not None or within_sites(kept, keep_by) is None
    return now > before if keep_by == "auprc" else now >= before


def _clearly_worse(new: Mapping[str, SiteFigures], earlier: Mapping[str, SiteFigures]) -> bool:
    """Whether the AUROC within sites is below the earlier round's 95% interval, at the sites that judged both."""
    shared = [name for name in new.keys() & earlier.keys() if "auroc" in new[name] and "auroc" in earlier[name]]
    now, before = (within_sites({name: each[name] for name in shared}, "auroc") for each in (new, earlier))
    if now is None or before is None:
        return False
    # A site's weight is nm / (n + m), and Mann and Whitney's variance at an AUROC of 0.5 is a twelfth of its inverse.
    variance = before * (1 - before) / (3 * sum(earlier[name]["auroc"][1] for name in shared))
    return now < before - Z * variance**0.5


def prefers_later_rounds(recipe: Recipe) -> bool:
    """Under a cosine schedule later rounds are steadier, so an earlier one must be better by more than luck."""
    return recipe.keep_by == "auroc" and recipe.schedule == "cosine" and recipe.stop_patience is None


def keeps_round(new: Mapping[str, SiteFigures], history: RunHistory, recipe: Recipe) -> bool:
    """The model that the run started from is a candidate too, as round 0."""
    earlier = [history.start, *(line.get("val_by_site", {}) for line in history.rounds)]
    if prefers_later_rounds(recipe):
        if within_sites(new, "auroc") is None:
            # Nobody could judge it, so it shares the lot of the round that it goes on from.
            return history.kept_round == len(history.rounds)
        return not any(_clearly_worse(new, each) for each in earlier)
    return beats_kept(new, earlier[history.kept_round], recipe.keep_by)


def has_stalled(recipe: Recipe, history: RunHistory) -> bool:
    """An extension starts with its patience whole."""
    waited = len(history.rounds) - max([history.kept_round, *history.extended_after])
    return recipe.stop_patience is not None and waited >= recipe.stop_patience
