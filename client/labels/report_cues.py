"""Whether a report asserts, doubts or denies a finding, by the cue words around its phrases (as in NegEx)."""

import re
from bisect import bisect_left
from functools import lru_cache

from cxrfed.client.labels.report_forms import VERB, answer_to, is_label
from cxrfed.client.labels.report_phrases import Finding, Kind

MARKS = PRESENT, ABSENT, UNCERTAIN = 1, 0, -1
UNSAID = -2  # named, but neither asserted nor denied, as in "no new effusion". Any other mark outranks it.
_MARK_OF_KIND: dict[Kind, int] = {"present": PRESENT, "uncertain": UNCERTAIN, "absent": ABSENT}
_REACH = 250  # characters on each side of a phrase

_ADVERBS = r"(?:(?:\w+ly|be|been|well|as|yet|now|since|quite) ){0,3}"
_NOT = r"(?:not|cannot|can not|\w+n't)"
_SEEN = r"seen|identified|present|visible|visuali[sz]ed|evident|apparent|appreciated|demonstrated|detected|noted|found"
_GONE = r"resolved|cleared|disappeared|removed|evacuated|withdrawn|discontinued"
# The first kind that fits takes the words. An `_after` cue follows its phrase, and the others precede it.
_CUES = {
    # These only look like denials: the finding is still there.
    "neutral": (
        r"(?:no|without)(?: (?:significant|substantial|appreciable|interval|further|definite|evidence of|\w+ly)){0,3}"
        r" (?:changes?|improvement|increase|decrease|progression|worsening|reduction|resolution|growth)"
        rf"|{_NOT} {_ADVERBS}(?:changed?|improved|increased|decreased|worse\w*|larger|smaller|only|{_GONE})"
        r"|(?:partial(?:ly)?|incomplete(?:ly)?|near(?:ly)?|almost|largely|mostly|some)(?:[ -](?:complete\w*|interval))*"
        r" (?:resolved|resolution|cleared|withdrawn)|(?:consistent|compatible|keeping) with"
        r"|gram.negative|with or without"
        rf"|(?:not|which was not) {_ADVERBS}(?:{_SEEN}) (?:previously|before|(?:on|in) (?:the )?(?:prior|previous))"
        rf"|(?:was|were) not {_ADVERBS}(?:{_SEEN})(?= on \d)|not previously \w+|(?:more|less) or (?:more|less)"
        r"|(?:greater|more|larger) than|if anything|(?:ensure|document|confirm) (?:\w+ )?resolution"
        r"|no (?:\w+ ){0,3}comparisons?|not (?:well|fully) (?:expanded|inflated|inspired|aerated)"
    ),
    "doubt_after": (
        rf"(?:{_NOT}|(?:difficult|hard|impossible) to) {_ADVERBS}"
        r"(?:excluded|ruled out|(?:exclude|rule out)(?= ?[,;]|$| (?:in|on|at|given|here|due|as|entirely)\b))"
        rf"|(?:is|are|remains?|seems?) (?:also )?{_ADVERBS}(?:possible|suspected|doubtful|questionable|equivocal"
        r"|suggested|favou?red|(?:likely|probable)(?= ?[,;]|$| present)|(?:a )?(?:consideration|possibilit)\w*)"
        rf"|(?:may|might|could|should) (?:also )?(?:be (?:{_SEEN}|considered)|have (?:this|a similar))"
        r"|(?:is |are )?(?:unlikely|(?:less likely|suspected|possible)(?= ?[,;)]|$))|in the differential"
        r"|(?:cannot|can not|could not) be (?:\w+ly )?(?:assessed|evaluated)|not well[ -](?:seen|visuali[sz]ed)"
    ),
    "doubt": (
        rf"(?:{_NOT}|(?:difficult|hard|unable|impossible) to) {_ADVERBS}(?:exclude|rule out)|may(?! \d)|might|could"
        r"|maybe|poss(?:ibl[ey]|ibility)?|prob(?:abl[ey])?|likely|perhaps|question\w*|query|equivocal|borderline"
        r"|presum\w+|suspect\w*|suspici\w+ (?:for|of)|doubt\w*|suggest\w*|concern\w*"
        r"|worrisome|favou?r\w*|differential(?:(?: \w+){1,4} includes?)?|consider(?:ations?)?|whether"
    ),
    "either": r"versus|vs|and/or|or",
    "denial_after": (
        rf"(?:not|no longer|\w+n't) {_ADVERBS}(?:{_SEEN}|observed|shown|confirmed|suspected|in place)"
        rf"|(?:has|have|had|is|are|was|were) {_ADVERBS}(?:{_GONE}|excluded|ruled out|gone|absent)"
        rf"|(?:{_GONE}|excluded|ruled out|absent)(?= ?[,;)]|$| (?:and|with|since|in|on|from)\b)"
        r"|(?<=[?=-] )(?:none|no|negative|nil)(?= ?[,;]|$| (?:seen|identified|evident))"
    ),
    # The sentence speaks of a question, a condition or the past.
    "aside": (
        r"(?:evaluat|assess|screen|monitor|look|check|watch|sensitiv|insensitiv|correlat|request|referr)\w*"
        r"(?: \w+ly)? for|rule out"
        r"|r/o|(?:to (?:exclude|evaluate|assess)|(?:evaluation|assessment|detection) of)(?! th(?:e|is|ese)\b)"
        r"|history of|h/o|hx of|risk (?:of|for)|sequelae? of"
        r"|(?:in|for|to) detect\w*|to prevent"
        r"|if(?: there (?:is|are))?|in case of"
        r"|(?:prior|previous|earlier|last)(?: \w+){1,3} (?:showed|demonstrated|revealed)"
    ),
    "denial": (
        r"no|not|\w+n't|without|w/o|neither|nor|nil|never|absent|absence of|lack of|negative for|(?:free|clear) of"
        r"|resolved|(?:resolution|clearance|removal) of|rather than|nothing|mimic\w*|simulat\w+"
    ),
    "stop": (
        r"but|however|although|though|yet|except|apart from|aside from|other than|besides|whereas|while|which|with"
        r"|there (?:is|are|has|have|remains?)|because|since|after|following|despite|given|now|otherwise"
    ),
}
# A new statement starts, unless "or" shows that a list goes on: "no mass, large effusion or pneumothorax".
_STATEMENT = (
    r"(?:,| and| -) (?=(?:the|an?|small|tiny|trace|minimal\w*|mild\w*|moderate\w*|severe|marked|extensive|slight\w*"
    r"|large(?![^;]*[,/])|stable|unchanged|persist\w+|residual|new|increas\w+|worse\w+|improv\w+|decreas\w+"
    r"|possibl[ey]|probabl[ey]"
    r"|likely|left|right|bilateral|bibas\w+|patchy|chronic|old|some|again|placement|insertion"
    r"|(?:(?!n?or\b)\w+ ){1,3}(?:is(?! (?:seen|identified|vis\w+|evident|demonstrated|appreciated|detected))|has"
    r"|persists?|remains?|(?:are|have) (?:\w+ly )?(?:unchanged|stable|\w+er|\w+sed|improved))"
    r")\b(?![^;]*\bn?or\b))"
)
_CUE = re.compile(
    "|".join(rf"\b(?P<{kind}>{words})\b" for kind, words in _CUES.items()) + rf"|(?P<turn>;|{_STATEMENT})"
)
# Between a phrase and a later cue: the cue has a subject of its own.
_OTHER_SUBJECT = re.compile(rf"{VERB}.*(?:,| and) +\w|^[^,]*, (?!.*\b(?:and|or)\b)[^,]*\w[^,]*$")
# Between a cue and a later phrase: the cue's statement is over.
_STATEMENT_OVER = re.compile(rf"\w {VERB}(?!.*\bn?or\b).*(?:,| and)|: *\w")
# A denial of these leaves open what was there before.
_ONLY_NEWS = re.compile(
    r"\b(?:new(?:ly)?|additional|further|increas(?:ed|ing)(?= *$| pleural)|worsening|enlarging|larger)\b"
)
_EXPLAINS = re.compile(
    r"\b(?:represent\w*|reflect\w*|due to|(?:consistent|compatible|keeping) with|likely|probabl[ey])\b"
)
_LEAVES_OPEN = re.compile(r"\b(?:may|might|could|possibl[ey]|or|versus|vs|but|although|cannot|less likely)\b")
_FIELD = re.compile(r"([^:;]{0,60}):(?!(?<=\d:)\d) ?(.*)")  # the rest of a label, and its answer


