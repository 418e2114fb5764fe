"""A hospital's folder, read and checked."""

import hashlib
import logging
import os
import re
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from cxrfed.client.config.site_file import named_path, read_site_file
from cxrfed.client.images.cache import Entry, FilmCache, Withhold
from cxrfed.client.images.file_tree import list_files, path_filter
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film, Inventory, Problem, Remark, by_cause
from cxrfed.client.labels.labelling import Labeller, rows_from_folders
from cxrfed.client.labels.matching import EXCLUDED, tidy_path, unread_entry
from cxrfed.client.labels.sheets import Row, read_sheet
from cxrfed.client.labels.sources import Sources, find_sheets, find_split_lists
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.pacs.store import PulledFilms
from cxrfed.client.patients.history import History, cohort_splits, name_key
from cxrfed.client.patients.identity import Headers, identify_patients
from cxrfed.client.patients.migrations import OlderRuns
from cxrfed.client.patients.opt_out import OptedOut, find_opted_out, first_guess, read_opt_out
from cxrfed.client.patients.splits import assign_splits, remove_leaks
from cxrfed.client.site.lab_results import Pairing, ResultMatcher
from cxrfed.client.state import State
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.labels import DEFAULT_CLASSES, SPLITS
from cxrfed.common.metrics.subgroups import subgroups_of

log = logging.getLogger(__name__)

Unfit = Mapping[str, Set[bytes]]  # by split: the people who may not be in it
_EXAMPLES = 5
_NOT_PULLED = "has no pulled films. Run `flwr-client pull` first, with the same --state."
_LEAVES_FOLDER = re.compile(r"[/\\]|[A-Za-z]:|.*\.\.[/\\]")


