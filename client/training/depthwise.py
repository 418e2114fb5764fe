"""A faster weight gradient on a CPU for depthwise kernels 5 wide."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight


class _WideDepthwise(torch.autograd.Function):
    """oneDNN's fast weight gradient stops at kernels 3 wide, so a kernel 5 wide is taken as 3 columns and 2."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.stride = stride
        return functional.conv2d(inputs, weight, bias, stride, 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        stride, groups = ctx.stride, len(weight)
        to_inputs = torch.ops.aten.convolution_backward(
            gradient, inputs, weight, None, [stride] * 2, [2, 2], [1, 1], False, [0, 0], groups, [True, False, False]
        )[0]
        padded, reach = functional.pad(inputs, [2] * 4), (gradient.shape[-1] - 1) * stride
        columns = [
            conv2d_weight(
                padded[..., start : start + reach + width].contiguous(memory_format=torch.channels_last),
                (groups, 1, 5, width),
                gradient,
                stride,
                groups=groups,
            )
            for start, width in ((0, 3), (3, 2))
        ]
        to_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return to_inputs, torch.cat(columns, dim=-1), to_bias, None


def _is_wide_depthwise(conv: Any) -> bool:
    depthwise = conv.groups == conv.in_channels == conv.out_channels
    return depthwise and (conv.kernel_size, conv.padding, conv.dilation) == ((5, 5), (2, 2), (1, 1))


def convolve(conv: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """`conv`, with these weights in place of its own."""
    if _is_wide_depthwise(conv) and weight.requires_grad and not torch.is_autocast_enabled("cpu"):
        return _WideDepthwise.apply(inputs, weight, bias, conv.stride[0])
    return functional.conv2d(inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
