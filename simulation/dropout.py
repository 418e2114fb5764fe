"""Simulated sites that miss rounds."""

import hashlib

from cxrfed.server.federation.clock import VirtualClock
from cxrfed.server.federation.progress import Progress

# In the simulation's own time. A round that lacks its quorum waits this long, and the sites are back.
_AWAY_SECONDS = 600.0


class Dropout:
    def __init__(self, chance: float, seed: int, progress: Progress) -> None:
        self.clock = VirtualClock()
        self._chance, self._seed, self._progress = chance, seed, progress
        self._round, self._began = 0, 0.0

    def is_away(self, site: str) -> bool:
        """Follows from the seed, the site and the round, so that a run can be repeated."""
        if not (self._chance and self._progress.in_round):
            return False
        if self._round != self._progress.round:
            self._round, self._began = self._progress.round, self.clock.now()
        digest = hashlib.sha256(repr(("dropout", self._seed, site, self._round)).encode()).digest()
        return int.from_bytes(digest[:8]) / 2**64 < self._chance and self.clock.now() - self._began < _AWAY_SECONDS
