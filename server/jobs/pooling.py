"""Figures that rank the films of several sites together. They come from sums, which are secure if the run's are."""

from collections.abc import Mapping

import numpy as np

from cxrfed.common.metrics.bins import BINS
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.protocol.messages import BinScores, Evaluate, NoisyScores, RankScores, Scores
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Sum
from cxrfed.server.jobs.groups import Group


def summed_histograms(
    federation: Federation, request: BinScores, sites: list[str], *, partly: bool = False
) -> ScoreHistograms | None:
    """None if the sum fails or, unless `partly` will do, lacks one of these sites. A withheld part is empty."""
    total = federation.sum(request, sites, quorum=False)
    if not isinstance(total, Sum) or not (partly or set(sites) <= set(total.sites)):
        return None
    return ScoreHistograms(total.vector.reshape(-1, 2, BINS).clip(min=0))


def pooled_group(federation: Federation, asked: Evaluate, replies: Mapping[str, Scores | NoisyScores]) -> Group:
    """The sites that gave these replies, together."""
    calls, each = asked.decision.calls(federation.plan.model.task), list(replies.values())
    holders = [name for name, reply in replies.items() if isinstance(reply, Scores) and reply.tally.films.any()]
    # One site's own AUROC is exact, and only the unblanked films get curves.
    if len(holders) < 1 + asked.blank_lungs or not calls.pooled:
        return Group(calls, each)
    about = asked.plan, asked.weights, asked.split, asked.blank_lungs, asked.decision
    pooled = summed_histograms(federation, BinScores(*about), holders)
    placements: np.ndarray | None = None
    if pooled and len(holders) > 1 and any(map(pooled.has_both_sides, calls.pooled)):
        total = federation.sum(RankScores(*about, pooled=pooled.counts), holders, quorum=False)
        if isinstance(total, Sum):
            placements = total.vector.reshape(-1, 2)
    return Group(calls, each, pooled, placements)
