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


def standardise(pictures: np.ndarray) -> np.ndarray:
    """8-bit [picture, row, column] to standard scores [picture, row, column, 1], whatever the exposure."""
    values = pictures.astype(np.float64)
    mean = values.mean(axis=(1, 2), keepdims=True)
    deviation = np.sqrt((values * values).mean(axis=(1, 2), keepdims=True) - mean * mean + 1)
    scores = np.rint((values - mean) / deviation * ACTIVATION_STEPS) / ACTIVATION_STEPS
    return scores.clip(-CEILING, CEILING).astype(np.float32)[..., None]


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

    def layer(self, name: str, maps: np.ndarray, stride: int = 1) -> np.ndarray:
        """A convolution and ReLU6, rounded to the activations' grid."""
        sums = self.convolve(name, maps, stride)
        sums.clip(0, CEILING, out=sums)
        sums *= ACTIVATION_STEPS
        np.rint(sums, out=sums)
        sums *= 1 / ACTIVATION_STEPS
        return sums


@cache
def packaged(name: str) -> Network:
    return Network(Path(__file__).with_name(f"{name}.safetensors"))
