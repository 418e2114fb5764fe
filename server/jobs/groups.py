"""The results of one site or of several, read alike whether or not they carry privacy noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.noisy import NoisyMetrics
from cxrfed.common.metrics.subgroups import SUBGROUPS
from cxrfed.common.metrics.summary import Figures, Metrics, MetricsSummary
from cxrfed.common.protocol.messages import NoisyScores, Scores
from cxrfed.common.task.calls import Calls
from cxrfed.server.report.results import FinalTest, SiteAuroc, WithinSites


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

    def summary(self) -> MetricsSummary:
        return cast(MetricsSummary, self.metrics.summary() | {"withheld": self.withheld})

    def by_subgroup(self) -> dict[str, dict[str, MetricsSummary]]:
        """By sex, age band and view, added over the sites that shared each."""
        shared = [each for reply in self.replies if isinstance(reply, Scores) for each in reply.subgroups]
        found: dict[str, dict[str, MetricsSummary]] = {}
        for index, (attribute, names) in enumerate(SUBGROUPS.items()):
            for code, name in enumerate(names):
                if tallies := [each.tally for each in shared if (each.attribute, each.subgroup) == (index, code)]:
                    summary = Metrics.of_sites(tallies, self.calls).summary() | {"sites": len(tallies)}
                    found.setdefault(attribute, {})[name] = cast(MetricsSummary, summary)
        return found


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

    def _within(self) -> WithinSites:
        whole, task = self.together.metrics, self.together.calls.task
        by_site = [SiteAuroc(name, auroc) for name, site in self.sites.items() if (auroc := site.metrics.lead())]
        return WithinSites(
            healthy_against_sick=whole.healthy_against_sick(),
            mean_auroc=whole.mean_auroc(),
            pairs={pair.title: auroc for pair, auroc in zip(task.pairs, whole.pair_aurocs())},
            worst_site=min(by_site, key=lambda site: site.auroc.value, default=None),
            classes={task.classes[index]: whole.class_within_sites(index) for index in task.named},
            among_sick={task.classes[index]: whole.among_sick(index) for index in task.named},
        )

    def summary(self) -> FinalTest:
        outside = self.outside
        return FinalTest(
            all=self.together.summary(),
            sites={name: group.summary() for name, group in self.sites.items()},
            external={name: group.summary() for name, group in self.external.items()},
            within=self._within(),
            external_within=outside._within(),
            by=self.together.by_subgroup(),
            external_by=outside.together.by_subgroup(),
        )
