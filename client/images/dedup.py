"""Finding the same picture under two names, in time linear in the number of films.

A copy may have been re-saved, resized, or given another brightness, contrast or gamma.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

_SIDE = 32
_BANDS = 10
_COSINES = np.cos(np.outer(np.arange(16), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
# These limits were chosen on training films and phantoms, with benchmarks/pictures/copies.py.
_MAX_DIFFERING_BITS = 40
_MAX_DIFFERENCE = 0.04
# A curve and shrinking do not commute, so a share of the curve's bend stays unexplained even in a true copy.
_LEFT_BY_BEND, _MOST_BEND = 0.35, 0.15
_MOST_UNEXPLAINED = _MAX_DIFFERENCE + _LEFT_BY_BEND * _MOST_BEND
_MAX_COMPARED = 8
_BATCH = 64  # pairs
# The grey levels at which a fitted tone curve may bend, as quantiles of the picture.
_KNOTS = np.arange(8) / 8


def thumbnails(smalls: np.ndarray) -> np.ndarray:
    """Pictures shrunk by `lungs.shrink`, at half that size."""
    rows = smalls[:, ::2].astype(np.uint16) + smalls[:, 1::2]
    return ((rows[..., ::2] + rows[..., 1::2] + 2) // 4).astype(np.uint8)


def _by_level(pictures: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """[picture, grey level]: how many pixels have it, or the sum of their weights."""
    bins = pictures.reshape(len(pictures), -1) + 256 * np.arange(len(pictures))[:, None]
    return np.bincount(bins.ravel(), None if weights is None else weights.ravel(), 256 * len(bins)).reshape(-1, 256)


def _ranks(pictures: np.ndarray) -> np.ndarray:
    """Each pixel's rank within its picture, which no tone curve changes."""
    counts = _by_level(pictures)
    return (counts.cumsum(axis=1) - counts / 2)[np.arange(len(pictures))[:, None, None], pictures]


def signatures(pictures: np.ndarray) -> list[bytes]:
    """Signs of thumbnails' middle frequencies, three bytes a band. The lowest are left out: all chests share them."""
    frequencies = _COSINES @ _ranks(pictures) @ _COSINES.T
    detail = np.ones((16, 16), bool)
    detail[:4, :4] = False
    bands = (frequencies[:, detail] > 0).reshape(len(pictures), -1, _BANDS).swapaxes(1, 2)
    return [np.packbits(bits).tobytes() for bits in bands]


def _unexplained(sources: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """For each pair [pair, pixel], the share of the copy's contrast that no tone curve over the source explains.

    It is infinite where it is surely too large for a copy.
    """
    # Where the copy is black or white it was clipped, and says nothing of the source.
    seen = (copies > 0) & (copies < 255)
    values = (copies * seen).astype(float)
    counts, sums, squares = _by_level(sources, seen), _by_level(sources, values), np.vecdot(values, values)
    pixels = counts.sum(axis=1)
    contrast = np.maximum(squares - sums.sum(axis=1) ** 2 / pixels.clip(1), pixels)
    # No curve does better than a free value for each grey level, which rules out most pairs without a fit.
    least = squares - np.vecdot(sums, sums / counts.clip(1))
    near = (pixels >= 0.4 * _SIDE**2) & (least < _MOST_UNEXPLAINED**2 * contrast)
    counts, sums = counts[near], sums[near]
    # A constant, and a line from each knot on.
    places, below = (pixels[near, None] - 1) * _KNOTS, counts.cumsum(axis=1)[:, None]
    low, high = ((below <= each[..., None]).sum(axis=2) for each in (np.floor(places), np.ceil(places)))
    lines = (np.arange(256) - (low + (high - low) * (places % 1))[..., None]).clip(0)
    curves = np.concatenate([np.ones((len(lines), 1, 256)), lines], axis=1)
    products = curves @ sums[..., None]
    # The small addition lets knots coincide.
    weights = np.linalg.solve(curves * counts[:, None] @ curves.mT + 1e-6 * np.eye(len(_KNOTS) + 1), products)
    shares = np.full(len(sources), np.inf)
    shares[near] = np.sqrt((squares[near] - (weights * products).sum(axis=(1, 2))).clip(0) / contrast[near])
    return shares


def _are_copies(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    by_curve = np.minimum(_unexplained(firsts, seconds), _unexplained(seconds, firsts))
    one, other = (each - each.mean(axis=1, keepdims=True) for each in (firsts, seconds))
    correlation = np.vecdot(one, other) / np.sqrt(np.vecdot(one, one) * np.vecdot(other, other)).clip(1e-3)
    bend = np.sqrt((1 - correlation**2 - by_curve**2).clip(0))
    return (correlation > 0) & (by_curve - _LEFT_BY_BEND * bend.clip(max=_MOST_BEND) < _MAX_DIFFERENCE)


def _candidates(signatures: Sequence[bytes]) -> np.ndarray:
    """[pair, 2]: each film with the last few before it that agree in a whole band, and in most other bits."""
    bits = np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, _BANDS, 3)
    bands, pairs = bits @ np.array([1 << 16, 1 << 8, 1], np.int32), []
    for band in bands.T:
        order = np.argsort(band, kind="stable")
        band = band[order]
        for gap in range(1, _MAX_COMPARED + 1):
            agreeing = np.flatnonzero(band[gap:] == band[:-gap])
            earlier, later = order[agreeing], order[agreeing + gap]
            is_near = np.bitwise_count(bands[earlier] ^ bands[later]).sum(axis=1) <= _MAX_DIFFERING_BITS
            pairs.append((later * len(bands) + earlier)[is_near])
    return np.stack(np.divmod(np.unique(np.concatenate(pairs)), len(bands))[::-1], axis=1)


def near_copies(signatures: Sequence[bytes], thumbnail_of: Callable[[int], bytes]) -> Iterator[tuple[int, int]]:
    """Pairs of positions."""
    candidates, thumbnail_of = _candidates(signatures), lru_cache(20_000)(thumbnail_of)
    for start in range(0, len(candidates), _BATCH):
        pairs = candidates[start : start + _BATCH]
        pictures = np.frombuffer(b"".join(map(thumbnail_of, pairs.T.ravel().tolist())), np.uint8)
        yield from map(tuple, pairs[_are_copies(*pictures.reshape(2, len(pairs), -1))].tolist())
