"""A site's folder before any film is decoded: its files, its sheets' rows, and which are of patients who opted out."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile, named_path
from cxrfed.client.hospital import Hospital
from cxrfed.client.images import archives
from cxrfed.client.images.cache import FilmCache, Owner
from cxrfed.client.images.file_tree import list_files, path_filter
from cxrfed.client.images.film import OPTED_OUT, Entry
from cxrfed.client.images.readers import readers
from cxrfed.client.labels.corrections import corrections_sheet, open_corrections
from cxrfed.client.labels.inventory import Inventory, Problem, Remark
from cxrfed.client.labels.matching import Matcher, tidy_path, unread_entry
from cxrfed.client.labels.sheets import Row, open_sheet
from cxrfed.client.labels.sources import Sources, find_sheets, find_split_lists, find_split_tables, receipt_of
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.patients.history import name_key
from cxrfed.client.patients.opted_out import OptedOut, find_opted_out, find_owners
from cxrfed.client.patients.pulled import PulledFilms
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.task.task import Task

NOT_PULLED = "has no pulled films. Run `flwr-client pull` first, with the same --state."
_LEAVES_FOLDER = re.compile(r"[/\\]|[A-Za-z]:|.*\.\.[/\\]")
_CHUNK = 256


def films_root(folder: Path, site_file: SiteFile, pulled: PulledFilms) -> Path:
    root = pulled.root if site_file.pacs else named_path(folder, site_file.films)
    if not os.path.isdir(root):
        raise InputError(f"{root}: is not a folder. Correct `films:` in site.yaml.")
    return root


@dataclass(frozen=True)
class Withheld:
    entries: list[Entry]  # each with nothing but its name and header
    found: OptedOut[str]
    owners: dict[str, Owner] | None  # of all the files, if they had to be worked out


class SiteFolder:
    """Each part is read when it is first asked for."""

    def __init__(self, hospital: Hospital, task: Task, group_column: str | None = None) -> None:
        self.hospital, self.path, self.site_file = hospital, hospital.folder, hospital.site_file()
        if group_column:
            self.site_file = replace(self.site_file, columns=self.site_file.columns | {"group": group_column})
        self.root = films_root(self.path, self.site_file, hospital.store.pulled)
        self.vocabulary = Vocabulary(self.site_file, task)
        self.is_excluded = path_filter(self.site_file.exclude)
        self.inventory, self.unreadable = Inventory(), Problems()

    @cached_property
    def sheets(self) -> list[Path]:
        sources, warnings = Sources(), self.inventory.warnings
        with self.unreadable:
            sources = find_sheets(self.path, self.site_file, self.vocabulary)
        warnings += [
            f"{sheet.name} looks like a label sheet, but was not used, since the folders name the labels. To use it, "
            f"put `sheet: {sheet.name}` in site.yaml."
            for sheet in sources.passed_over
        ]
        if not sources.sheets and (inner := min(self.path.glob("*/labels.csv"), default=None)):
            warnings.append(f"{inner} was not used. If {inner.parent} is the site's folder, give that one.")
        return sources.sheets

    @cached_property
    def _all_sheets(self) -> list[Path]:
        return [*self.sheets, *filter(None, [corrections_sheet(self.path, self.site_file)])]

    @cached_property
    def stamp(self) -> str:
        """Changes whenever the sheets or site.yaml may give a file to another patient."""
        return repr((self.site_file, [archives.stamp(sheet) for sheet in self._all_sheets]))

    @cached_property
    def rows(self) -> list[Row]:
        rows: list[Row] = []
        for sheet in self._all_sheets:
            with self.unreadable:
                own, header = (open_sheet if sheet in self.sheets else open_corrections)(sheet, self.vocabulary)
                rows += own
                self.inventory.sheets.append(
                    {"file": sheet.name, "rows": len(own), **(header.summary() if header else {})}
                )
        return rows

    @cached_property
    def split_files(self) -> dict[Path, str | None]:
        """Lists, each with its split, and tables, which have a column for it."""
        files: dict[Path, str | None] = {**find_split_lists(self.path, self.site_file, self.sheets)}
        if self.site_file.split_table or not (files or any(row.split for row in self.rows)):
            tables, passed_over = find_split_tables(self.path, self.vocabulary, self.sheets)
            files |= dict.fromkeys(tables)
            self.inventory.sheets += [{"file": table.name, "gives": "splits"} for table in tables]
            self.inventory.warnings += [
                f"{table.name} has a split column, but was not used. To use it, put `split_table: {table.name}` in "
                "site.yaml."
                for table in passed_over
            ]
        return files

    @cached_property
    def names(self) -> list[str]:
        """Of all files but the sheets and lists. A row may also name a file outside the folder."""
        tree = list_files(self.root)
        self.inventory.skipped += [
            Remark(folder, "system folder that cannot be read") for folder in tree.system_folders
        ]
        self.inventory.problems += [
            Problem(folder, f"{why} Or list it under `exclude:` in site.yaml.", cause="unreadable folder")
            for folder, why in tree.unreadable.items()
            if not self.is_excluded(folder)
        ]
        paths = {tidy_path(row.file) for row in self.rows if _LEAVES_FOLDER.match(row.file)}
        own = {each.name for path in (*self._all_sheets, *self.split_files) for each in (path, receipt_of(path))}
        own |= {"site.yaml", os.path.basename(self.site_file.opt_out or "")}
        names = [name for name in tree.names if name.partition("/")[0] not in own]
        root, state = Path(os.path.abspath(self.root)), Path(os.path.abspath(self.hospital.state.folder))
        if state.is_relative_to(root):
            inner = f"{state.relative_to(root).as_posix()}/"
            names = [name for name in names if not name.startswith(inner)]
        return names + sorted(
            path
            for path in paths
            if os.path.isfile(root / path) and not Path(os.path.abspath(root / path)).is_relative_to(root)
        )

    @cached_property
    def stamps(self) -> dict[str, str]:
        """By name, of the files that are not excluded."""
        root = os.fspath(self.root)
        return {name: archives.stamp(os.path.join(root, name)) for name in self.names if not self.is_excluded(name)}

    def _headed(self, names: Sequence[str]) -> dict[str, Entry]:
        from cxrfed.client.images.decode import peek  # slow to load

        def read(chunk: Sequence[str]) -> list[Entry]:
            return [unread_entry(name)._replace(header=peek(self.root / name)[0]) for name in chunk]

        with archives.kept_open(), readers() as pool:
            chunks = pool.map(read, [names[start : start + _CHUNK] for start in range(0, len(names), _CHUNK)])
            return {entry.name: entry for chunk in chunks for entry in chunk}

    def _linked(
        self, names: Collection[str], entries: list[Entry], is_listed: Callable[[str], bool]
    ) -> set[str] | None:
        """The files whose headers could tie these to a listed patient. None if only all the headers can tell."""
        rows = [row for row in self.rows if row.film and row.patient_id]
        files = [
            {entry.name for entry in match.entries} for match in Matcher(entries, self.site_file).find_all(rows)[0]
        ]
        own = {row.patient_id for row, found in zip(rows, files) if not found.isdisjoint(names)}
        linked = [(row, found) for row, found in zip(rows, files) if row.patient_id in own or is_listed(row.patient_id)]
        is_known = all(found or row.file for row, found in linked)
        return {name for _, found in linked for name in found} if is_known else None

    def withhold(self, cache: FilmCache, among: Collection[str] | None = None) -> Withheld:
        """Finds the files of patients who opted out, by headers and rows alone, and has the hospital forget them.

        With `among`, no more headers are read than those files need.
        """
        opt_outs, store = self.hospital.opt_outs(), self.hospital.store
        if not opt_outs:
            return Withheld([], OptedOut(), None)
        entries = cache.entries(self.stamps)
        unread = [name for name in dict.fromkeys([*self.stamps, *(among or ())]) if name not in entries]
        entries |= {name: unread_entry(name) for name in unread}
        if (
            among is not None
            and (linked := self._linked(among, [*entries.values()], opt_outs.__contains__)) is not None
        ):
            unread = [name for name in unread if name in among or name in linked]
        entries |= self._headed(unread)
        owners = find_owners(list(entries.values()), self.rows, self.site_file)
        before, is_whole = store.withheld(), among is None and not self.unreadable.lines
        # A picture whose row has since been deleted is still that patient's.
        nameless = (name for name, own in owners.items() if not (own.ids and is_whole) and name_key(name) in before)
        found = find_opted_out(opt_outs, owners, nameless if before else ())
        keys = set(map(name_key, found.files))
        opt_outs.require_settled([(*own.ids, *own.perhaps) for own in owners.values()])
        if not keys <= before or any(key not in opt_outs.aliases for key, _ in found.aliases):
            self.hospital.forget(found)
        if is_whole and keys != before:
            store.note_withheld(found.files)
        skipped = [unread_entry(name, OPTED_OUT)._replace(header=entries[name].header) for name in sorted(found.files)]
        return Withheld(skipped, found, owners)
