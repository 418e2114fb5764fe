"""`policy:` in site.yaml: what a hospital lets the coordinator ask."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cxrfed.common.config.settings import Checked, Delta

_MIN_PATIENTS = 5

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
    allow_unhidden_parts: bool = False
    approve_studies: bool = False

    def __post_init__(self) -> None:
        if self.epsilon_limit and not self.ledger:
            raise ValueError("epsilon_limit needs `ledger:`, the path of the file that keeps the account")

    @property
    def floor(self) -> int:
        """The fewest patients that a reply may describe."""
        return self.min_patients or _MIN_PATIENTS
