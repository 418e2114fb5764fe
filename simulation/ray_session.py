"""Starting Ray so that it talks to nothing beyond this machine, and obeys nobody else on it."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from common.errors import InputError


@contextlib.contextmanager
def started_ray() -> Iterator[Any]:
    # Read on import. Despite its name, the first keeps Ray on loopback on every system.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        import ray
    except ImportError:
        raise InputError("backend=ray: Ray is not installed. Install cxrfed with its [ray] extra.") from None
    with tempfile.TemporaryDirectory() as empty:
        with (
            # Ray puts the working folder first on its workers' path, where a user's client.py would hide ours.
            contextlib.chdir(empty),
            # With the dashboard and usage reports both off, this process still probes cloud metadata addresses.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
        try:
            yield ray
        finally:
            ray.shutdown()
