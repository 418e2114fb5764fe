"""What a reply must satisfy before it is used."""

import numpy as np

from cxrfed.common.fields import SPLITS
from cxrfed.common.metrics.bins import BINS
from cxrfed.common.metrics.calibration import SLOPES
from cxrfed.common.metrics.subgroups import SUBGROUPS
from cxrfed.common.metrics.tally import Tally
from cxrfed.common.models.network import Classifier
from cxrfed.common.privacy import shamir
from cxrfed.common.protocol import fixed_point, masks
from cxrfed.common.protocol.messages import (
    MAX_FILMS,
    BinScores,
    Calibrate,
    CountPatients,
    Describe,
    Description,
    Done,
    DPGradientRequest,
    Evaluate,
    FeatureMeanRequest,
    Finish,
    Fit,
    FrozenWeights,
    Histograms,
    Keys,
    KeyShare,
    Mask,
    Masked,
    NoisyScores,
    NoisySum,
    PatientCounts,
    PixelSums,
    PixelSumsRequest,
    Placements,
    Plan,
    RankScores,
    Reply,
    Request,
    Revealed,
    Scores,
    Sealed,
    StartSum,
    Summed,
    Train,
    Unmask,
    Update,
)
from cxrfed.common.protocol.sums import SumFormat, drawn, sum_format, training_films, weighing_films
from cxrfed.common.protocol.vector import Layout
from cxrfed.common.records.parts import Parts
from cxrfed.server.federation.replies import Cause

# Far above any real weight or sum, and far enough below overflow for the arithmetic that follows.
_HUGE = 1e18


def declared_weights(request: Train, declared: Description) -> np.ndarray:
    """[part]: the weights that a site's update should have."""
    weights, plan = np.array(declared.weights), request.plan
    parts = Parts(plan.model, plan.recipe.within_site)
    if request.resample_ratios:
        films = weighing_films(plan.recipe, declared.films[0], declared.withheld[0])
        weights = parts.weights(drawn(films, request.resample_ratios)) * (weights > 0)
    return parts.sent(weights, request.contributors, declared.min_contributors)


def _are_counts(array: np.ndarray, *shape: int, limit: int = MAX_FILMS) -> bool:
    return array.shape == shape and array.dtype == np.int64 and array.min() >= 0 and array.max() <= limit


def _flaw_in_values(*arrays: np.ndarray) -> Cause | None:
    largest = np.max([np.abs(array).max() for array in arrays])
    return Cause.NOT_FINITE if not np.isfinite(largest) else Cause.IMPOSSIBLE if largest > _HUGE else None


def _flaw_in_layout(array: np.ndarray, dtype: type, *shape: int) -> Cause | None:
    return None if (array.shape, array.dtype) == (shape, dtype) else Cause.WRONG_LAYOUT


def _are_pixel_sums(vector: np.ndarray) -> bool:
    """Each film adds at most 1 to each number, and rounding a little more."""
    return bool(0 <= vector[0] <= MAX_FILMS and np.abs(vector).max() <= 1.25 * vector[0])


def _are_at_most(array: np.ndarray, films: np.ndarray | float) -> bool:
    """No sum is over that many films, give or take rounding."""
    return bool((np.abs(array) <= films + 1).all())


