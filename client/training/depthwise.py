"""Faster gradients on a CPU for depthwise convolutions.

oneDNN has fast kernels for only some of them, and its fallbacks take up to a hundred times as long. So each gradient is
put in terms of the fast ones. `ONEDNN_VERBOSE=1` names those `jit_dw`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight


def _three_columns(inputs: Tensor, gradient: Tensor, size: int, stride: tuple[int, int]) -> Tensor:
    """The fast weight gradient needs a kernel at most 3 wide, and maps that are higher than the kernel."""
    channels, margin = inputs.shape[1], size // 2
    if inputs.shape[2] <= size:
        inputs, margin = functional.pad(inputs, (0, 0, margin, margin)), 0
    return conv2d_weight(inputs, (channels, 1, size, 3), gradient, stride, (margin, 1), groups=channels)


def _in_pairs(maps: Tensor) -> Tensor:
    """Each two columns as one with twice the channels, so that its neighbours are two away. Channels-last, a view."""
    if maps.shape[-1] % 2:
        maps = functional.pad(maps, (0, 1))
    films, channels, height, width = maps.shape
    return maps.permute(0, 2, 3, 1).reshape(films, height, width // 2, 2 * channels).permute(0, 3, 1, 2)


def _to_weight(inputs: Tensor, gradient: Tensor, size: int, stride: int) -> Tensor:
    """A kernel 5 wide is taken as its three middle columns and its three even ones."""
    middle = _three_columns(inputs, gradient, size, (stride, stride))
    if size == 3:
        return middle
    if stride == 1:
        even = _three_columns(_in_pairs(inputs), _in_pairs(gradient), size, (1, 1)).unflatten(0, (2, -1)).sum(dim=0)
    else:
        even = _three_columns(inputs[..., ::2].contiguous(memory_format=torch.channels_last), gradient, size, (2, 1))
    return torch.cat([even[..., :1], middle, even[..., 2:]], dim=-1)


def _to_inputs(inputs: Tensor, gradient: Tensor, weight: Tensor, stride: int) -> Tensor:
    if stride > 1 and gradient.dtype == torch.bfloat16:  # fast only in float32
        inputs, gradient, weight = torch.empty_like(inputs, dtype=torch.float32), gradient.float(), weight.float()
    margins, wanted = [weight.shape[-1] // 2] * 2, [True, False, False]
    return torch.ops.aten.convolution_backward(
        gradient, inputs, weight, None, [stride] * 2, margins, [1, 1], False, [0, 0], len(weight), wanted
    )[0]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.bfloat16)
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.stride = stride
        return functional.conv2d(inputs, weight, bias, stride, weight.shape[-1] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return (
            _to_inputs(inputs, gradient, weight, ctx.stride) if ctx.needs_input_grad[0] else None,
            _to_weight(inputs, gradient, weight.shape[-1], ctx.stride),
            gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None,
            None,
        )


def has_fast_gradients(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.groups == conv.in_channels == conv.out_channels
        and (conv.kernel_size, conv.padding) in (((3, 3), (1, 1)), ((5, 5), (2, 2)))
        and (conv.padding_mode, conv.dilation) == ("zeros", (1, 1))
        and conv.stride in ((1, 1), (2, 2))
    )


def convolve(conv: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """`conv`, with these weights in place of its own."""
    if has_fast_gradients(conv) and weight.requires_grad:
        return _Depthwise.apply(inputs, weight, bias, conv.stride[0])
    return functional.conv2d(inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
