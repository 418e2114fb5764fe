"""`policy:` in site.yaml: what a hospital lets the coordinator ask."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cxrfed.common.fields import Checked, Delta

MIN_PATIENTS = 5
IN_POLICY = "under `policy:` in site.yaml"  # for remedies

Positive = Annotated[int, Field(ge=1)]
Epsilon = Annotated[float, Field(gt=0)]


@dataclass(frozen=True)
class Policy(Checked):
    min_patients: Positive | None = None
    models: tuple[str, ...] | None = None
    max_side: Positive | None = None
    max_epochs: Positive | None = None
    require_dp: bool = False
    require_secure_aggregation: bool = False
    epsilon_limit: Epsilon | None = None
    delta: Delta = 1e-5
    ledger: str | None = None
    max_run_epsilon: Epsilon = 10
    min_contributors: Annotated[int, Field(ge=2, le=256)] | None = None
    allow_unhidden_parts: bool = False
    allow_unmasked_updates: bool = False
    approve_studies: bool = False

    def __post_init__(self) -> None:
        if self.epsilon_limit and not self.ledger:
            raise ValueError("epsilon_limit needs `ledger:`, the path of a file that records the privacy spent")
        if self.min_contributors and self.allow_unhidden_parts:
            raise ValueError("min_contributors and allow_unhidden_parts contradict each other; keep one")

    @property
    def needs_secure_sums(self) -> bool:
        return self.require_secure_aggregation or bool(self.min_contributors)

    @property
    def refuses_unmasked(self) -> bool:
        return self.needs_secure_sums or not self.allow_unmasked_updates

    def contributors_needed(self, by_the_run: int) -> int:
        """For a part of a secure sum that holds this site's update."""
        if self.allow_unhidden_parts:
            return 1
        return max(by_the_run, self.min_contributors or 2, 3 * self.require_secure_aggregation)

    @property
    def floor(self) -> int:
        """The fewest patients that a reply may describe."""
        return self.min_patients or MIN_PATIENTS
