"""Finding the same picture under two names, in time linear in the number of films.

A copy may have been re-saved, resized, or given another brightness, contrast or gamma.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.fft import dct

_SIDE = 32
_BANDS = 10
_COSINES = dct(np.eye(_SIDE), axis=0)[:16]
# These limits were chosen on training films and phantoms, with benchmarks/pictures/copies.py.
_MAX_DIFFERING_BITS = 40
_MAX_DIFFERENCE = 0.04
# A curve and shrinking do not commute, so a share of the curve's bend stays unexplained even in a true copy.
_LEFT_BY_BEND, _MOST_BEND = 0.35, 0.15
_MAX_COMPARED = 8
# The grey levels at which a fitted tone curve may bend, as quantiles of the picture.
_KNOTS = np.linspace(0, 1, 9)


def thumbnails(smalls: np.ndarray) -> np.ndarray:
    """Pictures shrunk by `lungs.shrink`, at half that size."""
    rows = smalls[:, ::2].astype(np.uint16) + smalls[:, 1::2]
    return ((rows[..., ::2] + rows[..., 1::2] + 2) // 4).astype(np.uint8)


def _ranks(pictures: np.ndarray) -> np.ndarray:
    """Each pixel's rank within its picture, which no tone curve changes."""
    bins = pictures + 256 * np.arange(len(pictures))[:, None, None]
    counts = np.bincount(bins.ravel(), minlength=256 * len(pictures)).reshape(-1, 256)
    return (counts.cumsum(axis=1) - counts / 2).ravel()[bins]


def signatures(pictures: np.ndarray) -> list[bytes]:
    """Signs of thumbnails' middle frequencies, three bytes a band. The lowest are left out: all chests share them."""
    frequencies = _COSINES @ _ranks(pictures) @ _COSINES.T
    detail = np.ones((16, 16), bool)
    detail[:4, :4] = False
    bands = (frequencies[:, detail] > 0).reshape(len(pictures), -1, _BANDS).swapaxes(1, 2)
    return [np.packbits(bits).tobytes() for bits in bands]


def _unexplained(source: np.ndarray, copy: np.ndarray) -> float:
    """The share of the copy's contrast that no tone curve over the source explains."""
    # Where the copy is black or white it was clipped, and says nothing of the source.
    seen = (copy > 0) & (copy < 255)
    if seen.mean() < 0.4:
        return np.inf
    source, copy = source[seen], copy[seen]
    knots = np.unique(np.quantile(source, _KNOTS))
    curves = np.stack([np.interp(source, knots, unit) for unit in np.eye(len(knots))], axis=1)
    residuals = copy - curves @ np.linalg.lstsq(curves, copy)[0]
    return float(residuals.std() / max(copy.std(), 1))


def difference(first: bytes, second: bytes) -> float:
    """How far two thumbnails are from being one picture, as a share of their contrast."""
    one, other = (np.frombuffer(thumbnail, np.uint8).astype(float) for thumbnail in (first, second))
    by_curve = min(_unexplained(one, other), _unexplained(other, one))
    correlation = ((one - one.mean()) * (other - other.mean())).mean() / max(one.std() * other.std(), 1e-6)
    if correlation <= 0:
        return np.inf
    bend = np.sqrt(max(1 - correlation**2 - by_curve**2, 0))
    return float(by_curve - _LEFT_BY_BEND * min(bend, _MOST_BEND))


def near_copies(signatures: Sequence[bytes], thumbnail_of: Callable[[int], bytes]) -> Iterator[tuple[int, int]]:
    """Pairs of positions. Only films that agree in a whole band are compared."""
    compared = set()
    for start in range(0, 3 * _BANDS, 3):
        buckets: dict[bytes, list[int]] = {}
        for index, bits in enumerate(signatures):
            bucket = buckets.setdefault(bits[start : start + 3], [])
            for earlier in bucket[-_MAX_COMPARED:]:
                differing = (int.from_bytes(bits) ^ int.from_bytes(signatures[earlier])).bit_count()
                if differing <= _MAX_DIFFERING_BITS and (earlier, index) not in compared:
                    compared.add((earlier, index))
                    if difference(thumbnail_of(earlier), thumbnail_of(index)) < _MAX_DIFFERENCE:
                        yield earlier, index
            bucket.append(index)