@lru_cache(maxsize=64)
def _cues(sentence: str) -> list[re.Match[str]]:
    return list(_CUE.finditer(sentence))


def _before(sentence: str, start: int, end: int) -> set[str]:
    """The kinds of cue that reach a phrase from before it, or from within it."""
    cues, since = _cues(sentence), start - _REACH
    if re.search(VERB, sentence[start:end]):  # "heart is enlarged" is a statement, which no earlier list reaches
        since = max(since, *(sentence.rfind(each, 0, start) for each in (",", " and ")))
    first, last = (bisect_left(cues, place, key=re.Match.start) for place in (since, end))
    kinds: set[str] = set()
    for cue in reversed(cues[first:last]):
        between, kind = sentence[cue.end() : start], str(cue.lastgroup)
        if kind in ("stop", "turn") or (kind in ("denial", "doubt", "aside") and _STATEMENT_OVER.search(between)):
            break
        if kind == "denial" and "denial" not in kinds and _ONLY_NEWS.search(between):
            return {*kinds, "unsaid"}
        if kind in ("denial", "doubt", "aside") or (kind == "either" and len(between.split()) < 3):
            kinds.add(kind)
        elif kind == "neutral" and cue[0].startswith("no "):  # "no change in A or B" doubts neither
            return {*kinds, "unchanged"}
    return kinds


