"""Which task `flwr-client check` holds a site against, and the options that ask for one."""

import contextlib
import hashlib
import shlex
from pathlib import Path

import yaml
from pydantic import ValidationError

from cxrfed.client.oversight.studies import read_studies
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.kit import Kit
from cxrfed.common.storage import read_record, type_adapter, write_whole
from cxrfed.common.task.catalogue import (
    NO_HEALTHY_CLASS,
    default_task,
    packaged_tasks,
    task_of_classes,
    task_of_findings,
)
from cxrfed.common.task.task import Task


def expected_task(folder: Path, state: StateFolder, kit: Path | None) -> tuple[Task, str]:
    """The task to check against when no option names one, and where it comes from."""
    with contextlib.suppress(InputError):  # the test of the connection says what is wrong with a kit
        if kit and (task := read_record(kit, Kit, "").task):
            return task, "the kit"
    offered = [study for study in read_studies(state) if study.site == str(folder.resolve())]
    if offered:
        model, source = offered[-1].plan.get("model", {}), f"study {offered[-1].id}, the newest offered to this site"
        with contextlib.suppress(InputError, ValidationError):
            if "task" in model:
                return type_adapter(Task).validate_python(model["task"]), source
            return task_of_classes(model.get("classes", ())), source
    return default_task(), "the default"


def task_options(task: Task, state: StateFolder) -> str:
    """A task that no name or shorthand gives is written into the state folder."""
    for name, packaged in packaged_tasks().items():
        if task == packaged:
            return f"--task {name}"
    if task.findings and task == task_of_findings(task.findings):
        return shlex.join(["--findings", ",".join(task.findings)])
    for healthy in (None, NO_HEALTHY_CLASS if task.healthy is None else task.classes[task.healthy]):
        with contextlib.suppress(InputError):
            if task == task_of_classes(task.classes, healthy):
                return shlex.join(["--classes", ",".join(task.classes), *(["--healthy", healthy] if healthy else [])])
    text = yaml.safe_dump(type_adapter(Task).dump_python(task, mode="json", exclude_none=True))
    file = state.subfolder("tasks") / f"{hashlib.sha256(text.encode()).hexdigest()[:10]}.yaml"
    write_whole(file, text)
    return shlex.join(["--task", str(file.absolute())])
