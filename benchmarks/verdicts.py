"""How often luck passes for skill, on generated scores that go through the sites' and the coordinator's own code.

python -m benchmarks.verdicts [TRIALS]
"""

import sys

import numpy as np
from scipy.special import log_expit, ndtr

from cxrfed.client.answers.shared_results import shared_tally
from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.common.metrics.calibration import verdicts_on
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.protocol.messages import Evaluate
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import choose_task

CALLS = Calls(choose_task("nih14"))
COUNT = len(CALLS.task.findings)
Site = tuple[int, int]  # its patients, and how many of them have each finding


def generated(site: Site, skills: np.ndarray, random: np.random.Generator, shared: float = 0.0) -> ScoredFilms:
    """`shared` is how much the findings have in common: in who has them, and in the model's errors."""

    def normal() -> np.ndarray:
        return shared**0.5 * random.normal(size=(site[0], 1)) + (1 - shared) ** 0.5 * random.normal(size=size)

    size = site[0], COUNT
    present = normal().argsort(axis=0).argsort(axis=0) < site[1]
    odds, absences = normal() + skills * present, 2 * np.arange(COUNT)
    scores = log_expit(odds[..., None] * [-1, 1]).reshape(site[0], -1)
    return ScoredFilms(CALLS, absences + present, np.arange(site[0]), scores, absences + (odds > 0))


def called(sites: list[Site], skills: np.ndarray, trials: int) -> np.ndarray:
    """[trial, finding]: whether the validation replies let the model call it."""
    random, request, found = np.random.default_rng(0), Evaluate(None, None, "val"), []
    for _ in range(trials):
        tallies = [shared_tally(generated(site, skills, random), request, MIN_PATIENTS) for site in sites]
        found.append([not each.unsupported for each in verdicts_on(Metrics.of_sites(tallies, CALLS).pair_aurocs())])
    return np.array(found)


def mean_auroc_interval(sites: list[Site], shared: float, trials: int) -> tuple[float, float]:
    """How often it covers the true mean, and its mean width."""
    random, truth, found = np.random.default_rng(0), ndtr(0.5**0.5), []
    for _ in range(trials):
        tallies = [generated(site, np.ones(COUNT), random, shared).tally().final() for site in sites]
        mean = Metrics.of_sites(tallies, CALLS).mean_auroc()
        found.append((mean.low <= truth <= mean.high, mean.high - mean.low))
    return tuple(np.mean(found, axis=0))


def main(trials: int = 400) -> None:
    print("| sites × (patients, with each finding) | any of 14 noise | 1 noise beside 13 real | a real one |")
    for sites in ([(10, 5)], [(100, 5)], [(200, 40)], [(10, 5)] * 3, [(200, 40)] * 3):
        noise, mixed = called(sites, np.zeros(COUNT), trials), called(sites, np.sign(np.arange(COUNT)), trials)
        shares = noise.any(axis=1).mean(), mixed[:, 0].mean(), mixed[:, 1:].mean()
        print(f"| {len(sites)} × {sites[0]} |", *(f"{share:.1%} |" for share in shares), flush=True)
    for shared in (0, 0.5, 0.9):
        coverage, width = mean_auroc_interval([(150, 40)] * 2, shared, trials)
        print(f"Findings that share {shared:.0%}: the interval covers {coverage:.1%}, and is {width:.3f} wide.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
