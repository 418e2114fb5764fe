"""From what a site says of a film to its label on each topic.

What silence means depends on the whole site: a finding that it never names is one that it does not record, and a
site that makes a habit of writing "absent" has not said so by silence.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cxrfed.client.labels.vocabulary import NO_FINDING, Sense, Vocabulary
from cxrfed.client.labels.words import Mark, Statement, is_free_text, quoted
from cxrfed.common.task.catalogue import packaged_tasks
from cxrfed.common.task.task import UNKNOWN, Task

UNKNOWN_LABEL = "unknown label"
MAPPED_TO_SKIP = "label mapped to skip"
NOTHING_KNOWN = "none of the task's findings is known for it"
_NONE_MARKED = "none of the listed findings; `labels: {none: ...}` in site.yaml would give such films a label"
_UNCERTAIN = 'uncertain finding; `labels: {"-1": present}` or `absent` in site.yaml would use such films'

Said = tuple[Statement, ...]  # one for each reader


@dataclass(frozen=True, slots=True)
class Reading:
    """Labels, a reason to skip the film, or a flaw."""

    labels: tuple[int, ...] = ()
    skip: str = ""
    cause: str = ""
    flaw: str = ""
    unknown_words: tuple[str, ...] = ()


def agree(task: Task, labels: Collection[int]) -> int | None:
    """The label that says what all of these, of one topic, say together. None if there is none."""
    known = set(labels) - {UNKNOWN}
    if len(known) < 2:
        return next(iter(known), UNKNOWN)
    return task.label_allowing(np.logical_and.reduce(task.members[list(known)]))


def _silence_means(written: int, silent: int) -> Literal["absent", "unknown"] | None:
    """From how often a site writes absence out, and how often it could have.

    None between a stray cell and a habit, so that one more cell never turns a site from the one to the other.
    """
    if written and 3 * written > silent:
        return "unknown"
    return "absent" if written <= max(1, silent / 20) else None


class LabelReader:
    def __init__(self, vocabulary: Vocabulary, rows: Iterable[Said], *, lists_all: bool = False) -> None:
        """`rows`: all that the site says. With `lists_all`, a list is taken to name any finding that its film has."""
        self.vocabulary, self.task = vocabulary, vocabulary.task
        self._readings: dict[Said, Reading] = {}
        self.words: Counter[str] = Counter()  # in how many statements each is listed, or has its column marked
        statements = Counter(statement for said in rows for statement in said)
        cells: Counter[tuple[str, str]] = Counter()
        for statement, count in statements.items():
            cells.update(dict.fromkeys(statement.marks, count))
            self.words.update(dict.fromkeys(self._listed(statement), count))
        self._unclear: list[str] = []  # for `settings_flaws`
        absence, stated = vocabulary.absence, vocabulary.site_file.findings
        self._stated = {sense.label for word in stated for sense in vocabulary.senses(word)} & absence.keys()
        self.left_out = absence.keys() - self._stated if stated else set()  # by site.yaml
        self._survey_lists(statements, lists_all=lists_all)
        self._survey_columns(cells)
        self.fitting_tasks = self._fitting_tasks()

    def _survey_lists(self, statements: Counter[Statement], *, lists_all: bool) -> None:
        absence = self.vocabulary.absence
        named: Counter[int] = Counter()
        silent: Counter[int] = Counter()
        for statement, count in statements.items() if absence else ():
            senses = [sense for word in self._listed(statement) for sense in self.vocabulary.senses(word)]
            labels = {sense.label for sense in senses if sense.kind == "label"}
            named.update(dict.fromkeys(labels, count))
            is_plain_list = statement.is_list and not statement.marks and labels.isdisjoint(absence.values())
            if is_plain_list and any(sense.is_disease for sense in senses):
                silent.update(dict.fromkeys(absence.keys() - labels, count))
        self._in_lists, self._always_listed = set(self._stated), set(self._stated)
        for label in absence.keys() - self._stated - self.left_out:
            denials = named[absence[label]]
            meaning = self.vocabulary.site_file.unlisted or _silence_means(denials, silent[label])
            if lists_all or named[label] or (denials and meaning == "unknown"):
                self._in_lists.add(label)
                self._always_listed |= {label} if meaning == "absent" else set()
            if not meaning:
                self._unclear.append(
                    f"{denials:,} lists say {self.task.labels[absence[label]]!r}, and {silent[label]:,} leave that "
                    "finding out. Say what leaving it out means: `unlisted: absent` or `unlisted: unknown`."
                )

    def _survey_columns(self, cells: Counter[tuple[str, str]]) -> None:
        marks = self._marks = {each: self.vocabulary.mark(*each) for each in cells}
        ticked = {column for (column, _), mark in marks.items() if mark == "present"}
        self.words.update(ticked)
        self._has_none_column = any(Sense("none") in self.vocabulary.senses(column) for column, _ in cells)
        self.has_blanks = "blank" in marks.values()
        ticks = sum(count for each, count in cells.items() if marks[each] == "present")
        empty = sum(count for each, count in cells.items() if marks[each] == "blank" and not each[1])
        others = sum(count for each, count in cells.items() if marks[each] != "present" and each[1])
        meaning = _silence_means(others, min(ticks, empty))
        self.has_ticks_only = ticks > 0 and meaning == "absent"  # but for stray cells
        self._filled = ticked if self.has_ticks_only else {column for column, cell in cells if cell}
        if self.has_ticks_only:  # among ticks, N/A was written to differ from an empty cell
            marks |= {each: "uncertain" for each, mark in marks.items() if mark == "blank" and each[1]}
        if not meaning and self.task.findings:
            self._unclear.append(
                f"the findings' columns have {empty:,} empty cells, and {others:,} with a mark such as 0. Say what an "
                "empty cell means: `labels: {blank: absent}` or `labels: {blank: unknown}`."
            )

    def _listed(self, statement: Statement) -> list[str]:
        return [word for cell in statement.cells for word in self.vocabulary.words(cell)]

    def _fitting_tasks(self) -> list[str]:
        """The packaged tasks that have this site's words, if this task does not."""
        unknown = [word for word in self.words if word and Sense("unknown") in self.vocabulary.senses(word)]
        fitting = []
        for name, task in packaged_tasks().items() if unknown else ():
            other = Vocabulary(self.vocabulary.site_file, task)
            if all(Sense("unknown") not in other.senses(word) for word in self.words if word):
                fitting.append((sum(other.senses(word)[0].kind == "label" for word in unknown), name))
        return [name for named, name in fitting if named == max(fitting)[0] > 0]

    def taken_by_patterns(self) -> dict[str, dict[str, int]]:
        taken: dict[str, dict[str, int]] = {word: {} for word in self.vocabulary.site_file.labels if "*" in word}
        for word, count in self.words.most_common() if taken else ():
            if pattern := self.vocabulary.pattern_for(word):
                taken[pattern][word] = count
        return taken

    def settings_flaws(self) -> Iterator[str]:
        """What site.yaml says, or leaves open, that would label films wrongly."""
        yield from self._unclear
        for pattern, words in self.taken_by_patterns().items():
            texts = [word for word in words if is_free_text(word, pattern)]
            if texts and self.vocabulary.senses(texts[0]) != [Sense("skip")]:
                yield (
                    f"the pattern {pattern!r} under `labels:` takes free text, such as {quoted(texts[0])}, and cannot "
                    "tell what a sentence denies or doubts. Turn reports into labels with `flwr-client read-reports`, "
                    "or map each such text by its whole wording."
                )
        for word in self.vocabulary.site_file.findings if self.task.findings else ():
            if Sense("unknown") in self.vocabulary.senses(word):
                yield f"findings: {word!r} is unknown. Correct it, or map it to `other` under `labels:`."

    @cached_property
    def advice(self) -> str:
        """What to do about unknown words."""
        if self.fitting_tasks:
            options = " or ".join(f"`--task {name}`" for name in self.fitting_tasks)
            return (
                f"This site's labels fit {options}, and not the task that was checked. Run `flwr-client check` with "
                "that option, and ask the coordinator which task the study has."
            )
        unknown = [word for word in self.words if Sense("unknown") in self.vocabulary.senses(word)]
        if word := next(filter(self.vocabulary.mapping, unknown), None):
            mapped = f"site.yaml maps {quoted(word)} to the unknown label {self.vocabulary.mapping(word)!r}"
            return f"Under `labels:`, {mapped}. Change that to one of {', '.join(self.task.names)}, or to `skip`."
        if sum(is_free_text(word, "") for word in unknown) > max(2, len(unknown) / 2):
            return "These look like reports. Turn them into labels with `flwr-client read-reports`."
        rest = (
            "`none` for no finding, or `other` for another finding."
            if self.task.findings
            else "or `skip` to leave its films out. If it is a class of its own, check with `--task` or `--classes`."
        )
        example = f"Say in site.yaml what each means, as in `labels: {{YOUR_WORD: {self.task.names[0]}}}`."
        advice = f"{example} Choose from {', '.join(self.task.names)}, {rest}"
        return advice + ("" if all(map(str.isascii, unknown)) else " If its letters look wrong, set `encoding:` there.")

    def read(self, said: Said) -> Reading:
        if said not in self._readings:
            readings = [self._read(statement) for statement in said]
            flawed = next((reading for reading in readings if reading.flaw), None)
            self._readings[said] = flawed or (readings[0] if len(set(readings)) == 1 else self._vote(readings))
        return self._readings[said]

    def _vote(self, readings: Sequence[Reading]) -> Reading:
        """A label needs more than half of all readers, also of those who saw something else."""
        labels = []
        for topic in range(len(self.task.topics)):
            votes = Counter(reading.labels[topic] if reading.labels else UNKNOWN for reading in readings)
            labels.append(next((label for label, count in votes.items() if count > len(readings) / 2), UNKNOWN))
        return Reading(tuple(labels)) if set(labels) != {UNKNOWN} else Reading(skip="most readers give no one label")

    def _read(self, statement: Statement) -> Reading:
        vocabulary, words = self.vocabulary, self._listed(statement)
        unmarked: dict[int, set[Mark]] = defaultdict(set)  # by finding: what its columns hold
        for column, cell in statement.marks:
            mark, senses = self._marks[column, cell], vocabulary.senses(column)
            labels = {sense.label for sense in senses if sense.kind == "label"}
            if mark is None and (labels or not self.task.findings):
                why = (
                    f"has {quoted(cell)} in the column {column!r}. Use 1, 0, or -1 for uncertain; or map it to "
                    "present, absent or uncertain under `labels:` in site.yaml."
                )
                return Reading(cause="malformed row", flaw=why)
            if mark == "skip" or (mark == "uncertain" and not self.task.findings):
                return Reading(skip=MAPPED_TO_SKIP if mark == "skip" else _UNCERTAIN)
            if mark == "present":
                words.append(column)
            elif mark:
                for label in labels & vocabulary.absence.keys():
                    if cell or column in self._filled or label in self._stated:
                        unmarked[label].add(mark)
        if not words and not self.task.findings:
            if not vocabulary.knows(NO_FINDING):
                left = self._left_by_denials(statement)
                return Reading(skip=_NONE_MARKED) if left is None else Reading((left,))
            words = [NO_FINDING]
        if unknown := [word for word in dict.fromkeys(words) if Sense("unknown") in vocabulary.senses(word)]:
            return self._unknown(unknown)
        senses = [sense for word in words for sense in vocabulary.senses(word) if sense.kind != "skip"]
        if not senses and not unmarked and words:
            return Reading(skip=MAPPED_TO_SKIP)
        if Sense("none") in senses and any(sense.is_disease for sense in senses):
            return self._clash(words)
        return self._labels(senses, self._absent(statement, senses, unmarked), words)

    def _left_by_denials(self, statement: Statement) -> int | None:
        """A 0 under a class says `non-` that class. Beside a column for the healthy, it may be any other disease."""
        task, denials = self.task, ("absent", "blank") if self.has_ticks_only else ("absent",)
        allowed = []
        for column, cell in statement.marks:
            for label in {sense.label for sense in self.vocabulary.senses(column)} - {UNKNOWN}:
                if task.healthy is not None and task.members[label, task.healthy]:
                    return None
                if self._marks[column, cell] in denials and (cell or column in self._filled):
                    allowed.append(~task.members[label])
        # A task has no label for some sets of classes, and then one denial is all that can be used.
        choices = [np.logical_and.reduce(allowed), *allowed] if allowed and len(task.topics) == 1 else []
        labels = map(task.label_allowing, choices if choices and choices[0].any() else ())
        return next((label for label in labels if label is not None), None)

    def _absent(self, statement: Statement, senses: list[Sense], unmarked: dict[int, set[Mark]]) -> set[int]:
        """The findings that are absent, unless a word names them."""
        says_none = Sense("none") in senses
        if statement.marks:
            # Among ticks a blank means no, unless the row has none although there is a column for "no finding".
            is_ticked = self.has_ticks_only and (bool(senses) or not self._has_none_column)
            denials = {"absent", "blank"} if says_none or is_ticked else {"absent"}
            absent = {label for label, marks in unmarked.items() if marks <= denials}
        elif Sense("doubt") in senses:
            absent = set()
        else:
            absent = self._in_lists if says_none else self._always_listed if statement.is_list else self._stated
        return absent - {sense.label for sense in senses}

    def _labels(self, senses: list[Sense], absent: set[int], words: list[str]) -> Reading:
        task, absence = self.task, self.vocabulary.absence
        named = {sense.label for sense in senses if sense.kind == "label"}
        for label in list(named):
            included = map(task.find_label, task.includes.get(task.labels[label], ()))
            named -= {each for each in included if each not in (None, label) and each not in absence}
        by_topic = defaultdict(list)
        for label in named | {absence[label] for label in absent}:
            by_topic[task.label_topic[label]].append(label)
        for label in self.left_out:
            by_topic.pop(task.label_topic[label], None)
        agreed = [agree(task, by_topic[topic]) for topic in range(len(task.topics))]
        labels = tuple(label for label in agreed if label is not None)
        if len(labels) < len(agreed):
            return self._clash(words)
        return Reading(labels) if set(labels) != {UNKNOWN} else Reading(skip=NOTHING_KNOWN)

    def _clash(self, words: list[str]) -> Reading:
        names = " and ".join(word for word in dict.fromkeys(words) if self.vocabulary.senses(word) != [Sense("skip")])
        flaw = f"has findings that exclude each other ({names}). Correct one, or map one to skip in site.yaml."
        return Reading(cause="findings that exclude each other", flaw=flaw)

    def _unknown(self, words: list[str]) -> Reading:
        if words == [""]:
            return Reading(cause="empty label", flaw="has an empty label. Fill it in, or remove the row.")
        flaw = f"has the unknown label {quoted(words[0])}. {self.advice}"
        return Reading(cause=UNKNOWN_LABEL, flaw=flaw, unknown_words=tuple(words))
