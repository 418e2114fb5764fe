"""What each of a site's words for labels and splits means under a task."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.labels.words import MARKS, Mark, listed_words, word_filter, word_key
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task, packaged_tasks
from cxrfed.common.task.task import UNKNOWN, Task, squash

DRAW = "draw"
NO_FINDING = "none"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LONGEST_NAME = 100
_HEDGED = re.compile(r"(?:\?|uncertain |possible |suspected )(.+)|(.+)\?", re.IGNORECASE)
# CheXpert marks these beside "No Finding", since they are no disease.
_BESIDE_NO_FINDING = "support devices"


class LabelsDoNotFit(InputError):
    """A site has words that are no labels of the task. The lines quote its cells, so they must not leave it."""


class Sense(NamedTuple):
    """`none`: no finding at all. `other`: a finding that the task does not ask about. `doubt`: perhaps this label."""

    kind: Literal["label", "none", "other", "doubt", "skip", "unknown"]
    label: int = UNKNOWN
    is_disease: bool = False


def _says_no_finding(word: str) -> bool:
    return word_key(word) == NO_FINDING or default_task().find_label(word) == default_task().healthy


class Vocabulary:
    def __init__(self, site_file: SiteFile, task: Task) -> None:
        self.site_file, self.task = site_file, task
        # Each finding's label, with that of its absence.
        self.absence = {task.labels.index(name): task.labels.index(f"no {name}") for name in task.findings}
        self._mapped = {word_key(word): meaning for word, meaning in site_file.labels.items()}
        if "blank" in self._mapped:
            self._mapped.setdefault("", self._mapped["blank"])
        self._patterns = {word: word_filter(word) for word in site_file.labels if "*" in word}
        self._splits = _SPLITS | {word_key(word): split for word, split in site_file.splits.items()}
        self._senses: dict[str, list[Sense]] = {}

    def _usual(self, word: str) -> Sense | None:
        """What a word means without site.yaml."""
        if (label := self.task.find_label(word)) is not None:
            return Sense("label", label, label in self.absence and squash(word) != squash(_BESIDE_NO_FINDING))
        if not self.absence:
            return None
        if _says_no_finding(word):
            return Sense("none")
        if word_key(word) == "other":
            return Sense("other", is_disease=True)
        if MARKS.get(word_key(word)) == "uncertain":
            return Sense("doubt")
        if (hedged := _HEDGED.fullmatch(word)) and (sense := self._unhedged(hedged[1] or hedged[2])):
            return sense
        return self._of_another_task(word)

    def _unhedged(self, word: str) -> Sense | None:
        sense = None if _HEDGED.fullmatch(word) else self._usual(word)
        return sense and (Sense("other") if sense.kind == "other" else Sense("doubt", sense.label))

    def _of_another_task(self, word: str) -> Sense | None:
        for other in packaged_tasks().values():
            if (label := other.find_label(word)) is None:
                continue
            name = other.labels[label]
            if self.task.find_label(name) is not None:
                return self._usual(name)
            if label not in other.named or label == other.healthy:
                return Sense("skip")
            included = (self.task.find_label(each) for each in other.includes.get(name, ()))
            if (doubted := next((each for each in included if each is not None), None)) is not None:
                return Sense("doubt", doubted, is_disease=True)
            return Sense("other", is_disease=name != _BESIDE_NO_FINDING)
        return None

    def knows(self, word: str) -> bool:
        """Whether the word is a label, or is mapped by name."""
        return word_key(word) in self._mapped or self._usual(word) is not None

    def pattern_for(self, word: str) -> str | None:
        """The first pattern that fits, unless the word has a mapping of its own or a usual meaning."""
        if not word or self.knows(word):
            return None
        return next((pattern for pattern, fits in self._patterns.items() if fits(word)), None)

    def mapping(self, word: str) -> str | None:
        """What site.yaml makes of the word."""
        pattern = self.pattern_for(word)
        return self.site_file.labels[pattern] if pattern else self._mapped.get(word_key(word))

    def senses(self, word: str) -> list[Sense]:
        if word not in self._senses:
            meaning = self.mapping(word)
            self._senses[word] = [
                Sense("skip") if meaning and squash(each) == "skip" else self._usual(each) or Sense("unknown")
                for each in (listed_words(meaning, "|") if meaning else [word])
            ]
        return self._senses[word]

    def words(self, cell: str) -> list[str]:
        return [cell] if self.knows(cell) else listed_words(cell, self.site_file.separator)

    def mark(self, column: str, cell: str) -> Mark | None:
        """What a cell in a finding's column says. None if that is unknown."""
        usual = MARKS.get(word_key(cell))
        meaning = self._mapped.get("" if usual == "blank" else word_key(cell))
        if meaning is None:
            return usual
        if word_key(meaning) in MARKS:
            return MARKS[word_key(meaning)]
        if usual in ("present", "absent"):
            return usual
        # As in `-1: a|no b`, which counts an uncertain a as present and an uncertain b as absent.
        named, own = self.senses(cell), {sense.label for sense in self.senses(column)} - {UNKNOWN}
        if any(sense.label in own for sense in named):
            return "present"
        if any(sense.label == self.absence.get(label) for sense in named for label in own):
            return "absent"
        return "skip" if named == [Sense("skip")] else usual

    def names_finding(self, word: str) -> bool:
        """Whether the word is one of the task's findings, by name."""
        return self.knows(word) and any(
            each.kind == "label" and each.label in self.absence for each in self.senses(word)
        )

    def heads_column(self, word: str) -> bool:
        """Whether a column of this name is one for a class or finding, of this task or of a packaged one."""
        tasks = (self.task, *packaged_tasks().values())
        return len(word) <= _LONGEST_NAME and (
            self.names_finding(word) or any(task.find_label(word) in task.named for task in tasks)
        )

    def skips(self, word: str) -> bool:
        return squash(self._mapped.get(word_key(word), "")) == "skip"

    def split(self, word: str) -> str | None:
        return self._splits.get(word) or self._splits.get(word_key(word))

    def folder_meaning(self, folders: Sequence[str]) -> tuple[str, str]:
        """The words for label and split in `CLASS/...`, `SPLIT/CLASS/...` or `CLASS/.../SPLIT/...`."""
        split = next((folder for folder in folders if self.split(folder)), "")
        rest = folders[1:] if split and folders[0] == split else folders
        if not rest:
            return "", split
        # COVID-Xray-5k's name for its negatives.
        if squash(rest[0]) == "non" and not self.knows(rest[0]):
            return "non-covid", split
        return rest[0], split
