"""A site's files: which there are, and what they hold, less those of patients who opted out."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile, named_path
from cxrfed.client.images.cache import Entry, FilmCache, Withhold
from cxrfed.client.images.file_tree import list_files, path_filter
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.labels.inventory import Inventory, Problem, Remark
from cxrfed.client.labels.matching import EXCLUDED, tidy_path, unread_entry
from cxrfed.client.labels.sheets import Row
from cxrfed.client.labels.sources import receipt_of
from cxrfed.client.pacs.store import PulledFilms
from cxrfed.client.patients.history import History, name_key
from cxrfed.client.patients.opt_out import OptedOut, OptOutList, find_opted_out, first_guess
from cxrfed.client.state import State
from cxrfed.common.errors import InputError

NOT_PULLED = "has no pulled films. Run `flwr-client pull` first, with the same --state."
_LEAVES_FOLDER = re.compile(r"[/\\]|[A-Za-z]:|.*\.\.[/\\]")


def films_root(folder: Path, site_file: SiteFile, pulled: PulledFilms) -> Path:
    root = pulled.root if site_file.pacs else named_path(folder, site_file.films)
    if os.path.isdir(root):
        return root
    if site_file.pacs:
        raise InputError(f"{folder}: {NOT_PULLED}")
    raise InputError(f"{root}: is not a folder. Correct `films:` in site.yaml.")


@dataclass(frozen=True)
class SiteFiles:
    folder: Path
    root: Path
    site_file: SiteFile
    state: State

    def names(self, rows: list[Row], own_files: list[Path], inventory: Inventory) -> list[str]:
        """All but the sheets and lists. A row may also name a file outside the folder."""
        tree, is_excluded = list_files(self.root), path_filter(self.site_file.exclude)
        inventory.skipped += [Remark(folder, "system folder that cannot be read") for folder in tree.system_folders]
        inventory.problems += [
            Problem(folder, f"{why} Or list it under `exclude:` in site.yaml.", cause="unreadable folder")
            for folder, why in tree.unreadable.items()
            if not is_excluded(folder)
        ]
        own = {each.name for path in own_files for each in (path, receipt_of(path))}
        own |= {"site.yaml", os.path.basename(self.site_file.opt_out or "")}
        names = [name for name in tree.names if name.partition("/")[0] not in own]
        root, state = Path(os.path.abspath(self.root)), Path(os.path.abspath(self.state.folder))
        if state.is_relative_to(root):
            inner = f"{state.relative_to(root).as_posix()}/"
            names = [name for name in names if not name.startswith(inner)]
        paths = {tidy_path(row.file) for row in rows if _LEAVES_FOLDER.match(row.file)}
        return names + sorted(
            path
            for path in paths
            if os.path.isfile(root / path) and not Path(os.path.abspath(root / path)).is_relative_to(root)
        )

    def read(
        self,
        names: list[str],
        rows: list[Row],
        listed: OptOutList,
        cache: FilmCache,
        *,
        has_all_rows: bool,
    ) -> tuple[list[Entry], OptedOut]:
        is_excluded = path_filter(self.site_file.exclude)
        excluded = [unread_entry(name, EXCLUDED) for name in names if is_excluded(name)]
        names = [name for name in names if not is_excluded(name)]

        def refresh(withhold: Withhold | None) -> list[Entry]:
            return cache.refresh(self.root, names, withhold)

        opted_out = OptedOut()
        if not listed:
            entries = refresh(None)
        else:
            # Some files prove to be a listed patient's only once all headers are known. They are remembered.
            history = History(self.state, self.folder)
            remembered, is_theirs = history.withheld(), first_guess(listed, names, rows, self.site_file)
            entries = refresh(lambda name, header: name_key(name) in remembered or is_theirs(name, header))
            opted_out = find_opted_out(listed, entries, rows, self.site_file, remembered)
            guessed = {entry.name for entry in entries if entry.skipped == OPTED_OUT}
            withheld = opted_out.names if has_all_rows else opted_out.names | guessed
            if (keys := set(map(name_key, withheld))) != remembered:
                history.note_withheld(keys)
                self.state.contact_sheet(self.folder).unlink(missing_ok=True)
            if withheld != guessed:
                entries = refresh(lambda name, header: name in withheld)
        is_kept = path_filter(self.site_file.keep if self.site_file.judge_pictures else ["*"])
        entries = [replace(entry, doubt="") if entry.doubt and is_kept(entry.name) else entry for entry in entries]
        return entries + excluded, opted_out
