"""A task is a few questions, each with answers that exclude each other.

A question may be asked only `given` an answer to another. A *topic* is a question that is always asked, with those that
follow from it; topics are independent, as findings are. A *class* is an answer that no question follows. A *label* is
what a hospital knows of a film on one topic: the classes that it allows. So a film has one label for each topic, or
UNKNOWN. Answers, classes and labels are each numbered through the whole task, and a class is the label of its number.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Annotated

import numpy as np
from pydantic import Field

from cxrfed.common.fields import Checked, ClassName

UNKNOWN = -1
MAX_QUESTIONS = 32
MAX_CLASSES = 16  # of one topic
MAX_LABELS = 128

Words = Annotated[tuple[Annotated[str, Field(max_length=100)], ...], Field(max_length=100)]


@lru_cache(maxsize=16_384)
def squash(text: str) -> str:
    """Drop what varies between typists: case, spacing and joining marks."""
    return re.sub(r"(?<=\w)[\s_\-\u2010-\u2015]+(?=\w)", "", unicodedata.normalize("NFKC", text).casefold().strip())


@dataclass(frozen=True)
class Question(Checked):
    name: ClassName
    answers: Annotated[tuple[ClassName, ...], Field(min_length=2, max_length=MAX_CLASSES)]
    given: ClassName | None = None
    positive: ClassName | None = None  # the answer that a threshold is set for

    def __post_init__(self) -> None:
        if self.positive not in (None, *self.answers):
            raise ValueError(f"positive: {self.positive} is not an answer to {self.name}; name one of its answers")

    @classmethod
    def of_finding(cls, name: str) -> "Question":
        return cls(name, (f"no {name}", name), positive=name)

    @property
    def is_finding(self) -> bool:
        return self == Question.of_finding(self.name)


@dataclass(frozen=True)
class Pair:
    """Two answers to one question. Whether a model tells answers apart is decided pair by pair."""

    question: int
    answers: tuple[int, int]
    title: str


@dataclass(frozen=True)
class Task(Checked):
    questions: Annotated[tuple[Question, ...], Field(min_length=1, max_length=MAX_QUESTIONS)]
    classes: tuple[ClassName, ...] = ()  # in the order of the network's outputs; as the questions name them unless set
    synonyms: Annotated[dict[ClassName, Words], Field(max_length=MAX_LABELS)] = field(default_factory=dict, hash=False)
    # A film that is listed with a class and with one that it includes has the first.
    includes: Annotated[dict[ClassName, Words], Field(max_length=MAX_LABELS)] = field(default_factory=dict, hash=False)
    has_healthy: bool = True  # False if every class is a disease

    def __post_init__(self) -> None:
        earlier: list[str] = []
        followed = [question.given for question in self.questions if question.given]
        for question in self.questions:
            if question.given not in (None, *earlier):
                raise ValueError(f"{question.name} is asked given {question.given}; name an earlier question's answer")
            if sum(answer in question.answers for answer in followed) > 1:
                raise ValueError(f"several questions follow {question.name}; keep one, or ask the others as findings")
            earlier += question.answers
        if len(set(map(squash, earlier))) < len(earlier) or len({q.name for q in self.questions}) < len(self.questions):
            raise ValueError("name each question, class and finding once")
        classes = tuple(answer for answer in earlier if answer not in followed)
        object.__setattr__(self, "classes", self.classes or classes)
        if sorted(self.classes) != sorted(classes):
            raise ValueError(f"classes: list {', '.join(classes)} in some order, or leave it out")
        if np.bincount(self.topic_of).max() > MAX_CLASSES or len(self.answers) > 2 * MAX_QUESTIONS:
            raise ValueError(f"at most {MAX_CLASSES} classes may exclude each other, and 64 answers in all; merge some")
        if len(set(map(squash, self.labels))) < len(self.labels):
            raise ValueError("name each class once, and no class as the denial of another")

    # Answers.

    @cached_property
    def answers(self) -> tuple[str, ...]:
        return tuple(answer for question in self.questions for answer in question.answers)

    @cached_property
    def spans(self) -> tuple[slice, ...]:
        """[question]: its answers' numbers."""
        ends = np.cumsum([len(question.answers) for question in self.questions]).tolist()
        return tuple(map(slice, [0, *ends], ends))

    @cached_property
    def question_of(self) -> np.ndarray:
        """[answer]"""
        return np.repeat(np.arange(len(self.questions)), [len(question.answers) for question in self.questions])

    @cached_property
    def sides(self) -> np.ndarray:
        """[answer, class]: the classes that an answer stands for."""
        sides = np.array(self.answers)[:, None] == np.array(self.classes)
        for question, span in reversed(list(zip(self.questions, self.spans))):
            if question.given:
                sides[self.answers.index(question.given)] = sides[span].any(axis=0)
        return sides

    def path(self, index: int) -> list[int]:
        """The answers that lead to a class, the first question's first."""
        return np.flatnonzero(self.sides[:, index]).tolist()

    @cached_property
    def pairs(self) -> tuple[Pair, ...]:
        pairs = []
        for index, (question, span) in enumerate(zip(self.questions, self.spans)):
            for first, second in combinations(range(span.start, span.stop), 2):
                title = question.name if question.is_finding else f"{self.spelt(first)} against {self.spelt(second)}"
                pairs.append(Pair(index, (first, second), title))
        return tuple(pairs)

    @cached_property
    def leading_pairs(self) -> tuple[int, ...]:
        """Those of each topic's first question, which reports lead with."""
        return tuple(index for index, pair in enumerate(self.pairs) if pair.question in self.topics)

    def spelt(self, answer: int) -> str:
        """An answer as the classes that it stands for."""
        return " or ".join(np.array(self.classes)[self.sides[answer]])

    def title(self, question: int) -> str:
        if self.questions[question].is_finding:
            return self.questions[question].name
        return " against ".join(map(self.spelt, np.flatnonzero(self.question_of == question).tolist()))

    # Topics and their classes.

    @cached_property
    def topics(self) -> tuple[int, ...]:
        """Each topic's first question."""
        return tuple(index for index, question in enumerate(self.questions) if not question.given)

    @cached_property
    def topic_classes(self) -> np.ndarray:
        """[topic, class]"""
        return np.array([self.sides[self.spans[first]].any(axis=0) for first in self.topics])

    @cached_property
    def topic_of(self) -> np.ndarray:
        """[class]"""
        return self.topic_classes.argmax(axis=0)

    @property
    def has_follow_ups(self) -> bool:
        return len(self.topics) < len(self.questions)

    @cached_property
    def findings(self) -> tuple[str, ...]:
        return tuple(question.name for question in self.questions if question.is_finding)

    @cached_property
    def named(self) -> tuple[int, ...]:
        """The classes that users are shown. A finding's absence is none of them."""
        absent = {f"no {name}" for name in self.findings}
        return tuple(index for index, name in enumerate(self.classes) if name not in absent)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.classes[index] for index in self.named)

    @cached_property
    def healthy(self) -> int | None:
        """In a task of one topic: the class that its first question sets against the positive answer."""
        first = self.questions[0]
        others = [answer for answer in first.answers if answer != first.positive]
        is_clear = self.has_healthy and len(self.topics) == 1 and len(others) == 1 and others[0] in self.classes
        return self.classes.index(others[0]) if is_clear else None

    @cached_property
    def positives(self) -> tuple[int, ...]:
        """For each topic that has one: the class that its last such question names as positive."""
        found = [self.classes.index(each.positive) for each in self.questions if each.positive in self.classes]
        return tuple({self.topic_of[index]: index for index in found}.values())

    @cached_property
    def focus(self) -> tuple[int, ...]:
        """[topic]: the class that short tables and a stated sensitivity single out: the positive, or the last sick."""
        sick = [index for index in range(len(self.classes)) if index != self.healthy]
        by_topic = {self.topic_of[index]: index for index in (*sick, *self.positives)}
        return tuple(by_topic[topic] for topic in range(len(self.topics)))

    # Labels.

    @cached_property
    def _coarse(self) -> dict[str, np.ndarray]:
        """Labels that allow several classes: each class's denial, and any answer that is not one already."""
        coarse = {}
        for index, name in enumerate(self.classes):
            others = self.topic_classes[self.topic_of[index]] & (np.arange(len(self.classes)) != index)
            if others.sum() > 1:
                denial = f"non-{name}"
                listing = (key for key, words in self.synonyms.items() if squash(denial) in map(squash, words))
                coarse[next(listing, denial)] = others
        for answer, side in zip(self.answers, self.sides):
            if side.sum() > 1 and not any((side == each).all() for each in coarse.values()):
                coarse[answer] = side
        return coarse

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return (*self.classes, *self._coarse)

    @cached_property
    def members(self) -> np.ndarray:
        """[label, class]: whether a film with that label may be of that class."""
        return np.vstack([np.eye(len(self.classes), dtype=bool), *self._coarse.values()])

    @cached_property
    def label_topic(self) -> np.ndarray:
        """[label]"""
        return self.topic_of[self.members.argmax(axis=1)]

    @cached_property
    def allowed(self) -> np.ndarray:
        """[label, answer]: whether a film with that label may have that answer."""
        return self.members @ self.sides.T

    @cached_property
    def certain(self) -> np.ndarray:
        """[label, answer]: whether it must have it."""
        return self.within(self.sides).T

    def label_allowing(self, classes: np.ndarray) -> int | None:
        return next((int(label) for label in np.flatnonzero((self.members == classes).all(axis=1))), None)

    def class_sides(self, index: int) -> np.ndarray:
        """[2, label]: the label that is a class, and those known to be another of its topic."""
        rivals = ~self.members[:, index] & (self.label_topic == self.topic_of[index])
        return np.stack([np.arange(len(self.labels)) == index, rivals])

    def within(self, classes: np.ndarray) -> np.ndarray:
        """[..., label]: those that allow nothing but these, [..., class]."""
        return ~(~classes @ self.members.T)

    @cached_property
    def contrasts(self) -> np.ndarray:
        """[contrast, 2, class]: what AUROCs compare. First each pair, then any other class against its topic's rest."""
        found = [self.sides[list(pair.answers)] for pair in self.pairs]
        for own in np.eye(len(self.classes), dtype=bool):
            if _place_of(sides := self.against_the_rest(own), found) is None:
                found.append(sides)
        return np.array(found)

    def against_the_rest(self, classes: np.ndarray) -> np.ndarray:
        return np.stack([classes, self.topic_classes[self.topic_of[classes.argmax()]] & ~classes])

    def contrast_of(self, classes: np.ndarray) -> int | None:
        """The one that sets these classes against the rest of their topic."""
        return _place_of(self.against_the_rest(classes), self.contrasts)

    @cached_property
    def class_contrast(self) -> tuple[int, ...]:
        """[class]"""
        return tuple(self.contrast_of(own) or 0 for own in np.eye(len(self.classes), dtype=bool))

    @cached_property
    def contrast_labels(self) -> np.ndarray:
        """[contrast, 2, label]: the labels known to be on each side."""
        return self.within(self.contrasts)

    def count(self, labels: np.ndarray) -> np.ndarray:
        """[label], from [film, topic]."""
        return np.bincount(labels[labels != UNKNOWN], minlength=len(self.labels))

    def total(self, films: np.ndarray) -> int:
        """How many films counts by label cover, at the least: those of the topic that is known of most."""
        return int(np.bincount(self.label_topic, films).max())

    def describe(self, labels: tuple[int, ...] | np.ndarray) -> str:
        """One film's labels, for a person."""
        known = [label for label in labels if label != UNKNOWN]
        said = [self.labels[label] for label in known if label in self.named or label >= len(self.classes)]
        return "|".join(said) or ("none" if known else "unknown")

    @cached_property
    def _spellings(self) -> dict[str, int]:
        known = {squash(name): index for index, name in enumerate(self.labels)}
        for answer, side in zip(self.answers, self.sides):
            if (label := self.label_allowing(side)) is not None:
                known.setdefault(squash(answer), label)
        for index in self.positives:
            if (label := self.label_allowing(self.members[self.class_sides(index)[1]].any(axis=0))) is not None:
                for denial in ("non", "not", "no"):
                    known.setdefault(squash(f"{denial} {self.classes[index]}"), label)
        for name, words in self.synonyms.items():
            if squash(name) in known:
                known = dict.fromkeys(map(squash, words), known[squash(name)]) | known
        return known

    def find_label(self, text: str) -> int | None:
        """The label that a name or a synonym means."""
        return self._spellings.get(squash(text))


def _place_of(sides: np.ndarray, contrasts: Sequence[np.ndarray] | np.ndarray) -> int | None:
    """An AUROC is the same with its sides swapped."""
    same = (index for index, each in enumerate(contrasts) if (each == sides).all() or (each[::-1] == sides).all())
    return next(same, None)


def having(labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """[film]: whether one of its labels, [film, topic], is among the `wanted`, [label]."""
    return np.asarray(np.append(wanted, False)[labels].any(axis=1))
