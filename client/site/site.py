"""A hospital's folder, read and checked."""

import hashlib
import logging
import shlex
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cxrfed.client.config.site_file import SiteFile, read_site_file
from cxrfed.client.images.cache import Entry, FilmCache
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film, Inventory, Problem, by_cause
from cxrfed.client.labels.labelling import Labeller, rows_from_folders
from cxrfed.client.labels.reading import NOTHING_KNOWN, UNKNOWN_LABEL, LabelReader
from cxrfed.client.labels.sheets import Row, open_sheet, read_split_table
from cxrfed.client.labels.sources import Sources, find_sheets, find_split_lists, find_split_tables
from cxrfed.client.labels.vocabulary import LabelsDoNotFit, Vocabulary
from cxrfed.client.labels.words import quoted
from cxrfed.client.pacs.store import PulledFilms
from cxrfed.client.patients.history import History, cohort_splits, picture_key
from cxrfed.client.patients.identity import Headers, identify_patients
from cxrfed.client.patients.kept_scores import KeptScores
from cxrfed.client.patients.migrations import OlderRuns
from cxrfed.client.patients.opt_out import OptedOut, OptOutList, read_opt_out
from cxrfed.client.patients.splits import assign_splits, remove_leaks
from cxrfed.client.site.files import NOT_PULLED, SiteFiles, films_root
from cxrfed.client.site.lab_results import Pairing, ResultMatcher
from cxrfed.client.site.tasks import task_options
from cxrfed.client.state import State
from cxrfed.common.config.fields import SPLITS
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.metrics.subgroups import subgroups_of
from cxrfed.common.task.catalogue import default_task
from cxrfed.common.task.task import UNKNOWN, Task

log = logging.getLogger(__name__)

Unfit = Mapping[str, Set[bytes]]  # by split: the people who may not be in it
_EXAMPLES = 5
WORDS_SHOWN = 30


@dataclass(frozen=True, eq=False, repr=False)
class Site:
    """What `load_site` found."""

    folder: Path
    state: State
    task: Task
    site_file: SiteFile
    root: Path  # of the films
    pulled: PulledFilms
    history: History
    cache: FilmCache
    entries: list[Entry]
    inventory: Inventory
    reader: LabelReader
    pairing: Pairing | None
    opt_out_list: OptOutList
    opted_out: OptedOut
    names_test_split: bool
    labels_were_read: bool  # if not, leaving rows out is no remedy

    def require_usable(self, *, leave_out_bad_rows: bool = False) -> None:
        lenient = leave_out_bad_rows or self.site_file.leave_out_bad_rows
        stopping = [problem for problem in self.inventory.problems if problem.stops_training]
        if stopping and not (lenient and self.labels_were_read and self.inventory.films):
            raise (LabelsDoNotFit if self.inventory.unknown_words else InputError)(*self._why_unusable(stopping))
        if self.inventory.held_in_earlier_split:
            log.warning(f"{self.folder}: {self.held_splits_notice}")

    def _why_unusable(self, stopping: list[Problem]) -> Iterator[str]:
        options = f"{task_options(self.task, self.state)} --state {shlex.quote(str(self.state.folder))}"
        check = f"`flwr-client check {shlex.quote(str(self.folder))} {options}`"
        for cause, problems in by_cause(stopping).items():
            if cause == UNKNOWN_LABEL:
                words = self.inventory.unknown_words
                for word, count in words.most_common(WORDS_SHOWN):
                    yield f"{self.folder}: has the unknown label {quoted(word)}, {count:,} times."
                if len(words) > WORDS_SHOWN:
                    yield f"{self.folder}: has {len(words) - WORDS_SHOWN:,} more unknown labels."
                yield f"{self.folder}: {self.reader.advice} {check} shows this again."
                continue
            yield from (f"{self.root / problem.file}: {problem.why}" for problem in problems[:_EXAMPLES])
            if (more := len(problems) - _EXAMPLES) > 0:
                yield f"{self.folder}: {more:,} more of this kind ({cause}). {check} lists them."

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
        is_one_topic = len(self.task.topics) == 1
        return FilmSet(
            np.full(len(films), self.cache, object),
            np.array([film.entry.id for film in films], int),
            np.array([film.labels for film in films], int).reshape(-1, len(self.task.topics)),
            np.array([numbers.setdefault(film.person, len(numbers)) for film in films], int),
            finest=np.array([self._finest(film) for film in films], int) if is_one_topic else None,
            subgroups=np.array([subgroups_of(film.sex, film.age, film.view) for film in films], np.int8).reshape(-1, 3),
            keys=np.array([picture_key(film) for film in films], np.int64),
        )

    @cached_property
    def _default_reader(self) -> LabelReader:
        return LabelReader(Vocabulary(self.site_file, default_task()), (film.row.said for film in self.inventory.films))

    def _finest(self, film: Film) -> int:
        return next(iter(self._default_reader.read(film.row.said).labels), UNKNOWN)


