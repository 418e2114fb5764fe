"""How hard a pull presses the PACS: a steady rate, and longer and longer waits when it does not answer."""

import logging
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.pacs.archive import Faulted, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_WAIT = 1.0  # seconds, doubled each time
_LONGEST_WAIT = 60
_LONGEST_RETRY_AFTER = 600
# A film that the PACS cannot read fails every time, and must not hold up the rest for long.
_FAULT_RETRIES = 2


class Pacer:
    def __init__(self, settings: PacsSettings) -> None:
        self._settings = settings
        self._next = 0.0
        self.requests = 0

    def wait_turn(self) -> None:
        """Called before each request. Idle time earns no burst."""
        if (early := self._next - time.monotonic()) > 0:
            time.sleep(early)
        self._next = time.monotonic() + 1 / self._settings.rate
        self.requests += 1

    def retrying(self, request: Callable[[], T]) -> T:
        retries = self._settings.retries
        for retry in count(1):
            wait = min(FIRST_WAIT * 2 ** (retry - 1), _LONGEST_WAIT)
            try:
                return request()
            except Faulted:
                if retry > min(retries, _FAULT_RETRIES):
                    raise
            except Unavailable as fault:
                if retry > retries:
                    raise
                wait = max(wait, min(fault.retry_after, _LONGEST_RETRY_AFTER))
                log.warning(f"{self._settings.name}: {fault}. Retry {retry} of {retries} in {wait:.0f} s.")
            time.sleep(wait)
        raise AssertionError
