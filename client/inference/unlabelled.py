"""A site's films with or without a label, for the commands that need none."""

from dataclasses import replace

from cxrfed.client.images.film import LATERAL, OTHER_MODALITY
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film
from cxrfed.client.labels.sheets import Row
from cxrfed.client.patients.identity import Headers
from cxrfed.client.site.site import Site
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import UNKNOWN


def require_sheets(site: Site) -> None:
    """Labels may be missing or wrong. But a sheet that cannot be read may be what ties a film to an opt-out."""
    if not site.labels_were_read:
        site.require_usable()


def with_unlabelled(site: Site) -> Site:
    """Each frontal picture that has no usable label is added once, with every label unknown."""
    require_sheets(site)
    films, headers = list(site.inventory.films), Headers(site.entries)
    pictures = {film.entry.digest for film in films}
    not_frontal = {remark.file for remark in site.inventory.skipped if remark.why in (LATERAL, OTHER_MODALITY)}
    pseudonyms = {headers.patient(film.entry): film.patient for film in films if headers.patient(film.entry)}
    for entry in site.entries:
        if entry.skipped or entry.refused or entry.doubt or entry.name in not_frontal or entry.digest in pictures:
            continue
        pictures.add(entry.digest)
        own = headers.patient(entry)
        patient = pseudonyms.get(own) or normal_id(site.site_file.extract("patient_id", entry.name)) or own
        unknown = (UNKNOWN,) * len(site.task.topics)
        films.append(Film(entry, Row("", entry.name), unknown, patient, "", "", False, study=headers.study(entry)))
    if not films:
        raise InputError(f"{site.root}: holds no frontal chest film. `flwr-client check` says what it holds.")
    return replace(site, inventory=replace(site.inventory, films=films))
