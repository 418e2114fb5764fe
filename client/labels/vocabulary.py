"""A site's words for labels and splits."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cxrfed.client.config.site_file import SiteFile
from cxrfed.common.labels import COVID, find_label, label_members, label_names, squash

SKIP = "skip"
DRAW = "draw"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@lru_cache(maxsize=4096)
def word_key(word: str) -> str:
    """`squash`, and 1.0 as 1: programs write a column with blanks in it either way."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", squash(word))


def word_filter(pattern: str) -> Callable[[str], bool]:
    """Whether a word fits the pattern, in which `*` stands for any text."""
    parts = (re.escape(word_key(part.strip("_- "))) for part in pattern.split("*"))
    expression = re.compile(".*".join(parts) if "*" in pattern else re.escape(word_key(pattern)), re.DOTALL)
    return lambda word: expression.fullmatch(word_key(word)) is not None


@dataclass(frozen=True, slots=True)
class Reading:
    """What a row's findings come to: a label, a reason to skip the film, or a flaw."""

    label: int | None = None
    skip: str = ""
    cause: str = ""
    flaw: str = ""


class Vocabulary:
    def __init__(self, site_file: SiteFile, classes: tuple[str, ...]) -> None:
        self.classes = classes
        self._separator = site_file.separator
        self._labels = {word_key(word): label for word, label in site_file.labels.items()}
        self._patterns = [(word_filter(word), label) for word, label in site_file.labels.items() if "*" in word]
        self._splits = _SPLITS | {word_key(word): split for word, split in site_file.splits.items()}
        self._members = label_members(classes)
        self._readings: dict[tuple[str, ...], Reading] = {}

    def _meaning(self, word: str, *, by_pattern: bool = True) -> str | None:
        """The word's own mapping, else a usual spelling, else the first pattern that fits."""
        if word_key(word) in self._labels:
            return self._labels[word_key(word)]
        if find_label(word, self.classes) is not None:
            return word
        return next((label for fits, label in self._patterns if by_pattern and word and fits(word)), None)

    def knows(self, word: str) -> bool:
        """Whether the word is a label, or is mapped by name."""
        return self._meaning(word, by_pattern=False) is not None

    def skips(self, word: str) -> bool:
        return squash(self._labels.get(word_key(word), "")) == SKIP

    def split(self, word: str) -> str | None:
        return self._splits.get(word) or self._splits.get(word_key(word))

    def read(self, cells: tuple[str, ...]) -> Reading:
        """Each cell holds one finding or a list of them."""
        if cells not in self._readings:
            self._readings[cells] = self._read([word for cell in cells for word in self._words(cell)])
        return self._readings[cells]

    def _words(self, cell: str) -> list[str]:
        if self.knows(cell):
            return [cell]
        # Programs write a list as ['a', 'b'].
        words = [word.strip(" []'\"") for word in cell.split(self._separator)] if self._separator in cell else [cell]
        return [word for word in words if word] or [""]

    def _read(self, words: list[str]) -> Reading:
        labels = set()
        for word in words:
            meaning = self._meaning(word)
            if squash(meaning or "") == SKIP:
                continue
            if meaning is None and not word:
                return Reading(cause="empty label", flaw="has an empty label. Fill it in, or remove the row.")
            label = find_label(meaning or word, self.classes)
            if label is None:
                return Reading(cause="unknown label", flaw=self._unknown(word, meaning))
            labels.add(label)
        if not labels:
            return Reading(skip="label mapped to skip")
        covid = find_label(COVID, self.classes)
        # In one film's list, pneumonia beside COVID-19 is the same disease.
        if covid in labels and len(self.classes) > 2:
            labels -= {find_label("pneumonia", self.classes)}
        label = self.agree(labels)
        if label is None:
            names = " and ".join(label_names(self.classes)[label] for label in sorted(labels))
            flaw = f"has findings that exclude each other ({names}). Correct one, or map one to skip in site.yaml."
            return Reading(cause="findings that exclude each other", flaw=flaw)
        return Reading(label)

    def agree(self, labels: Iterable[int]) -> int | None:
        """The label that says what all of these say together, if there is one."""
        allowed = self._members[list(labels)].all(axis=0)
        return next((int(label) for label in np.flatnonzero((self._members == allowed).all(axis=1))), None)

    def _unknown(self, word: str, meaning: str | None) -> str:
        known = ", ".join(self.classes)
        if meaning:
            return f"has the label {word!r}, which site.yaml maps to the unknown label {meaning!r}. Use one of {known}."
        return f"has the unknown label {word!r}. Use one of {known}, or map it under `labels:` in site.yaml." + (
            "" if word.isascii() else " If its letters look wrong, set `encoding:` there."
        )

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
