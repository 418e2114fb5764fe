"""Reading a run's config.yaml, of any released format."""

from pathlib import Path
from typing import Any

import yaml

from cxrfed.common.config.training import PLAIN_FEDAVG
from cxrfed.common.errors import InputError
from cxrfed.common.storage import to_plain
from cxrfed.common.task.migrations import stored_task

RUN_FORMAT = 5


def read_stored_settings(path: Path) -> dict[str, Any]:
    """In today's format, with the run's `kind`. A setting that did not exist yet is absent."""
    try:
        values = dict(yaml.safe_load(path.read_bytes()))
        version = values.pop("format")
        if version > RUN_FORMAT:
            raise InputError(f"{path}: is from a newer cxrfed. Upgrade to open this run.")
        if version < 3:
            del values["recipe"]["fitted_head"]
            values["strategy"] = {"kind": {"mean": "fedavg", "median": "median"}[values.pop("aggregator")]}
        if version < 4:
            values["task"] = to_plain(stored_task(values.pop("classes"), values["hierarchy"]))
            values["recipe"] = to_plain(PLAIN_FEDAVG) | values["recipe"]
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is not a run's settings. Nothing was changed; choose another `out`.") from error
    return values
