"""Randomness for privacy. It comes from the operating system, so no seed can replay it."""

import os

import numpy as np
from scipy.special import ndtri


def uniform(count: int) -> np.ndarray:
    """Strictly between 0 and 1."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52


def add_noise(total: np.ndarray, deviation: float) -> np.ndarray:
    """Four draws are summed, as in Opacus's secure mode, since gaps between one draw's floats can betray a value."""
    noise = ndtri(uniform(4 * total.size)).reshape(4, -1).sum(axis=0) * (deviation / 2)
    return (total.ravel() + noise).astype(np.float32).reshape(total.shape)
