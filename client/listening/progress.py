"""What the service says of its work. No line names a patient or a film."""

import logging
import threading
from collections import Counter

from cxrfed.common.errors import Failure
from cxrfed.common.terminal import explain, one_line

log = logging.getLogger(__name__)

_MOST_TROUBLES = 100


class Progress:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._troubles: dict[str, str] = {}

    def count(self, what: str) -> None:
        with self._lock:
            self._counts[what] += 1

    def take_counts(self) -> str:
        """Since they were last taken."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return ", ".join(f"{what} {count:,}" for what, count in sorted(counts.items()))

    def trouble(self, work: str, cause: Exception | str) -> None:
        """Said once, however often it comes again, until that work succeeds."""
        text = explain(cause) if isinstance(cause, OSError) else str(cause)
        text = (
            " ".join(cause.lines)
            if isinstance(cause, Failure)
            else text.removesuffix(" and run the same command again.")
        )
        with self._lock:
            if self._troubles.get(work) != text and (work in self._troubles or len(self._troubles) < _MOST_TROUBLES):
                self._troubles[work] = text
                log.warning(one_line(f"{work}: {text.rstrip('.')}."))

    def well(self, work: str) -> None:
        with self._lock:
            if self._troubles.pop(work, None):
                log.info(one_line(f"{work}: works again."))
