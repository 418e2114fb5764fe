"""Figures and their intervals, from tallies alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, NotRequired, Self

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12

from cxrfed.common import intervals
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.tally import Tally
from cxrfed.common.task.calls import Calls

OVERALL = ("healthy_against_sick", "mean_auroc", "accuracy", "balanced_accuracy")
BY_CLASS = ("sensitivity", "specificity", "ppv", "auroc", "auprc")

_Interval = Annotated[list[float], Field(min_length=2, max_length=2)] | None


class MetricsSummary(TypedDict):
    """The figures of one set of films, as metrics.json has them."""

    n: int
    healthy_against_sick: float | None
    mean_auroc: float | None
    accuracy: float | None
    balanced_accuracy: float | None
    sensitivity: dict[str, float | None]
    specificity: dict[str, float | None]
    ppv: dict[str, float | None]
    auroc: dict[str, float | None]
    auprc: dict[str, float | None]
    pairs: dict[str, float | None]
    healthy: str | None
    focus: list[str]
    classes_left_out: list[str]
    calibration_error: float | None
    confusion: list[list[int]]
    confusion_rows: list[str]
    confusion_columns: list[str]
    intervals: dict[str, _Interval | dict[str, _Interval]]
    withheld: NotRequired[list[str]]  # of a site: labels with too few patients
    sites: NotRequired[int]  # of a subgroup: how many shared it


def mean_of(estimates: Sequence[Estimate | None], correlation: float) -> Estimate | None:
    found = [each for each in estimates if each]
    return intervals.weighted_mean(found, [1] * len(found), correlation) if found else None


def guesses(own: Calls, finer: Calls) -> np.ndarray:
    """[chosen class, chosen class]: how each of a model's calls divides, evenly, among the finer calls in it."""
    inside = ~(~own.covers @ finer.covers.T) & np.isin(np.arange(len(finer.covers)), finer.possible)
    return inside / np.maximum(inside.sum(axis=1, keepdims=True), 1)


