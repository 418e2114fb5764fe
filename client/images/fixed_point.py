"""Small convolutional networks in NumPy, so that reading films needs no PyTorch.

Weights and activations lie on grids coarse enough that float32 holds every partial sum exactly. The order of addition
then cannot matter, so the result is the same for any batch, thread count or processor.
"""

from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

WEIGHT_STEPS = 512
ACTIVATION_STEPS = 32
CEILING = 6  # of ReLU6, and of the standardised input


class Network:
    """The layers in one weights file. Each has a kernel [row, column, in, out] and a bias, in whole steps."""

    def __init__(self, file: Path) -> None:
        steps = safetensors.numpy.load_file(file)
        self.weights = {name: values.astype(np.float32) / WEIGHT_STEPS for name, values in steps.items()}

    def convolve(self, name: str, maps: np.ndarray, stride: int = 1) -> np.ndarray:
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

    def enlarge(self, maps: np.ndarray) -> np.ndarray:
        return maps.repeat(2, 1).repeat(2, 2)

    def standardise(self, pictures: np.ndarray) -> np.ndarray:
        """8-bit [picture, row, column] to standard scores [picture, row, column, 1], whatever the exposure."""
        values = pictures.astype(np.float64)
        mean = values.mean(axis=(1, 2), keepdims=True)
        deviation = np.sqrt((values * values).mean(axis=(1, 2), keepdims=True) - mean * mean + 1)
        scores = _on_grid((values - mean) / deviation).clip(-CEILING, CEILING)
        return scores.astype(np.float32)[..., None]

    def layer(self, name: str, maps: np.ndarray, stride: int = 1) -> np.ndarray:
        """A convolution and ReLU6."""
        return _on_grid(self.convolve(name, maps, stride).clip(0, CEILING))


def _on_grid(values: np.ndarray) -> np.ndarray:
    return (values * ACTIVATION_STEPS).round() / ACTIVATION_STEPS


@cache
def packaged(name: str) -> Network:
    return Network(Path(__file__).with_name(f"{name}.safetensors"))
