"""Which sites contribute to which part of the model, from what they declare, and what follows from that."""

import logging
from dataclasses import dataclass

import numpy as np

from cxrfed.common.errors import InputError
from cxrfed.common.figures import listed, which_sites
from cxrfed.common.protocol.messages import Plan
from cxrfed.common.protocol.sums import weighing_films
from cxrfed.common.records.parts import Parts, holds_pairs
from cxrfed.common.task.task import Task
from cxrfed.server.federation.federation import Federation

log = logging.getLogger(__name__)


class NothingToLearn(InputError):
    """Found before round 1."""


@dataclass(frozen=True)
class Contributors:
    offered: dict[str, np.ndarray]  # by training site, [part]: its weights if nothing were withheld
    sent: dict[str, np.ndarray]
    counts: tuple[int, ...]  # [part]: the sites that send it

    @property
    def sites(self) -> set[str]:
        """Those that have something to train."""
        return {name for name, weights in self.sent.items() if weights.any()}


def contributors(federation: Federation) -> Contributors:
    """A site that leaves a part may leave too few for another, so this goes on until none does."""
    plan, roster = federation.plan, federation.roster
    parts = Parts(plan.model, plan.recipe.within_site)
    declared = {name: roster.descriptions[name] for name in roster.trainers}
    sent = offered = {name: np.array(each.weights) for name, each in declared.items()}
    before = None
    while before != (counts := tuple(sum((each > 0 for each in sent.values()), np.zeros(parts.count, int)).tolist())):
        sent = {name: parts.sent(offered[name], counts, each.min_contributors) for name, each in declared.items()}
        before = counts
    return Contributors(offered, sent, counts)


def by_answer(task: Task, weights: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """The sites that have each answer's part."""
    return {answer: sorted(name for name in weights if weights[name][part]) for part, answer in enumerate(task.answers)}


def holders(federation: Federation, *, with_those_who_left: bool = False) -> list[list[str]]:
    """[pair]: the sites at which it can be learnt without comparing one site with another."""
    plan, roster = federation.plan, federation.roster
    held = {}
    for name in sorted(roster.descriptions.keys() - roster.external) if with_those_who_left else roster.trainers:
        declared = roster.descriptions[name]
        held[name] = holds_pairs(plan.model, weighing_films(plan.recipe, declared.films[0], declared.withheld[0]))
    return [[name for name in held if held[name][index]] for index in range(len(plan.model.task.pairs))]


def of_pairs(task: Task, held_by: list[list[str]], trained: dict[str, list[str]]) -> list[list[str]]:
    """[pair]: those of its holders that trained both its answers."""
    return [
        [name for name in names if all(name in trained.get(task.answers[answer], ()) for answer in pair.answers)]
        for pair, names in zip(task.pairs, held_by)
    ]


def exposures(plan: Plan, trained: list[dict[str, list[str]]]) -> list[str]:
    """Who can work out whose update in a secure run, from each round's contributors by answer."""
    task, questions = plan.model.task, dict[tuple[str, ...], dict[str, None]]()
    for line in trained if plan.min_contributors > 1 else ():
        for answer, names in line.items():
            if 0 < len(names) <= 2:
                title = task.title(task.question_of[task.answers.index(answer)])
                questions.setdefault(tuple(names), {})[f'"{title}"'] = None
    return [
        f"Just {listed(names)} contribute to {listed(list(titles))}, so each can work out the other's update, as in "
        "any federation of two. The coordinator sees only their sum."
        if len(names) == 2
        else f"Only {names[0]} contributes to {listed(list(titles))}, "
        "and its policy lets the coordinator see that update."
        for names, titles in questions.items()
    ]


def _why_withheld(federation: Federation, names: list[str]) -> str:
    """The cause, and then the remedies, the simplest first."""
    needed = {name: federation.roster.descriptions[name].min_contributors for name in names}
    most, asked = max(needed.values()), federation.plan.min_contributors
    cause = f"only {listed(names)} {'has' if len(names) == 1 else 'have'} enough patients of both"
    if most > asked:
        strict = listed([name for name in names if needed[name] == most])
        return (
            f"{cause}, and the policy at {strict} demands {most} contributors. Ask them to lower it "
            "(policy.min_contributors or require_secure_aggregation), or invite more sites that hold both."
        )
    if asked > 2 and len(names) > 1:
        return (
            f"{cause}, and secure_aggregation=true demands {asked} contributors. Leave that setting out, so that two "
            "are enough, or invite another site that holds both."
        )
    return (
        f"{cause}, and secure aggregation needs {most} contributors to hide what each has learnt. Invite "
        f"another site that holds both, or ask {listed(names)} to let you see that part of its update, with "
        "`allow_unhidden_parts: true` under `policy:` in its site.yaml. A simulation can add secure_aggregation=false."
    )


def _why_not_held(federation: Federation) -> str:
    if federation.plan.privacy.on:
        return (
            "no site has enough training patients of both to show through the privacy noise. Raise privacy.epsilon, "
            "or add patients."
        )
    return (
        "no site has enough training patients of both (policy.min_patients of each, 5 by default). Add the missing "
        "patients at a site, or invite one that holds both."
    )


def announce_contributors(federation: Federation) -> None:
    """Says what can be learnt, and from whom. Raises NothingToLearn if that is nothing."""
    plan, found = federation.plan, contributors(federation)
    task, held_by, trained = plan.model.task, holders(federation), by_answer(plan.model.task, found.sent)
    lines = []
    for pair, holding, names in zip(task.pairs, held_by, of_pairs(task, held_by, trained)):
        offering = [name for name, weights in found.offered.items() if weights[list(pair.answers)].all()]
        if names:
            lines.append(f"{pair.title}: will be learnt from {which_sites(names, federation.roster.descriptions)}.")
        elif not plan.recipe.within_site and trained[task.answers[pair.answers[0]]]:
            lines.append(f"{pair.title}: no site has patients of both, so the model may learn the scanner instead.")
        else:
            able = holding if plan.recipe.within_site else offering
            why = _why_withheld(federation, able) if able else _why_not_held(federation)
            lines.append(f"{pair.title}: cannot be learnt, since {why}")
    if not found.sites:
        raise NothingToLearn("Nothing can be learnt, so no round was run and there is no model.", *lines)
    lines += [
        f"{name} does not train, and only tests the model. To train, it needs controls: enough patients of a second "
        "class, such as healthy ones."
        for name, weights in found.offered.items()
        if not weights.any()
    ]
    for line in lines + exposures(plan, [trained]):
        log.info(line)
