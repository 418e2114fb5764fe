"""Who will see what of a hospital's replies, for its log and for the study that it approves."""

import numpy as np

from cxrfed.common.figures import listed
from cxrfed.common.models.parts import Parts
from cxrfed.common.protocol.messages import Description, Plan


def what_is_seen(job: str, secure: bool, private: bool, min_contributors: int) -> str:
    counts = f"The coordinator will see this site's counts of {'patients' if private or job == 'count' else 'films'}"
    if job == "count":
        return f"{counts}, by class."
    results = f"{counts} and its test results{', with privacy noise' * private}."
    if job == "evaluate":
        return results
    if not secure:
        return f"{results} It will also see this site's own update, since secure aggregation is off."
    if min_contributors == 1:
        return f"{results} It will see this site's update wherever no other contributes, as this site's policy allows."
    hidden = f"{results} It will see this site's update only in a sum of {min_contributors} or more."
    if min_contributors > 2:
        return hidden
    return (
        f"{hidden} Where just two hospitals contribute, each can work out the other's update. To prevent that, set "
        "`min_contributors: 3` under `policy:` in site.yaml."
    )


def who_can_subtract(plan: Plan, own: Description, contributors: tuple[int, ...]) -> list[str]:
    """From the number of contributors to each part, as the coordinator announces it."""
    task, parts = plan.model.task, Parts(plan.model, plan.recipe.within_site)
    if len(contributors) != parts.count:
        return []
    sent = parts.sent(np.array(own.weights), contributors, own.min_contributors)
    paired = ((sent > 0) & (np.array(contributors) == 2))[: parts.answers]
    titles = [f'"{task.title(question)}"' for question in np.unique(task.question_of[paired])]
    line = f"Just one other hospital contributes to {listed(titles)}, so each of you can work out the other's update."
    return [line] * bool(titles)
