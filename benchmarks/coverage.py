"""Bias and coverage of the figures that a private run reports, by simulation through the sites' own code.

python -m benchmarks.coverage [TRIALS]
"""

import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_expit, ndtr, ndtri

from cxrfed.client.answers.dp_scores import noisy_tally
from cxrfed.common.config.settings import Privacy
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.noisy import NoisyMetrics, NoisyTally
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.privacy.accounting import schedule
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import default_task

CALLS = Calls(default_task())
SHARES = np.array([0.5, 0.3, 0.2])
MIN_PATIENTS = 5
# A cell's coverage is judged if it gave the figure this often. Fewer would show only the simulation's own noise.
_ENOUGH = 100


@dataclass(frozen=True)
class World:
    """Both questions have normal scores with this AUROC, and each is decided halfway between its two means."""

    auroc: float
    epsilon: float
    sites: int
    patients: int  # in each site's test split

    @cached_property
    def _gap(self) -> float:
        return float(2**0.5 * ndtri(self.auroc))

    def _site(self, random: np.random.Generator) -> NoisyTally:
        labels = random.choice(3, self.patients, p=SHARES)
        sick, covid = random.normal(self._gap * (np.array([labels > 0, labels == 2]) - 0.5))
        scores = np.column_stack([log_expit(-sick), *(log_expit(sick) + log_expit([-covid, covid]))])
        predictions = (sick > 0) * (1 + (covid > 0))
        noise = schedule(Privacy("dp", self.epsilon), 8).scores.noise_multiplier
        films = ScoredFilms(CALLS, labels[:, None], np.arange(len(labels)), scores, predictions[:, None])
        return noisy_tally(films, noise, MIN_PATIENTS)

    def trial(self, random: np.random.Generator) -> dict[str, tuple[Estimate | None, float]]:
        """By name: each figure as reported, and its true value."""
        metrics = NoisyMetrics([self._site(random) for _ in range(self.sites)], CALLS)
        right = float(ndtr(self._gap / 2))
        wrong = 1 - right
        table = np.array(
            [[right, wrong * right, wrong**2], [wrong, right**2, right * wrong], [wrong, right * wrong, right**2]]
        )
        # Figures over several labels speak of the patients whose labels showed through the noise.
        shown = SHARES * sum(tally.patients[:3] > 0 for tally in metrics.tallies) + 1e-12
        return {
            "AUROC": (metrics.class_within_sites(0), self.auroc),
            "AUROC among the sick": (metrics.among_sick(2), self.auroc),
            "sensitivity": (metrics.sensitivity(2), table[2, 2]),
            "specificity": (metrics.specificity(2), 1 - np.average(table[:2, 2], weights=shown[:2])),
            "PPV": (metrics.ppv(2), shown[2] * table[2, 2] / (shown @ table[:, 2])),
            "accuracy": (metrics.accuracy(), np.average(table.diagonal(), weights=shown)),
            "balanced accuracy": (
                metrics.balanced_accuracy(),
                np.average(table.diagonal(), weights=(shown > 0.1) + 1e-12),
            ),
        }

    def outcomes(self, trials: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """By figure, a row for each trial that gave it: whether its interval covered, its error, and its width."""
        rows = defaultdict(list)
        for _ in range(trials):
            for name, (estimate, truth) in self.trial(random).items():
                if estimate:
                    covered = estimate.low <= truth <= estimate.high
                    rows[name].append([covered, estimate.value - truth, estimate.high - estimate.low])
        return {name: np.array(each) for name, each in rows.items()}


def main(trials: int) -> None:
    random = np.random.default_rng(0)
    cells = defaultdict(list)
    grid = list(itertools.product((0.7, 0.88, 0.99), (1, 3, 8), (1, 3, 10), (60, 200, 600)))
    for world in itertools.starmap(World, grid):
        for name, rows in world.outcomes(trials, random).items():
            coverage, bias, width = rows.mean(axis=0)
            if name == "AUROC":
                given = len(rows) / trials
                print(f"{world}: given {given:.0%}, covers {coverage:.1%}, bias {bias:+.3f}, width {width:.2f}")
            if len(rows) >= _ENOUGH:
                cells[name].append((coverage, bias))
    for name, each in cells.items():
        coverage, bias = np.transpose(each)
        print(
            f"{name}: given in {len(each)} of {len(grid)} cells; covers {coverage.mean():.1%}, at least "
            f"{coverage.min():.1%}; bias {np.median(bias):+.3f}, at worst {bias[np.abs(bias).argmax()]:+.3f}"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
