"""Whether a report can be seen to describe the chest, so that what it leaves out may be taken as absent."""

import re
from collections.abc import Sequence
from functools import lru_cache

from cxrfed.client.labels.report_cues import MARKS, PRESENT, mark_of

NO_DESCRIPTION = "does not describe the chest"
OTHER_PART = "about another part of the body"
CANCELLED = "cancelled or withdrawn"
NOT_INTERPRETED = "stored without a reading"
NON_DIAGNOSTIC = "the film is unreadable"
UNCHANGED = "says only that the rest is unchanged"

_CHEST = (
    r"lungs?(?! bases?)|(?:cardio)?pulmonary|heart|(?:peri)?cardi\w+|pleura\w*|\w*mediastin\w+|\w*hil(?:a|ar|um)|chest"
    r"|cxr|(?:hemi|intra)?thora(?:x|cic(?! spine))|costophrenic|pneumothora\w+|lobes?|ribs?"
)
_IS_CHEST = re.compile(rf"\b(?:{_CHEST})\b")
_PART_OF_CHEST = re.compile(
    rf"\b(?:{_CHEST}|lung|\w*diaphragms?|aort\w+|vascula\w+|interstiti\w+|bases?|zones?|air-?\s?spaces?)\b"
)
_STATE = re.compile(
    r"\b(?:(?:ab)?normal\w*(?! position)|clear|unremarkable|negative|wnl|nad|ok|enlarge\w+|large|prominen\w+|widen\w+"
    r"|borderline|elevat\w+|blunt\w+|tortuous|increased|low|well|\w*(?:inflat|expand|aerat)\w+|disease|acute|active)\b"
)
_SIGN = re.compile(
    r"\b(?:\w*pneumothora\w+|ptx|effusions?|o?edema|consolidat\w+|atelecta\w+|collapse\w*|cardiomegaly|\w*pneumoni\w+"
    r"|infiltrat\w+|\w*nodul\w+|mass(?:es)?|opaci\w+|densit\w+|shadowing|lesions?|fibro\w+|scar\w*|emphysem\w+|copd"
    r"|bullae?|granuloma\w*|hyper(?:inflat|expan)\w+|congestion|chf|failure|fluid|thickening|plaques?|tuberculosis|tb"
    r"|free air|bronchi[eot]\w+|cavit\w+|metasta\w+|\w*adenopathy|hernia\w*|fractur\w+|honeycomb\w*|infection)\b"
)
_FILM = r"(?:study|exam\w*|film|images?|radiographs?|x-?rays?|appearances?|findings|chest|cxr)"
_ALL_NORMAL = re.compile(
    rf"^\W*(?:\d\W+)?(?:(?:this|the|an?|is|are|otherwise|essentially|grossly|stable|{_FILM})\W+)*"
    rf"(?:normal|negative|unremarkable|clear|nad|wnl|within normal limits)(?:\W+(?:{_FILM}|for age))*\W*$"
    r"|\b(?:no|nil|nothing|without|negative for)(?: (?!new|interval|other)\w+){0,4}"
    r" (?:abnormal\w*|disease|pathology|process|findings?|acute(?! (?:interval )?change))\b"
    r"(?! (?:entered|recorded|avail))"
)
_OTHER_PART = re.compile(
    r"\b(?:knees?|ankles?|foot|feet|toes?|wrists?|hands?(?! side)|fingers?|thumb|elbows?|forearm|hips?|pelvi[cs]|femur"
    r"|tibia\w*|fibula\w*|patella\w*|radius|ulna\w*|shoulders?|humer\w+|skull|head|brain|intracranial|sinuses|mandible"
    r"|lumbar|cervical|spine|abdom\w+|bowel|kub|liver|kidneys?|gallbladder|uterus|mammogra\w+)\b"
)
_UNCHANGED = (
    r"(?:unchanged|stable|similar|as (?:before|previous\w*)|the same|not (?:\w+ )?changed"
    r"|(?:no|little|without)(?: \w+){0,3} changes?|nothing new|no new(?: \w+)? (?:findings?|abnormalit\w+|disease))"
)
_WHOLE = (
    r"(?:(?:the|overall|is|are|there|has|have|been|remains?|appears?|essentially|grossly|of|lungs|heart|and"
    rf"|{_FILM}),? )*"
)
_END = (
    rf"(?: (?:{_FILM}|of the chest|in the chest))*"
    r"(?: (?:from|since|compared|when|to|in the interval|is seen)\b[^,;]*)?\W*$"
)
_START = r"(?:^\W*(?:\d\W+)?|[,;] |\b(?:but|and|with) )"
_REST_UNCHANGED = re.compile(
    rf"(?:{_START}{_WHOLE}| (?=otherwise)(?<!is )(?<!are ))(?:otherwise|elsewhere|remainder|rest|remaining|other"
    rf"|all else|everything else|apart from th\w+),? {_WHOLE}{_UNCHANGED}{_END}"
    rf"|{_START}{_WHOLE}(?:{_UNCHANGED} (?:otherwise|elsewhere)|no (?:other|further)(?: \w+){{0,2}} changes?){_END}"
)
_ALL_UNCHANGED = re.compile(rf"^\W*(?:\d\W+)?{_WHOLE}{_UNCHANGED}{_END}")
_SIGNS_OF_A_FULL_REPORT = 3

