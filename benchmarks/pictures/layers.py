"""PyTorch layers for training, and saving them in the fixed point that client/images/fixed_point.py runs."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from cxrfed.client.images.fixed_point import ACTIVATION_STEPS, CEILING, WEIGHT_STEPS


def block(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, padding=(size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


def run_block(layers: nn.ModuleDict, name: str, maps: Tensor, stride: int) -> Tensor:
    layers[name][0].stride = (stride, stride)
    return layers[name](maps)


def standardise(pictures: Tensor) -> Tensor:
    """As fixed_point.Network.standardise, for pictures in [0, 1]."""
    variance, mean = torch.var_mean(pictures, dim=(2, 3), keepdim=True)
    return ((pictures - mean) / (variance + 255**-2).sqrt()).clamp(-CEILING, CEILING)


def fit(layers: nn.Module, next_loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    layers.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(layers.parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    losses = []
    for step in range(1, steps + 1):
        loss = next_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 200 == 0:
            print(f"step {step}: loss {np.mean(losses[-200:]):.4f}", flush=True)
    layers.eval()


def save(layers: nn.ModuleDict, file: Path, credit: str) -> None:
    tensors = {}
    for name, layer in layers.items():
        if isinstance(layer, nn.Sequential):
            layer = nn.utils.fuse_conv_bn_eval(layer[0], layer[1])
        kernel = np.rint(layer.weight.detach().permute(2, 3, 1, 0).numpy() * WEIGHT_STEPS)
        bias = np.rint(layer.bias.detach().numpy() * WEIGHT_STEPS)
        # An input is at most the sum of two activations, and float32 counts exactly up to 2**24.
        largest_sum = (abs(kernel).sum(axis=(0, 1, 2)) * 2 * CEILING + abs(bias)).max() * ACTIVATION_STEPS
        assert largest_sum < 2**24 and max(abs(kernel).max(), abs(bias).max()) < 2**15, name
        tensors[f"{name}.kernel"] = np.ascontiguousarray(kernel, np.int16)
        tensors[f"{name}.bias"] = bias.astype(np.int16)
    safetensors.numpy.save_file(tensors, file, {"credit": credit})
