"""Bayesian optimisation, and the reading of its noisy trials."""

import importlib.util
from dataclasses import dataclass, field

import numpy as np

from cxrfed.common.config.settings import Recipe
from cxrfed.common.errors import InputError


@dataclass(frozen=True)
class Span:
    """The values that one setting may take."""

    low: float
    high: float
    log: bool = False
    whole: bool = False


Space = dict[str, Span]


def require_optuna() -> None:
    if not importlib.util.find_spec("optuna"):
        raise InputError("Tuning needs Optuna, which is not installed. Install cxrfed with its [tune] extra.")


@dataclass
class Trial:
    values: dict[str, int | float]
    by_fold: list[float | None] = field(default_factory=list)

    @property
    def score(self) -> float:
        return float(np.mean([score for score in self.by_fold if score is not None]))


def search_space(recipe: Recipe, fixed: set[str]) -> Space:
    """Recipe settings to search, less those that the user has set."""
    sgd = recipe.optimizer == "sgd"
    space: Space = {
        "learning_rate": Span(1e-4, 1e-1, log=True) if sgd else Span(1e-5, 3e-3, log=True),
        "momentum": Span(0.5, 0.99),
        "weight_decay": Span(1e-6, 1e-2, log=True),
        "batch_size": Span(8, 64, log=True, whole=True),
    }
    if recipe.cycle_rounds:
        space["cycle_rounds"] = Span(2, 8, whole=True)
    return {name: span for name, span in space.items() if name not in fixed}


def propose(space: Space, trials: list[Trial], count: int, seed: int, planned: int) -> list[Trial]:
    """By a tree-structured Parzen estimator. It follows from the trials so far, so a resumed search goes on alike."""
    import optuna  # an extra
    from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

    ranges: dict[str, BaseDistribution] = {
        name: IntDistribution(int(span.low), int(span.high), span.log)
        if span.whole
        else FloatDistribution(span.low, span.high, span.log)
        for name, span in space.items()
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    state = int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(seed=state, n_startup_trials=min(10, max(2, planned // 3)))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        study.add_trial(optuna.trial.create_trial(params=trial.values, distributions=ranges, value=trial.score))
    return [Trial(study.ask(ranges).params) for _ in range(count)]


@dataclass(frozen=True)
class SearchOutcome:
    limit: float
    defective: list[int]  # places in the list of trials
    cause: str | None
    correlations: dict[str, float | None]  # Pearson's, with the score, over the sound trials
    chosen: dict[str, float]


def _explained_by_a_cut(values: np.ndarray, scores: np.ndarray) -> float:
    """The largest share of the scores' variance that one cut in a setting accounts for."""
    return max(np.corrcoef(values > cut, scores)[0, 1] ** 2 for cut in np.unique(values)[:-1])


def read_trials(space: Space, trials: list[Trial]) -> SearchOutcome:
    """The best trial is partly luck, so the choice is the median of the best quarter of the sound ones."""
    scores = np.array([trial.score for trial in trials])
    low, high = np.quantile(scores, [0.25, 0.75])
    limit = low - 1.5 * (high - low)
    sound = scores >= limit
    best = np.flatnonzero(scores >= np.quantile(scores[sound], 0.75))
    correlations, gaps, chosen = {}, {}, {}
    for name, span in space.items():
        values = np.array([trial.values[name] for trial in trials], float)
        scaled = np.log(values) if span.log else values
        varied = np.ptp(scaled[sound]) > 0 and np.ptp(scores[sound]) > 0 and sound.sum() > 2
        correlations[name] = float(np.corrcoef(scaled[sound], scores[sound])[0, 1]) if varied else None
        if not sound.all() and np.ptp(scaled):
            gaps[name] = _explained_by_a_cut(scaled, np.minimum(scores, limit))
        middle = float(np.exp(np.median(scaled[best])) if span.log else np.median(scaled[best]))
        chosen[name] = round(middle) if span.whole else float(f"{middle:.3g}")
    cause = max(gaps, key=gaps.__getitem__) if gaps else None
    return SearchOutcome(float(limit), np.flatnonzero(~sound).tolist(), cause, correlations, chosen)
