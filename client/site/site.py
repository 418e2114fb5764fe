"""A hospital's folder, read and checked."""

import hashlib
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.hospital import Hospital
from cxrfed.client.images import archives
from cxrfed.client.images.cache import FilmCache
from cxrfed.client.images.derived import skip_derived
from cxrfed.client.images.file_tree import path_filter
from cxrfed.client.images.film import Entry
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.labels.identifiers import normal_id
from cxrfed.client.labels.inventory import Film, Inventory, Problem, Remark, by_cause
from cxrfed.client.labels.labelling import Labeller, rows_from_folders
from cxrfed.client.labels.matching import EXCLUDED, unread_entry
from cxrfed.client.labels.reading import NOTHING_KNOWN, UNKNOWN_LABEL, LabelReader, Said
from cxrfed.client.labels.sheets import Row, read_split_table
from cxrfed.client.labels.vocabulary import LabelsDoNotFit
from cxrfed.client.labels.words import MARKS, quoted, word_key
from cxrfed.client.patients.history import History, cohort_splits, picture_key
from cxrfed.client.patients.identity import Headers, identify_patients
from cxrfed.client.patients.opted_out import OptedOut, find_owners
from cxrfed.client.patients.register import hashed_key
from cxrfed.client.patients.splits import assign_splits, remove_leaks
from cxrfed.client.site.datasets import find_dataset, why_outside
from cxrfed.client.site.folder import NOT_PULLED, SiteFolder, Withheld
from cxrfed.client.site.lab_results import Pairing, ResultMatcher
from cxrfed.client.site.older_runs import OlderRuns
from cxrfed.client.site.tasks import task_options
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.fields import SPLITS
from cxrfed.common.metrics.subgroups import subgroups_of
from cxrfed.common.quick_start import keeping_objects
from cxrfed.common.records.population import Population
from cxrfed.common.task.task import Task

log = logging.getLogger(__name__)

