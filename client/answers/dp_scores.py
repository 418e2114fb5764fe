"""A site's counts and test results under differential privacy.

The noisy counts come first, so that nothing is spent on a contrast that the site cannot measure.
"""

import numpy as np

from cxrfed.client.answers.dp_small_groups import representative_films, set_aside
from cxrfed.client.answers.noise import add_noise
from cxrfed.common.metrics.noisy import COUNTS_SHARE, SIZE_SCALE, NoisyTally, deviations_for
from cxrfed.common.metrics.tally import ScoredFilms, confusion_of, exact_auroc
from cxrfed.common.task.task import Task

# In deviations of the counts' noise. A label that passes by chance adds only noise to the sums, and no bias.
_SHOWS = 2.0


def noisy_counts(
    task: Task, labels: np.ndarray, noise_multiplier: float, shows: float, min_patients: int
) -> np.ndarray:
    """Patients by label, with those set aside counted in again, or 0 unless they reach `shows` deviations.

    `labels` are of the representative films. A patient has one for each topic, and the noise grows with that.
    """
    deviation, aside = noise_multiplier * len(task.topics) ** 0.5, set_aside(task, min_patients)
    noisy = np.rint(add_noise(task.count(labels), deviation)).astype(np.int64)
    counts = np.where(noisy > max(shows * deviation, min_patients - 1 - aside), noisy + aside, 0)
    for index in (index for index in task.named if task.classes[index] in task.findings and not counts[index]):
        counts[task.class_sides(index)[1]] = 0  # the site may not record it, and then no film is known to be without it
    return counts


def lead_and_size(films: ScoredFilms, contrast: int) -> np.ndarray:
    """Before noise, scaled so that one film moves the pair by at most 1."""
    first, second = (
        np.logaddexp.reduce(films.log_probabilities[:, side], axis=1) for side in films.task.contrasts[contrast]
    )
    positives, negatives = ((first - second)[side] for side in films.contrast_sides(contrast))
    if not (size := min(len(positives), len(negatives))):
        return np.zeros(2)
    return np.array([exact_auroc(positives, negatives) - 0.5, SIZE_SCALE]) * size


def noisy_tally(
    films: ScoredFilms, noise_multiplier: float, min_patients: int, *, pairs_only: bool = False
) -> NoisyTally:
    task, aside = films.task, set_aside(films.task, min_patients)
    films = films[representative_films(films.labels, films.patients, aside)]
    counts = noisy_counts(task, films.labels, noise_multiplier / COUNTS_SHARE**0.5, _SHOWS, min_patients)
    deviations = deviations_for(task, counts, noise_multiplier, pairs_only=pairs_only)
    table = np.zeros(task.members.shape)
    if deviations[0]:
        table[counts > 0] = add_noise(confusion_of(task, films.labels, films.predictions)[counts > 0], deviations[0])
    ranks = np.zeros((len(task.contrasts), 2))
    for contrast in np.flatnonzero(deviations[1:]).tolist():
        ranks[contrast] = add_noise(lead_and_size(films, contrast), deviations[1 + contrast])
    leads, sizes = ranks[:, 0].copy(), ranks[:, 1] / SIZE_SCALE
    return NoisyTally(counts, aside, table, float(deviations[0]), leads, sizes, deviations[1:])
