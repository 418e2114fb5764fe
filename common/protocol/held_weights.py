"""Weights are sent to a site once. After that a request names them, or sends their change in 8 bits a parameter.

The coordinator rounds the model itself, and not only the message. So the weights are the same whether they arrive
as a change or whole, and the model that the sites validate is the one that is saved.

A site's update is never rounded like this: a sum of a few such coarse vectors could be taken apart again.
"""

import dataclasses
from typing import Any, Generic, TypeVar

import numpy as np

from cxrfed.common.protocol.messages import Change, Request, StartSum, Weights
from cxrfed.common.protocol.vector import Layout

T = TypeVar("T")
# The model in training and its EMA, and the one that either is about to become.
_HELD = 3
_BLOCK, _MAX_STEPS = 256, 127


class Recent(Generic[T]):
    """The few last used, by fingerprint. The coordinator keeps one for each site, to know what that site holds."""

    def __init__(self) -> None:
        self.items: dict[str, T] = {}

    def use(self, fingerprint: str, item: T) -> None:
        self.items.pop(fingerprint, None)
        self.items[fingerprint] = item
        if len(self.items) > _HELD:
            del self.items[next(iter(self.items))]


def _blocks(layout: Layout) -> int:
    return -(-layout.size // _BLOCK)


def quantize(before: Weights, after: np.ndarray, layout: Layout, random: np.random.Generator) -> Change:
    """Stochastic rounding, which is unbiased, with a step for each block (Alistarh et al.'s QSGD)."""
    blocks = np.zeros((_blocks(layout), _BLOCK), np.float32)
    np.subtract(after, before.vector, out=blocks.ravel()[: layout.size], where=layout.is_parameter)
    step = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(_MAX_STEPS)
    np.divide(blocks, step, out=blocks, where=step > 0)
    blocks += random.random(blocks.shape, np.float32)
    steps = np.floor(blocks, out=blocks).clip(-_MAX_STEPS, _MAX_STEPS, out=blocks).astype(np.int8)
    return Change(before.fingerprint(), steps, step, after[~layout.is_parameter])


def apply_change(before: Weights, change: Change, layout: Layout) -> Weights:
    """One float32 product and one sum, so that every machine gets the same bits."""
    vector = before.vector + (change.steps * change.step).ravel()[: layout.size]
    vector[~layout.is_parameter] = change.statistics
    return Weights(before.layout, vector)


def _fits(change: Change, layout: Layout) -> bool:
    found = [(each.shape, each.dtype) for each in (change.steps, change.step, change.statistics)]
    blocks, statistics = _blocks(layout), np.count_nonzero(~layout.is_parameter)
    return found == [((blocks, _BLOCK), np.int8), ((blocks, 1), np.float32), ((statistics,), np.float32)]


def weights_of(request: Request) -> Weights | None:
    return getattr(request.work if isinstance(request, StartSum) else request, "weights", None)


def with_weights(request: Any, weights: Weights) -> Any:
    if isinstance(request, StartSum):
        return dataclasses.replace(request, work=with_weights(request.work, weights))
    return dataclasses.replace(request, weights=weights)


def expand(weights: Weights, recent: Recent[Weights], layout: Layout) -> Weights | None:
    """At a site: the whole weights that a request means. None if they cannot be made from those that it holds."""
    if not (named := weights.held):
        recent.use(weights.fingerprint(), weights)
        return weights
    source = weights.change.since if weights.change else named
    if (held := recent.items.get(source)) is None:
        return None
    recent.use(source, held)
    if weights.change:
        if held.fp16 is not None or not (layout.fits(held) and _fits(weights.change, layout)):
            return None
        held = apply_change(held, weights.change, layout)
        if held.fingerprint() != named:
            return None
        recent.use(named, held)
    return held
