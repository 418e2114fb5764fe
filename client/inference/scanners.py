"""One name for each scanner, however its software spells its maker, model and serial number."""

import re
import unicodedata
from collections.abc import Iterable

from scipy.cluster.hierarchy import DisjointSet

UNNAMED = "unnamed scanner"
# What comes and goes around a maker's name or a serial number.
_FILLER = re.compile(
    r"\b(inc|co|corp|corporation|ltd|limited|llc|gmbh|ag|medical|systems?|health|healthcare|healthineers)\b"
    r"|\b(s/n|sn|serial( no| number)?)(?![^\W\d])"
)


def _keys(spelling: str) -> list[str]:
    """Without punctuation: as it is, and without the zeros that pad a word or a number."""
    text = _FILLER.sub(" ", unicodedata.normalize("NFKC", spelling).casefold())
    return [re.sub(r"[\W_]", "", each) for each in (text, re.sub(r"\b0+(?=[^\W0])|(?<!\d)0+(?=[1-9])", "", text))]


def scanner_names(spellings: Iterable[str]) -> dict[str, str]:
    """For each spelling, the first of the same scanner."""
    distinct = list(dict.fromkeys(spellings))
    same, first = DisjointSet(distinct), dict[str, str]()
    for spelling in distinct:
        for key in filter(None, _keys(spelling)):
            same.merge(spelling, first.setdefault(key, spelling))
    names: dict[str, str] = {}
    return {spelling: names.setdefault(same[spelling], spelling) for spelling in distinct}
