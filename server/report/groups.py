"""The results of one site or of several, read alike whether or not they carry privacy noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.metrics.noisy import NoisyMetrics
from cxrfed.common.metrics.summary import Figures, Metrics
from cxrfed.common.protocol.messages import NoisyScores, Scores
from cxrfed.common.storage import to_plain
from cxrfed.common.task.calls import Calls
from cxrfed.server.report.subgroups import by_subgroup


class Group:
    def __init__(
        self,
        calls: Calls,
        replies: Sequence[Scores | NoisyScores],
        pooled: ScoreHistograms | None = None,
        placements: np.ndarray | None = None,
    ) -> None:
        self.calls, self.replies, self.pooled = calls, replies, pooled
        exact = [reply for reply in replies if isinstance(reply, Scores)]
        self.withheld = [calls.task.labels[label] for label in sorted({i for reply in exact for i in reply.withheld})]
        self.metrics: Figures
        if noisy := [reply.tally for reply in replies if isinstance(reply, NoisyScores)]:
            self.metrics = NoisyMetrics(noisy, calls)
        else:
            self.metrics = Metrics.of_sites([reply.tally for reply in exact], calls, pooled, placements)

    def summary(self) -> dict[str, Any]:
        """One entry of metrics.json."""
        return self.metrics.summary() | {"withheld": self.withheld}


@dataclass(frozen=True)
class SiteResults:
    together: Group  # the training sites
    sites: dict[str, Group]
    external: dict[str, Group]
    untested: dict[str, str]  # why

    @property
    def outside(self) -> "SiteResults":
        """The external sites, taken as a federation of their own."""
        replies = [reply for group in self.external.values() for reply in group.replies]
        return SiteResults(Group(self.together.calls, replies), self.external, {}, {})

    def _within(self) -> dict[str, Any]:
        def plain(estimate: Estimate | None) -> dict[str, float] | None:
            return to_plain(estimate) if estimate else None

        whole, task = self.together.metrics, self.together.calls.task
        by_site = {name: auroc for name, site in self.sites.items() if (auroc := site.metrics.lead())}
        worst = min(by_site, key=lambda name: by_site[name].value, default=None)
        return {
            "healthy_against_sick": plain(whole.healthy_against_sick()),
            "mean_auroc": plain(whole.mean_auroc()),
            "pairs": {pair.title: plain(auroc) for pair, auroc in zip(task.pairs, whole.pair_aurocs())},
            "worst_site": None if worst is None else {"name": worst, "auroc": plain(by_site[worst])},
            "classes": {task.classes[index]: plain(whole.class_within_sites(index)) for index in task.named},
            "among_sick": {task.classes[index]: plain(whole.among_sick(index)) for index in task.named},
        }

    def summary(self) -> dict[str, Any]:
        """`test` in metrics.json."""
        return {
            "within": self._within(),
            "all": self.together.summary(),
            "sites": {name: group.summary() for name, group in self.sites.items()},
            "external": {name: group.summary() for name, group in self.external.items()},
            "external_within": self.outside._within(),
            "by": by_subgroup(self.together.replies, self.together.calls),
            "external_by": by_subgroup(self.outside.together.replies, self.together.calls),
        }
