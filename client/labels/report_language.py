"""Whether a report is in English.

A language model alone takes "Normal." for Turkish and "No pneumothorax." for Latin. So a text that it does not call
English gets a second chance from a dictionary.
"""

import re
from collections.abc import Sequence
from functools import cache

import py3langid
from spellchecker import SpellChecker

from cxrfed.client.labels.report_phrases import Finding

# Radiology's English, which a general dictionary lacks. The endings are those of no other language.
_JARGON = re.compile(
    r"x+|\w+(?:ed|ies|ous|ly|omy|pathy|osis|ness|ity|ification)|(?:bi|supra|peri|retro|infra|para)?(?:basal|basilar|apical|hilar)"
    r"|(?:cardio|pneumo)?mediastin(?:al|um)|hemi(?:diaphragm|thorax)s?|costophrenic|vasculature|(?:hyp[oe]r?)\w+(?:tion|sion)"
    r"|\w+cardiac|intrathoracic|cardiothoracic|subsegmental|lingular?|parenchymal?|situ|pectus|excavatum|osteopenia"
    r"|osteophytes?|midlungs?|thoracolumbar|pneumoperitoneum|eventration|consolidations|calcifications|hyperlucent|cavitary"
    r"|nad|wnl|cxr|copd|chf|ccf|cabg|ett|ngt|picc|cvc|svc|ptx|ctr|[rl][uml][lz]|ap|pa|[cm]m|neg|abn|nml"
)
# Short words of other languages that turn a sentence's sense, or that the dictionary also has.
_FOREIGN = {"kein", "keine", "ohne", "pas", "sans", "aucun", "droit", "gauche", "sin", "hay", "sem", "senza", "geen"}


@cache
def _dictionary() -> SpellChecker:
    return SpellChecker(language="en")


def _reads_as_english(words: list[str], findings: Sequence[Finding], most_unknown: float) -> bool:
    unknown = [
        word
        for word in words
        if (len(word) < 2 and word not in "axt") or (word not in _dictionary() and not _JARGON.fullmatch(word))
        if not any(finding.patterns["present"].fullmatch(word) for finding in findings)
    ]
    return len(unknown) <= most_unknown * len(words) or py3langid.classify(" ".join(words))[0] == "en"


def is_english(sentences: Sequence[str], findings: Sequence[Finding]) -> bool:
    words = [re.findall(r"[^\W\d_]+(?:'[st])?", sentence) for sentence in sentences]
    whole = [word.lower() for each in words for word in each]
    # One sentence may be in another language. Its words in lower case tell, since the others may be names.
    parts = [lower for each in words if len(lower := [word for word in each if word.islower()]) >= 4]
    has_foreign_word = any(len(each) > 1 and not _FOREIGN.isdisjoint(map(str.lower, each)) for each in words)
    return (
        not has_foreign_word
        and _reads_as_english(whole, findings, 0.3)
        and all(_reads_as_english(each, findings, 0.5) for each in parts)
    )
