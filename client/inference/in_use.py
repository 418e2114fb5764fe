"""The model that a site has in use, and those before it."""

import datetime
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from cxrfed.client.hospital import Hospital
from cxrfed.common.storage import read_record, whole_folder, write_record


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

    def _note(self, switch: Switch) -> None:
        with FileLock(self._file.with_suffix(".lock")):
            history = self.history()
            history.switches.append(switch)
            write_record(self._file, history, private=True)
