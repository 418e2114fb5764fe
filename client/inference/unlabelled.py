"""A site's films with or without a label, for the commands that need none."""

from dataclasses import replace

from cxrfed.client.images.film import why_not_frontal
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film
from cxrfed.client.labels.matching import Matcher
from cxrfed.client.labels.sheets import Row
from cxrfed.client.patients.identity import Headers
from cxrfed.client.site.site import Site
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import UNKNOWN


def require_sheets(site: Site) -> None:
    """Labels may be missing or wrong. But a sheet that cannot be read may be what ties a film to an opt-out."""
    if not site.labels_were_read:
        try:
            site.require_usable()
        except InputError as error:
            hint = f"{site.folder}: no labels are needed, but a sheet must be readable. Its label column may be empty."
            raise InputError(*error.lines, hint) from error


def _rows(site: Site) -> dict[str, Row]:
    """By file. A row whose label is still empty may give the patient, the view and the date."""
    rows = [row for row in site.rows if row.where and row.film and not row.is_result]
    matches = Matcher(site.entries, site.site_file).find_all(rows)[0]
    return {entry.name: row for row, match in zip(rows, matches) if not match.is_ambiguous for entry in match.entries}


def with_unlabelled(site: Site) -> Site:
    """Each frontal picture that has no usable label is added once, with every label unknown."""
    require_sheets(site)
    films, headers = list(site.inventory.films), Headers(site.entries)
    pictures = {film.entry.digest for film in films}
    rows = _rows(site)
    pseudonyms = {headers.patient(film.entry): film.patient for film in films if headers.patient(film.entry)}
    for entry in site.entries:
        row, own = rows.get(entry.name) or Row("", entry.name), headers.patient(entry)
        if entry.skipped or entry.refused or entry.doubt or why_not_frontal(row.view, row.modality):
            continue
        if entry.digest not in pictures:
            pictures.add(entry.digest)
            named = normal_id(row.patient_id) or normal_id(site.site_file.extract("patient_id", entry.name))
            unknown, patient = (UNKNOWN,) * len(site.task.topics), named or pseudonyms.get(own, own)
            films.append(Film(entry, row, unknown, patient, "", "", may_validate=False, study=headers.study(entry)))
    return replace(site, inventory=replace(site.inventory, films=films))
