"""The sentences of a report that describe the film, without its history, technique and advice."""

import re
from collections.abc import Iterator

_REQUEST = (
    r"(?:(?:clinical|patient|relevant|medical) )?(?:indications?|history|hx|diagnosis|question|symptoms?)"
    r"|clinical(?: information| info| details| data| notes?| context)?|reason(?: for(?: \w+){1,2})?|request|referral"
    r"|(?:admitting|provisional|working) diagnosis|chief complaint|pmh"
)
_ASIDE = r"comparisons?(?: \w+)?|technique|exam(?:ination)?|procedure|study|recommendations?|notification"
_DESCRIPTION = (
    r"impressions?|conclusions?|opinion|summary|comments?|interpretation|results?"
    r"|(?:views?|radiographs?)(?: of the chest)?"
)
_NAMES = (
    rf"(?P<request>{_REQUEST})|(?P<aside>{_ASIDE})|(?P<findings>findings?|report|description|observations?)"
    rf"|{_DESCRIPTION}"
)
# Without a colon, a heading has a line to itself or starts one before a dash.
HEADING = re.compile(
    rf"(?:(?P<start>^)|\b(?=\w))(?:{_NAMES})(?:\(s\))?(?: ?:|(?(start)(?:\.?$| -)|(?!)))\s*",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(
    r"[.!](?<!\bvs.)(?<!\bdr.)(?<!\be\.g.)(?<!\bi\.e.)(?<!\bapprox.)(?<!\bposs.)(?<!\bprob.)"
    r"""(?:["'\])]?\s+|(?<=\w\w\.)(?=[a-z]))|\n"""
    r"| (?-i:(?<=\w\? )(?=[A-Z][a-z]+ )|\d\) (?=[A-Z]))",
    re.IGNORECASE,
)
_LINE_END = re.compile(r"\n|\b(?=(?:lungs?|heart|pleura|mediastinum|lines|chest)[\w /]{0,20}:)", re.IGNORECASE)
_AGE = re.compile(r"\d[ -]?(?:(?:year|yr|month|week|day)s?[ -]old|y/?o)\b", re.IGNORECASE)
# What a sentence with an age tells of the patient's past, up to where it turns to the film.
_PAST = re.compile(
    r"\b(?:known|presenting|presents|admitted|referred|treated|complain\w+)\b.*?"
    r"(?=;|,? \b(?:shows?|demonstrates?|reveals?|there (?:is|are)|now|has|the \w+ (?:is|are))\b|$)",
    re.IGNORECASE,
)


def is_aside(name: str) -> bool:
    """Whether a column or a section of this name says nothing of the film."""
    heading = HEADING.fullmatch(name.replace("_", " ") + ":")
    return bool(heading and (heading["request"] or heading["aside"]) and name.lower() != "diagnosis")


def sentences(text: str) -> Iterator[str]:
    """Of a text that is already unwrapped."""
    headings = list(HEADING.finditer(text))
    has_age = re.search("old|y/?o", text.lower())
    findings_at = max((each.start() for each in headings if each["findings"]), default=0)
    for heading, following in zip([None, *headings], [*headings, None]):
        section = text[heading.end() if heading else 0 : following.start() if following else None]
        if heading and is_aside(heading[0].strip(" :-\n")):
            if heading.start() < findings_at:
                continue
            # No heading says where the findings start, so the aside ends with its line, or else its first sentence.
            is_line = heading["request"] and (following or "\n" in section.strip())
            section = "".join((_LINE_END if is_line else _SENTENCE_END).split(section, maxsplit=1)[1:])
        for sentence in _SENTENCE_END.split(section):
            if has_age and _AGE.search(sentence):  # above the findings, it is a history without its heading
                sentence = "" if findings_at and not heading else _PAST.sub("", sentence)
            if any(map(str.isalpha, sentence)):
                yield sentence.strip()