class ReplyChecks:
    def __init__(self, plan: Plan, model: Classifier, layout: Layout) -> None:
        self._plan, self._model, self._layout = plan, model, layout
        self._task = model.spec.task
        self._labels, self._classes = self._task.members.shape
        # Of the secure sum in progress.
        self.summing: SumFormat | None = None
        self.senders = 0

    @property
    def largest_reply(self) -> int:
        """In bytes, with room for framing."""
        update = self._layout.size * (8 if self._plan.secure and self._plan.privacy.on else 4)
        statistics = 8 * int((~self._layout.is_parameter).sum())
        return max(update + statistics, 16 * self._classes * BINS) + (1 << 20)

    def flaw(self, request: Request, reply: Reply, declared: Description | None) -> Cause | None:
        match request, reply:
            case Describe(), Description():
                return self._description(reply)
            case CountPatients(), PatientCounts():
                fits = len(reply.patients) == self._labels > max(reply.withheld, default=0)
                return None if fits else Cause.WRONG_LAYOUT
            case Train(), Update() if declared:
                return self._update(reply, declared_weights(request, declared))
            case PixelSumsRequest(), PixelSums():
                flaw = _flaw_in_layout(reply.vector, np.float64, 3)
                return flaw or (None if _are_pixel_sums(reply.vector) else Cause.IMPOSSIBLE)
            case Evaluate(), Scores() if declared and not self._plan.privacy.on:
                return self._scores(reply, np.array(declared.films[SPLITS.index(request.split)]))
            case Evaluate(), NoisyScores() if self._plan.privacy.on:
                return None if reply.tally.fits(self._task) else Cause.WRONG_LAYOUT
            case Calibrate(), Fit():
                shape = [len(self._task.answers)] if request.slopes else [len(self._task.questions), len(SLOPES)]
                return _flaw_in_layout(reply.values, np.float64, *shape) or _flaw_in_values(reply.values)
            case BinScores(), Histograms() if declared:
                flaw = _flaw_in_layout(reply.counts, np.float64, self._classes, 2, BINS)
                films = sum(declared.films[SPLITS.index(request.split)])
                return flaw or (
                    None
                    if _are_at_most(reply.counts.sum(axis=2), films) and reply.counts.min() >= 0
                    else Cause.IMPOSSIBLE
                )
            case RankScores(), Placements() if declared:
                flaw = _flaw_in_layout(reply.sums, np.float64, self._classes, 2)
                films = sum(declared.films[SPLITS.index(request.split)])
                return flaw or (None if _are_at_most(reply.sums, films) else Cause.IMPOSSIBLE)
            case FeatureMeanRequest() | DPGradientRequest(), NoisySum():
                size = len(sum_format(request, self._model, self._layout).part_of)
                return _flaw_in_layout(reply.vector, np.float32, size) or _flaw_in_values(reply.vector)
            case StartSum(), Keys() if self.summing and declared:
                return self._keys(request.work, reply, self.summing, declared)
            case KeyShare(), Sealed():
                return _flaw_in_layout(reply.shares, np.uint8, len(request.members), masks.SEALED_BYTES)
            case Mask(), Masked() if self.summing:
                return None if fixed_point.fits(reply, self.summing) else Cause.WRONG_LAYOUT
            case Unmask(), Revealed():
                return _flaw_in_layout(reply.shares, np.uint8, self.senders, shamir.SHARE_BYTES)
            case Finish() | FrozenWeights(), Done():
                return None
        return Cause.WRONG_KIND

    def sum_is_sound(self, work: Summed, total: np.ndarray, part_weights: np.ndarray) -> bool:
        """A secure sum hides each site's values, so what can be checked is checked of their total."""
        if isinstance(work, PixelSumsRequest):
            return _are_pixel_sums(total)
        if isinstance(work, Train):
            variances = self._layout.is_variance
            weights = part_weights[self._layout.part_of[variances]]
            before = self._layout.unpack(work.weights)[variances]
            return bool((before * weights + total[:-1][variances] >= -1e-3 * weights).all())
        return True

    def _description(self, reply: Description) -> Cause | None:
        shape = [len(row) for row in reply.films], len(reply.patients), len(reply.withheld)
        known = all(label < self._labels for labels in reply.withheld for label in labels)
        if shape != ([self._labels] * len(SPLITS), len(SPLITS), len(SPLITS)) or not known:
            return Cause.WRONG_LAYOUT
        if len(reply.weights) != Parts(self._plan.model, self._plan.recipe.within_site).count:
            return Cause.WRONG_LAYOUT
        if self._plan.privacy.on:
            return None
        return Cause.IMPOSSIBLE if reply.trains and not training_films(reply).any() else None

    def _keys(self, work: Summed, reply: Keys, form: SumFormat, declared: Description) -> Cause | None:
        weights = reply.part_weights
        if flaw := _flaw_in_layout(reply.keys, np.uint8, 2, masks.KEY_BYTES) or _flaw_in_layout(
            weights, np.float64, form.parts
        ):
            return flaw
        # A degenerate key would make every other site's key agreement fail.
        try:
            for key in reply.keys:
                masks.agree(bytes(range(masks.KEY_BYTES)), key, "check")
        except ValueError:
            return Cause.IMPOSSIBLE
        if isinstance(work, Train):
            agrees = np.array_equal(weights, declared_weights(work, declared))
            agrees &= reply.min_contributors == declared.min_contributors
            return None if agrees else Cause.WRONG_COUNTS
        return None if np.isin(weights, (0, 1)).all() else Cause.IMPOSSIBLE

    def _update(self, update: Update, declared: np.ndarray) -> Cause | None:
        if not self._layout.fits(update.weights) or len(update.part_weights) != len(declared):
            return Cause.WRONG_LAYOUT
        if not np.array_equal(update.part_weights, declared):
            return Cause.WRONG_COUNTS
        vector = self._layout.unpack(update.weights)
        negative_variance = (vector[self._layout.is_variance] < 0).any()
        return _flaw_in_values(vector, np.array(update.loss)) or (Cause.IMPOSSIBLE if negative_variance else None)

    def _scores(self, scores: Scores, declared: np.ndarray) -> Cause | None:
        if any(label >= self._labels for label in scores.withheld) or len(scores.cuts) not in (
            0,
            len(self._task.answers),
        ):
            return Cause.WRONG_LAYOUT
        if flaw := self._tally(scores.tally):
            return flaw
        if (scores.tally.films != declared).any():
            return Cause.WRONG_COUNTS
        return self._subgroups(scores)

    def _subgroups(self, scores: Scores) -> Cause | None:
        known = {(index, code) for index, names in enumerate(SUBGROUPS.values()) for code in range(len(names))}
        if len(known & {(each.attribute, each.subgroup) for each in scores.subgroups}) < len(scores.subgroups):
            return Cause.WRONG_LAYOUT
        rest = np.stack([scores.tally.confusion] * len(SUBGROUPS))
        for each in scores.subgroups:
            if flaw := self._tally(each.tally):
                return flaw
            rest[each.attribute] -= each.tally.confusion
        return Cause.IMPOSSIBLE if rest.min() < 0 else None

    def _tally(self, tally: Tally) -> Cause | None:
        if not (
            _are_counts(tally.confusion, self._labels, self._classes)
            and _are_counts(tally.squares, self._labels, limit=MAX_FILMS**2)
            and (len(tally.auroc), len(tally.auprc)) == (len(self._task.contrasts), self._classes)
        ):
            return Cause.WRONG_LAYOUT
        films = tally.films
        if ((tally.squares < films) | (tally.squares > films**2)).any() or not self._has_films_for_its_figures(tally):
            return Cause.IMPOSSIBLE
        return _flaw_in_values(np.array(tally.loss))

    def _has_films_for_its_figures(self, tally: Tally) -> bool:
        has_both = (self._task.contrast_labels @ tally.films).all(axis=1)
        figures = (*enumerate(tally.auroc), *zip(self._task.class_contrast, tally.auprc))
        return all(figure is None or has_both[contrast] for contrast, figure in figures)
