"""The phrases by which a report names each finding, from the task files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from cxrfed.common.complaints import complaints
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import PACKAGED, read_task, read_task_values, task_file
from cxrfed.common.task.task import squash

Kind = Literal["present", "uncertain", "absent", "ignore", "explained"]
_Lists = dict[Kind, Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=500)]]
_FILE = TypeAdapter(
    dict[
        str, Annotated[_Lists, BeforeValidator(lambda value: {"present": value} if isinstance(value, list) else value)]
    ]
)
_WORD = r"\w[\w'.]*\*?"
_PHRASE = re.compile(rf"{_WORD}(?:(?:[-/]| +(?:\.\.\. +)?){_WORD})*")
_MAX_GAPS = 2
# Up to six words, none of which turns to another subject. "Stable, but still enlarged" keeps its subject.
_GAP = (
    r"(?:[ :-]+(?!(?:with|without|but|normal|unremarkable|borders?|and (?:the|no|there))\b)\w+){0,6}?"
    r"(?:(?:,|,? but)(?: (?:is|appears|remains|still|again|\w+ly)){0,3})?"
)


@dataclass(frozen=True, eq=False)
class Finding:
    name: str
    words: frozenset[str]  # of its name and synonyms
    patterns: dict[Kind, re.Pattern[str]]
    stems: re.Pattern[str]  # quick to search for, and found wherever a phrase is


def _stems(phrases: Iterable[str]) -> re.Pattern[str]:
    first_words = (choice for phrase in phrases for choice in phrase.lower().split()[0].split("/"))
    return re.compile("|".join(sorted({re.escape(re.split(r"[-*]", word)[0]) for word in first_words})))


def _pattern(phrases: Iterable[str]) -> re.Pattern[str]:
    def word(text: str) -> str:
        choices = re.escape(text).replace("/", "|").replace(r"\*", r"\w*").replace(r"\-", "[ -]?")
        return _GAP if text == "..." else rf"[ :-]*\b(?:{choices})(?:e?s)?\b"

    longest_first = sorted({phrase.lower() for phrase in phrases}, key=lambda text: (-len(text.split()), text))
    choices = ("".join(map(word, phrase.split())).removeprefix(r"[ :-]*\b") for phrase in longest_first)
    return re.compile(rf"\b(?:{'|'.join(choices) or '(?!)'})")


def _phrases_in(file: Path, names: Iterable[str]) -> dict[str, _Lists]:
    try:
        phrases = _FILE.validate_python(read_task_values(file).get("phrases") or {})
    except ValidationError as error:
        remedy = "docs/report-text.md has an example."
        raise InputError(*(f"{file}: phrases: {line} {remedy}" for line in complaints(error))) from error
    for name, lists in phrases.items():
        if name not in names:
            raise InputError(f"{file}: has phrases for {name!r}, which is not a finding. Add it under `findings:`.")
        for phrase in (phrase for each in lists.values() for phrase in each):
            if not _PHRASE.fullmatch(phrase) or phrase.count("...") > _MAX_GAPS:
                raise InputError(
                    f"{file}: {phrase!r} is not a valid phrase. Use words, `/` between choices, `*` at a word's end, "
                    f"and at most {_MAX_GAPS} of ` ... ` between words."
                )
    return phrases


def load_findings(names: list[str] | None, task_name: str | None) -> list[Finding]:
    """Those named, or else the task's. A finding has the phrases that any task gives it under any of its names."""
    if not names and not task_name:
        raise InputError("No finding is named. Add --findings, as in --findings effusion,cardiomegaly, or --task.")
    own = [task_file(task_name)] if task_name else []
    known: list[tuple[str, set[str], _Lists]] = []
    words: dict[str, set[str]] = defaultdict(set)  # by squashed spelling
    for file in dict.fromkeys([*own, *sorted(PACKAGED.glob("*.yaml"))]):
        task = read_task(file)
        diseases = [task.classes[index] for index in task.named if index != task.healthy]
        names = names or diseases
        phrases = _phrases_in(file, diseases)
        for name in diseases:
            spellings, lists = [name, *task.synonyms.get(name, ())], phrases.get(name, {})
            present = [*(each.replace("_", " ") for each in spellings), *lists.get("present", [])]
            for spelling in spellings:
                words[squash(spelling)].update(re.findall(r"[a-z]+", spelling.lower()))
            known.append((name, set(map(squash, spellings)), {**lists, "present": present}))
    findings = []
    for name in dict.fromkeys(names or ()):
        same = {each for _, spellings, _ in known if squash(name) in spellings for each in spellings}
        if not same:
            choices = ", ".join(sorted({each for each, _, _ in known}))
            raise InputError(f"--findings: {name!r} is unknown. Choose from {choices}, or give your own --task FILE.")
        merged: _Lists = {kind: [] for kind in get_args(Kind)}
        for kind, each in (item for _, spellings, lists in known if spellings & same for item in lists.items()):
            merged[kind] += each
        patterns = {kind: _pattern(each) for kind, each in merged.items()}
        stems = _stems(merged["present"] + merged["uncertain"] + merged["absent"])
        findings.append(Finding(name, frozenset(word for each in same for word in words[each]), patterns, stems))
    return findings