_EXAM = r"(?:stud(?:y|ies)|exam\w*|films?|images?|imaging|radiographs?|x-?rays?|cxr|order|request|procedure|report)"
_DISCLAIMERS = {
    CANCELLED: (
        rf"(?:^|{_EXAM}\b.{{0,30}})\b(?:cancell?ed|aborted|abandoned|voided"
        r"|not (?:been )?(?:performed|done|obtained|taken))"
        r"|(?:wrong|incorrect|different) patient|(?:entered|ordered|filed|created) in error"
        r"|patient (?:refused|declined)"
        rf"|(?:disregard|ignore) (?:\w+ ){{1,2}}report|report (?:\w+ ){{0,3}}(?:withdrawn|retracted)|did not attend"
    ),
    NOT_INTERPRETED: (
        r"\b(?:stor(?:age|ed?)|archiv\w+|reference|comparison)(?: purposes)?[ -]only|for (?:storage|archiv\w+)"
        rf"|(?:^|{_EXAM}\b.{{0,80}})\bnot (?:been |be )?(?:formally )?(?:interpreted|reported|read)\b(?! (?:before|as))"
        r"|no (?:\w+ )?(?:report|interpretation|reading) (?:will|is|was|has|required|issued|provided)"
        r"|auto-?\s?(?:finali[sz]ed|reported)|non-?reportable"
    ),
    NON_DIAGNOSTIC: (
        r"\bnon[ -]?diagnostic|not (?:of )?diagnostic(?! (?:of|for))|un(?:readable|interpretable)"
        rf"|(?:{_EXAM}|lungs|chest)\b.{{0,30}}(?:cannot|could not) be (?:interpreted|read|reported)"
        r"|(?:lungs|chest) (?:cannot|could not) be (?:assessed|evaluated)"
        r"|(?:inadequate|insufficient|unsuitable) for (?:diagnos|interpret|report)|precludes? (?:any )?interpretation"
    ),
}
_DISCLAIMER = {cause: re.compile(words) for cause, words in _DISCLAIMERS.items()}
# Each of those holds one of these, which are much quicker to search for.
_MAY_DISCLAIM = re.compile(
    "not |only|stor|archiv|cancel|abort|aband|void|patient|error|report|interpret|read|diagnos|auto"
)
_OTHER_FILM = re.compile(r"\b(?:lateral(?<!and lateral)|prior|previous\w*|earlier|ct|biopsy|surgery)\b|^comparison")


@lru_cache(maxsize=1 << 14)
def _signs(sentence: str) -> int:
    """How many findings a sentence asserts, doubts or denies."""
    return sum(mark_of(sentence, *sign.span(), PRESENT) in MARKS for sign in _SIGN.finditer(sentence))


@lru_cache(maxsize=1 << 14)
def _gives_state(sentence: str) -> bool:
    if re.search(r"\b(?:if|(?:evaluate|assess) for|rule out|history|see|refer|no new)\b|\?|: ?no$", sentence):
        return False
    return bool(_ALL_NORMAL.search(sentence) or (_PART_OF_CHEST.search(sentence) and _STATE.search(sentence)))


def names_sign(sentence: str) -> bool:
    return _SIGN.search(sentence) is not None


def describes_chest(sentences: Sequence[str]) -> bool:
    """This and the functions below take lower case."""
    return any(map(_gives_state, sentences)) or any(map(_signs, sentences))


def is_other_part(text: str) -> bool:
    return not _IS_CHEST.search(text) and _OTHER_PART.search(text) is not None


def _disclaimer(sentence: str) -> str:
    causes = (cause for cause, words in _DISCLAIMER.items() if words.search(sentence))
    return next((cause for cause in causes if "patient" in sentence or not _OTHER_FILM.search(sentence)), "")


def disclaimer(text: str) -> str:
    """The cause, if a text says that nobody read this film."""
    sentences = re.split(r"\. |\n", text) if _MAY_DISCLAIM.search(text) else []
    return next(filter(None, map(_disclaimer, sentences)), "")


def leaves_rest_unsaid(sentences: Sequence[str]) -> bool:
    """Whether it refers to an earlier report for what it does not mention."""
    comparing = [each[-200:] for each in sentences if re.search(r"change|stable|similar|as |same|new", each)]
    if any(map(_REST_UNCHANGED.search, comparing)):
        return True
    # "No change" may also sum up a full description.
    return any(map(_ALL_UNCHANGED.search, comparing)) and not (
        any(map(_gives_state, sentences)) or sum(map(_signs, sentences)) >= _SIGNS_OF_A_FULL_REPORT
    )
