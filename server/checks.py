"""What a reply must satisfy before it is used."""

import numpy as np

from common.labels import SPLITS, label_names
from common.models.network import Classifier, stage_targets
from common.models.vector import Layout
from common.protocol import (
    MAX_FILMS,
    Describe,
    Description,
    Done,
    Evaluate,
    Finish,
    Measure,
    Moments,
    Reply,
    Request,
    Scores,
    Train,
    Update,
)
from common.tally import BINS

WRONG_COUNTS = "its counts differ from the films it declared"
_WRONG_LAYOUT = "its reply has the wrong layout"
_NOT_FINITE = "its reply holds values that are not finite"
_IMPOSSIBLE = "its reply holds impossible values"
# Far above any real weight or sum, and far enough below overflow for the arithmetic that follows.
_HUGE = 1e18


def _are_counts(array: np.ndarray, *shape: int, limit: int = MAX_FILMS) -> bool:
    return array.shape == shape and array.dtype == np.int64 and array.min() >= 0 and array.max() <= limit


def _flaw_in_values(*arrays: np.ndarray) -> str | None:
    largest = np.max([np.abs(array).max() for array in arrays])
    return _NOT_FINITE if not np.isfinite(largest) else _IMPOSSIBLE if largest > _HUGE else None


class ReplyChecks:
    def __init__(self, model: Classifier, layout: Layout) -> None:
        self._spec, self._layout = model.spec, layout
        self._labels, self._classes = len(label_names(model.spec.classes)), len(model.spec.classes)
        self._stages, self._width = len(model.stages), model.stages[0].width
        self._pairs = self._width * (self._width + 1) // 2

    @property
    def largest_reply(self) -> int:
        """In bytes, with room for framing."""
        moments = self._stages * (self._pairs + self._labels * self._width)
        return max(4 * self._layout.size, 8 * moments, 8 * self._labels * self._classes * BINS) + (1 << 20)

    def flaw(self, request: Request, reply: Reply, declared: Description | None) -> str | None:
        match request, reply:
            case Describe(), Description():
                shape = [len(row) for row in reply.films], len(reply.patients)
                if shape != ([self._labels] * len(SPLITS), len(SPLITS)):
                    return _WRONG_LAYOUT
                return _IMPOSSIBLE if reply.trains and not any(reply.films[0]) else None
            case Train(), Update() if declared:
                return self._update(reply, np.array(declared.films[0]))
            case Measure(), Moments() if declared:
                return self._moments(reply, np.array(declared.films[0]))
            case Evaluate(), Scores() if declared:
                return self._scores(reply, np.array(declared.films[SPLITS.index(request.split)]))
            case Finish(), Done():
                return None
        return "its reply does not answer the request"

    def _update(self, update: Update, declared: np.ndarray) -> str | None:
        if not self._layout.fits(update.weights) or len(update.films) != self._stages:
            return _WRONG_LAYOUT
        expected = [declared[targets.any(axis=1)].sum() for targets in stage_targets(self._spec)]
        if any(films not in (0, count) for films, count in zip(update.films, expected)):
            return WRONG_COUNTS
        vector = update.weights.vector
        negative_variance = (vector[self._layout.is_variance] < 0).any()
        return _flaw_in_values(vector, np.array(update.loss)) or (_IMPOSSIBLE if negative_variance else None)

    def _moments(self, moments: Moments, declared: np.ndarray) -> str | None:
        shapes = (self._stages, self._labels, self._width), (self._stages, self._pairs)
        if not _are_counts(moments.films, self._labels) or any(
            (array.shape, array.dtype) != (shape, np.float64)
            for array, shape in zip((moments.sums, moments.products), shapes)
        ):
            return _WRONG_LAYOUT
        if ((moments.films != declared) & (moments.films != 0)).any():
            return WRONG_COUNTS
        return _flaw_in_values(moments.sums, moments.products)

    def _scores(self, scores: Scores, declared: np.ndarray) -> str | None:
        tally = scores.tally
        if not (
            _are_counts(tally.confusion, self._labels, self._classes)
            and _are_counts(tally.histograms, self._labels, self._classes, BINS)
            and _are_counts(tally.pairs, self._labels, limit=MAX_FILMS**2)
            and all(label < self._labels for label in scores.withheld)
        ):
            return _WRONG_LAYOUT
        films = tally.films
        if (films != np.where(np.isin(np.arange(self._labels), scores.withheld), 0, declared)).any():
            return WRONG_COUNTS
        if (tally.histograms.sum(axis=2) != films[:, None]).any() or (
            (tally.pairs < films) | (tally.pairs > films**2)
        ).any():
            return _IMPOSSIBLE
        return _flaw_in_values(np.array(tally.loss))
