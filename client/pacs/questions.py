"""What to ask a PACS for a sheet, so that an id stays an id."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.pacs.sheet_requests import Wanted
from cxrfed.client.patients.pulled import hashed, number_key, patient_folder

_MAX_LENGTH = 64  # of an LO or a UI (PS3.5 6.2)
_EXCEL_PROTECTION = re.compile(r"""'([^']*)'?|="(.*)\"""")
_FORMATTED_NUMBER = re.compile(r"\d+[.,]0+|\d{1,3}([,']\d{3})+|\d([.,]\d+)?E\+\d+", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class PacsQuery:
    """A patient's studies on some days, or the study of an accession number or a UID."""

    key: str  # under which the journal remembers what it found
    patient_ids: tuple[str, ...] = ()  # as the PACS may spell them
    windows: tuple[tuple[date, date], ...] = ()
    accessions: tuple[str, ...] = ()
    uid: str = ""
    where: str = ""

    @property
    def keyword(self) -> str:
        if self.windows:
            return "PatientID"
        return "AccessionNumber" if self.accessions else "StudyInstanceUID"

    @property
    def values(self) -> tuple[str, ...]:
        return self.patient_ids if self.windows else self.accessions or (self.uid,)

    @property
    def is_askable(self) -> bool:
        return all(len(value) <= _MAX_LENGTH and value.isprintable() for value in self.values)

    def covers(self, day: date | None) -> bool:
        return not self.windows or any(day and first <= day <= last for first, last in self.windows)


def as_pattern(value: str) -> str:
    """The narrowest key that matches `value`. Replies must still be compared with it.

    DICOM cannot escape `*` or `?` (PS3.4 C.2.2.2.4), and `\\` and `,` part the values of a list.
    """
    return re.sub(r"[*\\,]", "?", value)


def is_same(first: str, second: str) -> bool:
    return first.strip().casefold() == second.strip().casefold()


def _spellings(written: Iterable[str], digits: int | None) -> tuple[str, ...]:
    """As written, less what a spreadsheet added, and with the zeros that it dropped."""
    spellings = []
    for text in filter(normal_id, written):
        text = text.strip(" \t\ufeff\u200b\xa0")
        if protected := _EXCEL_PROTECTION.fullmatch(text):
            text = protected[1] or protected[2]
        if _FORMATTED_NUMBER.fullmatch(text) and normal_id(text).isdigit():
            text = normal_id(text)
        spellings.append(text.zfill(digits) if digits and text.isdigit() else text)
    return tuple(dict.fromkeys(spellings))


def questions_for(wanted: Wanted, settings: PacsSettings) -> list[PacsQuery]:
    questions = [
        PacsQuery(f"p{hashed(patient.id)}", _spellings(patient.spellings, settings.id_digits), patient.windows)
        for patient in wanted.patients
    ]
    by_number: dict[tuple[str, str], PacsQuery] = {}
    for row in wanted.studies:
        question = PacsQuery(
            number_key(row.uid or row.accession),
            _spellings([row.patient_id], settings.id_digits),
            accessions=_spellings([row.accession], settings.accession_digits),
            uid=row.uid,
            where=row.where,
        )
        by_number.setdefault((question.key, patient_folder(row.patient_id)), question)
    return questions + list(by_number.values())
