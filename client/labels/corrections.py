"""The `corrections:` sheet: a radiologist's labels, which outrank every other sheet's."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from cxrfed.client.config.site_file import Pattern, SiteFile, named_path
from cxrfed.client.labels.headers import FILM_COLUMNS, SheetHeader
from cxrfed.client.labels.reading import NOTHING_KNOWN, LabelReader, Reading
from cxrfed.client.labels.sheets import Row, open_sheet
from cxrfed.client.labels.vocabulary import Sense, Vocabulary
from cxrfed.client.labels.words import Statement, quoted
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import UNKNOWN


def corrections_sheet(site: Path, site_file: SiteFile) -> Path | None:
    return named_path(site, site_file.corrections) if site_file.corrections else None


def open_corrections(path: Path, vocabulary: Vocabulary) -> tuple[list[Row], SheetHeader | None]:
    """Its columns have their usual names, or else those of the other sheet, whose filters are not for it."""
    own = replace(vocabulary.site_file, only={}, label=None, several_rows_per_film=False, datasets={})
    columns = {key: own.columns[key] for key in own.columns.keys() & {*FILM_COLUMNS, "label"}}
    patterns: dict[Pattern, str] = {key: each for key, each in own.patterns.items() if key != "film"}
    try:
        rows, header = open_sheet(path, Vocabulary(replace(own, columns={}, patterns=patterns), vocabulary.task))
    except InputError:
        if not columns:
            raise
        rows, header = open_sheet(path, Vocabulary(replace(own, columns=columns), vocabulary.task))
    if any(row.is_result for row in rows):
        raise InputError(f"{path}: names no films. Give it a column named file, accession or uid.")
    return [replace(row, is_correction=True, split="") for row in rows], header


def is_filled_in(row: Row) -> bool:
    return any(cell for each in row.said for cell in (*each.cells, *(cell for _, cell in each.marks)))


@dataclass(frozen=True)
class Correction:
    row: Row
    reading: Reading
    doubted: frozenset[int] = frozenset()  # topics that it makes unknown
    absent: tuple[int, ...] = ()  # [topic], if it lists all the film's findings: the label of any other

    def applied_to(self, before: tuple[int, ...]) -> tuple[int, ...]:
        """A list does not deny a finding that the film's earlier label left unknown, since the site may not look."""
        had_none = set(before) == {UNKNOWN}

        def label(topic: int) -> int:
            if self.reading.labels and self.reading.labels[topic] != UNKNOWN:
                return self.reading.labels[topic]
            if topic in self.doubted:
                return UNKNOWN
            return self.absent[topic] if self.absent and (had_none or before[topic] != UNKNOWN) else before[topic]

        return tuple(map(label, range(len(before))))


class CorrectionReader:
    """What silence means is not worked out from the sheet, since a few corrections show no habit."""

    def __init__(self, vocabulary: Vocabulary, rows: Iterable[Row], not_recorded: Container[int]) -> None:
        task, site_file = vocabulary.task, replace(vocabulary.site_file, findings=(), unlisted="unknown")
        self._vocabulary, self._task = Vocabulary(site_file, task), task
        self._reader = LabelReader(self._vocabulary, () if task.findings else (row.said for row in rows))
        absent = {task.label_topic[label]: no for label, no in vocabulary.absence.items() if label not in not_recorded}
        self._absent = tuple(absent.get(topic, UNKNOWN) for topic in range(len(task.topics)))

    def read(self, row: Row) -> Correction:
        if not self._task.findings:
            return Correction(row, self._reader.read(row.said))
        vocabulary, task, (said,) = self._vocabulary, self._task, row.said
        words = [word for cell in said.cells for word in vocabulary.words(cell) if word]
        senses = [sense for word in words for sense in vocabulary.senses(word)]
        denies = any(sense.kind == "label" and sense.label in vocabulary.absence.values() for sense in senses)
        is_whole = not denies and any(sense.is_disease or sense.kind == "none" for sense in senses)
        doubts = {sense.label for sense in senses if sense.kind == "doubt"}
        for column, cell in said.marks:
            mark, own = vocabulary.mark(column, cell) if cell else "blank", vocabulary.senses(column)
            findings = [sense.label for sense in own if sense.kind == "label" and sense.label in vocabulary.absence]
            if mark is None and findings:
                why = f"has {quoted(cell)} in the column {column!r}. Use 1, 0, or -1 for uncertain."
                return Correction(row, Reading(cause="malformed row", flaw=why))
            if mark == "present":
                words.append(column)
                is_whole |= Sense("none") in own
            elif mark == "absent":
                words += [task.labels[vocabulary.absence[label]] for label in findings]
            elif mark in ("uncertain", "skip"):
                doubts.update(findings)
        reading = self._reader.read((Statement(tuple(words)),)) if words else Reading()
        topics = range(len(task.topics)) if UNKNOWN in doubts else (int(task.label_topic[each]) for each in doubts)
        reading = Reading() if reading.skip == NOTHING_KNOWN else reading
        return Correction(row, reading, frozenset(topics), self._absent if is_whole else ())
