"""Labels by patient and date: each film takes its patient's results from the days around its study."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import NamedTuple

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.cache import Entry
from cxrfed.client.labels.dates import read_date
from cxrfed.client.labels.identifiers import is_rounded, normal_id
from cxrfed.client.labels.inventory import Inventory, Remark
from cxrfed.client.labels.labelling import Labeller
from cxrfed.client.labels.sheets import Row
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.patients.identity import Headers
from cxrfed.common.errors import InputError

_BY_TIME = ("nearest", "earliest", "latest")


@dataclass
class Pairing:
    """How films and results found each other, for `check`."""

    match_days: int
    films_labelled: int = 0
    films_without_result: int = 0
    films_disagreeing: int = 0
    results: int = 0
    results_without_film: int = 0
    # Films by the days from the study to its nearest result; negative if the result came first.
    gaps: dict[int, int] = field(default_factory=Counter)
    # The same for films whose patient has results, but none near enough.
    missed_gaps: dict[int, int] = field(default_factory=Counter)


class _Result(NamedTuple):
    day: int
    label: int | None  # None if the row is flawed
    row: Row


class ResultMatcher:
    def __init__(
        self, site: Path, inventory: Inventory, labeller: Labeller, site_file: SiteFile, vocabulary: Vocabulary
    ) -> None:
        self._inventory, self._labeller = inventory, labeller
        self._site_file, self._vocabulary = site_file, vocabulary
        self._pairing = Pairing(site_file.match_days)
        self._preferred = None
        if site_file.prefer and site_file.prefer not in _BY_TIME:
            self._preferred = vocabulary.read((site_file.prefer,)).label
            if self._preferred is None:
                why = f"prefer: {site_file.prefer!r} is unknown. Give {', '.join(_BY_TIME)}, or a label."
                raise InputError(f"{site / 'site.yaml'}: {why}")

    def match(self, rows: Sequence[Row], entries: Sequence[Entry], headers: Headers) -> Pairing:
        films = defaultdict(list)
        for entry in entries:
            if not entry.skipped and not entry.refused and entry.name not in self._labeller.claimed:
                self._labeller.claimed.add(entry.name)
                patient = normal_id(self._site_file.extract("patient_id", entry.name)) or headers.patient(entry)
                films[patient].append(entry)
        by_patient = defaultdict(list)
        for row in rows:
            if not row.skip and (row.flaw or not self._vocabulary.read(row.words).skip):
                by_patient[normal_id(row.patient_id)].append(row)
                self._pairing.results += 1
        for row in by_patient.pop("", []):
            if is_rounded(row.patient_id):
                why = f"has the patient id {row.patient_id}, which has lost digits. Export that column as text."
                self._inventory.report(row.where, row, "rounded number", why)
            else:
                why = "has no patient id, so it is not used. Fill it in, or remove the row."
                self._inventory.report(row.where, row, "result without a patient", why, stops=False)
        for entry in films.pop("", []):
            self._leave_out(entry, "no patient id to find results by")
        partnered = sum(self._match_patient(group, by_patient.get(patient, [])) for patient, group in films.items())
        self._pairing.results_without_film = self._pairing.results - partnered
        self._pairing.gaps = dict(sorted(self._pairing.gaps.items()))
        self._pairing.missed_gaps = dict(sorted(self._pairing.missed_gaps.items()))
        return self._pairing

    def _leave_out(self, entry: Entry, why: str) -> None:
        self._pairing.films_without_result += not entry.doubt
        self._inventory.skipped.append(Remark(entry.name, entry.doubt or why))

    def _study_day(self, entry: Entry) -> date | None:
        if written := self._site_file.extract("date", entry.name):
            return read_date(written, self._site_file.date_order)
        return read_date(entry.header.study_date)

    def _match_patient(self, entries: list[Entry], rows: list[Row]) -> int:
        """Returns how many of the patient's results have a film. Rows are judged only if their patient has one."""
        if undated := [row for row in rows if row.day is None or row.flaw]:
            for row in undated:
                why = (
                    f"has {row.date!r}, which is no date. Write it as 2021-03-31, or check `date_order:` in site.yaml."
                )
                self._inventory.report(row.where, row, "unreadable result", row.flaw or why)
            for entry in entries:
                self._leave_out(entry, "a result of its patient is unreadable")
            return 0
        results = [_Result(row.day.toordinal(), self._vocabulary.read(row.words).label, row) for row in rows if row.day]
        results.sort(key=lambda result: result.day)
        days, reach = [result.day for result in results], self._site_file.match_days
        partnered: set[int] = set()
        for entry in entries:
            if not (studied := self._study_day(entry)):
                self._leave_out(entry, "no study date")
                continue
            day = studied.toordinal()
            start, end = bisect_left(days, day - reach), bisect_right(days, day + reach)
            partnered.update(range(start, end))
            if start < end:
                self._label(entry, day, results[start:end])
                continue
            self._leave_out(entry, f"no result within {reach} days")
            if days and not entry.doubt:
                neighbours = days[max(start - 1, 0) : start + 1]
                self._pairing.missed_gaps[min((other - day for other in neighbours), key=abs)] += 1
        for result in (results[index] for index in sorted(partnered)):
            if result.label is None:
                reading = self._vocabulary.read(result.row.words)
                self._inventory.report(result.row.where, result.row, reading.cause, reading.flaw)
        return len(partnered)

    def _label(self, entry: Entry, day: int, results: list[_Result]) -> None:
        if any(result.label is None for result in results):
            self._leave_out(entry, "a result of its patient is unreadable")
            return
        label = self._agreed(results)
        if label is None:
            results = self._winners(day, results)
            label = self._agreed(results)
        if label is None:
            self._pairing.films_disagreeing += not entry.doubt
            self._inventory.skipped.append(Remark(entry.name, entry.doubt or "results disagree"))
            return
        nearest = min(results, key=lambda result: abs(result.day - day))
        if not entry.doubt:
            self._pairing.films_labelled += 1
            self._pairing.gaps[nearest.day - day] += 1
        self._labeller.add(entry, nearest.row, label)

    def _agreed(self, results: list[_Result]) -> int | None:
        labels = {result.label for result in results if result.label is not None}
        return labels.pop() if len(labels) == 1 else self._vocabulary.agree(labels)

    def _winners(self, day: int, results: list[_Result]) -> list[_Result]:
        """The results that `prefer:` keeps. A tie keeps them all."""

        def rank(result: _Result) -> int:
            by_time = {"nearest": abs(result.day - day), "earliest": result.day, "latest": -result.day}
            return by_time.get(self._site_file.prefer or "", result.label != self._preferred)

        best = min(map(rank, results))
        return [result for result in results if rank(result) == best]
