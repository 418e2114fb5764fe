"""`policy.min_patients` under differential privacy, where no decision may rest on an exact count.

Refusing below the floor would show on which side of it a site is. So each label loses `min_patients - 1` of its
patients, drawn at random. A smaller group then adds nothing at all, and one more patient at the site still means at
most one more among those who remain, so whatever is computed from them keeps its ε.

That holds for one topic. With several, a different patient could take the new one's place in each, so nobody is set
aside, and a label is used only if its noisy count reaches the floor.
"""

import numpy as np

from cxrfed.client.answers.noise import uniform
from cxrfed.client.images.film_set import SiteFilms
from cxrfed.client.refusal import Refuse
from cxrfed.common.protocol.messages import Code
from cxrfed.common.task.task import Task


def set_aside(task: Task, min_patients: int) -> int:
    """Of each label's patients."""
    return min_patients - 1 if len(task.topics) == 1 else 0


def _one_film_each(patients: np.ndarray) -> np.ndarray:
    """Positions, in the order of the patients' numbers."""
    shuffled = np.argsort(uniform(len(patients)))
    return shuffled[np.unique(patients[shuffled], return_index=True)[1]]


def representative_films(labels: np.ndarray, patients: np.ndarray, aside: int) -> np.ndarray:
    """The position of one random film of each patient who is not set aside. `labels` is [film, topic]."""
    films = _one_film_each(patients)
    films = films[np.argsort(uniform(len(films)))]
    remaining = [films[labels[films, 0] == label][aside:] for label in np.unique(labels[:, 0])]
    return np.sort(np.concatenate([films[:0], *remaining]))


def usable_films(labels: np.ndarray, patients: np.ndarray, aside: int) -> np.ndarray:
    """The positions of all films that share their patient and label with a representative one."""
    if labels.shape[1] > 1:
        return np.arange(len(labels))
    groups = patients * (labels.max(initial=0) + 1) + labels[:, 0]
    return np.flatnonzero(np.isin(groups, groups[representative_films(labels, patients, aside)]))


def require_patient_ids(films: SiteFilms) -> None:
    """Without them a group of five films may be one person, who may also be in two splits."""
    if not films.knows_patients:
        raise Refuse(Code.NO_PATIENT_IDS, "Add a patient_id column, or `one_film_per_patient: true` in site.yaml.")
