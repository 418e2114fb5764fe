"""Templates: a label and its answer, however they are written, as `label: answer`."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Literal

Answer = Literal["yes", "no", "doubt", "blank"]

SIZE = r"small|tiny|trace|minimal|mild|moderate|severe|marked|extensive|slight|large|massive"
VERB = r"\b(?:is|are|was|were|has|have|appears?|remains?|persists?|seen|noted|present|unchanged|stable)\b"
_SIDE = r"right|left|rt|lt|bilateral(?:ly)?"
_EXTENT = rf"(?:{SIZE})(?:ly)?|{_SIDE}|\w*basal|\w*basilar|apical|upper|lower|multiple|diffuse|\d[\d.]* ?[cm]m"
# In the order in which they are tried.
_ANSWERS: dict[Answer, str] = {
    "blank": (
        r"n/?a|null|nan|unknown|pending|x|[2-9]|y(?:es)? ?/ ?no?|no new|(?:not|un) ?(?:applicable|assess|evalua"
        r"|record|answer|state|specifi|mention|report|know|comment|determin)\w*"
    ),
    "doubt": (
        r"\?+|-1|\+ ?/ ?-|±|maybe|perhaps|(?:possib|probab|suspec|suspic|question|doubt)\w+|(?:un)?likely|equivocal"
        r"|borderline|indeterminate|inconclusive|un(?:certain|clear|sure)|not (?:sure|certain|excluded|ruled out)"
        r"|(?:cannot|can not|can't|unable to|difficult to)(?: be)? (?:rul\w+ out|\w+)"
    ),
    "yes": (
        rf"y(?:es)?|t(?:rue)?|pos(?:itive)?|\+ve|\++|1(?:\.0)?|[1-4]\+|present|seen|detected|{_EXTENT}|new|unchanged"
        r"|stable|persist\w+|(?:in|de)creas\w+|improv\w+|wors\w+|resolving|smaller|larger"
        r"|not? (?:\w+ ){0,2}(?:changed?|increased?|improve\w+|larger|worse)|not resolved"
    ),
    "no": (
        r"no?|not|none|nil|neg(?:ative)?|-ve|-+|absent|f(?:alse)?|0(?:\.0|/\d)?|[✗✘❌Øø∅]|zero|no longer|resolved"
        r"|denied|ruled out|excluded|normal|clear|unremarkable|wnl|nad"
    ),
}
_FILLER = (
    rf"{_EXTENT}|on|in|at|the|of|to|is|either|both|sides?|sided|evidence|signs?|definite\w*|significant|appreciable"
    r"|obvious|convincing|radiographic\w*|seen|identified|present|absent|vis[iu]\w+|evident|apparent|detected|noted"
    r"|demonstrated|appreciated|found|observed|today|none|[01]"
)
_ANSWER = "|".join(f"(?P<{kind}>{words})" for kind, words in _ANSWERS.items())
_WHOLE_ANSWER = re.compile(
    rf"(?:(?:{_SIDE})[ :-]+|\d ?[-=] ?|there is |now )?(?:{_ANSWER})(?:[ -]+(?:{_FILLER})){{0,8}}"
)
_FIRST_WORDS = re.compile(rf"(?:there (?:is|are) )?(?=[a-z]{{2}})(?:{_ANSWER})\b")
_HAS_EXTENT = re.compile(rf"\b(?:{_EXTENT})\b")
# A statement, as against the mere name of a finding.
_STATEMENT = re.compile(
    rf"\b(?:{SIZE}|is|are|was|were|has|have|shows?|demonstrates?|reveals?|with|without|but|and|again|still|\w+(?<!ga)ly"
    r"|otherwise|however|no|stable|unchanged|persistent|clear|normal)\b",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(
    r"(?P<sign> ?(?:=>?|-+>|→|\?|\.{2,}|(?:\. ){2,}) ?)| ?-+ ?(?!ve$|1$|$)| ?(?=[(\[+])"
    # Prose has spaces too, so after one only the plainest answers count.
    r"| (?=(?:yes|no|[yn01]|n/a|none|nil|neg|negative|pos|positive|true|false|absent|present|-|-1|-ve|[✗✘❌])\.?$)",
    re.IGNORECASE,
)
_TICKED = r"[\[(] ?[xX✓✔√*•] ?[\])]|[☒☑✓✔✅■●◉]"
_BOX = re.compile(rf"({_TICKED}|^\(\+\))|[\[(] *[\])]|[☐□○◯]|^\(-\)")
_CELL_GAP = re.compile(r"\s*[\t|•]\s*| {3,}| \* ")
# A label that asks more about the one before it.
_DETAIL = re.compile(rf"[-* ]*(?:(?:{_SIDE})(?: side)?|present|presence|answer|status|value) ?: ?(?=.)", re.IGNORECASE)
_NEXT_FIELD = re.compile(r"(?:[,;]| /) ?(?=[A-Za-z][\w /-]{0,30}:)|\b([a-z]+) (?=[A-Z][a-z]+(?: [a-z]+){0,2}:)")
_RUN_ON = re.compile(
    r"(: (?:yes|no|none|nil|absent|present|negative|positive|true|false|[yn01])) (?=[a-z]+(?: [a-z]+)?:)", re.IGNORECASE
)
_DENIAL_OF_LIST = re.compile(
    r"(?:there (?:is|are) )?(?:no(?: \w+){0,2} of(?: the following)?|negative for|absent(?: findings)?"
    r"|no|(?:pertinent )?negatives?|negative findings|not (?:seen|present|identified)):\s*",
    re.IGNORECASE,
)
_PROMPT = re.compile(r" ?\((?i:y(?:es)? ?/ ?no?)\)(?=.)|\?(?= ?:)|\bQ\d*: |(?<=\?\s)A: ")
_AFTER_COMMA = re.compile(r"^([a-z ]{3,30})[,;] ?(yes|no|[yn01]|none|absent|present)\.?$", re.IGNORECASE | re.MULTILINE)
_BULLET = re.compile(r"[-*] ?|\d+[.)] ")
_LONGEST = 60  # characters of a label, or of an answer that is one as a whole


def _whole_answer(text: str) -> Answer | None:
    words = text.lower().replace("(", " ").replace(")", " ").strip(" .[]<>{}\"'")
    found = _WHOLE_ANSWER.fullmatch(" ".join(words.split())) if len(words) < _LONGEST else None
    return next((kind for kind in _ANSWERS if found and found[kind]), None if words else "blank")


def is_label(text: str) -> bool:
    return len(text) < _LONGEST and len(text.split()) <= 5 and not _STATEMENT.search(text)


def answer_to(label: str, text: str) -> Answer | None:
    """What the lower-case text after a colon says of the label before it. None if the two are an ordinary sentence."""
    first, *others = map(_whole_answer, re.split(r"[,;]| and | but |(?<!\d) - (?=[a-z]{3})", text[:200]))
    if first == "no" and "yes" in others:  # "none on the right, small on the left"
        return "yes"
    if others[-1:] == ["no"] and re.search(r"\bnow\b", text):  # "was small, now resolved"
        return "no"
    if first or not is_label(label):
        return first
    start = _FIRST_WORDS.match(text.lstrip(" -[("))
    kind = next((kind for kind in _ANSWERS if start and start[kind]), None)
    return kind or ("yes" if _HAS_EXTENT.search(text) else "doubt")


def _with_colon(clause: str) -> str:
    """`Effusion - no` and `Effusion (N)` as `Effusion: no` and `Effusion: (N)`."""
    if ":" in clause or len(clause) > 2 * _LONGEST:
        return clause
    for gap in _SEPARATOR.finditer(clause, 3):
        label, answer = clause[: gap.start()], clause[gap.end() :]
        if (gap["sign"] or is_label(label)) and answer.strip(" .") and _whole_answer(answer):
            return f"{label}: {answer}"
    return clause


def is_field(line: str) -> bool:
    """Whether a line ends with a label and all of its answer."""
    label, colon, answer = _with_colon(re.split(r"[,;] |(?<!\.)\. ", line)[-1]).rpartition(":")
    return bool(colon and label and answer and _whole_answer(answer))


def without_prompts(text: str) -> str:
    """Rewrites what a template prints around its labels and answers."""
    if re.search(r"[(\[?]|Q", text):
        text = re.sub(r"(?<=[a-z]) \[((?i:yes|no))\] (?=[A-Z])", ": \\1\n", _PROMPT.sub("", text))
    # One such line may as well be a sentence that goes on below.
    rewritten, count = _AFTER_COMMA.subn(r"\1: \2", text)
    return rewritten if count > 1 else text


def _ticks(line: str) -> list[str]:
    """What a line with check boxes says."""
    parts = _BOX.split(_CELL_GAP.sub(" ", line).strip(" -"))
    texts, ticks = [each.strip(" ,;/") for each in parts[::2]], parts[1::2]
    label, options = texts[0], texts[1:]
    if not any(options):  # "Effusion [x]"
        answer = "?" if len(ticks) > 1 else "yes" if ticks[0] else "no"
        return [f"{label.rstrip(':? ')}: {answer}" if label else answer]
    if not options[-1]:  # each box follows its words
        label, _, first = _with_colon(label).rpartition(":")
        options = [first.strip(), *options[:-1]]
    chosen = [option for option, tick in zip(options, ticks) if tick]
    if all(map(_whole_answer, options)):
        return [f"{label.rstrip(':? ')}: {', '.join(chosen)}"] if label else chosen
    left = [option for option in options if option not in chosen and not option.lower().startswith("no ")]
    return [label, *chosen, *(f"{option}: no" for option in left)]


def cells(line: str) -> list[str]:
    """A line's cells or check boxes, each as a line of its own."""
    if _BOX.search(line.strip(" -")) or _BOX.match(line):
        return [" ".join(each.split()) for each in _ticks(line)]
    parts = [" ".join(each.split()) for each in _CELL_GAP.split(line.strip(" \t|•"))]
    if len(parts) == 2 and parts[0].lower() in ("yes", "no", "y", "n") and is_label(parts[1]):
        return [f"{parts[1]}: {parts[0]}"]
    return parts


