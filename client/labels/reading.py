"""From what a site says of a film to its label on each topic.

What silence means depends on the whole site: a finding that it never names is one that it does not record.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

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


class LabelReader:
    def __init__(self, vocabulary: Vocabulary, rows: Iterable[Said], *, lists_all: bool = False) -> None:
        """`rows`: all that the site says. With `lists_all`, a list is taken to name any finding that its film has."""
        self.vocabulary, self.task = vocabulary, vocabulary.task
        self._readings: dict[Said, Reading] = {}
        self.words: Counter[str] = Counter()  # in how many statements each is listed, or has its column marked
        cells: set[tuple[str, str]] = set()
        for statement, count in Counter(statement for said in rows for statement in said).items():
            cells.update(statement.marks)
            self.words.update(dict.fromkeys(self._listed(statement), count))
        listed = {sense.label for word in self.words for sense in vocabulary.senses(word) if sense.kind == "label"}
        self._marks = {(column, cell): vocabulary.mark(column, cell) for column, cell in cells}
        self.words.update({column for (column, _), mark in self._marks.items() if mark == "present"})
        self._filled = {column for column, cell in cells if cell}
        self._has_none_column = any(Sense("none") in vocabulary.senses(column) for column, _ in cells)
        self.has_ticks_only = bool(self._filled) and all(
            mark == "present" for (_, cell), mark in self._marks.items() if cell
        )
        self.has_blanks = "blank" in self._marks.values()

        absence, stated = vocabulary.absence, vocabulary.site_file.findings
        self._stated = {sense.label for word in stated for sense in vocabulary.senses(word)} & absence.keys()
        self.left_out = absence.keys() - self._stated if stated else set()  # by site.yaml
        self._in_lists = self._stated | {label for label in absence if lists_all or {label, absence[label]} & listed}
        # Where a site writes "no effusion", it has not said so by leaving the word out.
        self._always_listed = self._stated | {label for label in self._in_lists if absence[label] not in listed}
        self.fitting_tasks = self._fitting_tasks()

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
        """What in site.yaml would label films wrongly."""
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
                    if column in self._filled or label in self._stated:
                        unmarked[label].add(mark)
        if not words and not self.task.findings:
            if not vocabulary.knows(NO_FINDING):
                return Reading(skip=_NONE_MARKED)
            words = [NO_FINDING]
        if unknown := [word for word in dict.fromkeys(words) if Sense("unknown") in vocabulary.senses(word)]:
            return self._unknown(unknown)
        senses = [sense for word in words for sense in vocabulary.senses(word) if sense.kind != "skip"]
        if not senses and not unmarked and words:
            return Reading(skip=MAPPED_TO_SKIP)
        if Sense("none") in senses and any(sense.is_disease for sense in senses):
            return self._clash(words)
        return self._labels(senses, self._absent(statement, senses, unmarked), words)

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
