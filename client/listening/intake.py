"""Which of the images that come are kept to be scored, whether they were sent or fetched."""

import threading
from collections.abc import Callable

from pydicom import Dataset

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.hospital import Hospital
from cxrfed.client.images import tags
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.listening.progress import Progress
from cxrfed.client.pacs.archive import NotServed, is_uid
from cxrfed.client.pacs.fetching import why_unwanted
from cxrfed.client.pacs.stripping import joined
from cxrfed.client.patients.opted_out import OptedOut

UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")


class Intake:
    def __init__(self, hospital: Hospital, pacs: PacsSettings | None, progress: Progress) -> None:
        self._hospital, self._pacs, self.progress = hospital, pacs, progress
        self._lock = threading.Lock()
        self.spool = hospital.store.spool
        self.arrived = threading.Event()

    def has_opted_out(self, patient_id: str) -> bool:
        """For any thread. Asking about anyone first erases whoever has come onto a list."""
        with self._lock:
            return patient_id in self._hospital.opt_outs()

    def erase_if_opted_out(self, patient_id: str) -> bool:
        """For a patient of whom something may have been written since the last erasure."""
        if has_opted_out := self.has_opted_out(patient_id):
            with self._lock:
                self._hospital.forget(OptedOut(ids=frozenset({normal_id(patient_id)})))
        return has_opted_out

    def pass_over(self, why: str) -> None:
        self.progress.count(f"passed over ({why})")

    def take(self, dataset: Dataset, content: Callable[[], bytes]) -> None:
        """When it returns, the image is safe on disk or is not wanted."""
        patient = joined(dataset, "PatientID")
        if why := OPTED_OUT if self.has_opted_out(patient) else why_unwanted(dataset, self._pacs):
            self.pass_over(why)
            return
        if missing := [keyword for keyword in UIDS if not is_uid(joined(dataset, keyword))]:
            raise NotServed(f"a film has no usable {missing[0]}, so no result could refer to it")
        study, uid = joined(dataset, "StudyInstanceUID"), joined(dataset, "SOPInstanceUID")
        if self.spool.add(patient, study, uid, tags.read_header(dataset).generation, content()):
            self.progress.count("received")
            self.arrived.set()
        else:
            self.pass_over("came before")
