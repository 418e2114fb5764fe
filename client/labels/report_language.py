"""Whether a report is in English, and which of its words are a finding's name misspelt.

A language model alone takes "Normal." for Turkish and "No pneumothorax." for Latin. So a text that it does not call
English gets a second chance from a dictionary.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise

import py3langid
from spellchecker import SpellChecker

from cxrfed.client.labels.report_phrases import Finding

# Radiology's English, which a general dictionary lacks. The endings are those of no other language.
_JARGON = re.compile(
    r"x+|\w+(?:ed|ies|ous|ly|omy|pathy|osis|ness|ity|ification)|(?:bi|supra|peri|retro|infra|para)?(?:basal|basilar|apical|hilar)"
    r"|(?:cardio|pneumo)?mediastin(?:al|um)|hemi(?:diaphragm|thorax)s?|costophrenic|vasculature|(?:hyp[oe]r?)\w+(?:tion|sion)"
    r"|\w+cardiac|intrathoracic|cardiothoracic|subsegmental|lingular?|parenchymal?|situ|pectus|excavatum|osteopenia"
    r"|osteophytes?|midlungs?|thoracolumbar|pneumoperitoneum|eventration|consolidations|calcifications|hyperlucent|cavitary"
    r"|nad|wnl|cxr|copd|chf|ccf|cabg|ett|ngt|picc|cvc|svc|ptx|ctr|[rl][uml][lz]|ap|pa|[cm]m|neg|abn|nml|pos|ve"
)
# Short words of other languages that turn a sentence's sense, or that the dictionary also has.
_FOREIGN = {"kein", "keine", "ohne", "pas", "sans", "aucun", "droit", "gauche", "sin", "hay", "sem", "senza", "geen"}
_SHORTEST_NAME = 4
_WORD = re.compile("[a-z]+")


@cache
def _dictionary() -> SpellChecker:
    return SpellChecker(language="en")


@lru_cache(maxsize=8)
def _misspellings(findings: tuple[Finding, ...]) -> dict[str, str]:
    """The words of the findings' names, by each spelling with one letter wrong, missing, added or out of place."""
    names = {word for finding in findings for word in finding.words if len(word) >= _SHORTEST_NAME}
    found = {
        wrong: name
        for name in sorted(names)
        for form in (name, f"{name}s" if not name.endswith("s") else f"{name}es")
        for wrong in _dictionary().edit_distance_1(form)
        # Dictation turns "nodule" into "module", but "pass" is no "mass".
        if len(name) > _SHORTEST_NAME or wrong not in _dictionary()
    }
    return {wrong: name for wrong, name in found.items() if wrong not in names and wrong.removesuffix("s") not in names}


@lru_cache(maxsize=8)
def _split_names(findings: tuple[Finding, ...]) -> frozenset[tuple[str, str]]:
    words = {word for finding in findings for word in finding.words if len(word) > _SHORTEST_NAME}
    return frozenset((word[:at], word[at:]) for word in words for at in range(2, len(word) - 1))


@lru_cache(maxsize=1 << 14)
def respelt(sentence: str, findings: tuple[Finding, ...]) -> str:
    """A lower-case sentence with the findings' names put right, also where they are split as in "pneumo thorax"."""
    words, names = _WORD.findall(sentence), _misspellings(findings)
    for start, end in _split_names(findings).intersection(pairwise(words)):
        sentence = re.sub(rf"\b{start}[ -]{end}\b", start + end, sentence)
    return sentence if names.keys().isdisjoint(words) else _WORD.sub(lambda word: names.get(word[0], word[0]), sentence)


@lru_cache(maxsize=1 << 14)
def _is_known(word: str, findings: tuple[Finding, ...]) -> bool:
    if len(word) < 2:
        return word in "aixtyn"
    is_phrase = any(finding.patterns["present"].fullmatch(word) for finding in findings)
    return is_phrase or word in _dictionary() or _JARGON.fullmatch(word) is not None


def _reads_as_english(words: list[str], findings: tuple[Finding, ...], most_unknown: float) -> bool:
    unknown = [word for word in words if not _is_known(word, findings)]
    # Without an English word beside it, a misspelt name may as well be another language's.
    if unknown and set(words).difference(unknown, ["no"], *(finding.words for finding in findings)):
        unknown = [word for word in unknown if word not in _misspellings(findings)]
    return len(unknown) <= most_unknown * len(words) or py3langid.classify(" ".join(words))[0] == "en"


def is_english(sentences: Sequence[str], findings: tuple[Finding, ...]) -> bool:
    text = " ".join(sentences).lower()
    if text.isascii() and all(_is_known(word, findings) and word not in _FOREIGN for word in set(_WORD.findall(text))):
        return True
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
