"""Leaving out of a request what a site already holds of its weights."""

from collections import defaultdict

import numpy as np

from cxrfed.common.protocol.held_weights import Recent
from cxrfed.common.protocol.messages import Change, Weights


class HeldWeights:
    def __init__(self) -> None:
        self._held: dict[str, Recent[None]] = defaultdict(Recent)
        self.changes: Recent[Change] = Recent()  # by the fingerprint of the weights that each leads to

    def for_site(self, site: str, weights: Weights, fingerprint: str) -> Weights:
        """If the site turns out not to hold what this names, it says so, and `forget` makes the next one whole."""
        recent, change, nothing = self._held[site], self.changes.items.get(fingerprint), np.zeros(0, np.float32)
        if fingerprint in recent.items:
            weights = Weights(weights.layout, nothing, held=fingerprint)
        elif change and change.since in recent.items:
            recent.use(change.since, None)
            weights = Weights(weights.layout, nothing, held=fingerprint, change=change)
        recent.use(fingerprint, None)
        return weights

    def forget(self, site: str) -> None:
        self._held.pop(site, None)
