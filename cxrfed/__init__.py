"""cxrfed from Python: load a model and predict, or run a simulation. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cxrfed.api import (
        Failure,
        FedAvg,
        InputError,
        Method,
        Model,
        Prediction,
        Run,
        SiteUpdate,
        State,
        Step,
        UpdateStrategy,
        load_model,
        simulate,
    )

__version__ = "0.5.0"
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


def __getattr__(name: str) -> Any:
    """Loads PyTorch and Flower on first use, so that the commands' --help answers at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("cxrfed.api"), name)
