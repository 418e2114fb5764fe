"""The parts of an update, each averaged over contributors of its own: each answer's output, and then each stage."""

from dataclasses import dataclass

import numpy as np

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.task.task import Task


def stage_answers(spec: ModelSpec) -> np.ndarray:
    """[stage, answer]. In a hierarchy each question has a whole network of its own."""
    task = spec.task
    if spec.hierarchy == "flat":
        return np.ones((1, len(task.answers)), bool)
    return np.arange(len(task.questions))[:, None] == task.question_of


def class_answers(task: Task) -> np.ndarray:
    """[class]: its number as an answer."""
    return np.array([task.answers.index(name) for name in task.classes])


def output_answers(spec: ModelSpec) -> list[np.ndarray]:
    """For each stage, [output]: the answer that it stands for. A flat model has an output for each class."""
    return [class_answers(spec.task)] if spec.hierarchy == "flat" else list(map(np.flatnonzero, stage_answers(spec)))


def targets(spec: ModelSpec) -> np.ndarray:
    """[label, answer]: the answers that a film may have; all False in a question that its label takes no part in."""
    allowed = spec.task.allowed.copy()
    for span in spec.task.spans if spec.hierarchy == "hierarchical" else ():
        # A stage is trained by itself, so a label that allows all its outputs tells it nothing.
        allowed[allowed[:, span].all(axis=1), span] = False
    return allowed


def holds_pairs(spec: ModelSpec, films: np.ndarray) -> np.ndarray:
    """[pair], from films by label: whether one of the labels rules out an answer of the two that another allows."""
    held = targets(spec)[films > 0]
    first, second = (held[:, list(side)] for side in zip(*(pair.answers for pair in spec.task.pairs)))
    return first.any(axis=0) & second.any(axis=0) & (first != second).any(axis=0)


def _contrast(allowed: np.ndarray, films: np.ndarray) -> int:
    """What films can show of a question: their number times 1 - Σ share², labels with equal targets taken together."""
    taking_part = allowed.any(axis=1)
    groups = np.unique(allowed[taking_part], axis=0, return_inverse=True)[1]
    counts = np.bincount(groups.ravel(), films[taking_part])
    return int(np.ceil(counts.sum() - counts @ counts / counts.sum() - 1e-9)) if np.count_nonzero(counts) > 1 else 0


def attributed(films: np.ndarray, members: np.ndarray) -> np.ndarray:
    """[label, class]: a site's films by label, a coarse label's divided much as its finely labelled ones are."""
    fine = (members * (members.sum(axis=1, keepdims=True) == 1)).T @ films
    shares = members * (fine + 1)
    return films[:, None] * shares / np.maximum(shares.sum(axis=1, keepdims=True), 1)


@dataclass(frozen=True)
class Parts:
    spec: ModelSpec
    within_site: bool

    @property
    def answers(self) -> int:
        return len(self.spec.task.answers)

    @property
    def count(self) -> int:
        return self.answers + len(stage_answers(self.spec))

    @property
    def labels(self) -> np.ndarray:
        """[part, label]: those that take part. An answer's are those of its stage that are on its own topic."""
        task, stages = self.spec.task, stage_answers(self.spec)
        by_stage = stages @ targets(self.spec).T
        on_topic = task.topic_of[task.sides.argmax(axis=1), None] == task.label_topic
        return np.vstack([stages.T @ by_stage & on_topic, by_stage])

    def weights(self, films: np.ndarray) -> np.ndarray:
        """[part]: a site's weight in each average, from its films by label. Within sites, one class shows nothing."""
        task, allowed = self.spec.task, targets(self.spec)
        if not self.within_site:
            return np.array([task.total(films * each) for each in self.labels])
        by_question = np.array([_contrast(allowed[:, span], films) for span in task.spans])
        return self._with_stages(by_question[task.question_of] * allowed[films > 0].any(axis=0))

    def without(self, weights: np.ndarray, withheld: np.ndarray) -> np.ndarray:
        """A site's weights less the `withheld` parts, [part], and less any question that is left with one answer."""
        if not self.within_site:
            # A stage none of whose answers is left is not trained, and must not pass for a contribution.
            kept = weights * ~withheld
            return kept * np.append(np.ones(self.answers, bool), stage_answers(self.spec) @ (kept[: self.answers] > 0))
        answers, question_of = (weights * ~withheld)[: self.answers], self.spec.task.question_of
        return self._with_stages(answers * (np.bincount(question_of, answers > 0) > 1)[question_of])

    def _with_stages(self, answers: np.ndarray) -> np.ndarray:
        by_question = np.array([answers[span].max() for span in self.spec.task.spans])
        return np.concatenate([answers, [by_question.sum()] if self.spec.hierarchy == "flat" else by_question])

    def sent(self, weights: np.ndarray, contributors: tuple[int, ...], min_contributors: int) -> np.ndarray:
        """What a site contributes to, given how many sites in all do, [part], and how many it demands."""
        return self.without(weights, np.array(contributors) < min_contributors) if contributors else weights
