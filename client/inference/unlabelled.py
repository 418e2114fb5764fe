"""A site's films with or without a label, for the commands that need none."""

from collections.abc import Iterator
from dataclasses import replace

from cxrfed.client.images.film import OPTED_OUT, why_not_frontal
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film
from cxrfed.client.labels.matching import EXCLUDED, Matcher
from cxrfed.client.labels.sheets import Row
from cxrfed.client.patients.identity import Headers
from cxrfed.client.site.site import Site
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import UNKNOWN

UNREADABLE = "unreadable"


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
    rows = [row for row in site.rows if row.where and row.film and not (row.is_result or row.is_correction)]
    matches = Matcher(site.entries, site.site_file).find_all(rows)[0]
    return {entry.name: row for row, match in zip(rows, matches) if not match.is_ambiguous for entry in match.entries}


def _unused(site: Site) -> Iterator[tuple[Film, str]]:
    """Each other picture or file once, with every label unknown, and why it cannot be scored if that is so."""
    films, headers, rows = site.inventory.films, Headers(site.entries), _rows(site)
    pictures = {film.entry.digest for film in films}
    pseudonyms = {headers.patient(film.entry): film.patient for film in films if headers.patient(film.entry)}
    for entry in site.entries:
        if entry.digest in pictures or entry.skipped in (EXCLUDED, OPTED_OUT):
            continue
        row, own = rows.get(entry.name) or Row("", entry.name), headers.patient(entry)
        why = UNREADABLE if entry.refused else entry.skipped or why_not_frontal(row.view, row.modality) or entry.doubt
        if not why:
            pictures.add(entry.digest)
        named = normal_id(row.patient_id) or normal_id(site.site_file.extract("patient_id", entry.name))
        unknown, patient = (UNKNOWN,) * len(site.task.topics), named or pseudonyms.get(own, own)
        yield Film(entry, row, unknown, patient, "", "", may_validate=False, study=headers.study(entry)), why


def with_unlabelled(site: Site) -> Site:
    """Each frontal picture that has no usable label is added."""
    require_sheets(site)
    films = [*site.inventory.films, *(film for film, why in _unused(site) if not why)]
    return replace(site, inventory=replace(site.inventory, films=films))


def unscored(site: Site) -> list[tuple[Film, str]]:
    """The files that no model is given, each with the cause. Not those that were excluded, or that opted out."""
    return [(film, why) for film, why in _unused(site) if why]