Unfit = Mapping[str, Set[bytes]]  # by split: the people who may not be in it
_EXAMPLES = 5
WORDS_SHOWN = 30


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Site:
    """What `load_site` found."""

    hospital: Hospital
    task: Task
    site_file: SiteFile
    root: Path  # of the films
    cache: FilmCache
    entries: list[Entry]
    rows: list[Row]
    inventory: Inventory
    reader: LabelReader
    pairing: Pairing | None
    opted_out: OptedOut[str]
    names_test_split: bool
    labels_were_read: bool  # if not, leaving rows out is no remedy
    dataset: str | None = None  # if it is named, `inventory` has only its films

    @property
    def folder(self) -> Path:
        return self.hospital.folder

    @property
    def history(self) -> History:
        return self.hospital.store.history

    def why_outside(self, dataset: str) -> list[str]:
        """For each film of the inventory; empty if it is in the data set."""
        found = find_dataset(self.folder, self.site_file, dataset)
        return why_outside(self.folder, self.site_file, found, self.inventory.films)

    def within(self, dataset: str | None) -> "Site":
        """Patients got their splits in the whole site, so each has one in all data sets."""
        if not dataset:
            return self
        judged = list(zip(self.inventory.films, self.why_outside(dataset)))
        films = [film for film, why in judged if not why]
        skipped = self.inventory.skipped + [
            Remark(film.entry.name, f"outside the data set: {why}") for film, why in judged if why
        ]
        problems = self.inventory.problems
        if not films:
            why = f"has no labelled film in the data set {dataset}. Correct its filter in site.yaml."
            problems = [*problems, Problem(".", why, cause="no films")]
        return replace(
            self, inventory=replace(self.inventory, films=films, problems=problems, skipped=skipped), dataset=dataset
        )

    @property
    def population(self) -> Population:
        if not self.dataset:
            return Population()
        chosen = self.site_file.datasets[self.dataset]
        return Population.within(f"{self.dataset}: {chosen}", chosen.ages, chosen.views)

    def require_usable(self, *, leave_out_bad_rows: bool = False) -> None:
        lenient = leave_out_bad_rows or self.site_file.leave_out_bad_rows
        stopping = [problem for problem in self.inventory.problems if problem.stops_training]
        if stopping and not (lenient and self.labels_were_read and self.inventory.films):
            raise (LabelsDoNotFit if self.inventory.unknown_words else InputError)(*self._why_unusable(stopping))
        if self.inventory.held_in_earlier_split:
            log.warning(f"{self.folder}: {self.held_splits_notice}")

    def _why_unusable(self, stopping: list[Problem]) -> Iterator[str]:
        state = self.hospital.state
        options = f"{task_options(self.task, state)} --state {shlex.quote(str(state.folder))}"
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

    @keeping_objects()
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
            splits=dict(zip(SPLITS, map(self.film_set, groups))),
            left_out=self.left_out,
            test_only=test_only,
            knows_patients=self.knows_patients,
            division=division,
            not_frontal=len(self.inventory.doubted),
            causes=self.inventory.causes(),
            dataset=self.population,
        )

    def film_set(self, films: list[Film]) -> FilmSet:
        numbers: dict[bytes, int] = {}
        subgroups = cache(subgroups_of)
        return FilmSet(
            np.full(len(films), self.cache, object),
            np.array([film.entry.id for film in films], int),
            np.array([film.labels for film in films], int).reshape(-1, len(self.task.topics)),
            np.array([numbers.setdefault(film.person, len(numbers)) for film in films], int),
            strata=np.array([self._strata[id(film)] for film in films], int),
            subgroups=np.array([subgroups(film.sex, film.age, film.view) for film in films], np.int8).reshape(-1, 3),
            keys=np.array([picture_key(film) for film in films], np.int64),
        )

    @cached_property
    def _strata(self) -> dict[int, int]:
        """By each film's `id`. Those of one stratum have the same words in the sheet, and are in the same data sets."""
        films, vocabulary = self.inventory.films, self.reader.vocabulary

        @cache
        def words(said: Said) -> tuple[str, ...]:
            listed = (word for each in said for cell in each.cells for word in vocabulary.words(cell))
            ticked = (column for each in said for column, cell in each.marks if MARKS.get(word_key(cell)) == "present")
            return tuple(sorted({word_key(vocabulary.mapping(word) or word) for word in (*listed, *ticked)}))

        of_classes = len(self.task.topics) == 1
        columns = [[words(film.row.said) if of_classes else None for film in films]]
        insides = ([not why for why in self.why_outside(name)] for name in self.site_file.datasets)
        number = cache(lambda stratum: hashed_key(repr(stratum)))  # the same at sites that a simulation pools
        return {id(film): number(own) for film, own in zip(films, zip(*columns, *insides))}


def open_site(
    hospital: Hospital,
    task: Task,
    preprocessing: Preprocessing | None,
    group_column: str | None = None,
    *,
    private: bool = False,
) -> Site:
    """Has the hospital forget whoever has opted out, and then loads the rest."""

    @archives.kept_open()
    @keeping_objects()
    def work() -> Site:
        folder, older_runs = SiteFolder(hospital, task, group_column), OlderRuns(hospital)
        films = hospital.store.cache(preprocessing)
        return load_site(folder, films, folder.withhold(films), older_runs, private=private)

    hospital.note_folder()
    return hospital.heeding_opt_outs(work)