class Site:
    def __init__(
        self,
        folder: Path,
        state: State,
        classes: tuple[str, ...],
        preprocessing: Preprocessing | None,
        group_column: str | None = None,
        *,
        decode: bool = True,
    ) -> None:
        """Without `decode`, new files are known by their headers alone: enough to count, but not to split or train."""
        self.folder = folder
        self.classes = classes
        self.state = state
        self.site_file = read_site_file(folder)
        if group_column:
            self.site_file = replace(self.site_file, columns=self.site_file.columns | {"group": group_column})
        self.opt_out_list = read_opt_out(folder, self.site_file, state)
        self.pulled = PulledFilms(state, folder)
        self.pulled.erase_patients(self.opt_out_list.ids)
        self.root = self.pulled.root if self.site_file.pacs else named_path(folder, self.site_file.films)
        if not os.path.isdir(self.root):
            if self.site_file.pacs:
                raise InputError(f"{folder}: {_NOT_PULLED}")
            raise InputError(f"{self.root}: is not a folder. Correct `films:` in site.yaml.")
        self.history = History(state, folder)
        older_runs = OlderRuns(state, folder, self.history)
        self._decode = decode or older_runs.pending
        self.cache = FilmCache(state, folder, preprocessing)
        self.inventory = Inventory()
        self.opted_out = OptedOut()
        self.pairing: Pairing | None = None
        self._vocabulary = Vocabulary(self.site_file, classes)
        self._unreadable = Problems()

        sources, rows = self._read_sheets()
        split_lists = find_split_lists(folder, self.site_file, sources.sheets)
        self.entries = self._read_files(rows, [*sources.sheets, *split_lists])
        headers = Headers(self.entries)
        self._label(sources, rows, split_lists, headers)
        identify_patients(self.inventory, headers, trust_sheet=self.site_file.trust_sheet_ids)
        self.names_test_split = any(film.split == "test" for film in self.inventory.films)
        if not self._unreadable.lines and older_runs.pending:
            older_runs.record(self.inventory.films, self.opted_out.ids, self._vocabulary)
        if self._decode:
            self._divide()
        if not self.inventory.films and not any(problem.stops_training for problem in self.inventory.problems):
            self.inventory.problems.append(Problem(".", self._why_empty(), cause="no films"))

    def require_usable(self, *, leave_out_bad_rows: bool = False) -> None:
        lenient = leave_out_bad_rows or self.site_file.leave_out_bad_rows
        stopping = [problem for problem in self.inventory.problems if problem.stops_training]
        if stopping and (self._unreadable.lines or not lenient or not self.inventory.films):
            lines = []
            for cause, problems in by_cause(stopping).items():
                lines += [f"{self.root / problem.file}: {problem.why}" for problem in problems[:_EXAMPLES]]
                if (more := len(problems) - _EXAMPLES) > 0:
                    lines.append(
                        f"{self.folder}: {more:,} more of this kind ({cause}). `flwr-client check` lists them."
                    )
            raise InputError(*lines)
        if self.inventory.held_in_earlier_split:
            log.warning(f"{self.folder}: {self.held_splits_notice}")

    @property
    def held_splits_notice(self) -> str:
        return (
            f"{self.inventory.held_in_earlier_split} patients keep the split that an earlier run gave them, although "
            "the labels now name another. `keep_splits: false` in site.yaml lets the labels win."
        )

    @property
    def knows_patients(self) -> bool:
        return self.site_file.one_film_per_patient or all(film.patient for film in self.inventory.films)

    @property
    def left_out(self) -> int:
        return len({problem.file for problem in self.inventory.problems})

    def films(self, split: str | None = None) -> list[Film]:
        """In the order of their pixels' hashes, so that neither row order nor file names change a result."""
        chosen = (film for film in self.inventory.films if split in (None, film.split))
        return sorted(chosen, key=lambda film: film.entry.digest)

    def by_split(self, *, test_only: bool = False, unfit: Unfit | None = None) -> SiteFilms:
        """The films for a run, which `History.note_run` then records by their `division`."""
        groups = [[], [], self.films()] if test_only else [self.films(split) for split in SPLITS]
        if unfit:
            groups = [
                [film for film in group if film.person not in unfit.get(split, ())]
                for split, group in zip(SPLITS, groups)
            ]
        people = [sorted({film.person for film in group}) for group in groups]
        division = hashlib.sha256(repr(people).encode()).hexdigest()[:16]
        splits = cohort_splits((film, split) for split, group in zip(SPLITS, groups) for film in group)
        self.history.offer(division, splits, trains=not test_only)
        return SiteFilms(
            dict(zip(SPLITS, map(self.film_set, groups))),
            self.left_out,
            test_only,
            self.knows_patients,
            division,
        )

    def film_set(self, films: list[Film]) -> FilmSet:
        numbers: dict[bytes, int] = {}
        finest = Vocabulary(self.site_file, DEFAULT_CLASSES)
        findings = (finest.read(film.row.words).label for film in films)
        return FilmSet(
            np.full(len(films), self.cache, object),
            np.array([film.entry.id for film in films], int),
            np.array([film.label for film in films], int),
            np.array([numbers.setdefault(film.person, len(numbers)) for film in films], int),
            finest=np.array([-1 if label is None else label for label in findings], int),
            subgroups=np.array([subgroups_of(film.sex, film.age, film.view) for film in films], np.int8).reshape(-1, 3),
        )

    def _read_sheets(self) -> tuple[Sources, list[Row]]:
        sources, rows = Sources(), []
        with self._unreadable:
            sources = find_sheets(self.folder, self.site_file, self._vocabulary)
        for sheet in sources.sheets:
            with self._unreadable:
                rows += read_sheet(sheet, self.site_file)
        self.inventory.warnings += [
            f"{sheet.name} looks like a label sheet, but was not used, since the folders name the labels. To use it, "
            f"put `sheet: {sheet.name}` in site.yaml."
            for sheet in sources.passed_over
        ]
        if self.site_file.pacs:
            self.inventory.warnings += self.pulled.warnings()
            why_absent = self.pulled.why_absent()
            for row in rows:
                row.skip = row.skip or ("" if row.is_result else why_absent(row.uid or row.accession))
        return sources, rows

    def _file_names(self, rows: list[Row], own_files: list[Path]) -> tuple[list[str], list[str]]:
        """The files to read, and those that site.yaml excludes."""
        tree, is_excluded = list_files(self.root), path_filter(self.site_file.exclude)
        self.inventory.skipped += [
            Remark(folder, "system folder that cannot be read") for folder in tree.system_folders
        ]
        self.inventory.problems += [
            Problem(folder, f"{why} Or list it under `exclude:` in site.yaml.", cause="unreadable folder")
            for folder, why in tree.unreadable.items()
            if not is_excluded(folder)
        ]
        own = {path.name for path in own_files} | {"site.yaml", os.path.basename(self.site_file.opt_out or "")}
        names = [name for name in tree.names if name not in own]
        root, state = Path(os.path.abspath(self.root)), Path(os.path.abspath(self.state.folder))
        if state.is_relative_to(root):
            inner = f"{state.relative_to(root).as_posix()}/"
            names = [name for name in names if not name.startswith(inner)]
        paths = {tidy_path(row.file) for row in rows if _LEAVES_FOLDER.match(row.file)}
        names += sorted(
            path
            for path in paths
            if os.path.isfile(root / path) and not Path(os.path.abspath(root / path)).is_relative_to(root)
        )
        return [name for name in names if not is_excluded(name)], [name for name in names if is_excluded(name)]

    def _read_files(self, rows: list[Row], own_files: list[Path]) -> list[Entry]:
        names, excluded = self._file_names(rows, own_files)
        entries = self._without_opted_out(names, rows) if self.opt_out_list else self._refresh(names, None)
        if self.site_file.pacs:
            self.pulled.erase_files(self.opted_out.names)
        is_kept = path_filter(self.site_file.keep if self.site_file.judge_pictures else ["*"])
        entries = [replace(entry, doubt="") if entry.doubt and is_kept(entry.name) else entry for entry in entries]
        return entries + [unread_entry(name, EXCLUDED) for name in excluded]

    def _refresh(self, names: list[str], withhold: Withhold | None) -> list[Entry]:
        return self.cache.refresh(self.root, names, withhold, decode=self._decode)

    def _without_opted_out(self, names: list[str], rows: list[Row]) -> list[Entry]:
        """Some files prove to be a listed patient's only once all headers are known. They are remembered."""
        remembered, is_theirs = self.history.withheld(), first_guess(self.opt_out_list, names, rows, self.site_file)
        entries = self._refresh(names, lambda name, header: name_key(name) in remembered or is_theirs(name, header))
        self.opted_out = find_opted_out(self.opt_out_list, entries, rows, self.site_file, remembered)
        withheld = self.opted_out.names
        if self._unreadable.lines:
            withheld |= {entry.name for entry in entries if entry.skipped == OPTED_OUT}
        if (keys := set(map(name_key, withheld))) != remembered:
            self.history.note_withheld(keys)
            self.state.contact_sheet(self.folder).unlink(missing_ok=True)
        if withheld != {entry.name for entry in entries if entry.skipped == OPTED_OUT}:
            entries = self._refresh(names, lambda name, header: name in withheld)
        return entries

    def _label(self, sources: Sources, rows: list[Row], split_lists: dict[Path, str], headers: Headers) -> None:
        labeller = Labeller(self.inventory, self.entries, self.site_file, self._vocabulary)
        if not sources.sheets and not self._unreadable.lines:
            rows = list(rows_from_folders(self.entries, self.site_file, self._vocabulary))
        for path, split in split_lists.items():
            with self._unreadable:
                labeller.take_split_list(path, split)
        by_date = any(row.is_result for row in rows)
        if self.opt_out_list:
            ids = self.opted_out.ids
            rows = [
                row for row in rows if row.patient_id not in self.opt_out_list and normal_id(row.patient_id) not in ids
            ]
        labeller.take_rows([row for row in rows if not row.is_result])
        if by_date:
            with self._unreadable:
                matcher = ResultMatcher(self.folder, self.inventory, labeller, self.site_file, self._vocabulary)
                self.pairing = matcher.match([row for row in rows if row.is_result], self.entries, headers)
        labeller.account_for_the_rest(labels_were_read=not self._unreadable.lines)
        self.inventory.problems[:0] = [Problem.from_line(line, self.folder) for line in self._unreadable.lines]

    def _divide(self) -> None:
        used, drawn = self.history.splits() if self.site_file.keep_splits else ({}, {})
        remove_leaks(self.inventory, self.classes, self.cache.thumbnail, used)
        newly_drawn = assign_splits(self.inventory, used, drawn)
        if newly_drawn and self.site_file.keep_splits:
            self.history.note_drawn(newly_drawn)

    def _why_empty(self) -> str:
        if self.site_file.pacs and not self.entries:
            return _NOT_PULLED
        if self.inventory.doubted:
            return (
                "has no labelled film that looks like an upright frontal chest film. If they are, put "
                "`judge_pictures: false` in site.yaml."
            )
        if self.pairing:
            return (
                f"has no film with a result of its patient within {self.pairing.match_days} days. Check that sheet "
                "and films use the same patient ids, and `match_days:` in site.yaml."
            )
        return "has no labelled films. Add labels.csv (file,label), or put the films in one folder a class."
