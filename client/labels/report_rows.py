"""Which rows of a sheet hold one report, and the text that they make together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cxrfed.client.labels.headers import COLUMN_NAMES, FILM_COLUMNS, column_key
from cxrfed.client.labels.report_sentences import HEADING
from cxrfed.client.labels.report_versions import names_version

_NUMBER = r"(?:id|no|nr|num|number|nbr|key|uid|#)"
_FILM = re.compile("|".join(name for column in FILM_COLUMNS for name in COLUMN_NAMES[column]) + rf"|acc\w*{_NUMBER}")
_STUDY = re.compile(rf"(?:study|exam\w*|film|image|order\w*|filler\w*|request|report|note|doc\w*){_NUMBER}")
_LINE = re.compile(
    rf"(?:obx|note|text|report|result)?(?:line|seq|sequence|set|part|segment|chunk|row){_NUMBER}?|obx1?|lineindex"
)
_KIND = re.compile(r"\w*(?:status|type|kind|section|version|heading|stage)\w*|obx(?:3|11)")
_READER = re.compile("|".join(COLUMN_NAMES["reader"]))
# Rows that share these may still be of different films.
_NO_FILM = re.compile(
    "|".join(name for column in ("patient_id", "age", "split", "modality") for name in COLUMN_NAMES[column])
)
# Not a description, a placeholder, or a number that a spreadsheet has rounded.
_ID = re.compile(r"(?!0+$|[\d.,]+[eE]\+\d+$)(?:\S*\d\S*|.*\.\w+)")
_HL7_CODES = {"p": "Preliminary", "f": "Final", "c": "Corrected", "a": "Addendum", "adt": "Addendum"}

Row = Sequence[str]


@dataclass
class Report:
    rows: list[int]  # places in the sheet's list of rows
    texts: list[str]
    may_conflict: bool = False  # nothing shows that its rows are the lines of one reading


class _Sheet:
    def __init__(self, header: Row, rows: Sequence[Row], read: Sequence[int], kept: Sequence[int]) -> None:
        def named(names: re.Pattern[str]) -> list[int]:
            return [index for index in kept if names.fullmatch(column_key(header[index]))]

        self.header, self.rows, self.read = [name.replace("_", " ") for name in header], rows, read
        self.versioned = [index for index in read if names_version(self.header[index])]
        self.line = next((i for i in named(_LINE) if all(row[i].isdecimal() or not row[i] for row in rows)), None)
        self.kinds, self.readers = named(_KIND), named(_READER)
        self.others = [index for index in kept if index != self.line and index not in self.kinds + self.readers]
        self.films = named(_FILM) or named(_STUDY)
        self.naming = self.films or [index for index in self.others if index not in named(_NO_FILM)]

    def _number(self, place: int) -> int:
        return int(self.rows[place][self.line][:9] or 0) if self.line is not None else 0

    def _groups(self) -> list[list[int]]:
        groups: dict[object, list[int]] = defaultdict(list)
        seen: Counter[object] = Counter()
        is_bare = [bool(self.others) and not any(row[index] for index in self.others) for row in self.rows]
        names_first_line_only = 2 * sum(is_bare) >= len(self.rows)
        key: object = None
        for place, row in enumerate(self.rows):
            if is_bare[place] and place and (names_first_line_only or self._number(place) > 1):
                pass
            elif any(_ID.fullmatch(row[index][-200:]) for index in self.naming):
                key = tuple(row[index] for index in self.films or self.others)
            elif self.line is not None and not self.films:  # a line's number comes again in the next report
                cells = tuple(row[index] for index in self.others)
                seen[cells, self._number(place)] += 1
                key = (cells, seen[cells, self._number(place)]) if any(cells) else place
            else:
                key = place
            groups[key].append(place)
        return list(groups.values())

    def _headings(self, row: Row) -> list[str]:
        names = (_HL7_CODES.get(row[index].lower(), row[index][:60]) for index in self.kinds)
        return [f"{name}:" for name in names if names_version(name) or HEADING.fullmatch(name)]

    def _texts(self, row: Row) -> list[str]:
        return [f"{self.header[i]}:\n{row[i]}" if i in self.versioned and row[i] else row[i] for i in self.read]

    def _joined(self, places: list[int]) -> Report:
        if is_numbered := len(set(map(self._number, places))) == len(places):
            places.sort(key=self._number)
        lines, last = [], None
        for row in (self.rows[place] for place in places):
            headings = self._headings(row)
            lines += [*(headings if headings != last else ()), *filter(None, self._texts(row))] or [""]
            last = headings
        return Report(places, ["\n".join(lines)], may_conflict=not is_numbered)

    def _by_reader(self, places: list[int]) -> list[list[int]]:
        """Several readers' reports stay apart and vote, unless one corrects another."""
        groups = defaultdict(list)
        for place in places:
            row = self.rows[place]
            starts = (
                re.split(r"[:\n]", text.strip(), maxsplit=1)[0] for text in self._headings(row) + self._texts(row)
            )
            if any(names_version(start[:60]) for start in starts):
                return [places]
            groups[tuple(row[index] for index in self.readers)].append(place)
        return list(groups.values())

    def reports(self) -> Iterator[Report]:
        for group in self._groups():
            for places in self._by_reader(group) if self.readers else [group]:
                yield self._joined(places) if len(places) > 1 else Report(places, self._texts(self.rows[places[0]]))


def reports_in(header: Row, rows: Sequence[Row], read: Sequence[int], kept: Sequence[int]) -> Iterator[Report]:
    """`read` are the columns of text, and `kept` those that may name the film."""
    return _Sheet(header, rows, read, kept).reports()
