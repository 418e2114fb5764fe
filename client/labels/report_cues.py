"""Whether a report asserts, doubts or denies a finding, by the cue words around its phrases (as in NegEx)."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from cxrfed.client.labels.report_phrases import Finding, Kind

PRESENT, ABSENT, UNCERTAIN = 1, 0, -1
_MARKS: dict[Kind, int] = {"present": PRESENT, "uncertain": UNCERTAIN, "absent": ABSENT}  # the strongest first
_REACH = 300  # characters on each side of a phrase

_ADVERBS = r"(?:(?:\w+ly|be|been|well|as|yet|now|since|quite) ){0,3}"
_NOT = r"(?:not|cannot|can not|\w+n't)"
_SEEN = r"seen|identified|present|visible|visuali[sz]ed|evident|apparent|appreciated|demonstrated|detected|noted|found"
_GONE = r"resolved|cleared|disappeared|removed|withdrawn|discontinued"
# The first kind that fits takes the words. An `_after` cue follows its phrase, and the others precede it.
_CUES = {
    # These only look like denials: the finding is still there.
    "neutral": (
        r"(?:no|without)(?: (?:significant|substantial|appreciable|interval|further|definite|evidence of|\w+ly)){0,3}"
        r" (?:changes?|improvement|increase|decrease|progression|worsening|reduction|resolution|growth)"
        rf"|{_NOT} {_ADVERBS}(?:changed?|improved|increased|decreased|worse\w*|larger|smaller|only|{_GONE})"
        r"|(?:partial(?:ly)?|incomplete(?:ly)?|near(?:ly)?|almost|largely|mostly|some)(?:[ -](?:complete\w*|interval))*"
        r" (?:resolved|resolution|cleared|withdrawn)|(?:consistent|compatible|keeping) with|gram.negative|with or without"
        rf"|(?:not|which was not) {_ADVERBS}(?:{_SEEN}) (?:previously|before|(?:on|in) (?:the )?(?:prior|previous))"
        rf"|(?:was|were) not {_ADVERBS}(?:{_SEEN})(?= on \d)|not previously \w+|(?:more|less) or (?:more|less)"
        r"|(?:greater|more|larger) than|if anything"
    ),
    "doubt_after": (
        rf"(?:{_NOT}|(?:difficult|hard|impossible) to) {_ADVERBS}(?:excluded|ruled out|(?:exclude|rule out)(?= ?[,;]|$))"
        rf"|(?:is|are|remains?|seems?) (?:also )?{_ADVERBS}(?:possible|suspected|questioned|questionable|equivocal"
        r"|suggested|favou?red|(?:likely|probable)(?= ?[,;]|$| present)|(?:a )?(?:consideration|possibilit)\w*)"
        rf"|(?:may|might|could|should) (?:also )?(?:be (?:{_SEEN}|considered)|have (?:this|a similar))"
        r"|(?:is |are )?(?:unlikely|(?:less likely|suspected|possible)(?= ?[,;)]|$))|in the differential"
    ),
    "doubt": (
        rf"(?:{_NOT}|(?:difficult|hard|unable|impossible) to) {_ADVERBS}(?:exclude|rule out)|may|might|could|maybe"
        r"|poss(?:ibl[ey]|ibility)?|prob(?:abl[ey])?|likely|perhaps|question\w*|query|equivocal|borderline|presum\w+"
        r"|suspect\w*|suspici\w+|suggest\w*|concern\w*|worrisome|favou?r\w*|differential|consider(?:ations?)?|whether"
    ),
    "either": r"versus|vs|and/or|or",
    "denial_after": (
        rf"(?:not|no longer|\w+n't) {_ADVERBS}(?:{_SEEN}|observed|shown|suspected|in place)"
        rf"|(?:has|have|had|is|are|was|were) {_ADVERBS}(?:{_GONE}|excluded|ruled out|gone|absent)"
        rf"|(?:{_GONE}|excluded|ruled out|absent|removal|resolution)(?= ?[,;)]|$| (?:and|with|since|in|on|from)\b)"
        r"|(?<=[:?-] )(?:none|no|negative|nil)(?= ?[,;]|$| (?:seen|identified|evident))|(?<=:)(?:none|no)$"
    ),
    # The sentence speaks of a question, a condition or the past.
    "aside": (
        r"(?:evaluat|assess|screen|monitor|look|check|watch|sensitiv|insensitiv|correlat)\w*(?: \w+ly)? for|rule out"
        r"|r/o|to (?:exclude|evaluate|assess)|(?:evaluation|assessment|detection) of|history of|h/o|hx of|risk (?:of|for)"
        r"|if|in case of|(?:prior|previous|earlier|last)(?: \w+){1,3} (?:showed|demonstrated|revealed)"
    ),
    "denial": (
        r"no|not|\w+n't|without|w/o|neither|nor|nil|never|absent|absence of|lack of|negative for|(?:free|clear) of"
        r"|resolved|(?:resolution|clearance|removal) of|rather than|nothing"
    ),
    "stop": (
        r"but|however|although|though|yet|except|apart from|aside from|other than|besides|whereas|while|which|with"
        r"|there (?:is|are|has|have|remains?)|because|since|after|following|despite|given|now|otherwise"
    ),
}
# A new statement starts, unless "or" shows that a list goes on: "no mass, large effusion or pneumothorax".
_STATEMENT = (
    r"(?:,| and| -) (?=(?:the|an?|small|tiny|trace|minimal\w*|mild\w*|moderate\w*|large|severe|marked|extensive|slight"
    r"\w*|stable|unchanged|persist\w+|residual|new|increas\w+|worse\w+|improv\w+|decreas\w+|possibl[ey]|probabl[ey]"
    r"|likely|left|right|bilateral|bibas\w+|patchy|chronic|old|some|again|placement|insertion)\b(?![^;]*\bn?or\b))"
)
_CUE = re.compile(
    "|".join(rf"\b(?P<{kind}>{words})\b" for kind, words in _CUES.items()) + rf"|(?P<turn>;|{_STATEMENT})"
)
_VERB = r"\b(?:is|are|was|were|has|have|appears?|remains?|persists?|seen|noted|present|unchanged|stable)\b"
# Between a phrase and a later cue: the cue has a subject of its own.
_OTHER_SUBJECT = re.compile(rf"{_VERB}.*(?:,| and) +\w|^[^,]*, (?!.*\b(?:and|or)\b)[^,]*\w[^,]*$")
# Between a cue and a later phrase: the cue's statement is over.
_STATEMENT_OVER = re.compile(rf"\w.*{_VERB}(?!.*\bn?or\b).*(?:,| and)|: *\w")
_SAYS_NOTHING = re.compile(
    r"n/?a|nan|null|none|x+|(?:report )?(?:pending|to follow)|not? (?:report\w*|available)(?: available)?|see .*"
    r"|(?:no (?:significant )?(?:interval )?change|unchanged|as before|stable)"
    r"(?: chest| appearances?| exam\w*)?(?: (?:from|since|compared) [^,;]*)?"
)


@lru_cache(maxsize=64)
def _cues(sentence: str) -> list[re.Match[str]]:
    return [cue for cue in _CUE.finditer(sentence) if cue.lastgroup != "neutral"]


def _mark(sentence: str, start: int, end: int, mark: int) -> int | None:
    """What the cues make of one phrase. None if it is not about this film."""
    cues = [cue for cue in _cues(sentence) if start - _REACH < cue.start() < end + _REACH]
    # "Heart is enlarged" is a statement of its own, which an earlier list does not reach.
    since = max(sentence.rfind(each, 0, start) for each in (",", " and ")) if re.search(_VERB, sentence[start:end]) else 0
    kinds = set()
    for cue in reversed([cue for cue in cues if since <= cue.start() < end]):
        between = sentence[cue.end() : start]
        if cue.lastgroup in ("stop", "turn") or _STATEMENT_OVER.search(between):
            break
        if cue.lastgroup in ("denial", "doubt", "aside") or (cue.lastgroup == "either" and len(between.split()) < 3):
            kinds.add(cue.lastgroup)
    for cue in (cue for cue in cues if cue.start() >= end):
        between, kind = sentence[end : cue.start()], str(cue.lastgroup)
        has_own_verb = " and " in between and cue[0].startswith(("has ", "is ")) and kind == "denial_after"
        if has_own_verb or _OTHER_SUBJECT.search(between):
            break
        if kind.endswith("_after") or (kind == "either" and not between.strip()):
            kinds.add(kind.removesuffix("_after"))
        # "The effusion seen since May, which has resolved" is still about the effusion.
        if kind != "either" and cue[0] not in ("which", "now", "since"):
            break
    if "aside" in kinds or (kinds and mark == ABSENT):
        return None
    if "denial" in kinds:
        return ABSENT
    is_asked = re.search(r"\? ?(?:\w+ ){0,3}$", sentence[max(start - 50, 0) : start]) or sentence.startswith("?", end)
    return UNCERTAIN if kinds or (is_asked and mark == PRESENT) else mark


def _marks(sentence: str, finding: Finding) -> Iterator[int | None]:
    for kind, mark in _MARKS.items():
        for phrase in finding.patterns[kind].finditer(sentence):
            start, end = phrase.span()
            ignored = finding.patterns["ignore"].finditer(sentence, max(start - _REACH, 0), end + _REACH)
            # A phrase that holds the ignored one and more stands: "pleural and pericardial effusions".
            if not any(each.start() < end <= each.end() and not start < each.start() < end == each.end() for each in ignored):
                yield _mark(sentence, start, end, mark)


def says_nothing(sentences: Sequence[str]) -> bool:
    """An empty report, or one such as "No change", which does not say from what."""
    return all(_SAYS_NOTHING.fullmatch(sentence.lower().strip(" .")) for sentence in sentences)


def decide(sentences: Sequence[str], finding: Finding) -> tuple[int, str]:
    """The strongest mark, and the first sentence that gives it. What a report does not mention is absent."""
    first: dict[int | None, str] = {}
    for sentence in sentences:
        for mark in _marks(sentence.lower().rstrip(" ."), finding):
            first.setdefault(mark, sentence)
    return next(((mark, first[mark]) for mark in _MARKS.values() if mark in first), (ABSENT, ""))