class Figures(ABC):
    """Of one site or several, with or without privacy noise. Each is None where the films cannot answer it."""

    def __init__(self, calls: Calls, films: np.ndarray) -> None:
        self.calls, self.task, self.films = calls, calls.task, films

    @abstractmethod
    def share(self, hits: np.ndarray, among: np.ndarray) -> Estimate | None:
        """Both mark cells of the confusion table."""

    @abstractmethod
    def confusion(self) -> np.ndarray:
        """[label, chosen class]"""

    @abstractmethod
    def within_sites(self, contrast: int) -> Estimate | None:
        """AUROC over pairs of films from one site, which recognising the site cannot raise."""

    @abstractmethod
    def pooled_auroc(self, contrast: int) -> Estimate | None:
        """Over all pairs of films, whichever sites they are from."""

    def auprc(self, index: int) -> Estimate | None:
        return None

    def calibration_error(self) -> float | None:
        """The mean gap between probability and true share, over films and then over classes."""
        return None

    def correlation(self) -> float:
        """Between the pairs' AUROCs, which share their films. Where it is not known, the widest interval is given."""
        return 1.0

    def _rows(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None] & (self.task.label_topic[:, None] == self.task.topic_of)

    def accuracy(self) -> Estimate | None:
        return self.share(self.calls.right, self._rows(self.calls.judged))

    def balanced_accuracy(self) -> Estimate | None:
        recalls = [self.share(self.calls.right, self._rows(group)) for group in self.calls.balanced_groups(self.films)]
        # One topic's recalls are of different films, and several topics' of the same.
        return mean_of(recalls, len(self.task.topics) > 1) if all(recalls) else None

    def _cells(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the call that a class stands for: the rows of its own films, those of its rivals, and its columns."""
        cover = self.calls.covers[index]
        own, rivals = self.task.within(self.task.against_the_rest(cover))
        # It may show only inside coarse labels, as `normal` does where films are only known not to have one disease.
        is_unasked = not self.films[own].any() and self.films[(self.task.members & cover).any(axis=1)].any()
        is_scored = not (is_unasked or self.calls.is_undecided[index])
        columns = ~(self.calls.covers & ~cover).any(axis=1)
        return self._rows(own & is_scored), self._rows(rivals & is_scored), np.tile(columns, (len(own), 1))

    def sensitivity(self, index: int) -> Estimate | None:
        own, _, called = self._cells(index)
        return self.share(called, own)

    def specificity(self, index: int) -> Estimate | None:
        _, rivals, called = self._cells(index)
        return self.share(~called, rivals)

    def ppv(self, index: int) -> Estimate | None:
        own, rivals, called = self._cells(index)
        return self.share(own, (own | rivals) & called)

    def auroc(self, index: int) -> Estimate | None:
        """Of a class against the rest, over all pairs of films."""
        return self.pooled_auroc(self.task.class_contrast[index])

    def class_within_sites(self, index: int) -> Estimate | None:
        return self.within_sites(self.task.class_contrast[index])

    def pair_aurocs(self) -> list[Estimate | None]:
        """[pair], within sites."""
        return [self.within_sites(index) for index in range(len(self.task.pairs))]

    def healthy_against_sick(self) -> Estimate | None:
        return None if self.task.healthy is None else self.class_within_sites(self.task.healthy)

    def among_sick(self, index: int | None = None) -> Estimate | None:
        """The mean over the pairs of a question that follows another: all, or those with this class."""
        task = self.task
        wanted = [
            number
            for number, pair in enumerate(task.pairs)
            if task.questions[pair.question].given and (index is None or task.contrasts[number, :, index].any())
        ]
        return mean_of([self.within_sites(number) for number in wanted], self.correlation())

    def mean_auroc(self) -> Estimate | None:
        """Over the findings, or all pairs of answers, within sites."""
        return mean_of(self.pair_aurocs(), self.correlation())

    def lead(self) -> Estimate | None:
        """The figure that reports lead with."""
        return self.mean_auroc() if self.task.healthy is None else self.healthy_against_sick()

    def _by_class(self, name: str) -> dict[str, Estimate | None]:
        """A class that shares its call has only its ranking. The call follows under its own name."""
        calls, task, figure = self.calls, self.task, getattr(self, name)
        of_ranking = name in ("auroc", "auprc")
        row = {task.classes[i]: figure(i) if of_ranking or calls.is_alone[i] else None for i in task.named}
        for index in calls.possible[~(calls.is_alone | calls.is_undecided)[calls.possible]]:
            contrast = task.contrast_of(calls.covers[index]) if name == "auroc" else None
            ranking = None if contrast is None else self.pooled_auroc(contrast)
            row[calls.names[index]] = ranking if of_ranking else figure(index)
        return row

    def summary(self) -> dict[str, Any]:
        """A `MetricsSummary`, but for what only the coordinator knows."""
        task, calls = self.task, self.calls
        overall = {name: getattr(self, name)() for name in OVERALL}
        rows = {name: self._by_class(name) for name in BY_CLASS}
        rows["pairs"] = {pair.title: auroc for pair, auroc in zip(task.pairs, self.pair_aurocs())}

        def each(part: Callable[[Estimate], Any]) -> dict[str, Any]:
            return {name: estimate and part(estimate) for name, estimate in overall.items()} | {
                name: {title: one and part(one) for title, one in row.items()} for name, row in rows.items()
            }

        shown = [row for row, films in enumerate(self.films) if films or row < len(task.classes)]
        return {
            "n": task.total(self.films),
            **each(lambda estimate: estimate.value),
            "healthy": None if task.healthy is None else task.classes[task.healthy],
            "focus": [calls.title(index) for index in calls.focus],
            "classes_left_out": calls.left_out(self.films),
            "calibration_error": self.calibration_error(),
            "confusion": self.confusion()[shown][:, calls.possible].tolist(),
            "confusion_rows": [task.labels[row] for row in shown],
            "confusion_columns": [calls.names[index] for index in calls.possible],
            "intervals": each(lambda estimate: [estimate.low, estimate.high]),
        }


class Metrics(Figures):
    """From exact counts."""

    def __init__(self, tally: Tally, calls: Calls) -> None:
        super().__init__(calls, tally.films)
        self.tally = tally
        self._sites = [self]

    @classmethod
    def of_sites(
        cls,
        tallies: Sequence[Tally],
        calls: Calls,
        pooled: ScoreHistograms | None = None,
        placements: np.ndarray | None = None,
    ) -> Self:
        """Counts add up. Figures that rank the films of several sites together need the sites' summed histograms."""
        task, tallies = calls.task, [tally for tally in tallies if tally.films.any()]
        if len(tallies) == 1:
            return cls(tallies[0], calls)
        auroc: list[float | None] = [None] * len(task.contrasts)
        for index in calls.pooled:
            if pooled and placements is not None and auroc[task.class_contrast[index]] is None:
                auroc[task.class_contrast[index]] = pooled.auroc(index, placements)
        sizes = [task.total(tally.films) for tally in tallies]

        def mean(figures: list[float | None]) -> float | None:
            known = [(figure, size) for figure, size in zip(figures, sizes) if figure is not None]
            return float(np.average([figure for figure, _ in known], weights=[s for _, s in known])) if known else None

        total = Tally(
            sum((tally.confusion for tally in tallies), np.zeros(task.members.shape, np.int64)),
            sum((tally.squares for tally in tallies), np.zeros(len(task.labels), np.int64)),
            mean([tally.loss for tally in tallies]) or 0.0,
            auroc=tuple(auroc),
            # It turns on the order of the very highest scores, which no site shares.
            auprc=(None,) * len(task.classes),
            calibration_error=pooled.calibration_error(calls.is_alone) if pooled else None,
            correlation=mean([tally.correlation for tally in tallies]),
        )
        metrics = cls(total, calls)
        metrics._sites = [cls(tally, calls) for tally in tallies]
        return metrics

    def on_answers(self, calls: Calls) -> "Metrics":
        """As if the model had made these finer calls, guessing evenly wherever its own leave several open."""
        metrics = Metrics(replace(self.tally, confusion=self.tally.confusion @ guesses(self.calls, calls)), calls)
        metrics.films, metrics._sites = self.films, self._sites
        return metrics

    def effective_size(self, labels: Any) -> float:
        """Kish's effective size: as if each patient's films were right or wrong together."""
        return float(self.films[labels].sum() ** 2 / self.tally.squares[labels].sum())

    def share(self, hits: np.ndarray, among: np.ndarray) -> Estimate | None:
        by_label = (self.tally.confusion * among).sum(axis=1)
        if not (total := by_label.sum()):
            return None
        # A film's calls on several topics count as one piece of evidence too.
        topics = len(np.unique(self.task.label_topic[by_label > 0]))
        calls_a_patient = topics * by_label @ (self.tally.squares / np.maximum(self.films, 1)) / total
        return intervals.proportion(self.tally.confusion[hits & among].sum() / total, total / calls_a_patient)

    def confusion(self) -> np.ndarray:
        return self.tally.confusion

    def _effective_sides(self, contrast: int) -> list[float]:
        return [self.effective_size(side) for side in self.task.contrast_labels[contrast]]

    def pooled_auroc(self, contrast: int) -> Estimate | None:
        value = self.tally.auroc[contrast]
        return None if value is None else intervals.area_under_roc(value, *self._effective_sides(contrast))

    def contrast_size(self, contrast: int) -> float:
        """A site's weight among others, n·m / (n + m): van Elteren's, in effective films on the two sides."""
        first, second = self._effective_sides(contrast)
        return first * second / (first + second)

    def within_sites(self, contrast: int) -> Estimate | None:
        parts = [
            (auroc, site.contrast_size(contrast)) for site in self._sites if (auroc := site.pooled_auroc(contrast))
        ]
        return intervals.weighted_mean([each for each, _ in parts], [size for _, size in parts]) if parts else None

    def auprc(self, index: int) -> Estimate | None:
        value = self.tally.auprc[index]
        return None if value is None else intervals.proportion(value, self.effective_size(index))

    def calibration_error(self) -> float | None:
        return self.tally.calibration_error

    def correlation(self) -> float:
        return 1.0 if self.tally.correlation is None else self.tally.correlation
