"""The model that a site has in use, and those before it."""

import datetime
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from cxrfed.client.hospital import Hospital
from cxrfed.common.errors import InputError
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.records.migrations import MODEL_FORMAT, upgraded_model
from cxrfed.common.storage import read_record, to_plain, whole_folder, write_record


@dataclass(frozen=True)
class Switch:
    time: str
    model: str  # the name of its folder in `models/`
    back: bool = False  # it returned to the model before


@dataclass
class UseHistory:
    switches: list[Switch] = field(default_factory=list)

    @property
    def models(self) -> list[str]:
        """The one in use is the last, and `--back` returns to the one before it."""
        models: list[str] = []
        for each in self.switches:
            models = models[:-1] if each.back else [*models, each.model]
        return models


class ModelsInUse:
    """Each is a copy in the state folder, so nothing that happens to the user's own folder changes it."""

    def __init__(self, hospital: Hospital) -> None:
        self._folder = hospital.state.subfolder("models")
        self._file = self._folder / f"in-use-{hospital.store.folder_id[:8]}.json"
        self._lock = FileLock(self._file.with_suffix(".lock"))

    def history(self) -> UseHistory:
        remedy = "Restore it, or remove it and run `flwr-client use` again."
        return read_record(self._file, UseHistory, remedy) if self._file.exists() else UseHistory()

    def folder_of(self, model: str) -> Path:
        return self._folder / model

    def current(self) -> Path | None:
        """Cheap enough to ask for every film. What is in that folder never changes."""
        models = self.history().models
        return self.folder_of(models[-1]) if models else None

    def switch_to(self, model: Path) -> None:
        now = datetime.datetime.now(datetime.UTC)
        name = f"{now:%Y%m%d-%H%M%S-%f}"
        with whole_folder(self.folder_of(name), private=True) as draft:
            shutil.copytree(model, draft, dirs_exist_ok=True)
        self._note(Switch(now.isoformat(timespec="seconds"), name))

    def go_back(self) -> None:
        from cxrfed.common.models.folder import load_model  # slow to load

        with self._lock:
            if len(models := self.history().models) < 2:
                raise InputError("--back: no model was in use before this one. Name the MODEL to use.")
            load_model(self.folder_of(models[-2]))
            self._note(Switch(datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), models[-2], back=True))

    def _note(self, switch: Switch) -> None:
        with self._lock:
            history = self.history()
            history.switches.append(switch)
            write_record(self._file, history, private=True)

    def _described(self, model: str) -> dict[str, Any]:
        folder = self.folder_of(model)
        try:
            record = read_record(folder / "model.json", ModelRecord, "", version=MODEL_FORMAT, upgrade=upgraded_model)
        except InputError:  # an old copy may have been deleted to free the disk
            return {"folder": str(folder), "run": None, "sha256": "", "cutoffs": []}
        cutoffs = list(map(to_plain, record.cutoffs))
        return {"folder": str(folder), "run": record.run, "sha256": record.sha256, "cutoffs": cutoffs}

    def summary(self) -> dict[str, Any]:
        """`earlier` is in the order in which `--back` returns; `history` has the oldest first."""
        history = self.history()
        now, *earlier = [self._described(model) for model in reversed(history.models)] or [{}]
        switches = [{"time": each.time, "back": each.back, **self._described(each.model)} for each in history.switches]
        return {"in_use": now or None, "earlier": earlier, "history": switches}


def model_in_use(hospital: Hospital) -> Path:
    if not (folder := ModelsInUse(hospital).current()):
        raise InputError(f"{hospital.folder}: has no model in use. Choose one with `flwr-client use SITE MODEL`.")
    return folder
