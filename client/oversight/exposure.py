"""Who will see what of a hospital's replies. Its client enforces, logs and shows for approval this one account."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cxrfed.client.config.policy import IN_POLICY, Policy
from cxrfed.common.figures import listed
from cxrfed.common.protocol.messages import Code, Description, Plan
from cxrfed.common.records.parts import Parts

_REFUSALS = {
    Code.NEEDS_SECURE_SUM: "`min_contributors` and `require_secure_aggregation` both demand it.",
    Code.UNMASKED_UPDATE: f"To allow that, add `allow_unmasked_updates: true` {IN_POLICY}.",
}


@dataclass(frozen=True, kw_only=True)
class Exposure:
    policy: Policy
    job: str
    private: bool
    masked: bool
    by_the_run: int  # the contributors that it asks for

    @classmethod
    def of(cls, plan: Plan, policy: Policy, *, simulated: bool = False) -> Self:
        """A simulation may keep to the rules of secure aggregation without its masks."""
        masked = plan.secure or (simulated and plan.min_contributors > 1)
        job, private = plan.study.job, plan.privacy.on
        return cls(policy=policy, job=job, private=private, masked=masked, by_the_run=plan.min_contributors)

    @property
    def contributors(self) -> int:
        """The fewest in a sum that holds this site's update."""
        return self.policy.contributors_needed(self.by_the_run) if self.masked or self.by_the_run > 1 else 1

    @property
    def refusal(self) -> Code | None:
        """Of a site that is not only tested on."""
        if self.masked or self.job == "count":
            return None
        if self.policy.needs_secure_sums:
            return Code.NEEDS_SECURE_SUM
        return Code.UNMASKED_UPDATE if self.job == "train" and self.policy.refuses_unmasked else None

    def __str__(self) -> str:
        if self.refusal:
            seen = "this site's own update" if self.job == "train" else "this site's own scores"
            return (
                f"Secure aggregation is off, so the coordinator would see {seen}. The client will refuse, unless the "
                f"site is only tested on. {_REFUSALS[self.refusal]}"
            )
        counted = "patients" if self.private or self.job == "count" else "films"
        counts = f"The coordinator will see this site's counts of {counted}"
        if self.job == "count":
            return f"{counts}, by class."
        results = f"{counts} and its test results{', with privacy noise' if self.private else ''}."
        return results if self.job == "evaluate" else f"{results} {self._of_the_update()}"

    def _of_the_update(self) -> str:
        if not self.masked:
            return "It will also see this site's own update, since secure aggregation is off."
        if self.contributors == 1:
            return "It will see this site's update wherever no other contributes, as this site's policy allows."
        hidden = f"It will see this site's update only in a sum of {self.contributors} or more."
        if self.contributors > 2:
            return hidden
        return (
            f"{hidden} Where just two hospitals contribute, each can work out the other's update. To prevent that, set "
            f"`min_contributors: 3` {IN_POLICY}."
        )


def who_can_subtract(plan: Plan, own: Description, contributors: tuple[int, ...]) -> list[str]:
    """From the number of contributors to each part, as the coordinator announces it."""
    task, parts = plan.model.task, Parts(plan.model, plan.recipe.within_site)
    if len(contributors) != parts.count:
        return []
    sent = parts.sent(np.array(own.weights), contributors, own.min_contributors)
    paired = ((sent > 0) & (np.array(contributors) == 2))[: parts.answers]
    titles = [f'"{task.title(question)}"' for question in np.unique(task.question_of[paired])]
    if not titles:
        return []
    return [f"Just one other hospital contributes to {listed(titles)}, so each of you can work out the other's update."]
