"""A hospital: its id, policy, opt-outs, ledger, audit log and patients."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from cxrfed.client.config.policy import Policy
from cxrfed.client.config.site_file import SiteFile, find_site_file, named_path, read_site_file
from cxrfed.client.images.archives import stamp
from cxrfed.client.patients.opt_out import OptOutError, OptOutList, may_name_a_list, read_opt_out, site_file_at
from cxrfed.client.patients.opted_out import OptedOut, OptOuts
from cxrfed.client.patients.register import KnownFolder, note_marks
from cxrfed.client.patients.store import PatientStore
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError

if TYPE_CHECKING:
    from cxrfed.client.oversight.audit import AuditLog
    from cxrfed.client.oversight.ledger import Ledger

T = TypeVar("T")


class Hospital:
    """As a command meets it: through its state folder, and usually at one of its sites' folders."""

    def __init__(self, state: StateFolder, site: Path | None, *, simulated: bool = False) -> None:
        if site:
            find_site_file(site)  # a mistyped path is not entered
        self.state, self._site = state, site
        self.store = PatientStore(state, site, simulated=simulated)
        self.id = self.store.hospital_id
        self._opt_outs: OptOuts | None = None
        self._lists: dict[str, OptOutList] = {}
        self._folders: list[KnownFolder] = []
        self._stamps: dict[Path, str] = {}  # of the files that the lists were read from

    @property
    def folder(self) -> Path:
        assert self._site
        return self._site

    def site_file(self) -> SiteFile:
        return read_site_file(self.folder)

    def policy(self) -> Policy:
        """As it is now. Raises InputError if it cannot be read."""
        return self.site_file().policy

    def ledger(self, policy: Policy) -> "Ledger":
        from cxrfed.client.oversight.account import open_ledger  # slow to load, as is the next

        return open_ledger(self.folder, policy, self.state)

    def audit_log(self, site: str, coordinator: str = "") -> "AuditLog":
        """For one federation's messages. All go into one file."""
        from cxrfed.client.oversight.audit import AuditLog

        return AuditLog(self.state.audit_log, site, coordinator)

    def note_folder(self) -> None:
        """Remember how the site's folder looks, to know it again after a move."""
        note_marks(self.state, self.store.folder_id, self.folder)

    def run_folder(self, run: str) -> Path:
        return self.state.subfolder("runs") / f"{run}-{self.store.folder_id[:8]}"

    def opt_outs(self) -> OptOuts:
        """As all the hospital's lists are now. Whoever has come onto one since is first erased."""
        folders, before = self.store.folders(), self._opt_outs
        if before is not None and folders == self._folders and all(stamp(f) == s for f, s in self._stamps.items()):
            return before
        stamps: dict[Path, str] = {}
        lists = self._read_lists(folders, stamps)
        now = self.store.remember(lists)
        # Another command may have erased them already, but not what this one has written since.
        if not self.store.has_forgotten(now) or (before is not None and before.digest != now.digest):
            self.store.forget(now)
            now = self.store.remember(lists)
        self._opt_outs, self._lists, self._folders, self._stamps = now, lists, folders, stamps
        return now

    def forget(self, found: OptedOut[str]) -> None:
        """For patients whom only a reading of the site's folder has shown to be listed."""
        self.store.forget(self.opt_outs(), found)
        self._opt_outs = self.store.remember(self._lists)

    def lost_lists(self) -> dict[str, int]:
        self.opt_outs()
        return self.store.lost_lists(self._lists)

    def _read_lists(self, folders: list[KnownFolder], stamps: dict[Path, str]) -> dict[str, OptOutList]:
        """By folder. One without a site.yaml may be a disk that is not mounted, so it says nothing of its list."""
        lists: dict[str, OptOutList] = {}
        here = self.site_file() if self._site else SiteFile()
        for known in folders:
            is_here = known.id == self.store.folder_id
            if not (site := self.folder if is_here else known.path):
                continue
            file = site_file_at(site)
            stamps |= {path: stamp(path) for path in (site, file)}
            if not (is_here or may_name_a_list(file)):
                lists |= {known.id: OptOutList()} if os.path.isfile(file) else {}
                continue
            try:
                site_file = read_site_file(site)
            except InputError as error:
                raise OptOutError(
                    *error.lines, f"{file}: must be readable, since it may name an opt-out list."
                ) from error
            if site_file.opt_out:
                path = named_path(site, site_file.opt_out)
                stamps[path] = stamp(path)
            listed = read_opt_out(site, site_file, also_settled_by=here, had_patients=self.store.had_opt_outs(known.id))
            lists |= {known.id: listed} if os.path.isfile(file) else {}
        return lists

    def heeding_opt_outs(self, work: Callable[[], T]) -> T:
        """Does `work` again if a patient opts out meanwhile, so that nothing that it leaves holds or shows them."""
        while True:
            before = self.opt_outs().digest
            try:
                result = work()
            except InputError:  # perhaps of a film that another command has erased
                if self.opt_outs().digest == before:
                    raise
            else:
                if self.opt_outs().digest == before:
                    return result
