"""The strategies by name."""

from collections.abc import Callable

from cxrfed.common import plugins
from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.server.strategies.base import Strategy
from cxrfed.server.strategies.dp import DPGradientDescent
from cxrfed.server.strategies.fedavg import FedAvg
from cxrfed.server.strategies.fedopt import FedOpt
from cxrfed.server.strategies.flower import OPTIMISERS, FlowerRule, flower_class
from cxrfed.server.strategies.median import Median


def _flower(settings: Settings) -> Strategy:
    flower_class(settings)  # refuses a wrong name or option before the run begins
    return FedOpt(settings) if settings.strategy.name in OPTIMISERS else FlowerRule(settings)


STRATEGIES: dict[str, Callable[[Settings], Strategy]] = {
    "fedavg": FedAvg,
    "fedadam": FedOpt,
    "median": Median,
    "flower": _flower,
}


def make_strategy(settings: Settings, *, secure: bool) -> Strategy:
    kind = settings.strategy.kind
    if settings.privacy.on:
        return DPGradientDescent(settings)
    if not (create := STRATEGIES.get(kind) or plugins.find("strategies", kind)):
        raise InputError(f"strategy={kind}: unknown. Choose one of {', '.join(STRATEGIES)}, or install its package.")
    strategy = create(settings)
    if settings.recipe.fedadam and kind != "fedadam":
        if not isinstance(strategy, FedAvg) or strategy.state_type is not FedAvg.state_type:
            raise InputError(f"recipe.fedadam: strategy={kind} has a server step of its own. Leave one of them unset.")
        strategy = FedOpt(settings, strategy)
    if secure and strategy.needs_single_updates:
        raise InputError(
            f"strategy={settings.strategy.name or kind} needs each site's own update, which secure aggregation hides. "
            "To let the coordinator see them, add secure_aggregation=false."
        )
    return strategy
