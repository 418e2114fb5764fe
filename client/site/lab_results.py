"""Labels by patient and date: each film takes its patient's results from the days around its study."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import NamedTuple

from cxrfed.client.images.film import Entry
from cxrfed.client.labels.dates import read_date
from cxrfed.client.labels.identifiers import is_rounded, normal_id
from cxrfed.client.labels.inventory import Inventory, Remark
from cxrfed.client.labels.labelling import Labeller
from cxrfed.client.labels.reading import LabelReader, Reading, agree
from cxrfed.client.labels.sheets import Row
from cxrfed.client.patients.identity import Headers
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import UNKNOWN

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
    reading: Reading
    row: Row


class ResultMatcher:
    def __init__(self, site: Path, inventory: Inventory, labeller: Labeller, reader: LabelReader) -> None:
        self._inventory, self._labeller, self._reader = inventory, labeller, reader
        self._site_file = reader.vocabulary.site_file
        self._pairing = Pairing(self._site_file.match_days)
        self._preferred: set[int] = set()
        if (prefer := self._site_file.prefer) == "present":
            self._preferred = set(reader.task.positives)
        elif prefer and prefer not in _BY_TIME:
            self._preferred = {sense.label for sense in reader.vocabulary.senses(prefer)} - {UNKNOWN}
            if not self._preferred:
                why = f"prefer: {prefer!r} is unknown. Give {', '.join(_BY_TIME)}, present, or a label."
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
            if self._is_used(row):
                by_patient[normal_id(row.patient_id)].append(row)
                self._pairing.results += 1
        above = ""  # the patient of the last row that has one
        for row in rows:
            if row.patient_id:
                above = normal_id(row.patient_id)
            if not normal_id(row.patient_id) and self._is_used(row):
                self._report_nobodys(row, may_be_merged=not row.patient_id and bool(above) and above in films)
        by_patient.pop("", None)
        for entry in films.pop("", []):
            self._leave_out(entry, "no patient id to find results by")
        partnered = sum(self._match_patient(group, by_patient.get(patient, [])) for patient, group in films.items())
        self._pairing.results_without_film = self._pairing.results - partnered
        self._pairing.gaps = dict(sorted(self._pairing.gaps.items()))
        self._pairing.missed_gaps = dict(sorted(self._pairing.missed_gaps.items()))
        return self._pairing

    def _is_used(self, row: Row) -> bool:
        return not row.skip and bool(row.flaw or not self._reader.read(row.said).skip)

    def _report_nobodys(self, row: Row, *, may_be_merged: bool) -> None:
        if is_rounded(row.patient_id):
            why = f"has the patient id {row.patient_id}, which has lost digits. Export that column as text."
            self._inventory.report(row.where, row, "rounded number", why)
        elif may_be_merged:
            why = (
                "has no patient id, and may be the patient's above it, as when merged cells are saved as CSV. Fill it "
                "in, remove the row, or use the .xlsx file."
            )
            self._inventory.report(row.where, row, "result below a patient's", why)
        else:
            why = "has no patient id, so it is not used. Fill it in, or remove the row."
            self._inventory.report(row.where, row, "result without a patient", why, stops=False)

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
                    f"has {row.date!r}, which is not a date. Write it as 2021-03-31, or set `date_order:` in site.yaml."
                )
                self._inventory.report(row.where, row, "unreadable result", row.flaw or why)
            for entry in entries:
                self._leave_out(
                    entry, "a result of its patient has no date, or is in a malformed row; see the problems"
                )
            return 0
        results = [_Result(row.day.toordinal(), self._reader.read(row.said), row) for row in rows if row.day]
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
            if doubtful := self._depends_on_zone(
                day, results[bisect_left(days, day - reach - 1) : bisect_right(days, day + reach + 1)]
            ):
                why = (
                    f"has the time {doubtful.date} in UTC, and the film's label depends on which day that was at the "
                    "hospital. Give its time zone in site.yaml, as in `time_zone: America/New_York`."
                )
                self._inventory.report(entry.name, doubtful, "unknown time zone", why)
                continue
            if start < end:
                self._label(entry, day, results[start:end])
                continue
            self._leave_out(entry, f"no result within {reach} days")
            if days and not entry.doubt:
                neighbours = days[max(start - 1, 0) : start + 1]
                self._pairing.missed_gaps[min((other - day for other in neighbours), key=abs)] += 1
        for result in (results[index] for index in sorted(partnered)):
            if result.reading.flaw:
                self._inventory.report_reading(result.row.where, result.row, result.reading)
        return len(partnered)

    def _depends_on_zone(self, day: int, near: list[_Result]) -> Row | None:
        """A result in UTC that may or may not count for a film of this day, or may or may not win."""
        if not any(result.row.other_days for result in near):
            return None
        within = [
            {
                abs(each - day) <= self._site_file.match_days
                for each in (result.day, *map(date.toordinal, result.row.other_days))
            }
            for result in near
        ]
        sure = {result.reading for result, may in zip(near, within) if may == {True}}
        is_race = len(sure) > 1 and self._site_file.prefer in _BY_TIME
        for result, may in zip(near, within):
            if result.row.other_days and True in may and (is_race or result.reading not in sure):
                return result.row
        return None

    def _label(self, entry: Entry, day: int, results: list[_Result]) -> None:
        if flawed := next((result.reading for result in results if result.reading.flaw), None):
            self._leave_out(entry, f"a lab result {flawed.flaw}")
            return
        decided = [self._decide(day, results, topic) for topic in range(len(self._reader.task.topics))]
        results = [result for label, own in decided if label != UNKNOWN for result in own]
        if not results:
            self._pairing.films_disagreeing += not entry.doubt
            self._inventory.skipped.append(Remark(entry.name, entry.doubt or "results disagree"))
            return
        nearest = min(results, key=lambda result: abs(result.day - day))
        if not entry.doubt:
            self._pairing.films_labelled += 1
            self._pairing.gaps[nearest.day - day] += 1
        self._labeller.add(entry, nearest.row, tuple(label for label, _ in decided))

    def _decide(self, day: int, results: list[_Result], topic: int) -> tuple[int, list[_Result]]:
        """The label on one topic, and the results that gave it."""
        results = [result for result in results if result.reading.labels[topic] != UNKNOWN]
        label = agree(self._reader.task, [result.reading.labels[topic] for result in results])
        if label is None:
            results = self._winners(day, results, topic)
            label = agree(self._reader.task, [result.reading.labels[topic] for result in results])
        return UNKNOWN if label is None else label, results

    def _winners(self, day: int, results: list[_Result], topic: int) -> list[_Result]:
        """The results that `prefer:` keeps. A tie keeps them all."""

        def rank(result: _Result) -> int:
            by_time = {"nearest": abs(result.day - day), "earliest": result.day, "latest": -result.day}
            return by_time.get(self._site_file.prefer or "", result.reading.labels[topic] not in self._preferred)

        best = min(map(rank, results))
        return [result for result in results if rank(result) == best]
