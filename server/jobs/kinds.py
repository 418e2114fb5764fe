"""The kinds of job that a federation runs, and the settings that each takes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from cxrfed.common.complaints import complaints
from cxrfed.common.config.settings import OPERATIONAL, Deployment
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.parsing.loading import TASK_WORDS, parse_settings
from cxrfed.common.storage import to_plain, type_adapter
from cxrfed.server.jobs.migrations import upgrade_queued
from cxrfed.server.jobs.queue import JobEntry, JobKind
from cxrfed.server.transport.invitations import FederationFolder

_COUNT_DEADLINE = 300  # seconds; someone sits and waits for a count
_OF_EVERY_JOB = ("sites", "dataset", "study", "purpose", "deadline")


@dataclass(frozen=True)
class Evaluation(Deployment):
    """`init` is the model that is tested."""


@dataclass(frozen=True)
class Counting(Deployment):
    """Only `task` says anything about the model."""


_SETTINGS: dict[JobKind, type[Deployment]] = {"train": Deployment, "evaluate": Evaluation, "count": Counting}


def _require_only(words: Sequence[str], allowed: Sequence[str], job: str) -> None:
    keys = (word.lstrip("+").partition("=")[0] for word in words)
    if others := [key for key in keys if key not in allowed]:
        raise InputError(*(f"{key}: is not a setting of {job}. It takes {', '.join(allowed)}." for key in others))


def evaluation_settings(model: Path, words: Sequence[str], problems: Problems) -> Evaluation:
    _require_only(words, ("out", *_OF_EVERY_JOB, "privacy", "privacy.epsilon", "privacy.delta"), "evaluate")
    return parse_settings(Evaluation, [f"init={model}", "rounds=1", *words], problems)


def counting_settings(federation: FederationFolder, words: Sequence[str]) -> Counting:
    """Equal counts share a folder, so that a site can approve one after it has been given up."""
    _require_only(words, (*TASK_WORDS, *_OF_EVERY_JOB), "count")
    settings = parse_settings(Counting, [f"deadline={_COUNT_DEADLINE}", *words], task=federation.register().task)
    name = hashlib.sha256(json.dumps(deciding(settings)).encode()).hexdigest()[:16]
    return replace(settings, out=str(federation.path.resolve() / "counts" / name))


def deciding(settings: Deployment) -> dict[str, object]:
    """Those of a job's settings that decide its result."""
    return {key: value for key, value in to_plain(settings).items() if key not in OPERATIONAL}


def entry_for(settings: Deployment) -> JobEntry:
    kind = next(kind for kind, each in _SETTINGS.items() if type(settings) is each)
    return JobEntry(kind, settings.out or "", to_plain(settings))


def settings_of(entry: JobEntry) -> Deployment:
    try:
        return type_adapter(_SETTINGS[entry.kind]).validate_python(upgrade_queued(entry.settings))
    except ValidationError as error:
        raise InputError(*complaints(error), "Another version of cxrfed queued this job. Queue it again.") from error
