"""The state folder: all that a hospital's client writes, private to its user."""

import hashlib
import logging
import os
import re
import shutil
from pathlib import Path

import platformdirs

from cxrfed.common.storage import private_folder, write_whole

log = logging.getLogger(__name__)

_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.(films(-journal)?|png)")


def site_key(site: Path) -> str:
    return hashlib.sha256(os.fsencode(site.resolve())).hexdigest()[:32]


class State:
    def __init__(self, folder: Path | str | None) -> None:
        self.folder = Path(folder or os.environ.get("CXRFED_STATE") or platformdirs.user_state_path("cxrfed"))
        self.ledger = self.folder / "ledger.json"
        # Says where the ledger is, and so that there is one.
        self.ledger_note = self.folder / "ledger.path"

    def _inside(self, name: str) -> Path:
        return private_folder(private_folder(self.folder) / name)

    def cache_file(self, site: Path) -> Path:
        return self._inside("cache") / f"{site_key(site)}.films"

    def cache_files(self) -> list[Path]:
        """Of every site."""
        return [file for file in (self.folder / "cache").glob("*.films") if _CACHE_FILE.fullmatch(file.name)]

    def pulled_elsewhere(self, site: Path) -> list[Path]:
        """The folders that were pulled for other sites, or for this one before it was moved."""
        return [folder for folder in (self.folder / "pulled").glob("*/") if folder.name != site_key(site)]

    def run_folder(self, site: Path, run: str) -> Path:
        return self._inside("runs") / f"{run}-{site_key(site)[:8]}"

    def run_folders(self, site: Path) -> dict[str, Path]:
        """By run."""
        ending = f"-{site_key(site)[:8]}"
        return {folder.name.removesuffix(ending): folder for folder in (self.folder / "runs").glob(f"*{ending}")}

    def opt_out_mark(self, site: Path) -> Path:
        """Exists once the site's opt-out list has held a patient. Asking enters the site in `sites_with_opt_out`."""
        mark = self._inside("opt-out") / site_key(site)
        if not (note := mark.with_suffix(".site")).exists():
            write_whole(note, os.fsencode(site.resolve()), private=True)
        return mark

    def sites_with_opt_out(self) -> list[Path]:
        """Their films may lie elsewhere, where nothing leads back to the list."""
        return [Path(os.fsdecode(note.read_bytes())) for note in sorted((self.folder / "opt-out").glob("*.site"))]

    def contact_sheet(self, site: Path) -> Path:
        return self._inside("cache") / f"{site_key(site)}.png"

    @property
    def blocks_file(self) -> Path:
        return private_folder(self.folder) / "blocks.sqlite"

    @property
    def history_file(self) -> Path:
        return private_folder(self.folder) / "patients.sqlite"

    def report_file(self, site: Path, run: str) -> Path:
        return self._inside("reports") / f"{run}-{site_key(site)[:8]}.html"

    @property
    def audit_log(self) -> Path:
        return private_folder(self.folder) / "audit.jsonl"

    def erase_pages(self) -> None:
        """Erase all in `reports/`, and every contact sheet. They show films, and nothing records whose."""
        reports = list((self.folder / "reports").glob("*"))
        for path in (*reports, *(self.folder / "cache").glob("*.png*")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        if reports:
            log.info(f"Emptied {self.folder / 'reports'}, which may have shown patients who opted out.")

    def erase_cache(self) -> int:
        """Returns the bytes erased."""
        files = [file for file in (self.folder / "cache").glob("*") if _CACHE_FILE.fullmatch(file.name)]
        size = sum(file.stat().st_size for file in files)
        for file in files:
            file.unlink()
        return size


def clear_working_files(run_folder: Path) -> None:
    """What was kept only so that an unfinished run could repeat a round."""
    for file in (*run_folder.glob("*.optimizer*"), *run_folder.glob("replies/*")):
        file.unlink()
