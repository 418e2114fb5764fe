"""The public Python API."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cxrfed.client.answers.working_model import working_model
from cxrfed.client.inference.known_sites import with_their_films
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.predict import Prediction, predict
from cxrfed.client.inference.prevalence import at_prevalence
from cxrfed.client.state import StateFolder
from cxrfed.client.training.methods import Method, Step
from cxrfed.common import plugins
from cxrfed.common.config.settings import Simulation, Sweep
from cxrfed.common.errors import Failure, InputError, Problems
from cxrfed.common.parsing.loading import flatten, parse_settings
from cxrfed.common.parsing.user_folder import as_word
from cxrfed.common.terminal import show_log
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.strategies.base import StrategyState as State
from cxrfed.server.strategies.fedavg import FedAvg
from cxrfed.server.strategies.updates import SiteUpdate, UpdateStrategy
from cxrfed.simulation import run
from cxrfed.simulation.experiments import seeds

__all__ = [
    "Failure",
    "FedAvg",
    "InputError",
    "Method",
    "Model",
    "Prediction",
    "Run",
    "SiteUpdate",
    "State",
    "Step",
    "UpdateStrategy",
    "load_model",
    "simulate",
]

Place = str | os.PathLike[str]
OwnBackbone = nn.Module | Callable[[], nn.Module]


def _registered(kind: plugins.Kind, plugin: Any) -> str:
    """The name under which settings and a model folder refer to a user's own object."""
    name = "own_" + re.sub(r"\W", "", getattr(plugin, "__name__", type(plugin).__name__), flags=re.ASCII)[:60]
    if kind == "backbones" and isinstance(plugin, nn.Module):
        plugins.register(kind, name, lambda: copy.deepcopy(plugin))
    elif kind == "strategies" and hasattr(plugin, "run_round") and not isinstance(plugin, type):
        plugins.register(kind, name, lambda settings: plugin)
    elif callable(plugin):
        plugins.register(kind, name, plugin)
    else:
        raise InputError(f"{plugin!r}: cannot be used among the {kind}. docs/python.md says what can.")
    working_model.cache_clear()  # a notebook may have changed the object and kept its name
    return name


class Model:
    def __init__(self, folder: Place, device: str = "auto") -> None:
        show_log()
        self._saved = open_model(Path(folder), device)
        self.classes, self.thresholds = self._saved.record.task.names, self._saved.record.thresholds

    def predict(
        self, paths: Place | Iterable[Place], prevalence: float | dict[str, float] | None = None
    ) -> list[Prediction]:
        """One result for each file, as from `flwr-client predict`. A bad file has its cause in `error`."""
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        model = self._saved if prevalence is None else at_prevalence(self._saved, prevalence)
        return list(predict(model, with_their_films([os.fspath(path) for path in given], StateFolder(None))))


def load_model(folder: Place, device: str = "auto", *, backbone: OwnBackbone | None = None) -> Model:
    """A model that was trained on a backbone of your own needs that backbone again."""
    if backbone is not None:
        _registered("backbones", backbone)
    return Model(folder, device)


@dataclass(frozen=True)
class Run:
    folder: Path
    report: Path
    metrics: dict[str, Any]  # with `seeds`, the contents of seeds.json
    runs: tuple["Run", ...] = ()  # with `seeds`, one for each

    def load_model(self, device: str = "auto") -> Model:
        if self.runs:
            raise InputError(
                f"{self.folder}: holds a model for each seed. Load one of them, as in runs[0].load_model()."
            )
        return Model(self.folder / "model", device)


def _finished(folder: RunFolder) -> Run:
    return Run(folder.path, folder.report, folder.read_metrics())


def simulate(
    *overrides: str,
    strategy: Any = None,
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None,
    method: str | type[Method] | None = None,
    backbone: str | OwnBackbone | None = None,
    **settings: Any,
) -> Run:
    """`flwr-sim run`. Settings come as "model.side=128", as `rounds=8`, or as `recipe={"epochs": 2}`."""
    show_log()
    if isinstance(strategy, dict):
        settings["strategy"], strategy = strategy, None
    words, problems = [*overrides], Problems()
    words += [as_word(key, value) for key, value in flatten(settings) if value is not None]
    own: list[tuple[str, plugins.Kind, Any]] = [
        ("strategy", "strategies", strategy),
        ("recipe.loss", "losses", loss),
        ("recipe.method", "methods", method),
        ("model", "backbones", backbone),
    ]
    for key, kind, plugin in own:
        if plugin is not None:
            words.append(f"{key}={plugin if isinstance(plugin, str) else _registered(kind, plugin)}")
    parsed = parse_settings(Sweep if seeds.names_seeds(words) else Simulation, words, problems)
    if parsed.backend == "ray" and not all(isinstance(each, str | None) for each in (loss, method, backbone)):
        raise InputError("backend=ray: its workers cannot see your loss, method or backbone. Use an entry point.")
    if not isinstance(parsed, Sweep):
        return _finished(run.simulate(parsed, problems))
    out = seeds.run_seeds(parsed, problems)
    found = seeds.read_seeds(out)
    runs = (_finished(RunFolder(out.path / f"seed-{seed}", parsed)) for seed in found["seeds"])
    return Run(out.path, out.report, found, tuple(runs))
