"""One report to a mark for each finding."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cxrfed.client.labels import report_evidence as evidence
from cxrfed.client.labels.report_cues import ABSENT, PRESENT, UNCERTAIN, UNSAID, marks
from cxrfed.client.labels.report_language import is_english, respelt
from cxrfed.client.labels.report_lines import unwrapped
from cxrfed.client.labels.report_markup import DamagedMarkup, plain_text
from cxrfed.client.labels.report_phrases import Finding
from cxrfed.client.labels.report_versions import ADDENDUM, Version, versions

MAX_REPORT = 20_000  # characters
_MAX_WITH_MARKUP = 5 * MAX_REPORT
EMPTY = "empty"
NOT_ENGLISH = "not in English"
TOO_LONG = f"over {MAX_REPORT:,} characters"
DAMAGED = "damaged markup"

_STRONGEST_FIRST = (PRESENT, UNCERTAIN, ABSENT, UNSAID)
_RETRACTS = re.compile(
    r"\b(?:errors?|erroneous\w*|incorrect\w*|mistake\w*|wrong\w*|disregard\w*|ignore\w*|retract(?:ed)?|withdrawn"
    r"|delete\w*|skin ?fold|art[ie]fact\w*|(?<!there )(?:is|was|are|were) (?:actually|in fact|instead)"
    r"|(?:described|reported|mentioned)\b.* (?:represents?|is due to|is an?))\b|(?:read|say|said|stated?|to)$"
)
_REPLACES = re.compile(
    r"\b(?:replaces|supersedes|disagree)\b|\bnormal (?:chest|study|exam|film)|\b(?:chest|study|film) is normal"
)
_AGREES = re.compile(r"\b(?:agree|concur)\w*|\bas above\b")


class Mention(NamedTuple):
    mark: int
    sentence: str


def _lower(sentence: str) -> str:
    return sentence.lower().rstrip(" .")


@lru_cache(maxsize=1 << 14)  # reports share many of their sentences
def _marks(sentence: str, following: str, findings: tuple[Finding, ...]) -> list[tuple[int, int]]:
    """The place of each finding that the sentence names, and its mark."""
    text = _lower(sentence)
    corrected = respelt(text, findings)
    found = []
    for place, finding in enumerate(findings):
        if not finding.stems.search(text) and corrected == text:
            continue
        if sure := marks(text, following, finding):
            found += [(place, mark) for mark in sure]
        elif corrected != text:
            found += [(place, UNCERTAIN if mark == PRESENT else mark) for mark in marks(corrected, following, finding)]
    return found


def _mentions(version: Version, findings: tuple[Finding, ...]) -> list[list[Mention]]:
    """For each finding."""
    found: list[list[Mention]] = [[] for _ in findings]
    for sentence, following in zip(version.sentences, [*version.sentences[1:], ""]):
        goes_on = following.lower().startswith(("this ", "these ", "it ", "they "))
        for place, mark in _marks(sentence, _lower(following) if goes_on else "", findings):
            found[place].append(Mention(mark, sentence))
    return found


def _strongest(mentions: Sequence[Mention]) -> Mention | None:
    return min(mentions, key=lambda each: _STRONGEST_FIRST.index(each.mark), default=None)


def _contradicts(one: Mention, other: Mention) -> bool:
    """As "no effusion" does "small left effusion", which "no right effusion" and "no large effusion" do not."""
    denial, call = (one, other) if one.mark == ABSENT else (other, one)
    if denial.mark != ABSENT or call.mark not in (PRESENT, UNCERTAIN):
        return False
    denied, called = (set(re.findall(r"\w+", each.sentence.lower())) for each in (denial, call))
    sides = [words & {"left", "right"} for words in (denied, called)]
    return not (all(sides) and sides[0].isdisjoint(sides[1])) and not (denied - called) & {"large", "tension"}


def _first_reading(mentions: Sequence[Mention], may_conflict: bool) -> Mention | None:
    said = _strongest(mentions)
    if said and may_conflict and any(_contradicts(said, each) for each in mentions):
        return Mention(UNCERTAIN, said.sentence)
    return said


def _revised(earlier: Mention, mentions: Sequence[Mention], doubts_the_rest: bool) -> Mention:
    """What a later version makes of an earlier one's mark. It may quote the words that it takes back."""
    if changed := _strongest([each for each in mentions if _contradicts(earlier, each)]):
        return changed
    is_called = earlier.mark in (PRESENT, UNCERTAIN)
    alike = [each for each in mentions if not is_called or each.mark in (PRESENT, UNCERTAIN)]
    upheld = _strongest([each for each in alike if not _RETRACTS.search(_lower(each.sentence))])
    if upheld:
        return earlier if upheld.mark == UNSAID else upheld
    if alike or (is_called and doubts_the_rest):
        return Mention(UNCERTAIN, (alike or [earlier])[0].sentence)
    return earlier


