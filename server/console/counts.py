"""A count's result, as `flwr-server count --json` gives it."""

from dataclasses import dataclass
from pathlib import Path

from cxrfed.common.storage import read_record


@dataclass(frozen=True)
class SiteCounts:
    patients: dict[str, int | None]  # None for a group that is too small to tell of
    min_patients: int
    evaluate_only: bool

    def cell(self, label: str) -> str:
        number = self.patients.get(label, 0)
        return f"<{self.min_patients}" if number is None else f"{number:,}"


@dataclass(frozen=True)
class Counts:
    classes: list[str]
    sites: dict[str, SiteCounts]
    distinctions: dict[str, list[str]]
    uncounted: dict[str, str]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys([*self.classes, *(label for site in self.sites.values() for label in site.patients)]))


def read_counts(file: Path) -> Counts:
    return read_record(file, Counts, "Count again.")