def is_answer_below(label: str, line: str) -> bool:
    """Whether a line answers the one above it."""
    if not (label and line) or label.endswith("."):
        return False
    if label.endswith(":"):
        return ":" not in line and not is_field(line) and not _DENIAL_OF_LIST.fullmatch(label)
    is_answer = len(line) < _LONGEST and _whole_answer(line.partition(",")[0].removeprefix("- ")) is not None
    return is_answer and (label.endswith("?") or (is_label(label) and ":" not in label))


def _fields(line: str) -> list[str]:
    if len(line) > _LONGEST and not re.search(r"[:=?(\[+→]|\.\.| -|\b(?i:yes|no|[yn01])(?:[,;.]|$)", line):
        return [line]  # prose
    parts = re.split(r"([,;] ?|\.(?<![.\d ]\.) (?!\.))", line)
    for at in range(0, len(parts), 2):
        if not at or not parts[at - 1].startswith(",") or ":" in parts[at - 2]:  # else a list goes on
            parts[at] = _with_colon(parts[at])
    line = "".join(parts)
    first, colon, rest = line.partition(":")
    return (first + _NEXT_FIELD.sub("\\1\n", _RUN_ON.sub("\\1\n", colon + rest))).split("\n") if colon else [line]


def fields(lines: Iterable[str]) -> list[str]:
    """Each field on a line of its own, with the label that it has from the lines above."""
    done: list[str] = []
    label, denies = "", False
    for line in chain.from_iterable(map(_fields, lines)):
        if start := _DENIAL_OF_LIST.match(line):
            denies, line = start.end() == len(line), f"No {line[start.end() :]}"
            done += [] if denies else [line]
        elif denies := denies and bool(line) and ":" not in line and (is_label(line) or bool(_BULLET.match(line))):
            done.append(f"No {_BULLET.sub('', line, count=1) if _BULLET.match(line) else line}")
        elif label and (detail := _DETAIL.match(line)) and _whole_answer(answer := line[detail.end() :].split(",")[0]):
            if done[-1].rstrip(": ") == label:
                done.pop()
            done.append(f"{label}: {answer}")
        else:
            done.append(line)
            label = name if is_label(name := line.partition(":")[0]) else ""
    return done
