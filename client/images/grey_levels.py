"""From pixel values to grey levels, and telling when a window or lookup table has ruined a film."""

from collections.abc import Callable, Iterable

import numpy as np

Curve = Callable[[np.ndarray], np.ndarray]  # values to brightness, from 0 to 1 where they are not clipped

_STRONG_COLOUR = 32  # grey levels between two channels
_SAMPLE_SIDE = 192
_STRIPS = 200  # of a film, so that each stays in the processor's cache
# Just over a quarter of the scale, which is what 10 bits fill when they are shown as 12.
_NEARLY_BLACK = 0.27
_LEAST_SPAN = 0.125
# A window may clip flat areas at will. A film's middle is anatomy, of which a good one clips little.
_MOST_CLIPPED, _FLAT = 0.45, 0.1


def luminance(colours: np.ndarray) -> np.ndarray:
    return colours[..., :3].astype(np.float32) @ np.array([0.299, 0.587, 0.114], np.float32)


def _colourfulness(pixels: np.ndarray) -> np.ndarray:
    return np.ptp(pixels.T.copy(), axis=0)  # NumPy is many times slower along a short axis


def is_painted(colours: np.ndarray) -> bool:
    """Whether over 1% of an 8-bit picture has strong colour. A tint follows the brightness, and does not count."""
    pixels = sample(colours)[..., :3].reshape(-1, 3)
    if _colourfulness(pixels).max() <= _STRONG_COLOUR:
        return False
    pixels = pixels.astype(np.float32)
    powers = np.vander(luminance(pixels) / 255, 3)
    tint = powers @ np.linalg.lstsq(powers, pixels, rcond=None)[0]
    return bool((_colourfulness(pixels - tint) > _STRONG_COLOUR).mean() > 0.01)


def to_bytes(values: np.ndarray, curve: Curve, *, inverted: bool = False) -> np.ndarray:
    """In a large picture of whole numbers, each number goes through the curve once."""
    if values.dtype.kind in "iu" and values.size > 256**values.itemsize:
        # Negative numbers come last, which is where they index.
        table = to_bytes(np.arange(256**values.itemsize).astype(values.dtype), curve, inverted=inverted)
        return np.concatenate([table.take(rows) for rows in np.array_split(values, _STRIPS)])
    brightness = 1 - curve(values) if inverted else curve(values)
    return (brightness.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def sample(values: np.ndarray) -> np.ndarray:
    return values[:: max(len(values) // _SAMPLE_SIDE, 1), :: max(values.shape[1] // _SAMPLE_SIDE, 1)]


def full_range(used: np.ndarray) -> Curve:
    low, high = float(used.min()), float(used.max())
    return lambda values: (values.astype(np.float32) - low) / ((high - low) or 1)


def _bulk(values: np.ndarray) -> np.ndarray:
    """The ends of most values. The very lowest and highest are left out, since a frame or a mark has one of them."""
    others = values[(values > values.min()) & (values < values.max())]
    ordered = np.sort(others if others.size > values.size / 20 else values)
    return ordered[[len(ordered) // 50, -1 - len(ordered) // 50]]


def _robust_range(values: np.ndarray) -> Curve:
    """The curve over the range of all values that lie near the bulk."""
    low, high = _bulk(values).astype(float)
    near = values[(values >= low - (high - low) / 2) & (values <= high + (high - low) / 2)]
    return full_range(near if high > low else values)


def is_faint(darkest: float, brightest: float) -> bool:
    """Whether a picture between these brightnesses is nearly black, nearly white or nearly flat."""
    return brightest < _NEARLY_BLACK or darkest > 1 - _NEARLY_BLACK or brightest - darkest < _LEAST_SPAN


def _ruins(curve: Curve, everywhere: np.ndarray, middle: np.ndarray) -> bool:
    bulk = _bulk(everywhere)
    if is_faint(*np.sort(curve(bulk).clip(0, 1))):
        return True
    brightness, lost = curve(middle), 0
    for clipped in (np.sort(middle[brightness <= 0.01]), np.sort(middle[brightness >= 0.99])):
        tenth = len(clipped) // 10
        if tenth and clipped[-tenth] - clipped[tenth] > _FLAT * (bulk[1] - bulk[0]):
            lost += len(clipped)
    return lost > _MOST_CLIPPED * len(middle)


def choose_curve(sampled: np.ndarray, curves: Iterable[Curve], inside: np.ndarray | None = None) -> Curve:
    """The first that does not ruin a picture's `sample`, or else the one over its own robust range."""
    sampled = sampled.astype(np.float32)
    counts = np.ones(sampled.shape, bool) if inside is None or not sample(inside).any() else sample(inside)
    centre = tuple(slice(length // 5, length - length // 5) for length in sampled.shape)
    everywhere, middle = sampled[counts], sampled[centre][counts[centre]]
    return next((curve for curve in curves if not _ruins(curve, everywhere, middle)), None) or _robust_range(everywhere)


def stretch(values: np.ndarray, *, inverted: bool = False) -> np.ndarray:
    """The grey levels of values that come with no window."""
    return to_bytes(values, choose_curve(sample(values), [full_range(values)]), inverted=inverted)
