"""A report's versions: the preliminary reading, the report itself, and its addenda."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from cxrfed.client.labels.report_evidence import describes_chest
from cxrfed.client.labels.report_sentences import HEADING, sentences

PRELIMINARY, ORDINARY, FINAL, ADDENDUM = range(4)

_READING = r"(?:report|read(?:ing)?|interpretation|result|version)"
_HEADS = r"(?= ?[:(\[-]|[^\w\n]*$| (?:by|on|at|dated|\d)[^\n]{0,60}(?::|$)|(?-i:(?<=[A-Z]{4}) [A-Z][a-z]))"
_VERSION = re.compile(
    r"(?:^|(?<=[.!:] )|\b(?=(?:addendum|final report) ?:))[^\w\n]{0,20}(?:"
    r"(?P<ordinary>end(?: of)? addendum|addendum ends?)\b"
    r"|(?P<addendum>(?:(?!see|no)\w+ )?(?:addend(?:um|a|ed)|amend(?:ment|ed)|erratum)(?: report)?\b"
    r"|th(?:e|is) (?:\w+ )?report (?:has been|is|was) (?:amended|corrected|revised|addended)"
    r"|(?=(?:up)?on (?:(?:second|further|attending|consultant) )?(?:re-?)?review\b(?! of))"
    rf"|(?:(?:correction|revision|update|discrepancy)(?: to(?: \w+){{1,3}})?|over-?read|second (?:opinion|{_READING})"
    rf"|(?:attending|consultant|staff|peer) (?:review|note|over-?read)|(?:supplement\w+|additional) report"
    rf"|(?:corrected|revised|updated)(?: {_READING}| impression| findings)?)(?:{_HEADS}|(?=\. )))"
    rf"|(?P<final>(?:final(?:i[sz]ed)?|attending|consultant|verified|formal|official)(?: \w+)??(?: {_READING})|final)"
    rf"{_HEADS}"
    rf"|(?P<preliminary>wet ?{_READING}|(?:prelim(?:inary)?|draft)(?: \w+)??(?: {_READING}| impression| findings)?"
    r"|(?:provisional|initial|interim|original|previous|resident|registrar|trainee|overnight|on-call|ed)(?:'s)?"
    rf" (?:{_READING}|impression)){_HEADS}"
    r") ?[:-]?",
    re.IGNORECASE | re.MULTILINE,
)
_RANKS = {"preliminary": PRELIMINARY, "ordinary": ORDINARY, "final": FINAL, "addendum": ADDENDUM}
# The wrong words and the right ones become two sentences.
_SHOULD_READ = re.compile(
    r"\b(should (?:have )?(?:read|sa(?:y|id)|stated?)|(?:corrected|changed|amended) to(?: read)?)\b:?", re.IGNORECASE
)


@dataclass
class Version:
    rank: int
    text: str
    sentences: list[str]


def names_version(name: str) -> bool:
    """Whether a column's name, or a row's status, says which version its text is."""
    return _VERSION.fullmatch(f"{name}:") is not None


def _original_at(text: str) -> int:
    """Where the report itself starts, in a text that opens with a preliminary reading or an addendum."""
    headings = list(HEADING.finditer(text))
    at = max((index for index, each in enumerate(headings) if each["findings"]), default=0)
    while at and (headings[at - 1]["request"] or headings[at - 1]["aside"]):
        at -= 1
    return headings[at].start() if headings and text[: headings[at].start()].strip() else len(text)


def _parts(text: str) -> Iterator[tuple[int, str]]:
    starts = list(_VERSION.finditer(text))
    is_on_top = True  # no description of the film has come yet
    for start, following in zip([None, *starts], [*starts, None]):
        part = text[start.end() if start else 0 : following.start() if following else None]
        rank = _RANKS[str(start.lastgroup)] if start else ORDINARY
        cut = _original_at(part) if is_on_top and rank in (PRELIMINARY, ADDENDUM) else len(part)
        yield from (each for each in ((rank, part[:cut]), (ORDINARY, part[cut:])) if each[1].strip())
        if following and rank in (ORDINARY, FINAL):
            is_on_top &= not describes_chest([each.lower() for each in sentences(part)])


def versions(texts: Sequence[str]) -> list[Version]:
    """Of unwrapped texts, the one that counts least first."""
    found: dict[int, Version] = {}
    for rank, text in chain.from_iterable(map(_parts, texts)):
        if rank == ADDENDUM:
            text = _SHOULD_READ.sub("\\1\n", text)
            # Below the report, the last addendum is the newest. Above it, their order is unknown.
            rank += len(found) if found.keys() & {ORDINARY, FINAL} else 0
        version = found.setdefault(rank, Version(rank, "", []))
        version.text += f"{text}\n"
        version.sentences += sentences(text)
    return [found[rank] for rank in sorted(found)]
