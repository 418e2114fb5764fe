"""What a film can be flagged for, and `--threshold`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrfed.client.inference.prevalence import parse_shares
from cxrfed.common.errors import InputError
from cxrfed.common.figures import listed
from cxrfed.common.intervals import proportion
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.metrics.thresholds import one_each
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.storage import to_plain
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import Task, having


@dataclass(frozen=True)
class Target:
    """An answer that says something is wrong: sick, a disease, or a finding."""

    task: Task
    answer: int

    @property
    def name(self) -> str:
        return self.task.answers[self.answer]

    @property
    def classes(self) -> np.ndarray:
        return self.task.sides[self.answer]

    @property
    def question(self) -> int:
        return int(self.task.question_of[self.answer])

    def indistinct(self, calls: Calls) -> list[int]:
        """The pairs with this answer that the model does not tell apart."""
        return [pair for pair in sorted(calls.indistinct) if self.answer in self.task.pairs[pair].answers]

    def sides(self, labels: np.ndarray) -> list[np.ndarray]:
        """[film]: those known to have it, and those known not to."""
        return [having(labels, side) for side in self.task.within(self.task.against_the_rest(self.classes))]

    def flagged(self, films: ScoredFilms) -> np.ndarray:
        return np.asarray(self.classes[films.predictions].any(axis=1))

    def rates(self, films: ScoredFilms) -> dict[str, Any]:
        """Each with its interval, from one film a patient. None where there is no such patient."""
        flagged, (positive, negative) = self.flagged(films), self.sides(films.labels)
        found: dict[str, Any] = {}
        for name, hits, among in (
            ("flagged", flagged, np.ones(len(flagged), bool)),
            ("sensitivity", flagged, positive),
            ("specificity", ~flagged, negative),
        ):
            own = hits[one_each(films.patients, among)]
            found[name] = to_plain(proportion(own.mean(), len(own))) | {"patients": len(own)} if len(own) else None
        return found


def describe_rates(rates: dict[str, Any], before: dict[str, Any] | None = None) -> Iterator[str]:
    for name in ("flagged", "sensitivity", "specificity"):
        if now := rates[name]:
            earlier = f"; it was {before[name]['value']:.2f}" if before else ""
            interval = f"{now['value']:.2f} ({now['low']:.2f}–{now['high']:.2f})"
            yield f"  {name}: {interval} on {now['patients']:,} patients{earlier}"
        else:
            yield f"  {name}: not known without labelled films {'of' if name == 'sensitivity' else 'free of'} it"


def targets(task: Task) -> list[Target]:
    """Every answer but the healthy one and a finding's absence."""
    wrong = np.isin(np.arange(len(task.classes)), [index for index in task.named if index != task.healthy])
    return [Target(task, answer) for answer, side in enumerate(task.sides) if (side & wrong).any()]


def leading_targets(task: Task) -> list[Target]:
    """A question's positive answer speaks for it."""
    return [each for each in targets(task) if task.questions[each.question].positive in (None, each.name)]


def find_target(task: Task, name: str | None, option: str) -> Target:
    """Without a name, sick against healthy."""
    known, label = targets(task), task.find_label(name or "")
    if name is None and task.healthy is not None:
        return known[0]
    for target in known:
        if label is not None and (task.members[label] == target.classes).all():
            return target
    cause = "the model has no cut-off between healthy and sick" if name is None else f"{name!r} has no cut-off"
    raise InputError(f"{option}: {cause}. Name {listed([each.name for each in known], 'or')}.")


def with_threshold(thresholds: dict[str, float], target: Target, value: float) -> dict[str, float]:
    """It replaces any other of its question, which would compete with it."""
    rivals = target.task.questions[target.question].answers
    return {name: each for name, each in thresholds.items() if name not in rivals} | {target.name: value}


def at_thresholds(model: SavedModel, text: str) -> SavedModel:
    """With those of `--threshold`."""
    record = model.record
    given, thresholds, questions = parse_shares(text, "--threshold"), record.thresholds, set()
    for name, value in given.items() if isinstance(given, dict) else [(None, given)]:
        target = find_target(record.task, name, "--threshold")
        if not 0 < value < 1:
            raise InputError(f"--threshold: {value:g} is not a probability. Give one between 0 and 1, such as 0.3.")
        if target.indistinct(model.calls):
            raise InputError(
                f"--threshold: the model is not shown to recognise {target.name}, so it never calls that. "
                "`flwr-client calibrate` can confirm it on your own labelled films."
            )
        if target.question in questions:
            raise InputError(f"--threshold: gives two for {record.task.title(target.question)}. Keep one.")
        questions.add(target.question)
        thresholds = with_threshold(thresholds, target, value)
    return model.with_record(dataclasses.replace(record, thresholds=thresholds))
