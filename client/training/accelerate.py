"""The one switch for every fast path, and the one place where a module's `forward` is replaced.

CXRFED_ACCELERATE is `off` for plain PyTorch, `on` (the default) for the fused arithmetic, `cuda` to add CUDA's fast
paths, and `compile` to add torch.compile to those. The last two have yet to pass `make gpu`, so they are not defaults.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from cxrfed.client.device import has_bfloat16, kept_on_device
from cxrfed.client.training.depthwise import has_fast_gradients
from cxrfed.client.training.fused import Forwards, fused_blocks, swish_without_copies, with_fast_gradients
from cxrfed.common.errors import InputError
from cxrfed.common.models.network import Stage

SWITCH = "CXRFED_ACCELERATE"
# Up to this many pixels, converting B0's weights to bfloat16 costs a CPU as much as it saves.
_NO_GAIN_AT_SIDE = 64


def level() -> str:
    value = os.environ.get(SWITCH) or "on"
    if value not in ("off", "on", "cuda", "compile"):
        raise InputError(f"{SWITCH}={value}: unknown value. Set it to off, on, cuda or compile, or leave it unset.")
    return value


def on_gpu(device: torch.device) -> bool:
    """Whether CUDA's fast paths apply: resident pixels, captured passes, and scoring in float16."""
    return device.type == "cuda" and level() in ("cuda", "compile")


def uses_bfloat16(precision: str, stage: Stage) -> bool:
    """Unasked, only where it is the faster. On a CPU, one grouped convolution with slow gradients undoes the gain."""
    if precision != "auto":
        return precision == "bfloat16"
    grouped = [each for each in stage.modules() if isinstance(each, nn.Conv2d) and each.groups > 1]
    fast = level() != "off" and stage.side > _NO_GAIN_AT_SIDE and all(map(has_fast_gradients, grouped))
    return has_bfloat16(stage.mean.device) and (fast or not stage.mean.is_cpu)


@contextmanager
def _replaced(forwards: Forwards) -> Iterator[None]:
    if level() == "off":
        forwards = {}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _compiled(stage: Stage) -> Forwards:
    kept = kept_on_device(stage)
    if "compiled" not in kept:
        kept["compiled"] = torch.compile(stage.backbone.forward, dynamic=False)
    return {stage.backbone: kept["compiled"]}


def for_training(stage: Stage) -> AbstractContextManager[None]:
    if level() == "compile" and stage.mean.is_cuda:
        return _replaced(_compiled(stage))
    forwards = swish_without_copies(stage.backbone)
    if stage.mean.is_cpu:
        forwards |= with_fast_gradients(stage.backbone) | fused_blocks(stage.backbone)
    return _replaced(forwards)


def for_scoring(stages: Sequence[Stage]) -> AbstractContextManager[None]:
    forwards: Forwards = {}
    for stage in stages:
        if stage.mean.is_cpu:
            forwards |= fused_blocks(stage.backbone)
    return _replaced(forwards)