def _after(sentence: str, end: int) -> set[str]:
    """The kinds of cue that reach a phrase from after it."""
    cues = _cues(sentence)
    first, last = (bisect_left(cues, place, key=re.Match.start) for place in (end, end + _REACH))
    kinds: set[str] = set()
    for cue in cues[first:last]:
        between, kind = sentence[end : cue.start()], str(cue.lastgroup)
        if kind.endswith("_after"):
            is_singular = not re.search(r"\b(?:have|are|were)\b", cue[0])
            has_own_subject = (
                is_singular and " and " in between and (cue[0][:3] in ("has", "is ") or "and the" in between)
            )
            return kinds if has_own_subject or _OTHER_SUBJECT.search(between) else {kind.removesuffix("_after")}
        if kind == "either" and not between.strip():
            kinds.add(kind)
        # "The effusion seen since May, which has resolved" is still about the effusion.
        if kind not in ("either", "neutral") and cue[0].strip() not in ("which", "now", "since", "and"):
            break
    return kinds


@lru_cache(maxsize=256)
def _by_cues(sentence: str, start: int, end: int, mark: int) -> int | None:
    kinds = _before(sentence, start, end) | _after(sentence, end)
    if "unchanged" in kinds:
        kinds -= {"unchanged", "either"}
    if "aside" in kinds or (kinds and mark == ABSENT):
        return None
    if "denial" in kinds:
        return ABSENT
    if "unsaid" in kinds:
        return UNSAID
    is_asked = re.search(r"\? ?(?:\w+ ){0,3}$", sentence[max(start - 50, 0) : start]) or sentence.startswith("?", end)
    return UNCERTAIN if kinds or (is_asked and mark == PRESENT) else mark


def mark_of(sentence: str, start: int, end: int, mark: int) -> int | None:
    """What a lower-case sentence makes of a phrase that alone means `mark`. None if it is not about this film."""
    by_cues = _by_cues(sentence, start, end, mark)
    if not (field := _FIELD.match(sentence, end)):
        return by_cues
    label = sentence[max(sentence.rfind(each, 0, start) for each in ":;") + 1 : field.end(1)]
    # "Small effusion, pneumothorax: none" asks only about the last.
    if "," in field[1] and not is_label(label.partition(",")[0]):
        return by_cues
    match answer_to(label, field[2]):
        case "no" if mark == ABSENT or label.startswith("no "):
            return UNCERTAIN
        case "no" if "," in field[1] and not re.search(r"/|\b(?:or|and|left|right)\b", field[1]):
            return UNCERTAIN  # one question or two
        case "no":
            return UNSAID if re.search(r"\b(?:new|changes?|increase|worsening)\b", label) else ABSENT
        case "blank" if mark != ABSENT and (field[2] or is_label(label)):
            return UNSAID
        case "doubt" if by_cues == PRESENT:
            return UNCERTAIN
    return by_cues


def marks(sentence: str, following: str, finding: Finding) -> list[int]:
    """A mark for each of the finding's phrases in a lower-case sentence. `following` goes on about the same thing."""
    found = []
    for kind, mark in _MARK_OF_KIND.items():
        for phrase in finding.patterns[kind].finditer(sentence):
            start, end = phrase.span()
            ignored = finding.patterns["ignore"].finditer(sentence, max(start - _REACH, 0), end + _REACH)
            # A phrase that holds the ignored one and more stands: "pleural and pericardial effusions".
            if any(
                each.start() < end <= each.end() and not start < each.start() < end == each.end() for each in ignored
            ):
                continue
            if kind == "uncertain" and _is_explained(f"{sentence[end : end + _REACH]}; {following}", finding):
                continue
            # In "Effusion: there is no effusion", the first is only a heading.
            if not (sentence.startswith(":", end) and finding.patterns[kind].search(sentence, end, end + _REACH)):
                found.append(mark_of(sentence, start, end, mark))
    return [mark for mark in found if mark is not None]


def _is_explained(text: str, finding: Finding) -> bool:
    """Whether the text puts a sign down to something else, and offers no alternative."""
    return not _LEAVES_OPEN.search(text) and any(
        _EXPLAINS.search(text, 0, cause.start()) and "denial" not in _before(text, *cause.span())
        for cause in finding.patterns["explained"].finditer(text)
    )
