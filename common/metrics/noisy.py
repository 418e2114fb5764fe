"""Test results under differential privacy: what a site sends, and figures whose intervals include the noise.

Nothing noisy is rounded, cut off at zero or binned before it has been added over the sites, since each of those
steps biases the sum. `benchmarks/coverage.py` measures the bias and the coverage that remain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cxrfed.common.fields import Checked
from cxrfed.common.intervals import Estimate, Z
from cxrfed.common.metrics.summary import Figures
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import Task

# A patient moves a contrast's lead by up to 1, or by up to 1/2 and its size by 1. With the size scaled by this, both
# moves have length 1.
SIZE_SCALE = 0.75**0.5
# No figure is given whose noise has a larger deviation. Cutting off at 1 then biases an AUROC of 0.99 by under 0.04.
_MAX_AUROC_NOISE = 0.1
_MAX_SHARE_NOISE = 0.25
_CANDIDATES = np.linspace(0, 1, 2001)
_MAX_VALUE = 1e8

COUNTS_SHARE = 0.15  # of one release's budget
# How the rest is divided. Reports lead with each topic's first question.
_CONFUSION, _LEADING_CONTRASTS, _OTHER_CONTRASTS = 0.3, 0.45, 0.25


def smaller_sides(task: Task, patients: np.ndarray) -> np.ndarray:
    """[contrast], from patients by label."""
    return (task.contrast_labels @ patients).min(axis=1)


def deviations_for(
    task: Task, patients: np.ndarray, noise_multiplier: float, *, pairs_only: bool = False
) -> np.ndarray:
    """Of the noise on the confusion table, and then on each contrast; 0 for what the site cannot measure.

    A part with share s of the budget has the release's noise over √s, so together they cost what it does.
    """
    places = np.arange(len(task.contrasts))
    wanted = (smaller_sides(task, patients) > 0) & ((places < len(task.pairs)) | (not pairs_only))
    leading = np.isin(places, task.leading_pairs)
    first, others = wanted & leading, wanted & ~leading
    shares = _LEADING_CONTRASTS * first / max(1, first.sum()) + _OTHER_CONTRASTS * others / max(1, others.sum())
    shares = np.array([_CONFUSION * (patients.any() and not pairs_only), *shares])
    shares *= (1 - COUNTS_SHARE) / (shares.sum() or 1)
    shares[0] /= len(task.topics)  # a patient is in one cell for each topic
    return np.divide(noise_multiplier, np.sqrt(shares), out=np.zeros_like(shares), where=shares > 0)


@dataclass(frozen=True)
class NoisyTally(Checked):
    """One site's results, with one film for each patient. A deviation of 0 marks a part that was not measured."""

    patients: np.ndarray  # [label]; 0 where too few show through the noise. Its noise is apart from all the rest.
    set_aside: int  # of each label's patients, this many are in none of the sums below
    confusion: np.ndarray  # [label, chosen class]
    confusion_deviation: float
    leads: np.ndarray  # [contrast]: (AUROC - 1/2) times the size
    sizes: np.ndarray  # [contrast]: the patients on its smaller side
    lead_deviations: np.ndarray  # [contrast]; a size's is this over SIZE_SCALE

    @property
    def counted(self) -> np.ndarray:
        return np.maximum(self.patients - self.set_aside, 0)

    def fits(self, task: Task) -> bool:
        """Whether a site that follows the protocol could have sent it."""
        table = task.members.shape
        row = (len(task.contrasts),)
        values = (self.confusion, self.leads, self.sizes, self.lead_deviations)
        if (self.patients.shape, self.patients.dtype) != (table[:1], np.int64):
            return False
        if [(each.shape, each.dtype) for each in values] != [(shape, np.float64) for shape in (table, row, row, row)]:
            return False
        positive = np.concatenate([self.patients, self.lead_deviations, [self.confusion_deviation]])
        bounded = all((np.abs(each) < _MAX_VALUE).all() for each in (*values, positive))
        possible = 0 <= self.set_aside < _MAX_VALUE and ((self.patients > 0) == (self.counted > 0)).all()
        return bool(bounded and (positive >= 0).all() and possible)


@dataclass
class _NoisyShare:
    """Hits and misses with Gaussian noise, added up over sites."""

    counts: np.ndarray  # hits, misses
    covariance: np.ndarray  # of the noise on them
    size: float = 0.0  # about how many patients there are, known without `counts`
    weight: float = 1.0  # the most patients that one stands for

    def variance(self, share: np.ndarray) -> np.ndarray:
        """Of the noise in hits - share * (hits + misses)."""
        (hits, both), (_, misses) = self.covariance
        return (1 - share) ** 2 * hits - 2 * share * (1 - share) * both + share**2 * misses

    def estimate(self, max_noise: float) -> Estimate | None:
        """Fieller's interval for a ratio, with Wilson's term for the sampling of patients."""
        hits, misses = np.maximum(self.counts, 0)
        total = hits + misses
        if not total or self.covariance.diagonal().max() ** 0.5 > max_noise * self.size:
            return None
        sampling = _CANDIDATES * (1 - _CANDIDATES) * max(total, self.size) * self.weight
        plausible = (hits - _CANDIDATES * total) ** 2 <= Z**2 * (self.variance(_CANDIDATES) + sampling)
        ends = np.append(_CANDIDATES[plausible], hits / total)
        return Estimate(float(hits / total), float(ends.min()), float(ends.max()))


