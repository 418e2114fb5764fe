"""`flwr-client pull`: fetch the chest radiographs that a site's sheet asks for.

Its only inputs are site.yaml, the sheet and the opt-out list. No code that talks to a coordinator imports it.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.config.site_file import find_site_file, named_path, read_site_file
from cxrfed.client.images.library_warnings import quiet_decoders
from cxrfed.client.pacs.archive import Archive, Unavailable
from cxrfed.client.pacs.asking import Asker
from cxrfed.client.pacs.fetching import Fetcher
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.questions import questions_for
from cxrfed.client.pacs.search import Search
from cxrfed.client.pacs.sheet_requests import find_wanted
from cxrfed.client.pacs.store import PulledFilms
from cxrfed.client.pacs.summary import FAILED, NotPulled, Summary, write_report
from cxrfed.client.patients.opt_out import OptOutList, read_opt_out
from cxrfed.client.state import State
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.storage import held

log = logging.getLogger(__name__)

_CONTROLS = 5  # studies of earlier pulls to try as the control, since the PACS may have deleted some


def pull(site: Path, state: State, *, dry_run: bool = False) -> Summary:
    site_file = read_site_file(site)
    if not (settings := site_file.pacs):
        raise InputError(
            f"{site / 'site.yaml'}: names no PACS. Add `pacs: {{url: https://pacs.example.org/dicom-web}}`, or "
            "`pacs: {host: ..., port: ..., aet: ..., our_aet: ...}`."
        )
    store, pacer = PulledFilms(state, site), Pacer(settings)
    with held(store.lock_file, _already_running(site)), _quiet():
        opt_out = _OptOut(site, state, store, erases=not dry_run)
        wanted = find_wanted(site, site_file, state)
        if not (questions := questions_for(wanted, settings)):
            raise InputError(
                f"{site}: has no sheet that asks for a film. A pull needs columns for the patient id and the date, or "
                "for the accession number or a UID; name them under `columns:` in site.yaml.",
                *wanted.unusable[:5],
            )
        log.info(
            f"Asking {settings.name} about {len(questions):,} patients or studies, at up to {settings.rate:g} requests "
            "a second."
        )
        with closing(_connect(site, settings, pacer)) as archive:
            search = Search(archive, pacer, settings.modalities, store.some_studies(settings.name, _CONTROLS))
            fetcher = Fetcher(archive, pacer, search, store, settings, opt_out.lists, dry_run)
            asker = Asker(site_file, settings, fetcher)
            asker.not_pulled += [NotPulled(FAILED, line) for line in wanted.unusable]
            try:
                asker.run(questions)
            except Unavailable as fault:
                raise Failure(
                    f"{settings.name}: {fault}. {store.count_films():,} films are held. Check the PACS and `pacs:` in "
                    "site.yaml, then run the same command, which goes on from here."
                ) from None
            finally:
                listed = [each for each in asker.not_pulled if not opt_out.lists(each.patient_id)]
                write_report(store.report_file, listed)
        failures = [each for each in listed if each.outcome == FAILED]
        if not dry_run:
            store.end_pull(len(failures))
        fetcher.tally.erased += opt_out.erased
        return Summary(settings, dry_run, asker.outcomes, fetcher.tally, failures, pacer.requests, store)


def erase_pulled(site: Path, state: State) -> int:
    store = PulledFilms(state, site)
    if not store.folder.is_dir():
        raise InputError(f"{state.folder}: holds nothing pulled for {site}. Give the --state that the pull had.")
    with held(store.lock_file, _already_running(site)):
        state.cache_file(site).unlink(missing_ok=True)
        state.contact_sheet(site).unlink(missing_ok=True)
        return store.erase_all()


def _already_running(site: Path) -> str:
    return f"{site}: is being pulled already. Wait for that pull, or stop it."


def _connect(site: Path, settings: PacsSettings, pacer: Pacer) -> Archive:
    if settings.url:
        from cxrfed.client.pacs.dicomweb import WebArchive

        return WebArchive(site, settings, pacer.wait_turn)
    from cxrfed.client.pacs.dimse import DimseArchive

    return DimseArchive(site, settings, pacer.wait_turn)


@contextmanager
def _quiet() -> Iterator[None]:
    """The libraries log URLs, header values and whatever a server writes."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), quiet_decoders():
        for logger in map(logging.getLogger, ("dicomweb_client", "retrying", "pynetdicom", "urllib3")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


class _OptOut:
    """The list as it is now, since a pull can last for days. A newly listed patient's films are erased at once."""

    def __init__(self, site: Path, state: State, store: PulledFilms, *, erases: bool) -> None:
        self._site, self._state, self._store, self._erases = site, state, store, erases
        self._files: list[Path] = []
        self._stamps: list[object] = []
        self._list = OptOutList()
        self.erased = 0
        self._read()

    def _read(self) -> None:
        self._files = [find_site_file(self._site) or self._site]
        self._stamps = [_stamp(self._files[0])]
        site_file = read_site_file(self._site)
        if site_file.opt_out:
            self._files.append(named_path(self._site, site_file.opt_out))
            self._stamps.append(_stamp(self._files[1]))
        self._list = read_opt_out(self._site, site_file, self._state)
        if self._erases:
            self.erased += self._store.erase_patients(self._list.ids)

    def lists(self, patient_id: str) -> bool:
        if list(map(_stamp, self._files)) != self._stamps:
            self._read()
        return patient_id in self._list


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
