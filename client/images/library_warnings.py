"""Keeping Pillow and pydicom quiet while films are read, and no longer.

Real exports break the standard in small ways all the time, and pydicom quotes header values when it complains.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock = threading.Lock()
_readers = 0
_undo = ExitStack()


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Filters and loggers serve the whole process, so the first thread in sets them and the last out resets them."""
    global _readers
    with _lock:
        if not _readers:
            _undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\b")
            for logger in map(logging.getLogger, ("pydicom", "PIL", "imagecodecs")):
                _undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        _readers += 1
    try:
        yield
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                _undo.close()
