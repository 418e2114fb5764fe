"""Cells as words: their spellings, lists of them, marks for one finding, and free text."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from cxrfed.common.task.task import squash

Mark = Literal["present", "absent", "uncertain", "blank", "skip"]
# What a column for one finding may hold. -1 is CheXpert's mark for an uncertain finding.
MARKS: dict[str, Mark] = {
    **dict.fromkeys(("1", "yes", "y", "true", "x", "positive", "pos", "present"), "present"),
    **dict.fromkeys(("0", "no", "n", "false", "negative", "neg", "absent"), "absent"),
    **dict.fromkeys(("-1", "?", "uncertain", "unknown"), "uncertain"),
    **dict.fromkeys(("", "na", "n/a", "nan", "null"), "blank"),
}
# As Python, JSON, PostgreSQL and R write a list.
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|c?\((\s*['\"].*)\)", re.DOTALL)
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]{}()][^,\[\]{}]*)""")
# Words by which a sentence denies or doubts what it names: English, then German, French, Spanish and Italian.
_QUALIFIER = re.compile(
    r"no|not|non|nor|without|negative|absen(t|ce)|free|clear(ed)?|resol(ved|ution)|unlikely|excluded?|ruled?|r/o"
    r"|possibl[ey]|probabl[ey]|suspected|suspicious|cannot|may|history|versus|vs|or|\?"
    r"|kein\w*|ohne|nicht|ausschluss|verdacht|pas|sans|aucune?|sin|senza|nessun\w?"
)
_WORDS_OF_A_SENTENCE, _WORDS_OF_ANY_TEXT = 3, 7


class Statement(NamedTuple):
    """What one reader, result or folder says of a film."""

    cells: tuple[str, ...] = ()  # each holds a word, or a list of words
    marks: tuple[tuple[str, str], ...] = ()  # a finding's column, and its cell
    is_list: bool = True  # whether it could name several findings, which a folder cannot


@lru_cache(maxsize=4096)
def word_key(word: str) -> str:
    """`squash`, and 1.0 as 1: programs write a column with blanks in it either way."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", squash(word).replace("\u2212", "-"))


def word_filter(pattern: str) -> Callable[[str], bool]:
    """Whether a word fits the pattern, in which `*` stands for any text."""
    parts = (re.escape(word_key(part.strip("_- "))) for part in pattern.split("*"))
    expression = re.compile(".*".join(parts) if "*" in pattern else re.escape(word_key(pattern)), re.DOTALL)
    return lambda word: expression.fullmatch(word_key(word)) is not None


def listed_words(cell: str, separator: str) -> list[str]:
    """A cell without any gives one empty word."""
    items = (
        ["".join(item) for item in _ITEM.findall(found[found.lastindex or 0])]
        if (found := _LIST.fullmatch(cell))
        else [cell]
    )
    words = [word.strip(" \t\r\n'\"") for item in items for word in item.split(separator)]
    return [word for word in words if word] or [""]


def _tokens(text: str) -> list[str]:
    return re.findall(r"r/o|\?|\w[\w-]*", re.sub(r"\bnon-", "non ", text.casefold()))


def is_free_text(text: str, pattern: str) -> bool:
    """Whether what a pattern's `*` stands for could turn the meaning round, as in "No evidence of ..."."""
    spelt = set(_tokens(pattern))
    rest = [token for token in _tokens(text) if token not in spelt]
    has_full_stop = re.search(r"\w[.!](\s|$)", text) is not None
    most = _WORDS_OF_A_SENTENCE if has_full_stop else _WORDS_OF_ANY_TEXT
    return len(rest) >= most or any(map(_QUALIFIER.fullmatch, rest))


def quoted(word: str) -> str:
    return repr(word if len(word) <= 60 else f"{word[:57]}...")