def load_site(
    folder: Path,
    state: State,
    task: Task,
    preprocessing: Preprocessing | None,
    group_column: str | None = None,
    *,
    private: bool = False,
) -> Site:
    """For a `private` run, no one patient's row may decide whether the site records a finding."""
    inventory, unreadable = Inventory(), Problems()

    # Files. Patients who opted out are erased first, so that no later error keeps them.
    site_file = read_site_file(folder)
    if group_column:
        site_file = replace(site_file, columns=site_file.columns | {"group": group_column})
    opt_out_list, pulled = read_opt_out(folder, site_file, state), PulledFilms(state, folder)
    pulled.erase_patients(opt_out_list.ids)
    KeptScores(state, folder).erase(opt_out_list)
    files = SiteFiles(folder, films_root(folder, site_file, pulled), site_file, state)

    # Labels, as the sheets give them.
    vocabulary = Vocabulary(site_file, task)
    sheets, rows = _read_sheets(folder, vocabulary, pulled, inventory, unreadable)
    split_files = _split_files(folder, vocabulary, sheets, rows, inventory)

    # Patients, as earlier runs knew them.
    history = History(state, folder)
    older_runs = OlderRuns(state, folder, history)

    # Images, each with its labels and its patient.
    cache, names = FilmCache(state, folder, preprocessing), files.names(rows, [*sheets, *split_files], inventory)
    entries, opted_out = files.read(names, rows, opt_out_list, cache, has_all_rows=not unreadable.lines)
    opt_out_list.require_settled(opted_out.ids_by_file)
    KeptScores(state, folder).erase(opted_out.ids, opted_out.names)
    if site_file.pacs:
        pulled.erase_files(opted_out.names)
    if not sheets and not unreadable.lines:
        rows = list(rows_from_folders(entries, site_file, vocabulary))
    by_date = any(row.is_result for row in rows)
    if opt_out_list:
        rows = [
            row for row in rows if row.patient_id not in opt_out_list and normal_id(row.patient_id) not in opted_out.ids
        ]
    reader, headers = (
        LabelReader(vocabulary, (row.said for row in rows if not row.skip), lists_all=private),
        Headers(entries),
    )
    pairing = _label(folder, entries, headers, rows, split_files, reader, inventory, unreadable, by_date=by_date)
    identify_patients(inventory, headers, trust_sheet=site_file.trust_sheet_ids)

    # Splits.
    names_test_split = any(film.split == "test" for film in inventory.films)
    if older_runs.pending and not unreadable.lines:
        older_runs.record(inventory.films, opted_out.ids, vocabulary)
    used, drawn = history.splits() if site_file.keep_splits else ({}, {})
    remove_leaks(inventory, task, cache.thumbnail, used)
    if (newly_drawn := assign_splits(inventory, used, drawn)) and site_file.keep_splits:
        history.note_drawn(newly_drawn)

    site = Site(
        *(folder, state, task, site_file, files.root, pulled, history, cache, entries, inventory, reader, pairing),
        *(opt_out_list, opted_out, names_test_split, not unreadable.lines),
    )
    if not inventory.films and not any(problem.stops_training for problem in inventory.problems):
        inventory.problems.append(Problem(".", _why_empty(site), cause="no films"))
    return site


