"""Which films are one patient's, when sheet and headers both have a say."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from cxrfed.client.images.film import Entry
from cxrfed.client.labels.identifiers import is_rounded, normal_id
from cxrfed.client.labels.inventory import Film, Inventory

# Past these, an id or a study number is an anonymiser's constant. Fewer may be a typing error in one record.
_MAX_BIRTH_DATES = 2
_MAX_PATIENTS_IN_A_STUDY = 3
_MAX_FILMS_IN_A_STUDY = 20
_TRUST = "or set `trust_sheet_ids: true` in site.yaml if the headers are wrong."


class Headers:
    """The patient ids and studies in an export's DICOM headers, less those that many people share."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        by_id, by_study = defaultdict(list), defaultdict(list)
        for entry in entries:
            if entry.header.patient:
                by_id[normal_id(entry.header.patient)].append(entry.header)
            if entry.header.study_uid:
                by_study[entry.header.study_uid].append(entry)
        self.shared_ids = set()
        total = sum(map(len, by_id.values()))
        for patient, headers in by_id.items():
            # Birth dates alone may have been shifted study by study.
            many = len({header.birth_date for header in headers} - {""}) > _MAX_BIRTH_DATES
            both_sexes = {header.sex for header in headers} >= {"F", "M"}
            if patient and many and (both_sexes or len(headers) > max(total / 2, _MAX_FILMS_IN_A_STUDY / 2)):
                self.shared_ids.add(patient)
        self.ids = by_id.keys() - self.shared_ids - {""}
        self._shared_studies = {study for study, group in by_study.items() if _holds_many_people(group)}

    def patient(self, entry: Entry) -> str:
        patient = normal_id(entry.header.patient) if entry.header.patient else ""
        return "" if patient in self.shared_ids else patient

    def study(self, entry: Entry) -> str:
        return "" if entry.header.study_uid in self._shared_studies else entry.header.study_uid


def _holds_many_people(study: list[Entry]) -> bool:
    return (
        len({entry.header.patient for entry in study}) > _MAX_PATIENTS_IN_A_STUDY
        or len({entry.header.birth_date for entry in study}) > _MAX_BIRTH_DATES
        or sum(not entry.skipped for entry in study) > _MAX_FILMS_IN_A_STUDY
    )


def _grouped(films: Sequence[Film], key: Callable[[Film], str]) -> list[list[Film]]:
    groups = defaultdict(list)
    for film in films:
        if value := key(film):
            groups[value].append(film)
    return [group for group in groups.values() if len(group) > 1]


def identify_patients(inventory: Inventory, headers: Headers, *, trust_sheet: bool) -> None:
    """Take out the films whose patient is in doubt, and give the others the best id there is.

    On entry, `Film.patient` is the id from the sheet or the path.
    """
    for film in inventory.films:
        if film.patient in headers.shared_ids:
            film.patient = ""
    doubtful = set() if trust_sheet else _contradictions(inventory, headers)
    inventory.films = [film for film in inventory.films if id(film) not in doubtful]

    pseudonyms = {headers.patient(film.entry): film.patient for film in inventory.films if film.patient}
    for film in inventory.films:
        if not film.patient and (own := headers.patient(film.entry)):
            film.patient = pseudonyms.get(own, own)
    if not trust_sheet:
        why = "is of patient {mine}, but {other} of the same study is of patient {theirs}. Give both one id, " + _TRUST
        for study in _grouped(inventory.films, lambda film: headers.study(film.entry)):
            doubtful |= inventory.report_mixed(study, lambda film: film.patient, "one study with two patients", why)
        inventory.films = [film for film in inventory.films if id(film) not in doubtful]
    if not all(film.patient for film in inventory.films):
        _join_studies(inventory.films, headers)
    inventory.warnings += _warnings(inventory.films, headers)


def _contradictions(inventory: Inventory, headers: Headers) -> set[int]:
    """A sheet may call patients by pseudonyms, but each by one, and none by another patient's id."""
    doubtful, compared = set(), []
    for film in inventory.films:
        own = headers.patient(film.entry)
        if not own or not film.patient:
            continue
        if film.patient != own and film.patient in headers.ids:
            why = (
                f"gives the patient id {film.patient}, which belongs to another patient of this export; the film is "
                f"of {own}. Correct the row, {_TRUST}"
            )
            inventory.report(film.entry.name, film.row, "another patient's id", why)
            doubtful.add(id(film))
        else:
            compared.append(film)

    def own_id(film: Film) -> str:
        return headers.patient(film.entry)

    why = "gives the patient id {mine}, but {other} gives {theirs} to the same patient. Correct one row, " + _TRUST
    for group in _grouped(compared, own_id):
        doubtful |= inventory.report_mixed(group, lambda film: film.patient, "one patient with two ids", why)
    why = "is of patient {mine}, but shares its id in the sheet with {other} of {theirs}. Correct one row, " + _TRUST
    for group in _grouped(compared, lambda film: film.patient):
        doubtful |= inventory.report_mixed(group, own_id, "two patients with one id", why)
    return doubtful


def _join_studies(films: list[Film], headers: Headers) -> None:
    """One study is one patient, whether or not its films say who."""

    def study_of(film: Film) -> str:
        if film.entry.header.study_uid:
            return headers.study(film.entry)
        return normal_id(film.entry.header.accession or film.row.accession or film.row.uid)

    for study in _grouped(films, study_of):
        patients = {film.patient for film in study} - {""}
        if len(patients) <= 1 and len(study) <= _MAX_FILMS_IN_A_STUDY:
            for film in study:
                film.patient = next(iter(patients), "")
                film.study = study_of(film)


def _warnings(films: list[Film], headers: Headers) -> list[str]:
    warnings = [
        f"The patient id {patient} is shared by people of different birth dates, so it counts as no id."
        for patient in sorted(headers.shared_ids)[:10]
    ]
    if rounded := [film.row for film in films if is_rounded(film.row.patient_id)]:
        warnings.append(
            f"{len(rounded)} patient ids have lost digits in a spreadsheet, such as {rounded[0].patient_id} in "
            f"{rounded[0].where}, and count as no id. Export that column as text."
        )
    if unknown := sum(not film.patient for film in films):
        warnings.append(
            f"{unknown} films have no patient id, so each film or study counts as its own patient and one person may "
            "fall in two splits. Add a patient_id column, or `patterns: {patient_id: ...}` to site.yaml. Without ids "
            "the client refuses every job, unless site.yaml has `one_film_per_patient: true`."
        )
    for patient, count in Counter(film.patient for film in films if film.patient).most_common(1):
        if count > max(len(films), _MAX_FILMS_IN_A_STUDY) / 2:
            warnings.append(
                f"One patient, {patient}, holds {count} of the {len(films)} films, which all fall in one split. If "
                "an anonymiser wrote that id, give the true ones in a patient_id column."
            )
    return warnings
