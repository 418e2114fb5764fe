"""The run folder. rounds.jsonl is written from the checkpoint."""

import json
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cxrfed.common.config.migrations import RUN_FORMAT, read_stored_settings
from cxrfed.common.config.settings import OPERATIONAL, Settings
from cxrfed.common.errors import InputError
from cxrfed.common.parsing.loading import flatten
from cxrfed.common.records.lineage import Ancestor
from cxrfed.common.storage import PARTIAL, held, read_record, to_plain, write_record, write_whole
from cxrfed.common.task.migrations import task_of
from cxrfed.server.jobs.checkpoint import Checkpoint, RunHistory, read_checkpoint, write_checkpoint
from cxrfed.server.jobs.start import fewest_contributors
from cxrfed.server.jobs.tensorboard_events import write_events
from cxrfed.server.report.results import RunResults, read_results

_LOCK = ".lock"


@dataclass
class RunRecord:
    id: str
    secure: bool = False  # fixed at the start, so that a run never falls back
    min_contributors: int = 3  # of each part, if it is secure. Before 0.4 it was always three, and was not stored.
    delivered: list[str] = field(default_factory=list)  # the sites that hold the final model
    members: dict[str, int] | None = None  # node ids, when the rounds ended; only these get the model
    earlier: tuple[Ancestor, ...] = ()  # the runs that made the model that it starts from, or tests
    frozen: tuple[str, ...] = ()  # [stage]: the hash of the weights that its checkpoints leave out


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def _stored(settings: Settings) -> dict[str, Any]:
    return {"kind": type(settings).__name__.lower(), **to_plain(settings)}


def _comparable(stored: dict[str, Any]) -> dict[str, Any]:
    """By dotted name, with a task as what it asks."""
    task = task_of(stored)
    return dict(flatten(stored | {"task": f"[{', '.join(map(task.title, range(len(task.questions))))}]"}))


class RunFolder:
    def __init__(self, path: Path, settings: Settings, *, extendable: bool = False) -> None:
        """If `extendable`, a higher `rounds` is no conflict with a finished run, but asks for more of it."""
        self.path, self.settings, self.extendable = path, settings, extendable
        self.model = path / "model"
        self.metrics = path / "metrics.json"
        self.report = path / "report.html"
        self.config = path / "config.yaml"
        self.final_state = path / "final-state.safetensors"
        self.frozen = path / "frozen"
        self._checkpoint = path / "checkpoint.safetensors"
        self._record = path / "run.json"
        self._extension = path / "extension.json"

    @property
    def finished(self) -> bool:
        """metrics.json is written last. During an extension it still holds the earlier results."""
        return self.metrics.exists() and not self._extension.exists()

    @property
    def extends(self) -> bool:
        """Whether the settings ask a finished run for more rounds than it had."""
        if not (self.extendable and self.finished and self.config.is_file()):
            return False
        asked_before = read_stored_settings(self.config).get("rounds")
        return asked_before != self.settings.rounds > self.results().rounds

    def check_available(self) -> None:
        """The folder must be empty, or hold a run with the same settings."""
        if not self.path.exists():
            return
        elsewhere = "Nothing was changed; choose another `out`."
        if not self.config.is_file():
            if self.path.is_file() or any(f.name != _LOCK and f.suffix != PARTIAL for f in self.path.iterdir()):
                raise InputError(f"{self.path}: already holds other files. {elsewhere}")
            return
        stored = _comparable(read_stored_settings(self.config))
        defaults, now = (_comparable(_stored(each)) for each in (type(self.settings)(), self.settings))
        before = defaults | stored
        if before["kind"] != now["kind"]:
            raise InputError(f"{self.path}: holds the results of another command. {elsewhere}")
        if self._extension.exists():
            before["rounds"] = read_record(self._extension, dict, "Restore it from a backup.")["rounds"]
        elif self.extends:
            before["rounds"] = self.settings.rounds
        if changes := [
            f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in before | now
            if before.get(key, "unset") != now.get(key, "unset") and key not in OPERATIONAL
        ]:
            remedy = "To go on with it, leave those settings out. For a new run, choose another `out`."
            raise InputError(f"{self.path}: holds a run with other settings ({'; '.join(changes)}). {remedy}")
        if self.extends and self.settings.privacy.on:
            raise InputError(
                f"{self.path}: is a private run that has spent its privacy budget (ε), so it cannot be extended. "
                f"Start another with init={self.model}. The ε of the two runs add up."
            )

    def _write_config(self) -> None:
        write_whole(self.config, yaml.safe_dump({"format": RUN_FORMAT, **_stored(self.settings)}, sort_keys=False))

    def mark_extension(self) -> None:
        write_record(self._extension, {"rounds": self.settings.rounds})
        self._write_config()

    def unmark_extension(self) -> None:
        self._extension.unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.check_available()
        self.path.mkdir(parents=True, exist_ok=True)
        with held(self.path / _LOCK, f"{self.path}: is in use by a run that is still going. Choose another `out`."):
            self.check_available()
            if not self.finished:
                self._write_config()
            yield

    def record(self, *, secure: bool = False) -> RunRecord:
        """`secure` counts only for a run that is new."""
        if not self._record.exists():
            self.save_record(RunRecord(new_run_id(), secure, fewest_contributors(self.settings)))
        return read_record(self._record, RunRecord, "Restore it from a backup, or start a new run.")

    def save_record(self, record: RunRecord) -> None:
        write_record(self._record, record)

    @property
    def begun(self) -> bool:
        return self._record.exists()

    @property
    def resumable(self) -> bool:
        return self._checkpoint.exists()

    def load_checkpoint(self) -> Checkpoint:
        checkpoint = read_checkpoint(self._checkpoint, self.settings)
        self._write_rounds(checkpoint.history)
        return checkpoint

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._checkpoint, checkpoint)
        self._write_rounds(checkpoint.history)

    def _write_rounds(self, history: RunHistory) -> None:
        write_whole(self.path / "rounds.jsonl", "".join(json.dumps(line) + "\n" for line in history.rounds))
        if self.begun:
            write_events(self.path, self.record().id, history.rounds)

    def finish(self, results: RunResults | dict[str, Any]) -> None:
        write_record(self.metrics, results)
        self.unmark_extension()
        self.drop_checkpoint()

    def discard(self) -> None:
        """For a run that was refused before it began, so that the same `out` takes other settings."""
        self.drop_checkpoint()
        for file in (self.config, self._record):
            file.unlink(missing_ok=True)

    def drop_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self.frozen, ignore_errors=True)

    def results(self) -> RunResults:
        return read_results(self.path)

    def read_metrics(self) -> dict[str, Any]:
        """As it is stored. That of a count is no `RunResults`."""
        return read_record(self.metrics, dict, "Restore it from a backup.")
