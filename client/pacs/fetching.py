"""Bringing one study's frontal chest films into the store, and nothing else that the PACS may send."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from pydicom import Dataset

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.images import tags
from cxrfed.client.images.film import OPTED_OUT, OTHER_MODALITY, Refused
from cxrfed.client.pacs.archive import UNIQUE_KEYS, Archive, Faulted, Match, NotServed, Place, Unavailable, is_uid
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.questions import is_same
from cxrfed.client.pacs.search import Contents, Search, is_note
from cxrfed.client.pacs.stripping import joined, stripped
from cxrfed.client.patients.pulled import PulledFilms, PulledStudy, hashed, patient_folder
from cxrfed.common.errors import Failure

ANOTHER_PATIENT = "refused: the PACS sent a film of another patient"
OTHER_ISSUER = "another issuer's patient"
REJECTED = "rejected by a note"
# With this many failures and no film at all, the cause is in the set-up.
_HOPELESS = 5


@dataclass
class FetchCounts:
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
    sent: set[str] = field(default_factory=set)  # the UIDs of the images that came, wanted or not
    rejected: set[str] = field(default_factory=set)  # and of those that a note rejects


@dataclass
class Fetcher:
    archive: Archive
    pacer: Pacer
    search: Search
    store: PulledFilms
    settings: PacsSettings
    has_opted_out: Callable[[str], bool]
    dry_run: bool
    tally: FetchCounts = field(default_factory=FetchCounts)
    issuers: set[str] = field(default_factory=set)  # in the headers of films kept for the present question
    _faults: int = 0
    _sends_series: bool | None = None  # whether it has ever done so; None until it is asked

    def fetch(self, study: Match, key: str, only: str = "") -> Fetched:
        """`only` is the UID of one series or instance.

        Every study is opened: where a PACS hides a rejected film and its note, a replacement changes no count.
        """
        record, fetched = self._record(study), Fetched()
        is_new = not (only or self.dry_run or record.instances or self.store.films_of(record))
        take_whole = partial(self._take_whole, record, study["PatientID"], fetched) if is_new else None
        contents = self.search.contents(study, take_whole)
        listed, wanted = {place[-1] for place in contents.films}.union(contents.passed_over), _narrowed(contents, only)
        if not listed.issuperset(self.store.films_of(record)):  # such a film may be in any series that is not listed
            wanted = replace(wanted, unlisted=contents.unlisted)
        present = self._fetch_contents(record, study["PatientID"], wanted, only, fetched)
        if not fetched.failures and not self.dry_run:
            self._erase_others(record, listed | present | fetched.sent)
        reasons = [record.instances[uid] for uid in sorted(present & record.instances.keys())]
        fetched.has_films |= "" in reasons
        fetched.why_none = next(iter(reasons), "")
        self.tally.passed_over.update(filter(None, reasons))
        if not self.dry_run:
            self.store.note_study(record, key)
        return fetched

    def _take_whole(self, record: PulledStudy, patient: str, fetched: Fetched, series: Place) -> set[str]:
        """Saves the request that lists a series. If it fails, that way is taken, with its retries."""
        if self._sends_series is False or self.has_opted_out(patient):
            return set()
        self._sends_series = bool(self._sends_series)
        with suppress(NotServed):
            arrived = self._retrieve(record, patient, series, "", fetched)
            self._sends_series = True
            return arrived
        return set()

    def _record(self, study: Match) -> PulledStudy:
        new = _new_record(study["StudyInstanceUID"], study["PatientID"], self.settings.name, self.settings)
        if (record := self.store.study(new.uid)) and _still_holds(record, new):
            record.source = self.settings.name
            return record
        if record:
            self.withdraw(record)
        return new

    def withdraw(self, record: PulledStudy) -> None:
        if not self.dry_run:
            self.tally.erased += self.store.drop_study(record)

    def _erase_others(self, record: PulledStudy, present: set[str]) -> None:
        """Such as an image that the PACS has since deleted."""
        for uid in record.instances.keys() - present:
            del record.instances[uid]
        for uid in self.store.films_of(record):
            if uid not in present or record.instances.get(uid):
                self.tally.erased += self.store.drop_film(record, uid)

    def _fetch_contents(
        self, record: PulledStudy, patient: str, contents: Contents, only: str, fetched: Fetched
    ) -> set[str]:
        """Returns the UIDs of all that the PACS turned out to hold."""
        present, rejected = set(contents.passed_over), fetched.rejected
        record.instances |= contents.passed_over
        places = (*contents.films, *contents.unlisted)
        for note in contents.notes if places and not self.dry_run else ():
            try:
                self.pacer.retrying(partial(self._retrieve, record, patient, note, "", fetched))
            except NotServed as fault:
                self._give_up(fault)
                fetched.failures.append(f"the study has a note that may reject its films, and cannot be read: {fault}")
                return present
        if not self.dry_run:  # a note may have been withdrawn
            record.instances = {uid: why for uid, why in record.instances.items() if why != REJECTED}
        for place in places:
            # Only by retrieving a series that cannot be listed does one learn whether it still holds a film.
            uid = only if only and len(place) < 3 and self.dry_run else place[-1]
            if uid in rejected:
                present.add(uid)
            elif self.store.has_film(record, uid):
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
                    present |= self.pacer.retrying(partial(self._retrieve, record, patient, place, only, fetched))
                except NotServed as fault:
                    self._give_up(fault)
                    fetched.failures.append(str(fault))
        # A note may be newer than the film, or come after it in a study that is retrieved whole.
        for uid in rejected & (present | record.instances.keys()):
            record.instances[uid] = REJECTED
            self.tally.erased += self.store.drop_film(record, uid)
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

    def _retrieve(self, record: PulledStudy, patient: str, place: Place, only: str, fetched: Fetched) -> set[str]:
        """Returns the UIDs of what arrived and was wanted."""
        arrived: set[str] = set()
        refusals: list[NotServed] = []

        def take(dataset: Dataset) -> None:
            own = tuple(joined(dataset, keyword) for keyword in UNIQUE_KEYS.values())
            try:
                if is_note(dataset):
                    fetched.rejected.update(rejected_by(dataset))
                    arrived.add(own[2])
                    return
                if not is_same(joined(dataset, "PatientID"), patient):
                    raise NotServed(ANOTHER_PATIENT)
                if own[: len(place)] != place or not is_uid(own[2]):
                    raise NotServed("refused: the PACS sent another film than was asked for")
                fetched.sent.add(own[2])
                if not only or only in own:
                    record.instances[own[2]] = (
                        REJECTED if own[2] in fetched.rejected else self._keep(record, patient, own[2], dataset)
                    )
                    arrived.add(own[2])
            except NotServed as refusal:
                refusals.append(refusal)

        self.archive.retrieve(place, take)
        if refusals:
            raise refusals[0]
        if not arrived and not (only and len(place) < 3):
            raise Faulted("the PACS reported success, but sent no film")
        return arrived

    def _keep(self, record: PulledStudy, patient: str, uid: str, dataset: Dataset) -> str:
        """Returns why it was not stored, if it was not."""
        if why := why_unwanted(dataset, self.settings):
            return why
        if self.has_opted_out(patient):
            return OPTED_OUT
        if not self.store.has_film(record, uid):
            self.issuers.add(joined(dataset, "IssuerOfPatientID"))
            content = stripped(dataset)
            self.store.save_film(record, uid, content)
            self.tally.new += 1
            self.tally.bytes += len(content)
        return ""


def is_ours(issuer: str, settings: PacsSettings) -> bool:
    """Many hospitals' own films name no issuer."""
    return not issuer or is_same(issuer, settings.issuer or issuer)


