"""A pydicom decoder for lossless, 12-bit and JPEG-LS pixel data, whose stock decoders are GPL or abort on damage."""

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner
from pydicom.pixels.utils import _get_jpg_parameters

DECODER_DEPENDENCIES = dict.fromkeys(
    (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGLSNearLossless),
    ("imagecodecs",),
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(source: bytes, runner: DecodeRunner) -> bytes:
    declared = _get_jpg_parameters(source)
    # libjpeg fills a stream that ends early with grey, and sizes its output by the stream, not the DICOM header.
    if (declared["height"], declared["width"]) != (runner.rows, runner.columns) or b"\xff\xd9" not in source[-16:]:
        raise ValueError("the JPEG stream does not match its header")
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(source)
        # Where pydicom looks for the sign bit. Some encoders declare 16 bits for 12.
        runner.set_option("jls_precision", min(declared["precision"], runner.bits_stored))
    else:
        # pydicom converts colour itself, by the header.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()
