"""What a hospital knows of the files given to `predict`: who has opted out, and what a site's sheet says of a film."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from cxrfed.client.config.site_file import named_path, read_site_file
from cxrfed.client.hospital import Hospital
from cxrfed.client.images import archives
from cxrfed.client.labels.matching import Matcher, unread_entry
from cxrfed.client.labels.sheets import Row, open_sheet
from cxrfed.client.labels.sources import find_sheets
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.patients.opt_out import may_name_a_list, site_file_at
from cxrfed.client.patients.opted_out import OptOuts
from cxrfed.client.patients.pulled import PulledFilms
from cxrfed.client.site.folder import SiteFolder
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import Task


def with_their_films(paths: Iterable[str], state: StateFolder) -> list[str]:
    """A site whose films lie elsewhere, or were pulled from its PACS, stands for those."""

    def films(path: str) -> str:
        with suppress(InputError):  # another program's site.yaml
            site_file = read_site_file(Path(path))
            if site_file.pacs:
                return str(Hospital(state, Path(path)).store.pulled.root)
            if not (root := named_path(Path(path), site_file.films)).resolve().is_relative_to(Path(path).resolve()):
                Hospital(state, Path(path))
                return str(root)
        return path

    return [films(path) if os.path.isdir(path) else path for path in paths]


class KnownSites:
    def __init__(self, state: StateFolder, task: Task, paths: Sequence[str], files: Sequence[str]) -> None:
        """`files` are those that the user's `paths` hold. A site above any of them becomes one of the hospital's."""
        self._state, self._task, self._paths = state, task, paths
        real = cache(os.path.realpath)
        # Both where a file lies and where a link leads count.
        self._places = {
            file: {
                os.path.abspath(file),
                os.path.realpath(file) if os.path.islink(file) else os.path.join(real(folder), name),
            }
            for file, (folder, name) in zip(files, map(os.path.split, files))
        }
        folders = {os.path.dirname(place) for own in self._places.values() for place in own}
        for folder in {above for each in map(Path, folders) for above in (each, *each.parents)}:
            if may_name_a_list(site_file_at(folder)):
                Hospital(state, folder)
        self._hospital = Hospital(state, None) if state.folder.is_dir() else None

    def opt_outs(self) -> OptOuts:
        return self._hospital.opt_outs() if self._hospital else OptOuts()

    def _names_under(self, root: Path) -> dict[str, list[str]]:
        """By their names in a site: the files."""
        starts, found = (
            {os.path.join(each(root), "") for each in (os.path.abspath, os.path.realpath)},
            defaultdict(list),
        )
        for file, places in self._places.items():
            for name in {place[len(start) :] for place in places for start in starts if place.startswith(start)}:
                found[name.replace(os.sep, "/")].append(file)
        return found

    def _sites(self) -> Iterator[tuple[Path, dict[str, list[str]]]]:
        """The hospital's that hold any of the files."""
        for known in self._hospital.store.folders() if self._hospital else ():
            with suppress(InputError):  # a site that cannot be read must not stop work on other films
                if known.path and (site_file := read_site_file(known.path)):
                    pulled = PulledFilms(self._state, known.id)
                    if names := self._names_under(
                        pulled.root if site_file.pacs else named_path(known.path, site_file.films)
                    ):
                        yield known.path, names

    def withheld(self) -> set[str]:
        """The files that their site's sheet or paths give to a patient who opted out. Few others are opened, if any."""
        opt_outs, found = self.opt_outs(), set[str]()
        for site, names in list(self._sites()) if opt_outs else ():
            folder = SiteFolder(Hospital(self._state, site), self._task)
            films = folder.hospital.store.cache(None)
            # What is cached has outlasted every opt-out so far.
            unknown = {
                name for name in names if not films.owner(name, archives.stamp(folder.root / name), folder.stamp)
            }
            theirs = folder.withhold(films, unknown).found.files if unknown else frozenset()
            if folder.unreadable.lines:
                raise InputError(
                    *folder.unreadable.lines, f"{site}: needs a readable sheet, to tell who has opted out."
                )
            found.update(file for name in theirs for file in names.get(name, ()))
        return found

    @cached_property
    def rows(self) -> dict[str, Row]:
        """By file, where its site's sheet has one that names it."""
        sites, found = dict(self._sites()), dict[str, Row]()
        sites |= {Path(path): self._names_under(Path(path)) for path in self._paths if os.path.isdir(path)}
        for site, names in sites.items():
            with suppress(InputError):  # a folder of films needs no sheet
                site_file = read_site_file(site)
                vocabulary = Vocabulary(site_file, self._task)
                sheets = find_sheets(site, site_file, vocabulary).sheets
                rows = [row for sheet in sheets for row in open_sheet(sheet, vocabulary)[0] if row.file]
                matches = Matcher(list(map(unread_entry, names)), site_file).find_all(rows)[0]
                for row, match in zip(rows, matches):
                    if not match.is_ambiguous:
                        found |= {file: row for entry in match.entries for file in names[entry.name]}
        return found