class NoisyMetrics(Figures):
    """Each figure is also None where there are too few patients for the noise."""

    def __init__(self, tallies: Sequence[NoisyTally], calls: Calls) -> None:
        super().__init__(calls, sum((tally.patients for tally in tallies), np.zeros(len(calls.task.labels), int)))
        self.tallies = tallies

    def _ranks(self, contrast: int) -> _NoisyShare:
        """Birnbaum and Klose bound an AUROC's variance by that of a share of its smaller side, whatever the scores."""
        to_counts = np.array([[1, 0.5], [-1, 0.5]])
        share = _NoisyShare(np.zeros(2), np.zeros((2, 2)))
        for tally in self.tallies:
            if deviation := tally.lead_deviations[contrast]:
                share.counts += to_counts @ [tally.leads[contrast], tally.sizes[contrast]]
                share.covariance += to_counts @ np.diag([1, SIZE_SCALE**-2]) @ to_counts.T * deviation**2
                share.size += smaller_sides(self.task, tally.counted)[contrast]
        return share

    def within_sites(self, contrast: int) -> Estimate | None:
        return self._ranks(contrast).estimate(_MAX_AUROC_NOISE)

    def pooled_auroc(self, contrast: int) -> Estimate | None:
        """Scores of different sites are never compared."""
        return self.within_sites(contrast) if len(self.tallies) == 1 else None

    def evidence(self, contrast: int) -> Estimate | None:
        """The AUROC within sites, even if it is too noisy to be given as a figure."""
        ranks = self._ranks(contrast)
        return ranks.estimate(np.inf) if ranks.size else None

    def share(self, hits: np.ndarray, among: np.ndarray) -> Estimate | None:
        # Only cells of calls that the model can make have noise, or patients.
        among = among & np.isin(np.arange(among.shape[1]), self.calls.possible)
        cells, rows = np.stack([hits & among, ~hits & among]), among.any(axis=1)
        share = _NoisyShare(np.zeros(2), np.zeros((2, 2)))
        for tally in self.tallies:
            if not tally.confusion_deviation:
                continue
            # The patients who were set aside are like those who were counted.
            weights = tally.patients / np.maximum(tally.counted, 1)
            weighted = cells * weights[:, None]
            share.counts += (weighted * tally.confusion).sum(axis=(1, 2))
            share.covariance += np.diag((weighted**2).sum(axis=(1, 2))) * tally.confusion_deviation**2
            share.size += tally.patients[rows].sum()
            share.weight = max(share.weight, weighted.max() * len(np.unique(self.task.label_topic[rows])))
        if (among != self._rows(rows))[:, self.calls.possible].any():
            share.size = share.counts.sum()  # no count says how many got one call
        return share.estimate(_MAX_SHARE_NOISE)

    def ppv(self, index: int) -> Estimate | None:
        """A class that does not show may still have a few patients, so its PPV is unknown and not 0."""
        return super().ppv(index) if self.films[self.task.within(self.calls.covers[index])].any() else None

    def confusion(self) -> np.ndarray:
        """In whole patients, for people to read. No figure is worked out from it."""
        table = np.zeros(self.task.members.shape)
        for tally in self.tallies:
            table += tally.confusion * (tally.patients / np.maximum(tally.counted, 1))[:, None]
        return np.rint(np.maximum(table, 0) * self._rows(self.films > 0)).astype(int)


def gives_a_figure(task: Task, sites: Sequence[tuple[np.ndarray, int]], noise_multiplier: float) -> bool:
    """Whether a test would stand out from its noise, from each site's patients by label and how many are set aside."""
    tallies = []
    for patients, set_aside in sites:
        counted, deviations = np.maximum(patients - set_aside, 0), deviations_for(task, patients, noise_multiplier)
        sizes = smaller_sides(task, counted).astype(float)
        right = counted[:, None] * task.members / task.members.sum(axis=1, keepdims=True)
        tallies.append(NoisyTally(patients, set_aside, right, deviations[0], sizes / 2, sizes, deviations[1:]))
    metrics = NoisyMetrics(tallies, Calls(task))
    return bool(metrics.accuracy() or any(map(metrics.within_sites, range(len(task.contrasts)))))