def load_site(
    folder: SiteFolder, films: FilmCache, withheld: Withheld, older_runs: OlderRuns, *, private: bool
) -> Site:
    """For a `private` run, no one patient's row may decide whether the site records a finding."""
    hospital, site_file, inventory, vocabulary = folder.hospital, folder.site_file, folder.inventory, folder.vocabulary
    entries = _entries(folder, films, withheld)
    rows = _rows(folder, entries, withheld.found)
    by_date = any(row.is_result for row in folder.rows)
    reader = LabelReader(
        vocabulary, (row.said for row in rows if not (row.skip or row.is_correction)), lists_all=private
    )
    headers = Headers(entries)
    pairing = _label(folder, entries, headers, rows, reader, by_date=by_date)
    identify_patients(inventory, headers, trust_sheet=site_file.trust_sheet_ids)

    names_test_split, history = any(film.split == "test" for film in inventory.films), hospital.store.history
    if older_runs.pending and not folder.unreadable.lines:
        older_runs.record(inventory.films, withheld.found.ids, vocabulary)
    used, drawn = history.splits() if site_file.keep_splits else ({}, {})
    remove_leaks(inventory, vocabulary.task, films.thumbnail, used)
    if (newly_drawn := assign_splits(inventory, used, drawn)) and site_file.keep_splits:
        history.note_drawn(newly_drawn)

    site = Site(
        hospital=hospital,
        task=vocabulary.task,
        site_file=site_file,
        root=folder.root,
        cache=films,
        entries=entries,
        rows=rows,
        inventory=inventory,
        reader=reader,
        pairing=pairing,
        opted_out=withheld.found,
        names_test_split=names_test_split,
        labels_were_read=not folder.unreadable.lines,
    )
    if not inventory.films and not any(problem.stops_training for problem in inventory.problems):
        inventory.problems.append(Problem(".", _why_empty(site), cause="no films"))
    return site


def _entries(folder: SiteFolder, films: FilmCache, withheld: Withheld) -> list[Entry]:
    site_file = folder.site_file
    read = films.refresh(
        folder.root, {name: each for name, each in folder.stamps.items() if name not in withheld.found.files}
    )
    stamp = "" if folder.unreadable.lines else folder.stamp
    films.note_owners(stamp, lambda: withheld.owners or find_owners(read, folder.rows, site_file))
    if withheld.entries:
        read = sorted(read + withheld.entries, key=lambda entry: os.fsencode(entry.name))
    is_kept = path_filter(site_file.keep if site_file.judge_pictures else ["*"])
    entries = [
        entry._replace(doubt="") if entry.doubt and is_kept(entry.name) else entry for entry in skip_derived(read)
    ]
    return entries + [unread_entry(name, EXCLUDED) for name in folder.names if name not in folder.stamps]


def _rows(folder: SiteFolder, entries: list[Entry], opted_out: OptedOut[str]) -> list[Row]:
    """Less those of patients who opted out."""
    rows, pulled = folder.rows, folder.hospital.store.pulled
    if not folder.sheets and not folder.unreadable.lines:
        rows = [*rows_from_folders(entries, folder.site_file, folder.vocabulary), *rows]
    if folder.site_file.pacs:
        folder.inventory.warnings += pulled.warnings()
        why_absent = pulled.why_absent()
        for row in rows:
            row.skip = row.skip or ("" if row.is_result else why_absent(row.uid or row.accession))
    if opt_outs := folder.hospital.opt_outs():
        return [
            row for row in rows if row.patient_id not in opt_outs and normal_id(row.patient_id) not in opted_out.ids
        ]
    return rows


def _label(
    folder: SiteFolder, entries: list[Entry], headers: Headers, rows: list[Row], reader: LabelReader, *, by_date: bool
) -> Pairing | None:
    inventory, unreadable = folder.inventory, folder.unreadable
    labeller, pairing = Labeller(inventory, entries, reader), None
    for path, split in folder.split_files.items():
        with unreadable:
            if split:
                labeller.take_split_list(path, split)
            else:
                labeller.take_split_table(path, read_split_table(path, reader.vocabulary))
    with unreadable:
        if flaws := [f"{folder.path / 'site.yaml'}: {flaw}" for flaw in reader.settings_flaws()]:
            raise InputError(*flaws)
        labeller.take_corrections([row for row in rows if row.is_correction])
        labeller.take_rows([row for row in rows if not (row.is_result or row.is_correction)])
        if by_date:
            matcher = ResultMatcher(folder.path, inventory, labeller, reader)
            pairing = matcher.match([row for row in rows if row.is_result], entries, headers)
    labeller.account_for_the_rest(labels_were_read=not unreadable.lines)
    inventory.problems[:0] = [Problem.from_line(line, folder.path) for line in unreadable.lines]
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
