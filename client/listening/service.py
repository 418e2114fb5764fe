"""The resident service. Films come, are scored and are answered in threads that meet only in the spool on disk."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import Empty, SimpleQueue

from cxrfed.client.config.listen_settings import ListenSettings
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.readers import READERS
from cxrfed.client.listening.intake import Intake
from cxrfed.client.listening.polling import Poller
from cxrfed.client.listening.port import StorePort
from cxrfed.client.listening.progress import Progress
from cxrfed.client.listening.recipients import Destination, DimseViewer, WebViewer, Worklist
from cxrfed.client.listening.scoring import Scorer
from cxrfed.client.pacs.archive import NotServed, Unavailable
from cxrfed.client.pacs.pull import quiet_libraries
from cxrfed.client.patients.spool import Recipient
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.storage import held
from cxrfed.common.terminal import NOT_A_DEVICE

log = logging.getLogger(__name__)

FIRST_WAIT = 1.0  # seconds after a fault, doubled each time
_LONGEST_WAIT, _LONGEST_AFTER_REFUSAL = 30, 900
_IDLE_SECONDS = 2.0  # and so the longest that an opt-out goes unnoticed
_SUMMARY_SECONDS = 60
_FINISH_SECONDS = 20
_SCORERS = min(READERS, 4)


def _settings(hospital: Hospital) -> ListenSettings:
    site_file, path = hospital.site_file(), hospital.folder / "site.yaml"
    if not (settings := site_file.listen):
        raise InputError(
            f"{path}: does not say how films come. Add `listen: {{from: [pacs.example.org]}}` for those that a host "
            "sends, or `listen: {every: 60}` to ask the PACS."
        )
    if settings.every and not site_file.pacs:
        raise InputError(f"{path}: `listen.every` asks the PACS, but none is named. Add `pacs:`.")
    if settings.from_ and site_file.pacs and site_file.pacs.move_port == settings.port:
        raise InputError(f"{path}: `listen.port` and `pacs.move_port` are both {settings.port}. Give each its own.")
    return settings


class Listener:
    def __init__(self, hospital: Hospital, device: str, notify: str | None = None) -> None:
        self._hospital, self._settings, self._site_file = hospital, _settings(hospital), hospital.site_file()
        self._progress, self._spool = Progress(), hospital.store.spool
        self._intake = Intake(hospital, self._site_file.pacs, self._progress)
        self._scorer = Scorer(hospital, self._site_file, self._intake, device, notifies=bool(notify))
        self._destinations: dict[Recipient, Destination] = {}
        if results := self._site_file.results:
            self._destinations["viewer"] = (WebViewer if results.url else DimseViewer)(hospital.folder, results)
        if notify:
            self._destinations["notify"] = Worklist(notify)
        self._scored = {recipient: threading.Event() for recipient in self._destinations}
        self._stop = threading.Event()
        self._threads: dict[threading.Thread, threading.Event] = {}  # with what wakes each
        self._crashes: SimpleQueue[BaseException] = SimpleQueue()
        self._taken: set[int] = set()  # films that a thread is scoring, or that failed until the next start
        self._taking = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        site, settings, pacs = self._hospital.folder, self._settings, self._site_file.pacs
        self._hospital.note_folder()
        self._hospital.opt_outs()  # a list that cannot be read stops it here, as does a model
        self._scorer.model()
        with ExitStack() as stack:
            stack.enter_context(held(self._spool.lock_file, f"{site}: another `flwr-client listen` serves it already."))
            stack.enter_context(quiet_libraries())
            self._spool.resume()
            stack.callback(self._summarise)
            for destination in self._destinations.values():
                stack.callback(destination.close)
            stack.callback(self._finish)
            if settings.from_:
                stack.callback(StorePort(site, settings, self._intake).close)
                log.info(f"Taking films as {settings.aet} on port {settings.port}, from {', '.join(settings.from_)}.")
            if settings.every and pacs:
                poller = Poller(self._hospital, pacs, self._intake, self._stop)
                self._start(poller.work, poller.poll, threading.Event(), settings.every, pause=settings.every)
                log.info(f"Asking {pacs.name} for new films every {settings.every:g} s.")
            for _ in range(_SCORERS):
                self._start("Scoring", self._score, self._intake.arrived)
            for recipient, destination in self._destinations.items():
                self._start(f"Sending to {destination.name}", partial(self._send, recipient), self._scored[recipient])
            results = self._site_file.results
            log.info(f"Results go to {results.name}." if results else "This is a silent trial: no viewer gets results.")
            log.info(NOT_A_DEVICE)
            yield

    def watch(self) -> None:
        """Until a signal, or a thread's crash, which ends the service so that it is started again."""
        while True:
            try:
                raise self._crashes.get(timeout=_SUMMARY_SECONDS)
            except Empty:
                self._summarise()

    def _summarise(self) -> None:
        if counts := self._progress.take_counts():
            try:
                waiting = "Waiting: {:,} films, {:,} results.".format(*self._spool.count_waiting())
            except (OSError, Failure):  # which the work itself has reported
                waiting = ""
            log.info(f"Since the last count: {counts}. {waiting}")

    def _finish(self) -> None:
        """A result that is on its way is noted as sent first."""
        self._stop.set()
        for wake in self._threads.values():
            wake.set()
        deadline = time.monotonic() + _FINISH_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(
        self,
        work: str,
        step: Callable[[], bool | None],
        wake: threading.Event,
        idle: float = _IDLE_SECONDS,
        pause: float = 0,
    ) -> None:
        """Repeats `step`, which says whether it found work. After a fault it waits `pause`, or else ever longer."""

        def repeat() -> None:
            wait = FIRST_WAIT
            while not self._stop.is_set():
                wake.clear()
                try:
                    if not step() and not self._stop.is_set():
                        wake.wait(idle)
                    wait = FIRST_WAIT
                except (NotServed, Failure, OSError) as fault:
                    self._progress.trouble(work, fault)
                    self._stop.wait(pause or wait)
                    wait = min(2 * wait, _LONGEST_WAIT)
                except BaseException as crash:
                    self._crashes.put(crash)
                    return

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        self._threads[thread] = wake

    def _score(self) -> bool:
        self._intake.has_opted_out("")  # erases whoever has opted out, even while no film comes
        with self._taking:
            films = self._spool.films(len(self._taken) + 1)
            if not (film := next((each for each in films if each.id not in self._taken), None)):
                return False
            self._taken.add(film.id)
        try:
            self._scorer.score(film)
        except (Failure, OSError) as fault:
            if not isinstance(fault, FileNotFoundError) or film.file.exists():
                self._taken.remove(film.id)
                raise
            self._progress.count("erased while waiting")
            self._spool.settle(film, called=False)
        except Exception as error:  # one odd film must not stop all others; its words may quote the header
            self._progress.count("set aside")
            log.error(f"error: {film.file}: failed with {type(error).__name__}. It waits for the next start.")
            return True
        with self._taking:
            self._taken.remove(film.id)
        self._progress.well("Scoring")
        for event in self._scored.values():
            event.set()
        return True

    def _send(self, recipient: Recipient) -> bool:
        destination = self._destinations[recipient]
        if not (result := self._spool.next_result(recipient)):
            destination.close()
            return False
        if self._intake.erase_if_opted_out(result.patient):
            return True
        try:
            content = result.file.read_bytes()
        except FileNotFoundError:
            self._spool.note_sent(result)
            return True
        try:
            destination.send(content)
        except Unavailable:
            self._spool.postpone(result)  # in case it is this result that the viewer cannot bear
            raise
        except NotServed as refusal:
            self._spool.postpone(result, min(FIRST_WAIT * 4 ** min(result.refusals + 1, 10), _LONGEST_AFTER_REFUSAL))
            self._progress.count(f"refused by {destination.name}")
            self._progress.trouble(f"Results wait for {destination.name}", refusal)
            return True
        self._spool.note_sent(result)
        self._progress.count(f"sent to {destination.name}")
        self._progress.well(f"Sending to {destination.name}")
        return True
