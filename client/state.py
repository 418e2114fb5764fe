"""The state folder: all that a hospital's client writes, private to its user."""

import hashlib
import os
from pathlib import Path

import platformdirs

from cxrfed.common.storage import private_folder

OTHER_STATE = "Give the same --state as to `flwr-client run`. The systemd service uses /var/lib/cxrfed."


def path_key(site: Path) -> str:
    """The id that a site's folder gets when it is first met. It keeps that id when it moves."""
    return hashlib.sha256(os.fsencode(site.resolve())).hexdigest()[:32]


class StateFolder:
    def __init__(self, folder: Path | str | None) -> None:
        self.folder = Path(folder or os.environ.get("CXRFED_STATE") or platformdirs.user_state_path("cxrfed"))
        self.ledger = self.folder / "ledger.json"
        # Says where the ledger is, and so that there is one.
        self.ledger_note = self.folder / "ledger.path"
        self.weights = self.folder / "weights"  # the frozen ones that coordinators have sent

    def file(self, name: str) -> Path:
        return private_folder(self.folder) / name

    def subfolder(self, name: str) -> Path:
        return private_folder(self.file(name))

    @property
    def audit_log(self) -> Path:
        return self.file("audit.jsonl")


def clear_working_files(run_folder: Path) -> None:
    """What was kept only so that an unfinished run could repeat a round."""
    for file in (*run_folder.glob("*.optimizer*"), *run_folder.glob("replies/*")):
        file.unlink()
