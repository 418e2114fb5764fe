"""95% intervals in closed form. Sizes may be fractions, since a patient's films count as less than their number."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt

from scipy.optimize import brentq

Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def proportion(value: float, size: float) -> Estimate:
    """Wilson's interval."""
    spread = Z**2 / size
    centre = (value + spread / 2) / (1 + spread)
    half = sqrt(max(0.0, spread * value * (1 - value)) + spread**2 / 4) / (1 + spread)
    return Estimate(float(value), float(min(value, max(0, centre - half))), float(max(value, min(1, centre + half))))


def weighted_mean(parts: Sequence[Estimate], weights: Sequence[float], correlation: float = 0.0) -> Estimate:
    """By Zou and Donner's recovery of variances from the intervals. `correlation` is that between any two parts."""

    def combined(distances: list[float]) -> float:
        return sqrt((1 - correlation) * hypot(*distances) ** 2 + correlation * sum(distances) ** 2)

    shares = [float(weight / sum(weights)) for weight in weights]
    value = min(1.0, sum(share * part.value for share, part in zip(shares, parts)))
    below = combined([share * (part.value - part.low) for share, part in zip(shares, parts)])
    above = combined([share * (part.high - part.value) for share, part in zip(shares, parts)])
    return Estimate(value, max(0.0, value - below), min(1.0, value + above))


def area_under_roc(value: float, positives: float, negatives: float) -> Estimate:
    """Newcombe's score interval, which keeps its width at 0 and 1."""
    half_size = (positives + negatives) / 2 - 1

    def outside(area: float) -> float:
        inflation = 1 + half_size * ((1 - area) / (2 - area) + area / (1 + area))
        return (area - value) ** 2 - Z**2 * area * (1 - area) * inflation / (positives * negatives)

    inner = min(max(value, 1e-12), 1 - 1e-12)
    low = brentq(outside, 0, inner) if value > 0 else 0.0
    high = brentq(outside, inner, 1) if value < 1 else 1.0
    return Estimate(float(value), float(low), float(high))
