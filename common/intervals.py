"""95% intervals in closed form. Sizes may be fractions, since a patient's films count as less than their number."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from statistics import fmean, stdev

import scipy  # which loads each of its parts on first use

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


def difference(first: Estimate, second: Estimate) -> Estimate:
    """By the same method, as if the two were independent. For figures of the same films it errs on the wide side."""
    value = first.value - second.value
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above)


def over_seeds(seeds: Sequence[Estimate], least: float = 0.0) -> tuple[Estimate, float | None]:
    """The mean of several seeds' figures on the same films, and the standard deviation between them.

    More seeds make no more patients, so the mean keeps their variance. That of a mean of so few seeds is added to it,
    with Satterthwaite's degrees of freedom.
    """
    value, count = fmean(each.value for each in seeds), len(seeds)
    deviation = stdev(each.value for each in seeds) if count > 1 else None

    def reach(end: float) -> float:
        of_seeds = (deviation or 0) ** 2 / count
        if of_seeds < 1e-20:
            return abs(end - value)
        total = ((end - value) / Z) ** 2 + of_seeds
        return float(scipy.special.stdtrit((count - 1) * (total / of_seeds) ** 2, 0.975)) * sqrt(total)

    low, high = value - reach(fmean(each.low for each in seeds)), value + reach(fmean(each.high for each in seeds))
    return Estimate(value, max(least, low), min(1.0, high)), deviation


def area_under_roc(value: float, positives: float, negatives: float) -> Estimate:
    """Newcombe's score interval, which keeps its width at 0 and 1."""
    half_size = (positives + negatives) / 2 - 1

    def outside(area: float) -> float:
        inflation = 1 + half_size * ((1 - area) / (2 - area) + area / (1 + area))
        return (area - value) ** 2 - Z**2 * area * (1 - area) * inflation / (positives * negatives)

    inner = min(max(value, 1e-12), 1 - 1e-12)
    low = scipy.optimize.brentq(outside, 0, inner) if value > 0 else 0.0
    high = scipy.optimize.brentq(outside, inner, 1) if value < 1 else 1.0
    return Estimate(float(value), float(low), float(high))
