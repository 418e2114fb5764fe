"""What a model can say of a film, given which pairs of answers it tells apart.

A model chooses one class for each topic. Its *call* is that class with all that it cannot be told from, as in
"viral or bacterial". A call is right for any label that it overlaps, so it is scored as the question it answers.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cxrfed.common.task.task import Task

UNDECIDED, NO_FINDING = "undecided", "none"


@dataclass(frozen=True)
class Calls:
    task: Task
    indistinct: frozenset[int] = frozenset()  # the pairs that the model does not tell apart

    @cached_property
    def _alike(self) -> np.ndarray:
        """[answer, answer]"""
        alike = np.eye(len(self.task.answers), dtype=bool)
        for index in self.indistinct:
            first, second = self.task.pairs[index].answers
            alike[first, second] = alike[second, first] = True
        return alike

    @cached_property
    def continues_as(self) -> np.ndarray:
        """[answer]: itself or, if it cannot be told from one that a further question follows, that one."""
        followed = self._alike & (self.task.sides.sum(axis=1) > 1)
        return np.where(followed.any(axis=1), followed.argmax(axis=1), np.arange(len(followed)))

    @cached_property
    def covers(self) -> np.ndarray:
        """[chosen class, class]"""
        others = self._alike & ~np.eye(len(self._alike), dtype=bool)
        return self.task.sides.T @ others @ self.task.sides | np.eye(len(self.task.classes), dtype=bool)

    @cached_property
    def standing_for(self) -> np.ndarray:
        """[class]: the first class with the same call. A choice among them means nothing, so none is passed on."""
        return (self.covers[:, None] == self.covers).all(axis=2).argmax(axis=1)

    @cached_property
    def possible(self) -> np.ndarray:
        """The classes that stand for the calls that the model can make."""
        passed_over = self.task.sides[self.continues_as != np.arange(len(self.continues_as))].any(axis=0)
        return np.unique(self.standing_for[~passed_over])

    @cached_property
    def is_alone(self) -> np.ndarray:
        """[class]: whether it is called by itself."""
        return self.covers.sum(axis=1) == 1

    @cached_property
    def is_undecided(self) -> np.ndarray:
        """[chosen class]"""
        return (self.covers == self.task.topic_classes[self.task.topic_of]).all(axis=1)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """[chosen class]"""
        classes = np.array(self.task.classes)
        return tuple(
            UNDECIDED if vague else " or ".join(classes[c]) for c, vague in zip(self.covers, self.is_undecided)
        )

    def spoken(self, chosen: np.ndarray) -> str:
        """One film's prediction, from its class for each topic."""
        if self.is_undecided[chosen].all():
            return UNDECIDED
        return "|".join(self.names[index] for index in self.asserted(chosen)) or NO_FINDING

    def asserted(self, chosen: np.ndarray) -> list[int]:
        """Those that say more than that a finding is absent."""
        return [index for index in chosen if index in self.task.named and not self.is_undecided[index]]

    @cached_property
    def focus(self) -> tuple[int, ...]:
        """[topic]: the call that short tables single out, which is the one with the task's focus."""
        return tuple(index if self.is_undecided[index] else int(self.standing_for[index]) for index in self.task.focus)

    def title(self, index: int) -> str:
        """Of a table's row or column for a call. One that is undecided goes by its class."""
        return self.task.classes[index] if self.is_undecided[index] else self.names[index]

    @cached_property
    def right(self) -> np.ndarray:
        """[label, chosen class]"""
        return self.task.members @ self.covers.T

    @cached_property
    def judged(self) -> np.ndarray:
        """[label]: whether some call would be wrong for it."""
        same_topic = self.task.label_topic[:, None] == self.task.topic_of
        return np.asarray((same_topic & ~self.right)[:, self.possible].any(axis=1))

    def balanced_groups(self, films: np.ndarray) -> list[np.ndarray]:
        """[label] for each recall that balanced accuracy averages. Labels with the same right calls go together.

        A group of coarse labels counts only if it covers a class that no film has.
        """
        kinds = np.unique(self.right[:, self.possible], axis=0, return_inverse=True)[1].ravel()
        groups = [kinds == kind for kind in dict.fromkeys(kinds[(films > 0) & self.judged])]
        classes = len(self.task.classes)
        absent = ~np.any([group[:classes] for group in groups] or [np.zeros(classes)], axis=0)
        return [group for group in groups if group[:classes].any() or (self.task.members[group] & absent).any()]

    def left_out(self, films: np.ndarray) -> list[str]:
        """The calls that are right for no film, and of which accuracy and balanced accuracy therefore say nothing."""
        covered = self.right[(films > 0) & self.judged].any(axis=0)
        return [self.names[index] for index in self.possible if not (covered[index] or self.is_undecided[index])]

    @cached_property
    def pooled(self) -> tuple[int, ...]:
        """The classes whose scores are added over sites. One that shares a call has only that call's score."""
        task = self.task
        return tuple(i for i in task.named if self.is_alone[i] or task.topic_classes[task.topic_of[i]].sum() == 2)
