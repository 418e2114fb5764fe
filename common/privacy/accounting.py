"""What differential privacy costs, and how a run shares out its ε. Both ends work this out for themselves."""

import importlib.util
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import distribution
from types import ModuleType

import numpy as np

from cxrfed.common.config.settings import Privacy

ORDERS = [1 + tenth / 10 for tenth in range(1, 100)] + [*range(11, 64), 96, 128, 192, 256, 512, 1024]
# Shares of the training split's budget, and of the test split's. The gradient steps and plain scores get the rest.
# The steps' share must not pass 0.92, or a run begun with 0.2.1 could not finish within its ε.
_COUNTS, _DIRECTION, _BLANKED = 0.05, 0.05, 0.25


@dataclass(frozen=True)
class Mechanism:
    """Gaussian noise on a sum in which each patient has length at most 1."""

    noise_multiplier: float
    sample_rate: float = 1.0


@cache
def _rdp() -> ModuleType:
    """Opacus's accountant, without the package around it, which would load PyTorch."""
    file = str(distribution("opacus").locate_file("opacus/accountants/analysis/rdp.py"))
    spec = importlib.util.spec_from_file_location("opacus_rdp", file)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@lru_cache(maxsize=256)
def cost(mechanism: Mechanism) -> np.ndarray:
    """Rényi divergences by order. They add up over releases."""
    return _rdp().compute_rdp(
        q=mechanism.sample_rate, noise_multiplier=mechanism.noise_multiplier, steps=1, orders=ORDERS
    )


def total_cost(mechanisms: Iterable[Mechanism]) -> np.ndarray:
    return sum(map(cost, mechanisms), np.zeros(len(ORDERS)))


def epsilon(divergences: np.ndarray, delta: float) -> float:
    if not divergences.any():
        return 0.0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")
        return max(0.0, float(_rdp().get_privacy_spent(orders=ORDERS, rdp=divergences, delta=delta)[0]))


@dataclass(frozen=True)
class Schedule:
    """Every release of a run."""

    counts: Mechanism
    direction: Mechanism
    steps: tuple[Mechanism, ...]
    head_steps: int  # the later steps also train the backbone
    validation: Mechanism
    scores: Mechanism
    blanked_scores: Mechanism

    @property
    def cost(self) -> np.ndarray:
        """No patient is in two splits, so a run costs what its dearest split does."""
        training = total_cost([self.counts, self.direction, *self.steps])
        test = total_cost([self.counts, self.scores, self.blanked_scores])
        return np.max([training, cost(self.validation), test], axis=0)


def _schedule(noise: float, privacy: Privacy, rounds: int) -> Schedule:
    def share(part: float, rate: float = 1.0) -> Mechanism:
        return Mechanism(noise / part**0.5 * rate, rate)

    steps = rounds * privacy.steps
    head_steps = steps if privacy.train == "head" else steps // 2
    each = (1 - _COUNTS - _DIRECTION) / steps
    all_steps = (share(each),) * head_steps + (share(each, privacy.sample_rate),) * (steps - head_steps)
    return Schedule(
        share(_COUNTS),
        share(_DIRECTION),
        all_steps,
        head_steps,
        share(1),
        share(1 - _COUNTS - _BLANKED),
        share(_BLANKED),
    )


@lru_cache(maxsize=8)
def schedule(privacy: Privacy, rounds: int) -> Schedule:
    """The least noise that keeps the whole run within ε."""
    assert privacy.epsilon
    low, high = 0.05, 2000.0
    while high / low > 1.0005:
        middle = (low * high) ** 0.5
        within = epsilon(_schedule(middle, privacy, rounds).cost, privacy.delta) <= privacy.epsilon * (1 - 1e-6)
        low, high = (low, middle) if within else (middle, high)
    return _schedule(high, privacy, rounds)
