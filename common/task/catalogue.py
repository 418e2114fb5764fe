"""Tasks by name, from a YAML file, or from the shorthands `classes` and `findings`."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from cxrfed import configs
from cxrfed.common.complaints import complaints
from cxrfed.common.errors import InputError
from cxrfed.common.storage import to_plain, type_adapter
from cxrfed.common.task.calls import NO_FINDING, UNDECIDED
from cxrfed.common.task.task import Question, Task, squash
from cxrfed.common.text_yaml import TextLoader, parse_yaml

PACKAGED = Path(configs.__file__).parent / "task"
NO_HEALTHY_CLASS = "none"
_MAX_BYTES = 100_000
_MAX_COMPLAINTS = 10
_WORDS_FOR_HEALTHY = ("normal", "healthy", "no finding", "no findings", "negative", "control", "controls", "absent")


def _checked(values: dict[str, Any], source: object) -> Task:
    try:
        return type_adapter(Task).validate_python(values)
    except ValidationError as error:
        if names := [each["input"] for each in error.errors() if each["type"] == "string_pattern_mismatch"]:
            remedy = "Use letters, digits, spaces and hyphens, and at most 60 of them."
            raise InputError(f"{source}: {names[0][:80]!r} cannot be a name. {remedy}") from error
        lines = [f"{source}: {line}" for line in complaints(error)[:_MAX_COMPLAINTS]]
        raise InputError(*lines, "docs/tasks.md has examples.") from error


def task_file(name: str, user_folder: Path | None = None) -> Path:
    """A packaged task's, one in `task/` of the user's Hydra folder, or the file of that path."""
    folders = [PACKAGED, *([user_folder / "task"] if user_folder else [])]
    files = {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}
    if name not in files and not Path(name).expanduser().is_file():
        raise InputError(f"task={name}: unknown task. Choose one of {', '.join(files)}, or give a YAML file's path.")
    return files.get(name) or Path(name).expanduser()


def read_task_values(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file}: is over 100 kB, the limit for a task. docs/tasks.md has examples.")
        content = file.read_bytes()
        values = parse_yaml(content, file)
        # A few of them can stand for millions of words.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, TextLoader)):
            raise InputError(f"{file}: repeats a value with *NAME. Write the value out.")
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). Check its permissions.") from error
    if not isinstance(values, dict) or not (values.get("questions") or values.get("findings")):
        raise InputError(f"{file}: has no `questions:` or `findings:`. docs/tasks.md has examples.")
    return values


def read_task(file: Path) -> Task:
    values = read_task_values(file)
    values.pop("phrases", None)  # for reading reports at a hospital; they never travel
    if values.pop("format", "1") != "1":
        raise InputError(f"{file}: is from a newer cxrfed. Upgrade to use this task.")
    questions, findings = values.get("questions", []), values.pop("findings", [])
    if not (isinstance(questions, list) and isinstance(findings, list) and all(type(each) is str for each in findings)):
        raise InputError(f"{file}: `questions:` is a list, and `findings:` a list of names. Write a list as [a, b].")
    task = _checked(values | {"questions": [*questions, *map(_finding, findings)]}, file)
    for question in task.questions:
        if not (question.given or question.positive) and len(question.answers) == 2:
            raise InputError(f"{file}: does not say which answer to {question.name} is the disease. Add `positive:`.")
    _check_words(task, file)
    return task


def _check_words(task: Task, file: Path) -> None:
    """A slip here would give films the wrong label, or none."""
    for name in (*task.synonyms, *task.includes, *(word for words in task.includes.values() for word in words)):
        if task.find_label(name) is None:
            raise InputError(f"{file}: {name!r} is not an answer or finding of this task. Correct or remove it.")
    for name, words in task.synonyms.items():
        if shared := [word for word in words if task.find_label(word) != task.find_label(name)]:
            raise InputError(f"{file}: {shared[0]!r} means both {name} and another label. Keep it for one of them.")


def _finding(name: str) -> dict[str, Any]:
    if squash(name) in (NO_FINDING, UNDECIDED):
        raise InputError(f"findings: {name!r} is the model's word for a film with no finding called. Leave it out.")
    return to_plain(Question.of_finding(name))


def default_task_name() -> str:
    return str(yaml.safe_load((PACKAGED.parent / "config.yaml").read_bytes())["task"])


@cache
def default_task() -> Task:
    return read_task(task_file(default_task_name()))


@cache
def packaged_tasks() -> dict[str, Task]:
    return {file.stem: read_task(file) for file in sorted(PACKAGED.glob("*.yaml"))}


def _known_spellings(name: str) -> tuple[str, ...]:
    """All that the packaged tasks call the same thing."""
    groups = [(key, *words) for task in packaged_tasks().values() for key, words in task.synonyms.items()]
    return tuple(dict.fromkeys(word for group in groups if squash(name) in map(squash, group) for word in group))


def is_among(name: str, words: Sequence[str | None]) -> bool:
    return not {squash(word) for word in words if word}.isdisjoint(map(squash, (name, *_known_spellings(name))))


def _is_packaged_class(name: str) -> bool:
    return is_among(name, [each for task in packaged_tasks().values() for each in task.names])


def _denies(name: str, other: str) -> bool:
    """A disease denies nothing, even if it is also spelt "non-covid pneumonia"."""
    denials = [f"{word} {each}" for word in ("non", "not", "no") for each in (other, *_known_spellings(other))]
    return is_among(name, denials) and not _is_packaged_class(name)


def healthy_class(classes: Sequence[str], stated: str | None = None) -> str | None:
    """By name, and never by place. None if all are diseases."""
    if stated:
        if stated not in (*classes, NO_HEALTHY_CLASS):
            raise InputError(f"healthy={stated}: is not a class. Choose one of {', '.join(classes)}, or none.")
        return stated if stated in classes else None
    found = [name for name in classes if is_among(name, _WORDS_FOR_HEALTHY)]
    if not found and len(classes) == 2:
        found = [name for name, other in (classes, classes[::-1]) if _denies(name, other)]
    if len(found) == 1:
        return found[0]
    if not found and all(map(_is_packaged_class, classes)):
        return None
    raise InputError(
        f"classes: it is not clear which of {', '.join(classes)} is healthy. Add healthy=NAME, or healthy=none if all "
        "are diseases. In `flwr-client check`, write --healthy NAME."
    )


def _positive_among(names: Sequence[str]) -> str | None:
    """The first that a packaged task of classes singles out, the default task's before any other."""
    tasks = [task for task in (default_task(), *packaged_tasks().values()) if not task.findings]
    wanted = [task.classes[index] for task in tasks for index in task.positives]
    return next((name for each in wanted for name in names if is_among(name, [each])), None)


