"""Asking the PACS for new radiographs, with no sheet. Like a pull, this only reads."""

import logging
import threading
import time
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import partial

from pydicom import Dataset

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.listening.intake import Intake
from cxrfed.client.pacs.archive import UNIQUE_KEYS, Archive, Faulted, Match, NotServed, Place, Unavailable
from cxrfed.client.pacs.fetching import ANOTHER_PATIENT, OTHER_ISSUER, REJECTED, is_ours, rejected_by
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.pull import connected
from cxrfed.client.pacs.questions import is_same
from cxrfed.client.pacs.search import Search, count_in, is_note
from cxrfed.client.pacs.stripping import as_file, joined

log = logging.getLogger(__name__)

_DAY = timedelta(1)
_MOST_DAYS_BACK = 7
_DAYS_A_QUESTION = 3


@dataclass
class _Study:
    """It is opened again when its match changes, or, if the PACS counts no images, each time that its age doubles."""

    met: float
    opened: float = 0
    match: Match | None = None  # as it was then
    done: set[str] = field(default_factory=set)  # UIDs

    def is_due(self, match: Match) -> bool:
        is_counted = count_in(match, "NumberOfStudyRelatedInstances")
        return match != self.match or (not is_counted and time.monotonic() - self.opened >= self.opened - self.met)


class Poller:
    def __init__(self, hospital: Hospital, settings: PacsSettings, intake: Intake, stop: threading.Event) -> None:
        self._hospital, self._intake, self._stop = hospital, intake, stop
        self._settings = replace(settings, retries=0)  # the next poll is the retry
        self._pacer = Pacer(self._settings)
        self._studies: dict[str, _Study] = {}
        self.work = f"Asking {settings.name}"

    def poll(self) -> None:
        """Yesterday's studies may come late, and the PACS's today may be this machine's tomorrow."""
        spool, today = self._intake.spool, date.today()
        if not (since := spool.polled_since()):
            spool.note_polled(since := today)
        if since < (earliest := today - _MOST_DAYS_BACK * _DAY):
            log.warning(f"The PACS is asked only from {earliest} on. Films from {since} until then may be unscored.")
            spool.note_polled(since := earliest)
        with connected(self._hospital, self._settings, self._pacer) as archive:
            search, faults = Search(archive, self._pacer, self._settings.modalities, []), list[NotServed]()
            matches: dict[str, Match] = {}
            for day in range(0, (today - since).days + 2, _DAYS_A_QUESTION):
                first = since + day * _DAY
                found = search.studies_between(first, min(first + (_DAYS_A_QUESTION - 1) * _DAY, today + _DAY))
                matches |= found.matches
                if found.may_be_more:
                    faults.append(NotServed("it caps its replies, and may hold more. Have its limit on results raised"))
            self._studies = {uid: self._studies.get(uid) or _Study(time.monotonic()) for uid in matches}
            for uid, match in matches.items():
                if self._stop.is_set():
                    return
                if (study := self._studies[uid]).is_due(match):
                    own = self._open(archive, search, match, study.done)
                    faults += own
                    if not own:
                        study.match, study.opened = match, time.monotonic()
        if faults:
            raise faults[0]
        self._intake.progress.well(self.work)
        if since < today - _DAY:
            spool.note_polled(today - _DAY)

    def _open(self, archive: Archive, search: Search, study: Match, done: set[str]) -> list[NotServed]:
        """Returns what failed. One film that the PACS cannot send holds up no other."""
        intake, patient, uid = self._intake, study["PatientID"], study["StudyInstanceUID"]
        if intake.has_opted_out(patient) or not is_ours(study["IssuerOfPatientID"], self._settings):
            intake.pass_over(OPTED_OUT if intake.has_opted_out(patient) else OTHER_ISSUER)
            return []
        rejected: set[str] = set()
        faults: list[NotServed] = []

        def take(place: Place, came: list[str], dataset: Dataset) -> None:
            own = tuple(joined(dataset, keyword) for keyword in UNIQUE_KEYS.values())
            came.append(own[2])
            if is_note(dataset):
                rejected.update(rejected_by(dataset))
            elif not is_same(joined(dataset, "PatientID"), patient) or own[: len(place)] != place:
                raise NotServed(ANOTHER_PATIENT)
            elif own[2] not in done:
                if own[2] in rejected:
                    intake.pass_over(REJECTED)
                else:
                    intake.take(dataset, partial(as_file, dataset))
                done.add(own[2])

        def retrieve(place: Place) -> None:
            came: list[str] = []
            archive.retrieve(place, partial(take, place, came))
            if not came:
                raise Faulted("the PACS reported success, but sent no film")

        def note(fault: NotServed) -> None:
            if isinstance(fault, Unavailable) and not search.answers():
                raise fault
            faults.append(fault)

        try:
            contents = search.contents(study)
            new = [
                place
                for place in contents.films
                if place[2] not in done and not intake.spool.has(patient, uid, place[2])
            ]
            for place in contents.notes if new or contents.unlisted else ():
                retrieve(place)
        except NotServed as fault:
            note(fault)
            return faults
        for passed in contents.passed_over.keys() - done:
            intake.pass_over(contents.passed_over[passed])
            done.add(passed)
        for place in (*new, *contents.unlisted):
            try:
                retrieve(place)
            except NotServed as fault:
                note(fault)
        return faults