def _doubts_the_rest(version: Version) -> bool:
    """Whether a version's silence about an earlier finding may take it back."""
    said = [_lower(each) for each in version.sentences]
    if version.rank < ADDENDUM:
        return evidence.describes_chest(said) and not any(map(_AGREES.search, said))
    return any(map(_REPLACES.search, said)) or (
        any(map(_RETRACTS.search, said)) and not any(map(evidence.names_sign, said))
    )


def _decided(found: Sequence[Version], findings: tuple[Finding, ...], may_conflict: bool) -> list[Mention | None]:
    decided: list[Mention | None] = [None] * len(findings)
    for version in found:
        doubts_the_rest = any(decided) and _doubts_the_rest(version)
        decided = [
            _revised(earlier, mentions, doubts_the_rest)
            if earlier
            else _first_reading(mentions, may_conflict or version.rank >= ADDENDUM)
            for earlier, mentions in zip(decided, _mentions(version, findings))
        ]
    return decided


def _why_silence_is_unclear(found: Sequence[Version], findings: tuple[Finding, ...]) -> str:
    if evidence.is_other_part("".join(version.text for version in found).lower()):
        return evidence.OTHER_PART
    for version in reversed(found):
        if cause := evidence.disclaimer(version.text.lower()):
            return cause
        said = [respelt(_lower(each), findings) for each in version.sentences]
        if evidence.describes_chest(said):
            return evidence.UNCHANGED if evidence.leaves_rest_unsaid(said) else ""
    return evidence.NO_DESCRIPTION


def _answer(mention: Mention | None, cause: str) -> tuple[int, str]:
    overruled = cause in (evidence.OTHER_PART, evidence.CANCELLED, evidence.NOT_INTERPRETED) or (
        cause == evidence.NON_DIAGNOSTIC and mention and mention.mark == ABSENT
    )
    if mention and not overruled:
        return UNCERTAIN if mention.mark == UNSAID else mention.mark, mention.sentence
    return (UNCERTAIN, f"(not read: {cause})") if cause else (ABSENT, "")


def read_report(
    texts: Sequence[str], findings: Sequence[Finding], *, may_conflict: bool = False
) -> tuple[list[tuple[int, str]], str]:
    """Each finding's mark and sentence, and the cause if the report's silence does not mean absent.

    With `may_conflict`, the texts may be several readings, so a finding that is both asserted and denied is uncertain.
    """
    findings = tuple(findings)
    decided: list[Mention | None] = [None] * len(findings)
    try:
        plain = list(map(plain_text, texts)) if sum(map(len, texts)) <= _MAX_WITH_MARKUP else texts
    except DamagedMarkup:
        return [_answer(None, DAMAGED)] * len(findings), DAMAGED
    if sum(map(len, plain)) > MAX_REPORT:
        cause = TOO_LONG
    else:
        found = versions([unwrapped(text) for text in plain if text])
        if not (said := [sentence for version in found for sentence in version.sentences]):
            cause = EMPTY
        elif not is_english(said, findings):
            cause = NOT_ENGLISH
        else:
            decided, cause = _decided(found, findings, may_conflict), _why_silence_is_unclear(found, findings)
    return [_answer(mention, cause) for mention in decided], cause