def why_unwanted(dataset: Dataset, settings: PacsSettings | None) -> str:
    """Empty if, by its header, it is a frontal chest film of this hospital."""
    if settings and not is_ours(joined(dataset, "IssuerOfPatientID"), settings):
        return OTHER_ISSUER
    modality = tags.text(dataset, "Modality").upper()
    if modality and modality not in (settings or PacsSettings).modalities:
        return OTHER_MODALITY
    return tags.why_skipped(dataset)


def _new_record(uid: str, patient_id: str, source: str, settings: PacsSettings) -> PulledStudy:
    signature = f"{hashed(settings.issuer)}:" if settings.issuer else ""
    return PulledStudy(uid, patient_folder(patient_id), source, signature, {})


def _still_holds(record: PulledStudy, new: PulledStudy) -> bool:
    """Not if the PACS has since given the study to another patient, or `issuer` has changed."""
    return record.patient == new.patient and "".join(record.signature.rpartition(":")[:2]) == new.signature


def keep_as_pulled(dataset: Dataset, store: PulledFilms, settings: PacsSettings) -> None:
    """For a wanted film that came unasked. A pull finds it there, and neither fetches it nor takes it for withdrawn.

    Its study has no source, since the PACS may not hold it. Changes `dataset`.
    """
    study, patient, uid = (joined(dataset, key) for key in ("StudyInstanceUID", "PatientID", "SOPInstanceUID"))
    new = _new_record(study, patient, "", settings)
    if not _still_holds(record := store.study(study) or new, new):
        store.drop_study(record)
        record = new
    if record.instances.get(uid) != REJECTED and not store.has_film(record, uid):
        content = stripped(dataset)
        record.instances[uid] = ""
        store.note_study(record, "")
        store.save_film(record, uid, content, unasked=True)


def _narrowed(contents: Contents, only: str) -> Contents:
    if not only:
        return contents
    if only in contents.passed_over:
        return Contents(passed_over={only: contents.passed_over[only]})
    films = [place for place in contents.films if only in place]
    unlisted = [place for place in contents.unlisted if only in place]
    return Contents(films, unlisted, notes=contents.notes) if films or unlisted else replace(contents, films=[])


def rejected_by(note: Dataset) -> set[str]:
    try:
        return tags.rejected_by(note)
    except Refused:
        raise NotServed("a rejection note is damaged") from None
