"""Calibration from comparisons within sites: one slope and one set of offsets for each question.

Each site fits intercepts of its own, so neither its class shares nor its scanner's shift can move the slope.
"""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from scipy.stats import norm

from cxrfed.common.intervals import Estimate, Z
from cxrfed.common.records.metadata import MAX_OFFSET, MAX_SLOPE, Judgement, OperatingPoint, Scaling, Verdict
from cxrfed.common.records.parts import attributed
from cxrfed.common.task.task import Task, having

# A short run's logits may be a hundredth of their proper size, and a fitted one's ten times it.
SLOPES = MAX_SLOPE / 2.0 ** np.arange(17)[::-1]
# Luck reaches this AUROC 4 times in 100 with five patients a side, the fewest that a site reports on by default.
CONVINCING = 0.85
_MOST_LUCK = 0.035  # under 5% with room for the normal approximation; see benchmarks/verdicts.py
# Over the root of the number of films, these are about two standard errors. The first is of the loss's logarithm.
_LOSS_STEP, _OFFSET_STEP = 7.0, 5.0
_COARSEST_AT = 50  # films; still wider steps would lose the slope


class SiteContrast:
    """One site's films on the sides of one question. A label that may be on several sides takes no part."""

    def __init__(self, task: Task, question: int, labels: np.ndarray, scores: np.ndarray) -> None:
        """`labels` is [film, topic], and `scores` are the uncalibrated log-probabilities, [film, class]."""
        span = task.spans[question]
        inside = np.stack([having(labels, side) for side in task.certain.T[span]], axis=1)  # [film, side]
        self._held = np.asarray(inside.any(axis=0))
        taking_part = inside.any(axis=1)
        truth = inside[taking_part][:, self._held]
        sides = task.sides[span][self._held]
        self._logits = logsumexp(np.where(sides, scores[taking_part, None], -np.inf), axis=2)
        self._centre = self._logits.sum(axis=0) / max(len(truth), 1)
        # Softened targets, after Platt, keep the slope finite when few films are perfectly apart.
        doubt = 0.5 / (truth @ truth.sum(axis=0) + 1)[:, None]
        self._targets = np.where(truth, 1 - doubt, doubt / max(len(sides) - 1, 1))

    def _loss(self, intercepts: np.ndarray, slope: float) -> tuple[float, np.ndarray]:
        fitted = log_softmax(slope * (self._logits - self._centre) + intercepts, axis=1)
        return -(self._targets * fitted).sum(), (np.exp(fitted) - self._targets).sum(axis=0)

    def intercepts(self, slope: float) -> np.ndarray:
        """[side held]: those that fit this site best."""
        found = minimize(self._loss, np.zeros(self._held.sum()), (slope,), jac=True, method="L-BFGS-B")
        return found.x - slope * self._centre

    def _least_loss(self, slope: float) -> float:
        return self._loss(self.intercepts(slope) + slope * self._centre, slope)[0]

    def _rounded(self, values: np.ndarray, step: float) -> np.ndarray:
        step /= max(len(self._targets), _COARSEST_AT) ** 0.5
        return np.rint(values / step) * step

    def losses(self) -> np.ndarray:
        """[slope]: the loss above its least, rounded. All zero unless the site holds two sides."""
        if self._held.sum() < 2:
            return np.zeros(len(SLOPES))
        # At steep slopes the loss is that of a few misplaced films, so it is cut off.
        losses = np.minimum([self._least_loss(slope) for slope in SLOPES], 2 * self._least_loss(0))
        return np.expm1(self._rounded(np.log1p(losses - losses.min()), _LOSS_STEP))

    def offsets(self, slope: float) -> np.ndarray:
        """[side]: the intercepts less the site's log shares, rounded. Zero for a side that it lacks."""
        offsets = np.zeros(len(self._held))
        if self._held.sum() >= 2:
            found = self.intercepts(slope) - self.intercepts(0)
            offsets[self._held] = self._rounded(found - found.mean(), _OFFSET_STEP / 2)
        return offsets


def best_slope(losses: np.ndarray) -> float:
    """From the sites' summed losses, by a spline through the least and two neighbours on each side."""
    # A weak model's rounded losses tie from the flattest slope up to about twice its best.
    tied = np.flatnonzero(losses == losses.min())
    best = int(max(tied[0], tied[-1] - 1))
    if not 2 <= best < len(SLOPES) - 2:
        return float(SLOPES[best])
    steps = np.linspace(-1, 1, 101)
    between = CubicSpline(np.arange(-2, 3), losses[best - 2 : best + 3])(steps)
    return float(SLOPES[best] * 2 ** steps[np.argmin(between)])


