"""Faster arithmetic for EfficientNets, as `forward` functions for `accelerate` to put in.

The results are the same but for rounding. A CPU spends most of a step passing over the wide tensors inside each block,
so whatever can be is done to the small weights instead.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.models import EfficientNet
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from cxrfed.client.training.depthwise import convolve, has_fast_gradients

Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]

# Reckoned from B0's layers at 224 pixels: with more channels, their covariance costs more than the BatchNorm.
_MAX_COVARIANCE = 128


def _as_rows(maps: Tensor) -> Tensor:
    """[film, pixel, channel], which is a view of a channels-last tensor."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _as_maps(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


def _is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _expands_few_channels(conv: Any) -> bool:
    return _is_pointwise(conv) and conv.in_channels < min(conv.out_channels, _MAX_COVARIANCE)


def _expand_with_batch_statistics(conv: Any, norm: Any, inputs: Tensor) -> Tensor:
    """A convolution and its BatchNorm. The wide output's statistics follow from the narrow input's covariance."""
    rows, weight = _as_rows(inputs).flatten(0, 1), conv.weight.flatten(1)
    count = len(rows)
    # A variance may be a small difference of large covariances, which bfloat16 would lose.
    with torch.autocast("cpu", enabled=False):
        mean = rows.mean(dim=0, dtype=weight.dtype)
        centred = rows - mean
        variance = (weight @ (centred.T @ centred / count) * weight).sum(dim=1).clamp(min=0)
        with torch.no_grad():
            norm.running_mean.lerp_(weight @ mean, norm.momentum)
            norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
            norm.num_batches_tracked += 1
    scaled = weight.T * (norm.weight * torch.rsqrt(variance + norm.eps))
    # A column of ones adds the bias, and later sums its gradient, within the same product.
    return _as_maps(functional.pad(centred, (0, 1), value=1.0) @ torch.cat([scaled, norm.bias[None]]), inputs)


def _gated(inputs: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor) -> Tensor:
    """A pointwise convolution of `inputs * gates`, by scaling each film's weights if they are the smaller."""
    if inputs.shape[2:].numel() <= len(weight):
        return functional.conv2d(inputs * gates[..., None, None], weight, bias)
    outputs = _as_rows(inputs) @ (gates[..., None] * weight.flatten(1).T)
    return _as_maps(outputs if bias is None else outputs + bias, inputs)


def _convolve_and_normalise(conv: Any, norm: Any, inputs: Tensor, gates: Tensor | None = None) -> Tensor:
    """Up to the activation. A frozen BatchNorm is folded into the convolution's weights."""
    weight, bias = conv.weight, None
    if not norm.training:
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        weight, bias = weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
    elif gates is None and _expands_few_channels(conv):
        return _expand_with_batch_statistics(conv, norm, inputs)
    outputs = convolve(conv, weight, bias, inputs) if gates is None else _gated(inputs, weight, bias, gates)
    return nn.BatchNorm2d.forward(norm, outputs) if norm.training else outputs


def _average(maps: Tensor) -> Tensor:
    """The gradient of a mean is written out at the size of its input, and that of a sum is only a view."""
    return maps.sum((2, 3)) / maps.shape[2:].numel()


def _excite_and_project(block: Any, conv: Any, norm: Any, inputs: Tensor) -> Tensor:
    reduce, expand = block.conv_reduce, block.conv_expand
    hidden = block.act1(functional.linear(_average(inputs), reduce.weight.flatten(1), reduce.bias))
    gates = block.gate(functional.linear(hidden, expand.weight.flatten(1), expand.bias))
    return _convolve_and_normalise(conv, norm, inputs, gates)


def fused_blocks(backbone: nn.Module) -> Forwards:
    """For a CPU. An EfficientNet runs its modules in listed order, so each can take over the work of the next."""
    forwards: Forwards = {}
    if not isinstance(backbone, EfficientNet):
        return forwards
    if getattr(backbone.global_pool, "pool_type", None) == "avg":
        forwards[backbone.global_pool] = _average
    for block in backbone.modules():
        for (before, conv), (_, norm) in pairwise(pairwise([None, *block.children()])):
            if type(conv) is not nn.Conv2d or conv.bias is not None or type(norm) is not BatchNormAct2d:
                continue
            forwards[norm] = norm.act
            if type(before) is SqueezeExcite and _is_pointwise(conv):
                forwards[before] = partial(_excite_and_project, before, conv, norm)
                forwards[conv] = nn.Identity()
            else:
                forwards[conv] = partial(_convolve_and_normalise, conv, norm)
    return forwards


def with_fast_gradients(backbone: nn.Module) -> Forwards:
    """For a CPU, and any kind of network."""
    convolutions: list[Any] = [module for module in backbone.modules() if has_fast_gradients(module)]
    return {conv: partial(convolve, conv, conv.weight, conv.bias) for conv in convolutions}


def _swish(inputs: Tensor) -> Tensor:
    return functional.silu(inputs, inplace=not inputs.requires_grad)


def swish_without_copies(backbone: nn.Module) -> Forwards:
    """timm's swish works in place, which makes PyTorch copy its input for the backward pass."""
    return {module: _swish for module in backbone.modules() if type(module) is nn.SiLU and module.inplace}
