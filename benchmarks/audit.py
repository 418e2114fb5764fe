"""How often the shortcut audit misses a shortcut, and how often it alarms without one.

    python -m benchmarks.audit [TRIALS]

Simple readers stand for models: each adds up the brightness of a phantom's outer lungs, that of a burnt-in mark, and
noise. Every trial draws new test sets at two sites, and takes them through the product's own blanking and replies.
"""

import sys
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import log_softmax

from cxrfed.client.answers.dp_scores import noisy_tally
from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.client.images.lungs import blank_lungs
from cxrfed.common.config.settings import Privacy
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.noisy import NoisyMetrics
from cxrfed.common.metrics.summary import Figures, Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.privacy.accounting import schedule
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import task_of_classes
from cxrfed.common.terminal import print_table
from cxrfed.server.report.shortcut import Audit, audit
from cxrfed.simulation.phantoms import MARKS, Scanner, draw

_CALLS = Calls(task_of_classes(["normal", "covid-19"]))
_DRAWN = 40  # phantoms for each label, with and without the mark


@dataclass(frozen=True)
class Case:
    shortcut: bool
    lungs: float  # the reader's weights, in deviations of its noise
    mark: float
    films: int = 150  # at each site
    sick: tuple[float, float] = (0.2, 0.8)  # by site
    marked: tuple[tuple[float, float], tuple[float, float]] = ((0, 0), (1, 1))  # shares, by site and label
    epsilon: float | None = None


_BEDSIDE = ((0.15, 0.85), (0.15, 0.85))  # as a portable scanner's mark follows the sick at every site
CASES = {
    "reads the lungs well": Case(False, lungs=2, mark=0),
    "reads the lungs well, 30 films a site": Case(False, lungs=2, mark=0, films=30),
    "reads the lungs poorly: 0.58 overall and within": Case(False, lungs=0.3, mark=0, films=600),
    "reads the lungs well, at ε = 3": Case(False, lungs=2, mark=0, films=400, epsilon=3),
    "reads the lungs well, at ε = 1": Case(False, lungs=2, mark=0, films=400, epsilon=1),
    "reads the site's mark": Case(True, lungs=0, mark=4),
    "reads the site's mark, 30 films a site": Case(True, lungs=0, mark=4, films=30),
    "reads the site's mark, at ε = 8": Case(True, lungs=0, mark=4, films=400, epsilon=8),
    "reads a mark of the sick: 0.83, and 0.79 blanked": Case(True, 0.35, 2, sick=(0.5, 0.5), marked=_BEDSIDE),
}


@cache
def _readings() -> np.ndarray:
    """[whole or blanked, label, marked, film, lungs or mark], scaled so that disease and mark each add 1."""
    random = np.random.default_rng(0)
    drawn = [
        draw(2 * label, Scanner(marker=0 if marked else None), random) for label, marked, _ in np.ndindex(2, 2, _DRAWN)
    ]
    films, lesions = (np.stack(each) for each in zip(*drawn))
    outer_lungs = lesions.mean(axis=0) > 0.35
    both = np.stack([films, blank_lungs(films)]).astype(float)
    readings = np.stack([both[..., outer_lungs].mean(axis=-1), both[..., *MARKS[0]].mean(axis=(-2, -1))], axis=-1)
    readings = readings.reshape(2, 2, 2, _DRAWN, 2)
    plain, telling = readings[0, 0, 0].mean(axis=0), readings[0, 1, 1].mean(axis=0)
    return (readings - (plain + telling) / 2) / (telling - plain)


def _site(case: Case, site: int, random: np.random.Generator) -> list[ScoredFilms]:
    """Whole and blanked."""
    labels = (np.arange(case.films) < case.sick[site] * case.films).astype(int)
    marked = (random.random(case.films) < np.array(case.marked[site])[labels]).astype(int)
    readings = _readings()[:, labels, marked, random.integers(_DRAWN, size=case.films)]
    odds = readings @ [case.lungs, case.mark] + random.normal(size=case.films)
    scores = log_softmax(np.stack([np.zeros_like(odds), odds], axis=-1), axis=-1)
    return [
        ScoredFilms(_CALLS, labels[:, None], np.arange(case.films), each, each.argmax(axis=1, keepdims=True))
        for each in scores
    ]


def _figures(sites: list[ScoredFilms], noise: float | None) -> tuple[Figures, dict[str, Figures]]:
    """Of all sites together, and of each."""
    if noise:
        noisy = [noisy_tally(site, noise, MIN_PATIENTS) for site in sites]
        return NoisyMetrics(noisy, _CALLS), {str(n): NoisyMetrics([each], _CALLS) for n, each in enumerate(noisy)}
    tallies = [site.tally() for site in sites]
    counts = [ScoreHistograms.merged(site, MIN_PATIENTS, _CALLS.pooled).counts for site in sites]
    pooled = ScoreHistograms(np.sum(counts, axis=0))
    placements = np.sum([pooled.placements(site, MIN_PATIENTS) for site in sites], axis=0)
    whole = Metrics.of_sites(tallies, _CALLS, pooled, placements)
    return whole, {str(n): Metrics(each, _CALLS) for n, each in enumerate(tallies)}


def trials(case: Case, count: int) -> list[Audit | None]:
    random, noises, audits = np.random.default_rng(1), [None, None], []
    if case.epsilon:
        planned = schedule(Privacy("dp", case.epsilon), 8)
        noises = [planned.scores.noise_multiplier, planned.blanked_scores.noise_multiplier]
    training = {str(site): np.array([1 - sick, sick]) * 1000 for site, sick in enumerate(case.sick)}
    for _ in range(count):
        whole, blanked = zip(*(_site(case, site, random) for site in (0, 1)))
        audits.append(audit(training, *_figures(list(whole), noises[0]), _figures(list(blanked), noises[1])[0]))
    return audits


def alarm_rate(audits: list[Audit | None]) -> float:
    return float(np.mean([bool(each and each.sees_a_shortcut) for each in audits]))


if __name__ == "__main__":
    rows = []
    for name, case in CASES.items():
        audits = trials(case, int(sys.argv[1]) if sys.argv[1:] else 200)
        classes = [each.classes["covid-19"] for each in audits if each]
        means = [
            f"{np.mean(values):.2f}"
            if (values := [one.value for each in classes if (one := getattr(each, key))])
            else "–"
            for key in ("overall", "within", "blanked")
        ]
        rate = alarm_rate(audits)
        rows.append([name, *means, *(["", f"{1 - rate:.1%}"] if case.shortcut else [f"{rate:.1%}", ""])])
    print_table(["the model", "AUROC", "within sites", "blanked", "false alarms", "misses"], rows)
