"""The task of files from before 0.4, which name only their classes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cxrfed.common.errors import InputError
from cxrfed.common.storage import type_adapter
from cxrfed.common.task.catalogue import default_task, task_of_classes
from cxrfed.common.task.task import Task


def stored_healthy(classes: Sequence[str], hierarchy: str) -> str:
    """The class that those releases set against the rest: a flat model's normal, or else the first."""
    normal = [name for name in classes if default_task().find_label(name) == default_task().healthy]
    return normal[0] if normal and hierarchy == "flat" else classes[0]


def stored_task(classes: Sequence[str], hierarchy: str = "flat") -> Task:
    if len(classes) == 2:
        # The network is the same whichever is healthy, so a name that says so can put the choice right.
        with suppress(InputError):
            return task_of_classes(classes)
    return task_of_classes(classes, stored_healthy(classes, hierarchy))


def task_of(record: Mapping[str, Any]) -> Task:
    """From a metrics.json, or the model in a study's plan."""
    if "task" in record:
        return type_adapter(Task).validate_python(record["task"])
    return stored_task(record["classes"], record.get("hierarchy", "flat"))
