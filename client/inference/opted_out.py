"""Which of the files given to `predict` belong to a site and are of a patient who opted out."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from cxrfed.client.config.site_file import find_site_file, read_site_file
from cxrfed.client.images.film import Header
from cxrfed.client.inference.unlabelled import require_sheets
from cxrfed.client.pacs.store import PulledFilms
from cxrfed.client.patients.opt_out import read_opt_out
from cxrfed.client.site.files import films_root
from cxrfed.client.site.site import Site, load_site
from cxrfed.client.state import State
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import Task


def _may_name_a_list(folder: Path) -> bool:
    """Other programs have files named site.yaml too, and those must not stop `predict`."""
    # A folder that may be entered but not listed can still be asked for the usual name.
    file = find_site_file(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else folder / "site.yaml"
    if not (file and os.path.isfile(file)):
        return False
    return bool(re.search(rb"opt.?out", file.read_bytes().replace(b"\0", b""), re.IGNORECASE))


class OptOuts:
    def __init__(self, state: State, task: Task) -> None:
        self._state, self._task = state, task
        self._site_at = cache(self._read)
        self._sites_above = lru_cache(1024)(self._look_up)
        self._owners: dict[str, list[Path]] = {}  # by the real folder of their films
        for site in filter(_may_name_a_list, state.sites_with_opt_out()):
            with suppress(InputError):  # a site that cannot be read must not stop work on other films
                root = films_root(site, read_site_file(site), PulledFilms(state, site))
                self._owners.setdefault(os.path.realpath(root), []).append(site)

    def _read(self, folder: Path) -> tuple[Site, set[str]] | None:
        """With the real paths of its listed patients' files. None if nobody is listed."""
        if not read_opt_out(folder, read_site_file(folder), self._state):
            return None
        site = load_site(folder, self._state, self._task, None)
        require_sheets(site)
        return site, {os.path.realpath(site.root / name) for name in site.opted_out.names}

    def _look_up(self, folder: str) -> list[tuple[Site, set[str]]]:
        sites = [Path(folder).resolve()] if _may_name_a_list(Path(folder)) else []
        own = filter(None, map(self._site_at, {*sites, *self._owners.get(folder, ())}))
        parent = os.path.dirname(folder)
        return [*own, *(self._sites_above(parent) if parent != folder else [])]

    def test_for(self, file: str) -> Callable[[Header], bool] | None:
        """Both where it lies and where a link leads count. The header tells for a file that the site excludes."""
        real = os.path.realpath(file)
        sites = [each for path in {os.path.abspath(file), real} for each in self._sites_above(os.path.dirname(path))]
        if not sites:
            return None

        def is_theirs(header: Header) -> bool:
            for site, paths in sites:
                named = site.site_file.extract("patient_id", Path(os.path.relpath(real, site.root)).as_posix())
                if real in paths or header.patient in site.opt_out_list or named in site.opt_out_list:
                    return True
            return False

        return is_theirs
