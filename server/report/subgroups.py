"""Results by sex, age band and view, added over the sites."""

from collections.abc import Sequence
from typing import Any

from cxrfed.common.metrics.subgroups import SUBGROUPS
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.protocol.messages import NoisyScores, Scores
from cxrfed.common.task.calls import Calls


def by_subgroup(replies: Sequence[Scores | NoisyScores], calls: Calls) -> dict[str, dict[str, Any]]:
    """By attribute and subgroup: an entry as in metrics.json, with the number of sites that shared it."""
    shared = [each for reply in replies if isinstance(reply, Scores) for each in reply.subgroups]
    found: dict[str, dict[str, Any]] = {}
    for index, (attribute, names) in enumerate(SUBGROUPS.items()):
        for code, name in enumerate(names):
            if tallies := [each.tally for each in shared if (each.attribute, each.subgroup) == (index, code)]:
                summary = Metrics.of_sites(tallies, calls).summary()
                found.setdefault(attribute, {})[name] = summary | {"sites": len(tallies)}
    return found
