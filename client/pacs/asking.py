"""Going through a sheet's questions: whose studies the replies are, and what came of each question."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.pacs.archive import Match, NotServed, Unavailable
from cxrfed.client.pacs.fetching import Fetcher, is_ours
from cxrfed.client.pacs.questions import PacsQuery
from cxrfed.client.pacs.search import FoundStudies
from cxrfed.client.pacs.summary import FAILED, FILMS, NO_FILM, NO_STUDY, UNKNOWN, NotPulled
from cxrfed.client.patients.pulled import hashed, patient_folder
from cxrfed.common.errors import Failure
from cxrfed.common.terminal import duration

log = logging.getLogger(__name__)

_EMPTY_BATCH = 25  # empty replies that share one control question
_HOPELESS = 5  # refused questions, without one answer, that show the cause to be in the set-up
_PROGRESS_SECONDS = 15
_CAPPED = "the PACS caps its replies, and may hold more such studies. Have its limit on results raised"
_ISSUERS = "several issuers use that patient id. Name yours as `pacs.issuer` in site.yaml"
_UNCHECKED = (
    "the PACS found nothing, and no known study either. Check that the sheet spells ids as the PACS does (see "
    "`id_digits`), and that this machine may search"
)


class Asker:
    def __init__(self, site_file: SiteFile, settings: PacsSettings, fetcher: Fetcher) -> None:
        self._site_file, self._settings, self._fetcher = site_file, settings, fetcher
        self._search, self._store = fetcher.search, fetcher.store
        self._empty: list[PacsQuery] = []
        self._refusals = 0
        self.outcomes: Counter[str] = Counter()
        self.not_pulled: list[NotPulled] = []

    def run(self, questions: list[PacsQuery]) -> None:
        if not self._fetcher.dry_run:
            self._store.begin_pull()
        started = shown = time.monotonic()
        resumed = 0
        for done, question in enumerate(questions, 1):
            if outcome := self._store.settled(self._fingerprint(question)):
                self._count(question, outcome)
                resumed += 1
            elif self._ask(question):
                self._empty.append(question)
            if len(self._empty) >= _EMPTY_BATCH and self._search.knows_a_study:
                self._check_empty_replies()
            if (now := time.monotonic()) > shown + _PROGRESS_SECONDS and done > resumed:
                shown = now
                left = duration((now - started) / (done - resumed) * (len(questions) - done))
                log.info(f"{done:,} of {len(questions):,} asked, {self._fetcher.tally.new:,} new films, {left} left.")
        self._check_empty_replies()

    def _fingerprint(self, question: PacsQuery) -> str:
        settings = self._settings
        asked = question.patient_ids, question.windows, question.accessions, question.uid
        return hashed(repr((asked, settings.name, settings.modalities, settings.issuer)))

    @contextmanager
    def _failing(self, question: PacsQuery, study: str = "") -> Iterator[None]:
        """Lists a request that failed, and goes on unless the whole PACS is at fault."""
        try:
            yield
        except NotServed as fault:
            if isinstance(fault, Unavailable) and not self._search.answers():
                raise
            self._fail(question, str(fault), study)
            self._refusals += 1
            if self._refusals >= _HOPELESS and not self._search.knows_a_study:
                raise Failure(
                    f"{self._settings.name}: answered none of {_HOPELESS} questions: {fault}. Check `pacs:` in "
                    "site.yaml, and that the PACS lets this machine search."
                ) from None

    def _ask(self, question: PacsQuery, *, again: bool = False) -> str | None:
        """Settles the question, unless the reply is empty: then it returns what that would mean."""
        if any(map(self._fetcher.has_opted_out, question.patient_ids)):
            self._count(question, OPTED_OUT)
            return None
        with self._failing(question):
            if not question.is_askable:
                raise NotServed("it is too long for DICOM, or holds a control character")
            days = self._search.days_of_patient(question) if again and question.windows else []
            if again and question.windows and not any(map(question.covers, days)):
                return NO_STUDY if days else UNKNOWN
            studies = self._search.studies(question)
            if days and not studies.matches:  # it holds a study on those days, but does not find it by its date
                self._search.stop_asking_by_date()
                studies = self._search.studies(question)
            if not studies.matches and not studies.may_be_more:
                if days:
                    raise NotServed("the PACS lists a study on those days only now and then")
                return UNKNOWN
            self._take(question, studies)
            return None
        self.outcomes[FAILED] += 1
        return None

    def _check_empty_replies(self) -> None:
        """Each is asked again, and believed only if the PACS then finds a study that it is known to hold."""
        questions, self._empty = self._empty, []
        meanings = [(question, self._ask(question, again=True)) for question in questions]
        empty = [(question, meaning) for question, meaning in meanings if meaning]
        try:
            is_sound = bool(empty) and self._search.finds_known_study()
        except Unavailable:
            raise
        except NotServed:
            is_sound = False
        for question, meaning in empty:
            failures = len(self.not_pulled)
            if is_sound:
                self._withdraw(question, set())
            else:
                self._fail(question, _UNCHECKED)
            self._settle(question, FAILED if len(self.not_pulled) > failures else meaning)

    def _take(self, question: PacsQuery, studies: FoundStudies) -> None:
        failures = len(self.not_pulled)
        results = []
        self._fetcher.issuers.clear()
        own = self._own_studies(question, studies)
        for uid, study in own.items():
            if not self._fetcher.has_opted_out(study["PatientID"]):
                with self._failing(question, uid):
                    results.append(
                        self._fetcher.fetch(study, question.key, "" if question.uid in own else question.uid)
                    )
                    for why in results[-1].failures:
                        self._fail(question, why, uid)
        if any(self._fetcher.has_opted_out(study["PatientID"]) for study in own.values()):
            del self.not_pulled[failures:]
            self._settle(question, OPTED_OUT, OPTED_OUT)
            return
        if len(self._fetcher.issuers - {""}) > 1 and not self._settings.issuer:  # the replies did not say so
            self._erase(own)
            self._fail(question, _ISSUERS)
        if studies.may_be_more:
            self._fail(question, _CAPPED)
        else:
            self._withdraw(question, set(studies.matches))
        if len(self.not_pulled) > failures:
            self._settle(question, FAILED)
        elif any(result.has_films for result in results):
            self._settle(question, FILMS)
        elif why := next((result.why_none for result in results if result.why_none), ""):
            self._settle(question, NO_FILM, why)
        else:
            self._settle(question, UNKNOWN)

    def _own_studies(self, question: PacsQuery, studies: FoundStudies) -> dict[str, Match]:
        """Raises NotServed unless it is certain whose they are."""
        own = {
            uid: study for uid, study in studies.matches.items() if is_ours(study["IssuerOfPatientID"], self._settings)
        }
        self._erase(studies.matches.keys() - own.keys())  # pulled before `issuer` was set
        if question.uid in own:
            own = {question.uid: own[question.uid]}
        if own and question.patient_ids and not question.windows and not self._site_file.trust_sheet_ids:
            named = normal_id(question.patient_ids[0])
            own = {uid: study for uid, study in own.items() if normal_id(study["PatientID"]) == named}
            if not own:
                raise NotServed(
                    "refused: the PACS has that study under another patient. Correct the row, or set "
                    "`trust_sheet_ids: true` in site.yaml if the sheet's ids are pseudonyms"
                )
        if len({normal_id(study["PatientID"]) for study in own.values()}) > 1:
            raise NotServed("several patients have that number. Add a column of patient ids")
        if len({study["IssuerOfPatientID"] for study in own.values()} - {""}) > 1:
            raise NotServed(_ISSUERS)
        return own

    def _erase(self, studies: Iterable[str]) -> None:
        for record in filter(None, map(self._store.study, studies)):
            self._fetcher.withdraw(record)

    def _withdraw(self, question: PacsQuery, found: set[str]) -> None:
        """Erases the films of a study that the PACS has since deleted, emptied of them, or given to another patient."""
        for uid in sorted(self._store.studies_asked_by(question.key, self._settings.name) - found):
            with self._failing(question, uid):
                study, record = self._search.study(uid), self._store.study(uid)
                if not record:
                    continue
                if patient_folder(study["PatientID"]) != record.patient if study else self._search.finds_known_study():
                    self._fetcher.withdraw(record)
                elif study and question.uid:  # the study is still there, but its series or image may not be
                    for why in self._fetcher.fetch(study, question.key, question.uid).failures:
                        self._fail(question, why, uid)

    def _fail(self, question: PacsQuery, why: str, study: str = "") -> None:
        self.not_pulled.append(NotPulled.of(question, FAILED, why, study))

    def _settle(self, question: PacsQuery, outcome: str, why_absent: str = "") -> None:
        self._count(question, outcome)
        if outcome != FAILED and not self._fetcher.dry_run:
            self._store.note_settled(self._fingerprint(question), outcome, question.key, why_absent)

    def _count(self, question: PacsQuery, outcome: str) -> None:
        self.outcomes[outcome] += 1
        if outcome in (NO_FILM, NO_STUDY, UNKNOWN):
            self.not_pulled.append(NotPulled.of(question, outcome))
