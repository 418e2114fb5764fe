"""Where a report's lines really end.

Some systems break lines within a sentence, some drop the breaks, and some writers end a sentence with a line alone.
"""

import re
from itertools import chain

from cxrfed.client.labels.report_forms import SIZE, cells, fields, is_answer_below, is_field, without_prompts
from cxrfed.client.labels.report_sentences import HEADING

_FULL_LINE = 50
_OPEN_END = re.compile(
    r"(?:[,/]|\b(?:no|not|n?or|and|of|is|are|the|without|with|for|to|be|has|have|pleural|any|may|cannot))$", re.I
)
_ADJECTIVE_END = re.compile(
    rf"\b(?:{SIZE}|focal|definite|significant|appreciable|visible|acute|new|pulmonary|possible|probable|evidence)$",
    re.I,
)
_CLOSING = (
    r"pneumothora\w+|effusions?|o?edema|consolidation|atelectasis|cardiomegaly|pneumonia|fractures?|nodules?|mass"
    r"|disease|abnormality|seen|identified|clear|normal|intact|enlarged|side"
)
_CLOSED_END = re.compile(rf"\b(?:{_CLOSING})$", re.IGNORECASE)
_OPENING = rf"the|there|no|heart|lungs|{SIZE}"
_CONTINUES = re.compile(
    r"(?:n?or|and|of|is|are|was|were|has|have|cannot|may|to|in|on|at|which|that|seen|noted|identified|described"
    r"|no longer|versus|vs)\b(?! there)",
    re.IGNORECASE,
)
_NEW_ITEM = re.compile(rf"[-*]|\d+[.)] |[A-Z][a-z]|\d[\d.]* ?[cm]m|[\w /]{{1,30}}:|(?i:{_OPENING})\b")
# "Pleura: no" is not yet an answer.
_PART_DENIES = re.compile(r"\b(?:lungs?|pleura|spaces?|heart|bones?|chest|findings?|impression|other) ?: ?no$", re.I)
# A capital where a line end has become a space, or nothing.
_LOST_BREAK = re.compile(r"\b([a-z]+)( {0,2})(?=([A-Z][a-z]+))|(?<=\w)( ?)(?=[A-Z]{5,}:)(?<=[a-z ])(?<![A-Z] )")


def _restored(found: re.Match[str]) -> str:
    if found[1] is None:
        return "\n"
    word, gap, following = found.group(1, 2, 3)
    is_break = gap != " " or _CLOSED_END.match(word) or re.fullmatch(_OPENING, following.lower())
    return f"{word}\n" if is_break and not _ADJECTIVE_END.match(word) and not _OPEN_END.match(word) else f"{word} "


def _is_wrapped(before: str, line: str, has_stops: bool) -> bool:
    end = before[-20:]
    if _PART_DENIES.search(end):
        return not _NEW_ITEM.match(line) and not is_field(line)
    if before.endswith(".") or is_field(before):
        return False
    if _OPEN_END.search(end):
        return True
    if is_field(line):
        return False
    if _CONTINUES.match(line) and not line[:2].istitle():
        return True
    if _ADJECTIVE_END.search(end) and re.match(rf"[a-z]|(?i:{SIZE})\b|(?!NO\b|THE)[A-Z]{{2}}", line):
        return True
    runs_on = len(before) >= _FULL_LINE or (line[0].islower() and has_stops)
    return runs_on and not _NEW_ITEM.match(line) and not _CLOSED_END.search(end)


def unwrapped(text: str) -> str:
    """Plain text in which no sentence goes over a line end, and each field of a template has its own line."""
    if not re.search(r"\n(?<=.\n).", text):  # double spacing, in which an empty line means nothing
        text = text.replace("\n\n", "\n")
    text = re.sub(r"-(?<=[a-z]{2}-)\n(?=[a-z])", "", text)
    text = _LOST_BREAK.sub(_restored, without_prompts(text))
    joined: list[str] = []
    before = ""
    for line in chain.from_iterable(map(cells, text.split("\n"))):
        is_heading = before and (HEADING.match(line) or HEADING.fullmatch(before))
        if not is_heading and is_answer_below(before, line) and not _OPEN_END.search(before[-20:]):
            line = joined[-1] = f"{joined[-1].rstrip(':? ')}: {line.removeprefix('- ')}"
        elif before and line and not is_heading and _is_wrapped(before, line, "." in text):
            joined[-1] += f" {line}"
        else:
            joined.append(line)
        before = line
    return "\n".join(fields(joined))