def _synonyms(classes: Sequence[str], healthy: str | None) -> dict[str, tuple[str, ...]]:
    synonyms = {name: _known_spellings(name) for name in classes}
    if healthy and is_among(healthy, _WORDS_FOR_HEALTHY):
        synonyms[healthy] = _known_spellings(_WORDS_FOR_HEALTHY[0])
    for name, other in ((name, other) for name in classes for other in classes if name != other):
        denials = [word for each in _known_spellings(other) for word in _known_spellings(f"non-{each}")]
        if len(classes) > 2 and denials:
            synonyms[denials[0]] = tuple(dict.fromkeys([*denials[1:], f"non-{other}"]))
        elif len(classes) == 2:
            synonyms[name] += tuple(denials)
        if len(classes) == 2 and _denies(name, other):
            # Where a class only denies the other, it covers whatever else a packaged task sets beside that one.
            for task in packaged_tasks().values():
                if (label := task.find_label(other)) is not None and not task.findings:
                    rivals = (each for each in task.classes if each != task.labels[label])
                    synonyms[name] += tuple(word for each in rivals for word in (each, *_known_spellings(each)))
    return {name: tuple(dict.fromkeys(words)) for name, words in synonyms.items() if words}


def task_of_classes(classes: Sequence[str], healthy: str | None = None) -> Task:
    """Healthy against sick, and then among the sick. Without a healthy class, one question."""
    if len(classes) < 2:
        raise InputError("classes: name at least two, as in classes=[normal,tuberculosis].")
    well = healthy_class(classes, healthy)
    sick = [name for name in classes if name != well]
    among_sick = {"name": "disease", "answers": sick, "positive": _positive_among(sick)}
    if well is None:
        questions = [among_sick]
    elif len(sick) == 1:
        questions = [{"name": "illness", "answers": [well, *sick], "positive": sick[0]}]
    else:
        either = "any disease" if "sick" in map(squash, classes) else "sick"
        questions = [{"name": "illness", "answers": [well, either], "positive": either}, among_sick | {"given": either}]
    includes = {
        name: tuple(other for other in sick if is_among(other, words))
        for task in packaged_tasks().values()
        for key, words in task.includes.items()
        for name in sick
        if is_among(name, [key])
    }
    values = {"questions": questions, "classes": classes, "synonyms": _synonyms(classes, well), "includes": includes}
    task = _checked(values | {"has_healthy": well is not None}, "classes")
    return next((each for each in packaged_tasks().values() if asks_the_same(each, task)), task)


def asks_the_same(one: Task, other: Task) -> bool:
    def asked(task: Task) -> object:
        return task.classes, [(each.answers, each.given, each.positive, each.is_finding) for each in task.questions]

    return asked(one) == asked(other) and one.healthy == other.healthy


def task_of_findings(findings: Sequence[str]) -> Task:
    synonyms = {name: words for name in findings if (words := _known_spellings(name))}
    return _checked({"questions": list(map(_finding, findings)), "synonyms": synonyms}, "findings")


def choose_task(
    name: str | None = None,
    classes: Sequence[str] | None = None,
    findings: Sequence[str] | None = None,
    healthy: str | None = None,
    user_folder: Path | None = None,
) -> Task:
    """From whichever of the three a user gave."""
    if sum(each is not None for each in (name, classes, findings)) > 1:
        raise InputError("task, classes and findings: each says what is predicted. Give only one of them.")
    if classes is not None:
        return task_of_classes(classes, healthy)
    if healthy:
        raise InputError("healthy: names one of `classes`, which is not set. Give both, or neither.")
    if findings is not None:
        return task_of_findings(findings)
    return read_task(task_file(name, user_folder)) if name else default_task()


def names_in(text: str | None) -> list[str] | None:
    """From an option such as `--findings a,b`."""
    return None if text is None else [name.strip() for name in re.sub(r"^\[|\]$", "", text).split(",") if name.strip()]
