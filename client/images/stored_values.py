"""The values that a DICOM file stores for its one frame, from any transfer syntax.

pydicom's own decoders for lossless, 12-bit and JPEG-LS data are GPL or abort on damage, so imagecodecs does that work.
"""

import math
import struct
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from cxrfed.client.images import tags
from cxrfed.client.images.film import MAX_FILE_BYTES, TOO_LARGE_FILE, Refused, check_size
from cxrfed.client.images.grey_levels import sample

_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
# The name by which pydicom asks a plugin what it reads.
DECODER_DEPENDENCIES = dict.fromkeys(
    (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *_JPEG_LS, *_JPEG_2000), ("imagecodecs",)
)
_END = b"\xff\xd9"
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_MISMATCH = "is damaged: its compressed picture has another size than its header gives. Export it again."
# The mean step between sampled neighbours, in standard deviations: about 0.1 in a film, and 1.1 in noise.
_ROUGH = 0.3


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    if runner.transfer_syntax in _JPEG_2000:
        pixels = imagecodecs.jpeg2k_decode(stream)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in _JPEG_LS:
        pixels = imagecodecs.jpegls_decode(stream)
        # Where pydicom looks for the sign bit. Some encoders declare 16 bits for 12.
        runner.set_option("jls_precision", min(runner.get_option("jls_precision"), runner.bits_stored))
    else:
        # pydicom converts colour itself, by the header.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()


@cache
def _decoder(syntax: uid.UID) -> Decoder:
    """Our own where it needs the plugin: those of `get_decoder` serve the whole process."""
    if is_available(syntax):
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
        return decoder
    try:
        if get_decoder(syntax).is_available:
            return get_decoder(syntax)
    except NotImplementedError:
        pass
    raise Refused(f"uses the transfer syntax {syntax.name}. Export it uncompressed.")


def _bare_jpeg_2000(frame: bytes, shape: tuple[int, int, int]) -> bytes:
    """The codestream without a JP2 wrapper. A decoder sizes its output by the stream, so that size is checked first."""
    stream = frame[frame.index(b"\xff\x4f\xff\x51") :]
    right, bottom, left, top, *_, samples = struct.unpack_from(">8IH", stream, 8)
    if (bottom - top, right - left, samples) != shape:
        raise Refused(_MISMATCH)
    return stream if _END in stream else stream + _END


def _bare_jpeg(frame: bytes, shape: tuple[int, int, int], must_end: bool) -> bytes:
    """The stream without padding before it, after it or between its first segments, and its size checked."""
    segments, start = [b"\xff\xd8"], frame.index(b"\xff\xd8") + 2
    while True:
        start = frame.index(b"\xff", start)
        marker, length = struct.unpack_from(">BH", frame, start + 1)
        if marker in _FRAME_MARKERS:
            break
        if marker == 0xFF:
            start += 1
        else:
            segments.append(frame[start : start + 2 + length])
            start += 2 + length
    if struct.unpack_from(">HHB", frame, start + 5) != shape:
        raise Refused(_MISMATCH)
    end = frame.rfind(_END, start)
    if end < 0 and must_end:
        raise Refused("is cut short: its compressed picture has no end. Export it again.")
    return b"".join([*segments, frame[start:] if end < 0 else frame[start : end + 2]])


def _layout(dataset: Dataset) -> dict[str, Any]:
    """The Image Pixel module as pydicom's options, with the only sensible value for a tag that is left out."""

    def whole(keyword: str, default: int | None = None) -> int:
        value = tags.number(dataset, keyword) or default
        if value is None:
            raise Refused(f"has no usable {keyword} tag, without which its pixels cannot be read. Export it again.")
        return int(value)

    samples, allocated = whole("SamplesPerPixel", 1), whole("BitsAllocated")
    photometric = tags.text(dataset, "PhotometricInterpretation").upper()
    return {
        "rows": whole("Rows"),
        "columns": whole("Columns"),
        "samples_per_pixel": samples,
        "bits_allocated": allocated,
        "bits_stored": min(whole("BitsStored", allocated), allocated),
        "pixel_representation": whole("PixelRepresentation", 0),
        "planar_configuration": whole("PlanarConfiguration", 0),
        "photometric_interpretation": photometric or ("MONOCHROME2" if samples == 1 else "RGB"),
        "number_of_frames": 1,
        "pixel_keyword": "PixelData",
        "pixel_vr": dataset["PixelData"].VR,
    }


def _roughness(values: np.ndarray) -> float:
    sampled = sample(values).astype(np.float32)
    return float(np.abs(np.diff(sampled)).mean() / (sampled.std() or 1)) if sampled.shape[1] > 1 else 0.0


def _used_bits(cells: np.ndarray, stored: int, high_bit: int) -> np.ndarray:
    """The stored bits of each cell. The bits above may be an overlay or litter, or the header may be wrong."""
    spare = 8 * cells.itemsize - stored
    ends = np.array([cells.min(), cells.max()], cells.dtype)
    if spare <= 0 or np.array_equal(ends << spare >> spare, ends):
        return cells
    if stored <= high_bit < 8 * cells.itemsize:
        return cells << (8 * cells.itemsize - 1 - high_bit) >> spare
    # Too low a BitsStored wraps a film into bands or noise.
    low = cells << spare >> spare
    return cells if _roughness(low) > max(_ROUGH, 2 * _roughness(cells)) else low


def stored_values(dataset: Dataset) -> np.ndarray:
    """[row, column], or [row, column, RGB]."""
    layout, syntax = _layout(dataset), dataset.file_meta.TransferSyntaxUID
    check_size(layout["columns"], layout["rows"])
    decoder, source = _decoder(syntax), dataset.PixelData
    shape = layout["rows"], layout["columns"], layout["samples_per_pixel"]
    if math.prod(shape) * layout["bits_allocated"] > 8 * MAX_FILE_BYTES:
        raise Refused(TOO_LARGE_FILE)
    if syntax in _JPEG_2000:
        source = encapsulate([_bare_jpeg_2000(get_frame(source, 0, number_of_frames=1), shape)], has_bot=False)
    elif syntax.is_encapsulated and syntax != uid.RLELossless:
        # Pillow, which reads baseline JPEG, notices a stream that ends early. libjpeg fills it with grey.
        stream = _bare_jpeg(get_frame(source, 0, number_of_frames=1), shape, must_end=is_available(syntax))
        source = encapsulate([stream], has_bot=False)
    options: dict[str, Any] = {"as_rgb": True, "correct_unused_bits": False, **layout}
    cells, _ = decoder.as_array(source, index=0, **options)
    # JPEG 2000 and JPEG-LS streams give their own precision.
    if syntax in _JPEG_2000 + _JPEG_LS:
        return cells
    return _used_bits(cells, layout["bits_stored"], int(tags.number(dataset, "HighBit") or 0))
