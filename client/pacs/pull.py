"""`flwr-client pull`: fetch the chest radiographs that a site's sheet asks for.

Its only inputs are site.yaml, the sheet and the opt-out list. No code that talks to a coordinator imports it.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.images.library_warnings import quiet_decoders
from cxrfed.client.pacs.archive import Archive, Unavailable
from cxrfed.client.pacs.asking import Asker
from cxrfed.client.pacs.fetching import Fetcher
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.questions import questions_for
from cxrfed.client.pacs.search import Search
from cxrfed.client.pacs.sheet_requests import find_wanted
from cxrfed.client.pacs.summary import FAILED, NotPulled, PullSummary, write_not_pulled
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.storage import held

log = logging.getLogger(__name__)

_CONTROLS = 5  # studies of earlier pulls to try as the control, since the PACS may have deleted some


def pull(hospital: Hospital, *, dry_run: bool = False) -> PullSummary:
    site, site_file = hospital.folder, hospital.site_file()
    if not (settings := site_file.pacs):
        raise InputError(
            f"{site / 'site.yaml'}: names no PACS. Add `pacs: {{url: https://pacs.example.org/dicom-web}}`, or "
            "`pacs: {host: ..., port: ..., aet: ..., our_aet: ...}`."
        )
    store, pacer = hospital.store.pulled, Pacer(settings)

    def has_opted_out(patient_id: str) -> bool:
        """By the lists as they are now, since a pull can last for days."""
        return patient_id in hospital.opt_outs()

    hospital.note_folder()
    with held(store.lock_file, _already_running(site)), quiet_libraries():
        wanted = find_wanted(hospital)
        if not (questions := questions_for(wanted, settings)) and not wanted.opted_out:
            raise InputError(
                f"{site}: has no sheet that asks for a film. A pull needs columns for the patient id and the date, or "
                "for the accession number or a UID; name them under `columns:` in site.yaml.",
                *wanted.unusable[:5],
            )
        log.info(
            f"Asking {settings.name} about {len(questions):,} patients or studies, at up to {settings.rate:g} requests "
            "a second."
        )
        with connected(hospital, settings, pacer) as archive:
            search = Search(archive, pacer, settings.modalities, store.some_studies(settings.name, _CONTROLS))
            fetcher = Fetcher(archive, pacer, search, store, settings, has_opted_out, dry_run)
            asker = Asker(site_file, settings, fetcher)
            asker.outcomes += Counter({OPTED_OUT: wanted.opted_out})
            asker.not_pulled += [NotPulled(FAILED, line) for line in wanted.unusable]
            try:
                asker.run(questions)
            except Unavailable as fault:
                raise Failure(
                    f"{settings.name}: {fault}. {store.count_films():,} films are held. Check the PACS and `pacs:` in "
                    "site.yaml, then run the same command, which goes on from here."
                ) from None
            finally:
                listed = [each for each in asker.not_pulled if not has_opted_out(each.patient_id)]
                write_not_pulled(store.report_file, listed)
        failures = [each for each in listed if each.outcome == FAILED]
        if not dry_run:
            store.end_pull(len(failures))
        hospital.opt_outs()  # in case one came while the last film did
        fetcher.tally.erased += hospital.store.erased_films
        return PullSummary(settings, dry_run, asker.outcomes, fetcher.tally, failures, pacer.requests, store)


def erase_pulled(hospital: Hospital) -> int:
    store, site = hospital.store.pulled, hospital.folder
    if not store.folder.is_dir():
        raise InputError(
            f"{hospital.state.folder}: holds nothing pulled for {site}. Give the --state that the pull had."
        )
    with held(store.lock_file, _already_running(site)):
        return hospital.store.drop_pulled()


def _already_running(site: Path) -> str:
    return f"{site}: is being pulled already. Wait for that pull, or stop it."


@contextmanager
def connected(hospital: Hospital, settings: PacsSettings, pacer: Pacer) -> Iterator[Archive]:
    """A pull and `listen` take turns at C-MOVE's port."""
    with ExitStack() as stack:
        if settings.move_port:
            port = FileLock(hospital.store.pulled.port_lock_file)
            try:
                stack.enter_context(port.acquire(timeout=1))
            except Timeout:
                log.info(f"Waiting until another `pull` or `listen` has finished with port {settings.move_port}.")
                stack.enter_context(port)
        yield stack.enter_context(closing(_connect(hospital.folder, settings, pacer)))


def _connect(site: Path, settings: PacsSettings, pacer: Pacer) -> Archive:
    if settings.url:
        from cxrfed.client.pacs.dicomweb import WebArchive

        return WebArchive(site, settings, pacer.wait_turn)
    from cxrfed.client.pacs.dimse import DimseArchive

    return DimseArchive(site, settings, pacer.wait_turn)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """The libraries log URLs, header values and whatever a server writes."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), quiet_decoders():
        for logger in map(logging.getLogger, ("dicomweb_client", "retrying", "pynetdicom", "urllib3", "highdicom")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