def common_offsets(offsets: Sequence[np.ndarray], films: Sequence[np.ndarray]) -> np.ndarray:
    """[side]: those that fit the sites' own best. `films` has each site's films by side."""
    # Only differences between a site's own sides mean anything; each counts n·m / (n + m).
    weights = [np.diag(each) - np.outer(each, each) / max(each.sum(), 1) for each in films]
    pull = np.sum([weight @ own for weight, own in zip(weights, offsets)], axis=0)
    return np.linalg.lstsq(np.sum(weights, axis=0), pull, rcond=1e-9)[0]


def _luck(auroc: Estimate) -> float:
    """The chance of so high an AUROC from a model that tells nothing, as its interval has it."""
    return float(norm.sf(Z * (auroc.value - 0.5) / max(auroc.value - auroc.low, 1e-9)))


def verdicts_on(aurocs: Sequence[Estimate | None], looks: int = 1) -> list[Verdict]:
    """From within-site AUROCs that are judged together, of the best of `looks` rounds.

    Holm's rule keeps down the chance that any of them passes by luck, and Bonferroni's allows for the rounds.
    """
    verdicts, luck = [Verdict.UNCHECKED] * len(aurocs), 0.0
    ranked = sorted((_luck(auroc), index, auroc.value) for index, auroc in enumerate(aurocs) if auroc)
    for place, (own, index, value) in enumerate(ranked):
        luck = max(luck, own * (len(ranked) - place))
        if luck * max(looks, 2) < 0.05:
            verdicts[index] = Verdict.SUPPORTED
        else:
            verdicts[index] = Verdict.UNCONFIRMED if value >= CONVINCING and luck < _MOST_LUCK else Verdict.UNSUPPORTED
    return verdicts


def verdict_on(auroc: Estimate | None, looks: int = 1) -> Verdict:
    return verdicts_on([auroc], looks)[0]


def still_stands(earlier: Judgement, auroc: Estimate) -> bool:
    """Whether what a starting model had shown outlasts new films that do not show it.

    Only if those agree with it and say far less. Equal evidence must win, since the earlier may have been luck.
    """
    if not (shown := earlier.auroc) or earlier.verdict.unsupported:
        return False
    says_less = auroc.high - auroc.low > 1.5 * (shown.high - shown.low) or auroc.value >= CONVINCING
    return says_less and auroc.value > 0.5 and auroc.high >= min(shown.value, CONVINCING)


def base_rates(films: np.ndarray, task: Task) -> np.ndarray:
    """[class], from films by label. Half a film more of each keeps every class possible."""
    counts = attributed(np.asarray(films, float), task.members).sum(axis=0) + 0.5
    return counts / (task.topic_classes @ counts)[task.topic_of]


def scaling(
    task: Task,
    question: int,
    rates: np.ndarray,
    judgements: Sequence[Judgement],
    slope: float = 1.0,
    offsets: np.ndarray | float | None = 0.0,
    *,
    fitted: bool = False,
) -> Scaling:
    """`slope` and `offsets` give log-likelihood ratios, and the base rates are added. `judgements` is [pair].

    Without `offsets`, the outputs hold base rates already.
    """
    own = [each for pair, each in zip(task.pairs, judgements) if pair.question == question]
    best = min(own, key=lambda each: list(Verdict).index(each.verdict))
    priors = np.log(task.sides[task.spans[question]] @ rates)
    total = np.zeros(len(priors)) if offsets is None else np.clip(offsets + priors, -MAX_OFFSET, MAX_OFFSET)
    return Scaling(slope, tuple(total.tolist()), best.verdict, best.auroc, fitted, tuple(own) if len(own) > 1 else ())


def with_base_rates(task: Task, rates: np.ndarray) -> OperatingPoint:
    """For a network whose outputs are log-likelihood ratios, and are taken as they are."""
    unchecked = [Judgement(Verdict.UNCHECKED)] * len(task.pairs)
    scalings = tuple(scaling(task, question, rates, unchecked) for question in range(len(task.questions)))
    return OperatingPoint(scalings=scalings, base_rates=tuple(rates.tolist()))
