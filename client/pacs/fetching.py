"""Bringing one study's frontal chest films into the store, and nothing else that the PACS may send."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from pydicom import Dataset

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.images import tags
from cxrfed.client.images.film import OPTED_OUT, OTHER_MODALITY
from cxrfed.client.pacs.archive import UNIQUE_KEYS, Archive, Faulted, Match, NotServed, Place, Unavailable, is_uid
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.questions import is_same
from cxrfed.client.pacs.search import Contents, Search, count_in
from cxrfed.client.pacs.store import PulledFilms, StudyRecord, hashed, patient_folder
from cxrfed.client.pacs.stripping import joined, stripped
from cxrfed.common.errors import Failure

ANOTHER_PATIENT = "refused: the PACS sent a film of another patient"
# With this many failures and no film at all, the cause is in the set-up.
_HOPELESS = 5


@dataclass
class Tally:
    """Of this command, not of the part of a pull that it resumes."""

    new: int = 0  # fetched, or in a dry run to be fetched
    bytes: int = 0
    unlisted: int = 0  # in a dry run: series or studies that can be counted only by fetching them
    erased: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)


@dataclass
class Fetched:
    has_films: bool = False
    why_none: str = ""
    failures: list[str] = field(default_factory=list)


@dataclass
class Fetcher:
    archive: Archive
    pacer: Pacer
    search: Search
    store: PulledFilms
    settings: PacsSettings
    has_opted_out: Callable[[str], bool]
    dry_run: bool
    tally: Tally = field(default_factory=Tally)
    _faults: int = 0

    def fetch(self, study: Match, key: str, only: str = "") -> Fetched:
        """`only` is the UID of one series or instance."""
        record = self._record(study)
        source, patient = (self.settings.name, self.settings.modalities), study["PatientID"]
        count = count_in(study, "NumberOfStudyRelatedInstances")
        signature = hashed(repr((source, count, count_in(study, "NumberOfStudyRelatedSeries"))))
        contents = None
        if only or not count or not self._is_held(record, signature):
            contents = self.search.contents(study)
            if not count:
                signature = hashed(
                    repr((source, sorted([*contents.films, *contents.unlisted]), sorted(contents.passed_over)))
                )
        fetched = Fetched()
        if contents and (only or not self._is_held(record, signature)):
            present = self._fetch_contents(record, patient, _narrowed(contents, only), only, fetched)
            if not only and not fetched.failures and not self.dry_run:
                self._erase_others(record, present)
            record.signature = "" if only or fetched.failures else signature
        else:
            present = set(record.instances)
        reasons = [record.instances[uid] for uid in sorted(present & record.instances.keys())]
        fetched.has_films |= "" in reasons
        fetched.why_none = next(iter(reasons), "")
        self.tally.passed_over.update(filter(None, reasons))
        if not self.dry_run:
            self.store.note_study(record, key)
        return fetched

    def _record(self, study: Match) -> StudyRecord:
        uid, patient = study["StudyInstanceUID"], patient_folder(study["PatientID"])
        record = self.store.study(uid)
        if record and record.patient == patient:
            record.source = self.settings.name
            return record
        if record:  # the PACS has since given the study to another patient
            self.withdraw(record)
        return StudyRecord(uid, patient, self.settings.name, "", {})

    def withdraw(self, record: StudyRecord) -> None:
        if not self.dry_run:
            self.tally.erased += self.store.erase_study(record)

    def _is_held(self, record: StudyRecord, signature: str) -> bool:
        stored = (uid for uid, why in record.instances.items() if not why)
        return record.signature == signature and all(self.store.has_film(record, uid) for uid in stored)

    def _erase_others(self, record: StudyRecord, present: set[str]) -> None:
        """Such as an image that a radiographer has since rejected."""
        for uid in record.instances.keys() - present:
            del record.instances[uid]
        for uid in self.store.films_of(record):
            if record.instances.get(uid) != "":
                self.store.erase_film(record, uid)
                self.tally.erased += 1

    def _fetch_contents(
        self, record: StudyRecord, patient: str, contents: Contents, only: str, fetched: Fetched
    ) -> set[str]:
        """Returns the UIDs of all that the PACS turned out to hold."""
        present = set(contents.passed_over)
        record.instances |= contents.passed_over
        for place in (*contents.films, *contents.unlisted):
            # One instance that the sheet names may be held already, although its series cannot be listed.
            uid = only if only and len(place) < 3 else place[-1]
            if self.store.has_film(record, uid):
                record.instances[uid] = ""
                present.add(uid)
            elif len(place) == 3 and record.instances.get(uid):
                present.add(uid)
            elif self.dry_run:
                fetched.has_films = True
                self.tally.new += len(place) == 3
                self.tally.unlisted += len(place) < 3
            elif not self.has_opted_out(patient):
                try:
                    present |= self.pacer.retrying(partial(self._retrieve, record, patient, place, only))
                except NotServed as fault:
                    self._give_up(fault)
                    fetched.failures.append(str(fault))
        return present

    def _give_up(self, fault: NotServed) -> None:
        if isinstance(fault, Unavailable) and not self.search.answers():
            raise fault
        self._faults += isinstance(fault, Faulted | Unavailable)
        if self._faults >= _HOPELESS and not self.tally.new and not self.store.count_films():
            raise Failure(
                f"{self.settings.name}: none of the first {_HOPELESS} films could be fetched: {fault}. Check that the "
                "PACS lets this machine retrieve."
            )

    def _retrieve(self, record: StudyRecord, patient: str, place: Place, only: str) -> set[str]:
        arrived: set[str] = set()
        refusals: list[NotServed] = []

        def take(dataset: Dataset) -> None:
            own = tuple(joined(dataset, keyword) for keyword in UNIQUE_KEYS.values())
            try:
                if not is_same(joined(dataset, "PatientID"), patient):
                    raise NotServed(ANOTHER_PATIENT)
                if own[: len(place)] != place or not is_uid(own[2]):
                    raise NotServed("refused: the PACS sent another film than was asked for")
                if not only or only in own:
                    record.instances[own[2]] = self._keep(record, patient, own[2], dataset)
                    arrived.add(own[2])
            except NotServed as refusal:
                refusals.append(refusal)

        self.archive.retrieve(place, take)
        if refusals:
            raise refusals[0]
        if not arrived and not (only and len(place) < 3):
            raise Faulted("the PACS reported success, but sent no film")
        return arrived

    def _keep(self, record: StudyRecord, patient: str, uid: str, dataset: Dataset) -> str:
        """Returns why it was not stored, if it was not."""
        modality = tags.text(dataset, "Modality").upper()
        if modality and modality not in self.settings.modalities:
            return OTHER_MODALITY
        if why := tags.why_skipped(dataset):
            return why
        if self.has_opted_out(patient):
            return OPTED_OUT
        if not self.store.has_film(record, uid):
            content = stripped(dataset)
            self.store.save_film(record, uid, content)
            self.tally.new += 1
            self.tally.bytes += len(content)
        return ""


def _narrowed(contents: Contents, only: str) -> Contents:
    if not only:
        return contents
    if only in contents.passed_over:
        return Contents(passed_over={only: contents.passed_over[only]})
    films = [place for place in contents.films if only in place]
    unlisted = [place for place in contents.unlisted if only in place]
    if films or unlisted:
        return Contents(films, unlisted)
    return Contents(unlisted=contents.unlisted, passed_over=contents.passed_over)
