"""Approving a study once, for its later jobs too."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

USUAL_JOBS = 10
# For a study that was approved by a count or a test, which say nothing of its training.
_MOST_PASSES = 20


@dataclass(frozen=True)
class Standing:
    until: datetime.date  # its last day
    jobs: int  # after the one that was approved

    @property
    def holds(self) -> bool:
        return datetime.date.today() <= self.until


def _subject(plan: dict[str, Any]) -> list[Any]:
    return [plan["model"].get("task"), *(plan["study"].get(key) for key in ("title", "purpose", "dataset"))]


def is_within(approved: dict[str, Any], asked: dict[str, Any]) -> bool:
    """Of two plans. `limits` says the same in words."""
    most, own = approved["privacy"], asked["privacy"]
    if _subject(approved) != _subject(asked):
        return False
    if most["epsilon"] and not (own["epsilon"] and own["epsilon"] <= most["epsilon"] and own["delta"] <= most["delta"]):
        return False
    if asked["study"]["job"] != "train":
        return True
    if approved["study"]["job"] == "train":
        return all(asked[key] == approved.get(key) for key in asked.keys() - {"run", "seed", "frozen"})
    return asked["secure"] and asked["rounds"] * asked["recipe"]["epochs"] <= _MOST_PASSES


def limits(approved: dict[str, Any], jobs: int) -> Iterator[str]:
    yield f"at most {jobs} more jobs of this coordinator, with the same title, purpose, task and data set"
    epsilon = approved["privacy"]["epsilon"]
    yield (
        f"tests of a model with differential privacy, at ε = {epsilon:g} or less"
        if epsilon
        else "counts, and tests of a model"
    )
    if approved["study"]["job"] == "train":
        yield "training with these very settings, but for the seed"
    else:
        passes = f"at most {_MOST_PASSES} passes over your films"
        yield f"training of any model that your policy allows, with secure aggregation, for {passes}"