def _read_sheets(
    folder: Path, vocabulary: Vocabulary, pulled: PulledFilms, inventory: Inventory, unreadable: Problems
) -> tuple[list[Path], list[Row]]:
    sources, rows, site_file = Sources(), [], vocabulary.site_file
    with unreadable:
        sources = find_sheets(folder, site_file, vocabulary)
    for sheet in sources.sheets:
        with unreadable:
            own, header = open_sheet(sheet, vocabulary)
            rows += own
            inventory.sheets.append({"file": sheet.name, "rows": len(own), **(header.summary() if header else {})})
    inventory.warnings += [
        f"{sheet.name} looks like a label sheet, but was not used, since the folders name the labels. To use it, "
        f"put `sheet: {sheet.name}` in site.yaml."
        for sheet in sources.passed_over
    ]
    if not sources.sheets and (inner := min(folder.glob("*/labels.csv"), default=None)):
        inventory.warnings.append(f"{inner} was not used. If {inner.parent} is the site's folder, give that one.")
    if site_file.pacs:
        inventory.warnings += pulled.warnings()
        why_absent = pulled.why_absent()
        for row in rows:
            row.skip = row.skip or ("" if row.is_result else why_absent(row.uid or row.accession))
    return sources.sheets, rows


def _split_files(
    folder: Path, vocabulary: Vocabulary, sheets: list[Path], rows: list[Row], inventory: Inventory
) -> dict[Path, str | None]:
    """Lists, each with its split, and tables, which have a column for it."""
    files: dict[Path, str | None] = {**find_split_lists(folder, vocabulary.site_file, sheets)}
    if vocabulary.site_file.split_table or not (files or any(row.split for row in rows)):
        tables, passed_over = find_split_tables(folder, vocabulary, sheets)
        files |= dict.fromkeys(tables)
        inventory.sheets += [{"file": table.name, "gives": "splits"} for table in tables]
        inventory.warnings += [
            f"{table.name} has a split column, but was not used. To use it, put `split_table: {table.name}` in "
            "site.yaml."
            for table in passed_over
        ]
    return files


def _label(
    folder: Path,
    entries: list[Entry],
    headers: Headers,
    rows: list[Row],
    split_files: dict[Path, str | None],
    reader: LabelReader,
    inventory: Inventory,
    unreadable: Problems,
    *,
    by_date: bool,
) -> Pairing | None:
    labeller, pairing = Labeller(inventory, entries, reader), None
    for path, split in split_files.items():
        with unreadable:
            if split:
                labeller.take_split_list(path, split)
            else:
                labeller.take_split_table(path, read_split_table(path, reader.vocabulary))
    with unreadable:
        if flaws := [f"{folder / 'site.yaml'}: {flaw}" for flaw in reader.settings_flaws()]:
            raise InputError(*flaws)
        labeller.take_rows([row for row in rows if not row.is_result])
        if by_date:
            matcher = ResultMatcher(folder, inventory, labeller, reader)
            pairing = matcher.match([row for row in rows if row.is_result], entries, headers)
    labeller.account_for_the_rest(labels_were_read=not unreadable.lines)
    inventory.problems[:0] = [Problem.from_line(line, folder) for line in unreadable.lines]
    return pairing


def _why_empty(site: Site) -> str:
    if site.site_file.pacs and not site.entries:
        return NOT_PULLED
    if site.inventory.doubted:
        return (
            "has no labelled film that looks like an upright frontal chest film. If your films are such films, put "
            "`judge_pictures: false` in site.yaml."
        )
    if any(remark.why == NOTHING_KNOWN for remark in site.inventory.skipped):
        return (
            f"records none of the findings {', '.join(site.task.findings)}. If it has other words for them, map those "
            "under `labels:` in site.yaml."
        )
    if site.pairing:
        return (
            f"has no film with a result of its patient within {site.pairing.match_days} days. Check that sheet "
            "and films use the same patient ids, and `match_days:` in site.yaml. If another column holds the ids, name "
            "it as in `columns: {patient_id: MRN}`."
        )
    return "has no labelled films. Add labels.csv with the columns file and label, or make a folder for each label."
