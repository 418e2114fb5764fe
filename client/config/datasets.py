"""`datasets:` in site.yaml: named filters over a site's films, of which a job may choose one."""

import datetime
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from cxrfed.client.config.pacs_settings import Names
from cxrfed.common.fields import Checked

T = TypeVar("T")

_SEXES = {"f": "female", "female": "female", "m": "male", "male": "male", "o": "other", "other": "other"}
_MOST_LETTERS = 400


def _span(text: str, first: Callable[[str], T], last: Callable[[str], T]) -> tuple[T | None, T | None]:
    """`A..B`, `A..`, `..B` or `A`. Both ends are inside."""
    low, dots, high = (part.strip() for part in text.partition(".."))
    if not (low or high):
        raise ValueError
    high = high if dots else low
    return first(low) if low else None, last(high) if high else None


def _day(text: str, in_the_year: str) -> datetime.date:
    return datetime.date.fromisoformat(f"{text}-{in_the_year}" if re.fullmatch(r"\d{4}", text) else text)


@dataclass(frozen=True)
class DataSet(Checked):
    """A film is in it if it fits every key. One whose value is unknown does not."""

    age: str | None = None
    sex: Names = ()
    view: Names = ()
    date: str | None = None
    only: dict[str, Names] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, example in (
            ("age", "whole years, as in 18..64, 18.. or ..17"),
            ("date", "days as in 2023-01-01..2024-12-31"),
        ):
            try:
                low, high = self.ages if key == "age" else self.days
            except ValueError:
                raise ValueError(f"{key}: write {example}") from None
            if low > high or (key == "age" and low == high):  # type: ignore[operator]
                raise ValueError(f"{key}: ends before it starts")
        if not {each.casefold() for each in self.sex} <= _SEXES.keys():
            raise ValueError("sex: write female, male or other")
        if not self.views <= {"PA", "AP"}:
            raise ValueError("view: write PA or AP")
        if len(str(self)) > _MOST_LETTERS:
            raise ValueError(f"is over {_MOST_LETTERS} characters long. Use `*`, or a column that marks its films")

    @cached_property
    def ages(self) -> tuple[float, float]:
        """From the first, up to but not including the second."""
        low, high = _span(self.age, int, int) if self.age else (None, None)
        return low or 0, math.inf if high is None else high + 1

    @cached_property
    def days(self) -> tuple[datetime.date, datetime.date]:
        low, high = _span(self.date or "0001..", lambda text: _day(text, "01-01"), lambda text: _day(text, "12-31"))
        return low or datetime.date.min, high or datetime.date.max

    @cached_property
    def sexes(self) -> set[str]:
        return {_SEXES[each.casefold()] for each in self.sex}

    @cached_property
    def views(self) -> set[str]:
        return {each.upper() for each in self.view}

    def __str__(self) -> str:
        """What the coordinator, the report and the model's card are told."""
        keys = {"age": self.age, "sex": " or ".join(self.sex), "view": " or ".join(self.view), "date": self.date}
        said = [f"{key} {value}" for key, value in keys.items() if value]
        said += [f"{column} is {' or '.join(values)}" for column, values in self.only.items()]
        return "; ".join(said) or "all films"
