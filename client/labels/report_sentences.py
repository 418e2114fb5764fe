"""The sentences of a report that describe the film, without its history, technique and advice."""

import re
import unicodedata
from collections.abc import Iterator

_REQUEST = (
    r"(?:(?:clinical|patient|relevant|medical) )?(?:indications?|history|hx|diagnosis|question|symptoms?)"
    r"|clinical(?: information| info| details| data| notes?| context)?|reason(?: for(?: \w+){1,2})?|request|referral"
    r"|(?:admitting|provisional|working) diagnosis|chief complaint|pmh"
)
_ASIDE = r"comparisons?(?: \w+)?|technique|exam(?:ination)?|procedure|study|recommendations?|notification"
_FINDINGS = r"findings?|report|description|observations?"
_DESCRIPTION = (
    rf"{_FINDINGS}|impressions?|conclusions?|opinion|summary|comments?|interpretation|results?|addendum"
    r"|(?:views?|radiographs?)(?: of the chest)?"
)
_NAMES = rf"(?P<request>{_REQUEST})|(?P<aside>{_ASIDE})|{_DESCRIPTION}"
# Without a colon, a heading has a line to itself or starts one before a dash.
_HEADING = re.compile(
    rf"(?:(?P<start>^)|\b)(?:{_NAMES})(?:\(s\))?(?: ?:|(?(start)(?:$| -)|(?!)))\s*", re.IGNORECASE | re.MULTILINE
)
_SENTENCE_END = re.compile(
    r"(?<!\bvs)(?<!\bdr)(?<!\be\.g)(?<!\bi\.e)(?<!\bapprox)(?<!\bposs)(?<!\bprob)[.!](?:\s+|(?<=\w\w\.)(?=[a-z]))|\n"
    r"|(?-i:(?<=\w\?) (?=[A-Z][a-z]+ )| \d\) (?=[A-Z]))|•",
    re.IGNORECASE,
)
_OPEN_END = re.compile(r"(?:,|\b(?:no|not|or|and|of|is|are|the|without|with|for|to|be|has|have|pleural))$", re.I)
_NEW_ITEM = re.compile(r"[-*•]|\d+[.)] |[A-Z][a-z]|NO\b|[\w /]{1,30}:")
_ANSWER_BELOW = re.compile(r":\n(?=(?:none|no|absent|negative)\.?$)", re.IGNORECASE | re.MULTILINE)
_LINE_END = re.compile(r"\n|\b(?=(?:lungs?|heart|pleura|mediastinum|lines|chest)[\w /]{0,20}:)", re.IGNORECASE)
_PATIENT = re.compile(r"\d[ -]?(?:(?:years?|yr)[ -]old|y/o)\b", re.IGNORECASE)  # a history without its heading
_FULL_LINE = 50


def is_aside(name: str) -> bool:
    """Whether a column or a section of this name says nothing of the film."""
    heading = _HEADING.fullmatch(name.replace("_", " ") + ":")
    return bool(heading and (heading["request"] or heading["aside"]) and name.lower() != "diagnosis")


def _unwrapped(text: str) -> str:
    """Some systems break lines within a sentence, and some writers end a sentence with a line alone."""
    # Workbooks and HL7 messages spell line ends in ways of their own.
    text = re.sub(r"\\\.br\\|<br ?/?>", "\n", unicodedata.normalize("NFKC", text).replace("_x000D_", ""))
    lines = [" ".join(line.split()) for line in re.sub("[\u2010-\u2015]", "-", text).replace("’", "'").splitlines()]
    joined = lines[:1]
    for before, line in zip(lines, lines[1:]):  # noqa: RUF007
        runs_on = (len(before) >= _FULL_LINE or (line[:1].islower() and "." in text)) and not _NEW_ITEM.match(line)
        is_wrapped = before and line and (runs_on or _OPEN_END.search(before)) and not _HEADING.match(line)
        joined += [" " if is_wrapped and not _HEADING.fullmatch(before) else "\n", line]
    return _ANSWER_BELOW.sub(": ", "".join(joined))


def sentences(text: str) -> Iterator[str]:
    text = _unwrapped(text)
    headings = list(_HEADING.finditer(text))
    findings_at = max((each.start() for each in headings if re.match(_FINDINGS, each[0], re.IGNORECASE)), default=0)
    for heading, following in zip([None, *headings], [*headings, None]):
        section = text[heading.end() if heading else 0 : following.start() if following else None]
        if heading and is_aside(heading[0].strip(" :-\n")):
            if heading.start() < findings_at:
                continue
            # No heading says where the findings start, so the aside ends with its line, or else its first sentence.
            is_line = heading["request"] and (following or "\n" in section.strip())
            section = "".join((_LINE_END if is_line else _SENTENCE_END).split(section, maxsplit=1)[1:])
        for sentence in _SENTENCE_END.split(section):
            if any(map(str.isalpha, sentence)) and not _PATIENT.search(sentence):
                yield sentence.strip()
