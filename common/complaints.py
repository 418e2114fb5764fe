"""Why a setting is refused, in plain words. No value is quoted, since it may be a password."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

# By pydantic's name for the error, or by the first word of that.
_CAUSES = {
    "int": "must be a whole number",
    **dict.fromkeys(("float", "finite"), "must be a number, such as 0.5"),
    "bool": "must be true or false",
    **dict.fromkeys(("tuple", "list"), "must be a list, such as [a, b]"),
    **dict.fromkeys(("dict", "dataclass"), "must be written as `name: value` pairs, with a space after each colon"),
    "missing": "is missing",
    "string_type": "must be one word or text",
    "string_pattern_mismatch": "is not an allowed value. Check its spelling",
}
# Pydantic adds these to the place: the type that it tried, or `[key]`.
_NO_PLACE = re.compile(r"bool|str|float|[a-z-]*\[.*\]")


def closest(setting: str, known: Sequence[str]) -> str | None:
    """Of dotted names. One that only stands in another group comes before one that is spelt alike."""
    elsewhere = [each for each in known if each.rpartition(".")[2] == setting.rpartition(".")[2]]
    return next(iter(elsewhere or difflib.get_close_matches(setting, known, n=1, cutoff=0.8)), None)


def _cause(item: Mapping[str, Any], place: str, known: Sequence[str]) -> str:
    if item["type"] == "unexpected_keyword_argument":
        group, _, name = (closest(place, known) or "").rpartition(".")
        under = f", indented under `{group}:`" if group else ", not indented" * ("." in place)
        return f"unknown setting. Did you mean `{name}:`{under}?" if name else "unknown setting. Correct or remove it"
    plain = _CAUSES.get(item["type"]) or _CAUSES.get(item["type"].partition("_")[0])
    return plain or re.sub(r"^\w+ should", "must", item["msg"].removeprefix("Value error, "))


def complaints(error: ValidationError, known: Sequence[str] = ()) -> list[str]:
    """One line for each setting. `known` are the dotted names to suggest for a misspelt one."""
    causes: dict[str, list[str]] = {}
    for item in error.errors():
        place = ".".join(part for part in map(str, item["loc"]) if not _NO_PLACE.fullmatch(part))
        causes.setdefault(place, []).append(_cause(item, place, known))
    lines = (f"{place}: {', or '.join(each)}".removeprefix(": ") for place, each in causes.items())
    return [line.replace(", or must be ", ", or ") + ("" if line.endswith("?") else ".") for line in lines]
