"""Small convolutional networks in NumPy, so that reading films needs no PyTorch.

Weights and activations lie on grids coarse enough that float32 holds every partial sum exactly. The order of addition
then cannot matter, so the result is the same for any batch, thread count or processor.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

WEIGHT_STEPS = 512
ACTIVATION_STEPS = 32
CEILING = 6  # of ReLU6, and of the standardised input
Array = Any  # NumPy's or PyTorch's, of which only what both have is used


class Network:
    """The layers in one weights file. Each has a kernel [row, column, in, out] and a bias, in whole steps.

    A subclass can run it in another array library, by replacing `xp`, `convolve` and `enlarge`.
    """

    xp: Any = np

    def __init__(self, file: Path) -> None:
        steps = safetensors.numpy.load_file(file)
        self.weights = {name: values.astype(np.float32) / WEIGHT_STEPS for name, values in steps.items()}

    def convolve(self, name: str, maps: Array, stride: int = 1) -> Array:
        """[picture, row, column, channel], padded with zeros."""
        kernel = self.weights[f"{name}.kernel"]
        size, edge = len(kernel), (len(kernel) - 1) // 2
        count, rows, columns, channels = maps.shape
        padded = np.zeros((count, rows + 2 * edge, columns + 2 * edge, channels), np.float32)
        padded[:, edge : edge + rows, edge : edge + columns] = maps
        picture, row, column, channel = padded.strides
        shape = (count, rows // stride, columns // stride, size, size * channels)
        patches = np.ndarray(shape, np.float32, padded, 0, (picture, row * stride, column * stride, row, channel))
        sums = patches.reshape(-1, size * size * channels) @ kernel.reshape(size * size * channels, -1)
        sums += self.weights[f"{name}.bias"]
        return sums.reshape(*shape[:3], -1)

    def enlarge(self, maps: Array) -> Array:
        return maps.repeat(2, 1).repeat(2, 2)

    def standardise(self, pictures: Array) -> Array:
        """8-bit [picture, row, column] to standard scores [picture, row, column, 1], whatever the exposure."""
        values = self.xp.asarray(pictures, dtype=self.xp.float64)
        mean = values.mean(axis=(1, 2), keepdims=True)
        deviation = self.xp.sqrt((values * values).mean(axis=(1, 2), keepdims=True) - mean * mean + 1)
        scores = _on_grid((values - mean) / deviation).clip(-CEILING, CEILING)
        return self.xp.asarray(scores, dtype=self.xp.float32)[..., None]

    def layer(self, name: str, maps: Array, stride: int = 1) -> Array:
        """A convolution and ReLU6."""
        return _on_grid(self.convolve(name, maps, stride).clip(0, CEILING))


def _on_grid(values: Array) -> Array:
    return (values * ACTIVATION_STEPS).round() / ACTIVATION_STEPS


@cache
def packaged(name: str) -> Network:
    return Network(Path(__file__).with_name(f"{name}.safetensors"))
