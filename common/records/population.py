"""Whom a site trains on, as far as it says."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field

from cxrfed.common.fields import Checked

View = Literal["PA", "AP"]
VIEWS: tuple[View, ...] = ("PA", "AP")
Age = Annotated[int, Field(ge=0, le=10_000)]


@dataclass(frozen=True)
class Population(Checked):
    dataset: Annotated[str, Field(max_length=500)] = ""  # its name and filter; empty for all of the site's films
    youngest: Age = 0
    oldest: Age | None = None  # in whole years
    views: Annotated[tuple[View, ...], Field(max_length=2)] = VIEWS

    @classmethod
    def within(cls, dataset: str, ages: tuple[float, float], views: Collection[str]) -> Self:
        """The ages are from the first, up to but not including the second. No view means any."""
        oldest = None if ages[1] == math.inf else int(ages[1]) - 1
        return cls(dataset, int(ages[0]), oldest, tuple(each for each in VIEWS if each in views or not views))

    @property
    def ages(self) -> tuple[float, float]:
        return self.youngest, math.inf if self.oldest is None else self.oldest + 1


def outside_all(populations: Collection[Population], age: float | None, view: str) -> list[str]:
    """How a film differs from all that these sites trained on. What is unknown of it does not."""
    found = []
    if populations and age is not None and not any(each.ages[0] <= age < each.ages[1] for each in populations):
        found.append(f"no site trained on patients aged {int(age)}")
    if populations and view and not any(view in each.views for each in populations):
        found.append(f"no site trained on {view} films")
    return found
