"""The threads that read films side by side."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy  # noqa: F401, so that its BLAS is loaded before it is looked for
from threadpoolctl import ThreadpoolController

READERS = min(os.cpu_count() or 1, 8)  # threads, each of which holds a whole film


@cache
def _blas() -> ThreadpoolController:
    """Not one that runs on OpenMP, whose limit would be PyTorch's too."""
    return ThreadpoolController().select(threading_layer="pthreads")


@contextmanager
def readers() -> Iterator[ThreadPoolExecutor]:
    """BLAS gets no threads of its own meanwhile: they would spin on the cores that the readers need."""
    with _blas().limit(limits=1), ThreadPoolExecutor(READERS) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for all the films that were asked for
