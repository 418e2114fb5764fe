"""Leaving out of a request the weights that a site already holds."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cxrfed.common.protocol.held_weights import Recent
from cxrfed.common.protocol.messages import Weights


@dataclass(frozen=True)
class _Ema:
    fingerprint: str
    recipe: Weights  # names the earlier EMA, and holds the latest weights
    latest: str


class HeldWeights:
    def __init__(self) -> None:
        self._held: dict[str, Recent[None]] = defaultdict(Recent)
        self._ema: _Ema | None = None

    def note_ema(self, result: Weights, earlier: Weights, latest: Weights, share: float) -> None:
        """A site that holds `earlier` is then sent `latest`, which its next round of training needs anyway."""
        recipe = Weights(latest.layout, latest.vector, held=earlier.fingerprint(), ema_share=share)
        self._ema = _Ema(result.fingerprint(), recipe, latest.fingerprint())

    def for_site(self, site: str, weights: Weights, fingerprint: str) -> Weights:
        """If the site turns out not to hold what this names, it says so, and `forget` makes the next one whole."""
        recent, ema = self._held[site], self._ema
        if fingerprint in recent.items:
            weights = Weights(weights.layout, np.zeros(0, np.float32), held=fingerprint)
        elif ema and ema.fingerprint == fingerprint and ema.recipe.held and ema.recipe.held in recent.items:
            recent.use(ema.recipe.held, None)
            recent.use(ema.latest, None)
            weights = ema.recipe
        recent.use(fingerprint, None)
        return weights

    def forget(self, site: str) -> None:
        self._held.pop(site, None)
