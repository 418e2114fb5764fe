"""What a site's sheets ask for, known without any film."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date, timedelta

from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film import why_not_frontal
from cxrfed.client.labels.identifiers import is_rounded, normal_id
from cxrfed.client.labels.reading import MAPPED_TO_SKIP, LabelReader
from cxrfed.client.labels.sheets import Row, open_sheet
from cxrfed.client.labels.sources import find_sheets
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.common.task.catalogue import default_task, task_of_findings


@dataclass(frozen=True)
class WantedPatient:
    id: str  # as `normal_id` spells it
    spellings: tuple[str, ...]  # as the sheet has it
    windows: tuple[tuple[date, date], ...]  # first and last day, in order and apart


@dataclass(frozen=True)
class Wanted:
    patients: list[WantedPatient]  # of sheets by patient and date
    studies: list[Row]  # rows that name an accession number or a UID
    unusable: list[str]  # where a row is, and why nothing can be asked for it
    opted_out: int  # patients whose rows were left out


def find_wanted(hospital: Hospital) -> Wanted:
    """Leaves out patients who opted out, and rows that would be skipped."""
    site, site_file, opted_out = hospital.folder, hospital.site_file(), hospital.opt_outs()
    vocabulary = Vocabulary(site_file, task_of_findings(site_file.findings) if site_file.findings else default_task())
    sheets = find_sheets(site, site_file, vocabulary).sheets
    rows = [row for sheet in sheets for row in open_sheet(sheet, vocabulary)[0]]
    opted_out.require_settled([{row.patient_id} for row in rows])
    reader = LabelReader(vocabulary, (row.said for row in rows))
    # No study has named its task yet. A row that these classes have no use for may serve one of findings.
    is_for_classes = "label" in site_file.columns and not site_file.findings and not reader.fitting_tasks
    results, studies, unusable = defaultdict(list), [], []
    for row in rows:
        unused = reader.read(row.said).skip
        skipped = (
            row.skip
            or why_not_frontal(row.view, row.modality)
            or unused == MAPPED_TO_SKIP
            or (unused and is_for_classes)
        )
        if row.patient_id in opted_out or (skipped and not row.flaw):
            continue
        if flaw := _flaw(row):
            unusable.append(f"{row.where}: {flaw}")
        elif row.is_result:
            results[normal_id(row.patient_id)].append(row)
        else:
            studies.append(row)
    patients = [
        WantedPatient(patient, tuple(dict.fromkeys(row.patient_id for row in own)), _windows(own, site_file.match_days))
        for patient, own in results.items()
    ]
    return Wanted(
        patients, studies, unusable, len({normal_id(row.patient_id) for row in rows if row.patient_id in opted_out})
    )


def _flaw(row: Row) -> str:
    if row.flaw:
        return row.flaw
    number = row.patient_id if row.is_result else row.uid or row.accession
    if is_rounded(number):
        return f"{number} has lost digits in a spreadsheet. Export that column as text."
    if not normal_id(number):
        return "has no patient id." if row.is_result else "has no accession number or UID."
    if row.is_result and not row.day:
        return f"has {row.date!r}, which is not a date. Write it as 2021-03-31."
    return ""


def _windows(rows: list[Row], match_days: int) -> tuple[tuple[date, date], ...]:
    reach = timedelta(match_days)
    windows: list[tuple[date, date]] = []
    for day in sorted({day for row in rows if row.day for day in (row.day, *row.other_days)}):
        if windows and day - reach <= windows[-1][1] + timedelta(1):
            windows[-1] = (windows[-1][0], day + reach)
        else:
            windows.append((day - reach, day + reach))
    return tuple(windows)
