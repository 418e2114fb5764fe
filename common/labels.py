"""Classes, and labels that stand for several of them.

A label is a class (`pneumonia`) or a denied class (`non-covid-19`), which stands for all the others.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

COVID = "covid-19"
DEFAULT_CLASSES = ("normal", "pneumonia", COVID)
SPLITS = ("train", "val", "test")

_SPELLINGS = {
    "normal": ("normal", "no finding", "no findings", "healthy"),
    "pneumonia": ("pneumonia", "viral pneumonia", "bacterial pneumonia", "non-covid pneumonia"),
    COVID: ("covid-19", "covid", "sars-cov-2", "covid-19 pneumonia", "covid pneumonia", "covid-19 positive"),
    "non-covid": ("non-covid", "non-covid-19", "not covid", "not covid-19", "no covid", "covid-19 negative"),
}


def squash(text: str) -> str:
    """Drop what varies between typists: case, spacing and joining marks."""
    return re.sub(r"(?<=\w)[\s_\-\u2010-\u2015]+(?=\w)", "", unicodedata.normalize("NFKC", text).casefold().strip())


@cache
def label_names(classes: tuple[str, ...]) -> tuple[str, ...]:
    """The classes, then their denials. With two classes a denial is just the other class."""
    denials = ("non-covid" if name == COVID else f"non-{name}" for name in classes)
    return (*classes, *denials) if len(classes) > 2 else classes


def label_members(classes: Sequence[str]) -> np.ndarray:
    """[label, class]: whether a film with that label may be of that class."""
    exact = np.eye(len(classes), dtype=bool)
    return np.vstack([exact, ~exact]) if len(classes) > 2 else exact


@cache
def _spellings(classes: tuple[str, ...]) -> dict[str, int]:
    known = {squash(name): index for index, name in enumerate(label_names(classes))}
    for spellings in _SPELLINGS.values():
        matches = {known[key] for key in map(squash, spellings) if key in known}
        if len(matches) == 1:
            known |= dict.fromkeys(map(squash, spellings), matches.pop())
    if len(classes) == 2 and "covid" in known:
        known = dict.fromkeys(map(squash, _SPELLINGS["non-covid"]), 1 - known["covid"]) | known
    if len(classes) == 2 and {"covid", "noncovid"} <= {squash(name).removesuffix("19") for name in classes}:
        known |= dict.fromkeys(map(squash, _SPELLINGS["normal"] + _SPELLINGS["pneumonia"]), known["noncovid"])
    return known


def find_label(text: str, classes: tuple[str, ...]) -> int | None:
    """The index in `label_names` that a usual spelling means."""
    return _spellings(classes).get(squash(text))


def focus_index(classes: tuple[str, ...]) -> int:
    """The class that thresholds and short tables single out: COVID-19, or else the last."""
    index = find_label(COVID, classes)
    return len(classes) - 1 if index is None else index


def focus_class(classes: tuple[str, ...]) -> str:
    return classes[focus_index(classes)]
