"""The whole numbers in which secure aggregation adds, and the bytes in which they travel."""

import numpy as np

from cxrfed.common.protocol.messages import Masked
from cxrfed.common.protocol.sums import SumFormat, Summand

NARROW_BYTES = 3
# Up to 2,047 sites' values fit 64 bits. An open sum is rounded alike, and may have more sites than a secure one.
_WIDE_SCALE = _MAX_WIDE = 2.0**26
# An update is added as a weighted mean. A parameter's moves in steps of 2^-21: with each site's change under 3.9, the
# sum fits 24 bits. BatchNorm statistics span many orders of magnitude, and take 64 bits.
_NARROW_SCALE, _MAX_CHANGE = 2.0**21, 3.9
_STATISTIC_SCALE, _MAX_STATISTIC = 2.0**32, 2.0**30

Words = tuple[np.ndarray, np.ndarray]  # 64 bits each, ending in a checksum; and 32 bits each, of which 24 count


class OutOfRange(Exception):
    """A value is too large to be added. It is never clipped."""


def _by_position(form: SumFormat, by_part: np.ndarray, narrow: float, wide: float) -> np.ndarray:
    return np.where(form.narrow, narrow, wide) * by_part[form.part_of]


def check_range(summand: Summand, form: SumFormat) -> None:
    limits: np.ndarray | float = _MAX_WIDE
    if form.narrow.any():
        limits = _by_position(form, summand.part_weights, _MAX_CHANGE, _MAX_STATISTIC)
    if not (np.abs(summand.vector) <= limits).all():
        raise OutOfRange


def scales(form: SumFormat, total_weights: np.ndarray) -> np.ndarray | float:
    """What each value is multiplied by before rounding. `total_weights` is by part, over the sites."""
    if not form.narrow.any():
        return _WIDE_SCALE
    return _by_position(form, 1 / np.maximum(total_weights, 1), _NARROW_SCALE, _STATISTIC_SCALE)


def to_integers(vector: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    scaled = vector * scale
    return np.rint(scaled, out=scaled).astype(np.int64)


def to_words(integers: np.ndarray, form: SumFormat) -> Words:
    wide = np.append(integers[~form.narrow], integers.sum(keepdims=True))
    return wide.view(np.uint64), integers[form.narrow].astype(np.uint32)


def from_words(words: Words, form: SumFormat) -> np.ndarray | None:
    """None if the checksum does not fit."""
    wide, spare = words[0].view(np.int64), 32 - 8 * NARROW_BYTES
    integers = np.empty(len(form.narrow), np.int64)
    integers[~form.narrow] = wide[:-1]
    integers[form.narrow] = (words[1] << spare).view(np.int32) >> spare
    return integers if integers.sum() == wide[-1] else None


def pack(words: Words) -> Masked:
    return Masked(
        words[0], np.ascontiguousarray(words[1].astype("<u4").view(np.uint8).reshape(-1, 4)[:, :NARROW_BYTES])
    )


def unpack(masked: Masked) -> Words:
    narrow = np.zeros((len(masked.narrow), 4), np.uint8)
    narrow[:, :NARROW_BYTES] = masked.narrow
    return masked.wide, narrow.view("<u4").ravel()


def fits(masked: Masked, form: SumFormat) -> bool:
    narrow = int(form.narrow.sum())
    found = masked.wide.shape, masked.wide.dtype, masked.narrow.shape, masked.narrow.dtype
    return found == ((len(form.narrow) - narrow + 1,), np.uint64, (narrow, NARROW_BYTES), np.uint8)
