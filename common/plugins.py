"""Users' own strategies, losses, methods and backbones. Only a name travels, which each machine looks up."""

from importlib.metadata import entry_points
from typing import Any, Literal

Kind = Literal["strategies", "losses", "methods", "backbones"]

_given: dict[tuple[Kind, str], Any] = {}


def register(kind: Kind, name: str, plugin: Any) -> None:
    """For this process alone."""
    _given[kind, name] = plugin


def find(kind: Kind, name: str) -> Any:
    """What was registered here, or else what a package offers in the entry-point group `cxrfed.KIND`, or None."""
    if (kind, name) in _given:
        return _given[kind, name]
    return next((point.load() for point in entry_points(group=f"cxrfed.{kind}", name=name)), None)
