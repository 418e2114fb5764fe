"""A site's answer to `flwr-server count`."""

from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.training.groups import Share, groups_of
from cxrfed.common.labels import label_names
from cxrfed.common.protocol.messages import PatientCounts


def count_patients(films: FilmSet, classes: tuple[str, ...], min_patients: int) -> PatientCounts:
    """There is no total, from which a hidden group could be had by subtraction."""
    share = Share(films, groups_of(films, min_patients) >= 0)
    counted = share.counted
    patients = (counted[counted.labels == label].patient_count for label in range(len(label_names(classes))))
    return PatientCounts(tuple(patients), share.withheld, min_patients)
