"""Writing DICOM files for tests, and checking a site of them."""

import json
import struct

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.datadict import dictionary_VR
from pydicom.encaps import encapsulate
from pydicom.tag import Tag

from tests.support import command

_ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=1, bitspersample=12),
    uid.JPEGExtended12Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, level=98, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
}


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def table(descriptor, entries):
    """An item of a lookup table's sequence."""
    dataset = pydicom.Dataset()
    dataset.add_new("LUTDescriptor", "US", descriptor)
    dataset.add_new("LUTData", "OW", np.asarray(entries).astype("<u2").tobytes())
    return dataset


def write_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, stream=None, **tags):
    """`stream` stands in for the compressed pixels. A tag given as bytes is written as it is, valid or not."""
    dataset, signed = pydicom.Dataset(), pixels.dtype.kind == "i"
    dataset.SOPClassUID, dataset.Modality = uid.DigitalXRayImageStorageForPresentation, "DX"
    dataset.set_pixel_data(
        pixels, "RGB" if pixels.shape[2:] == (3,) else "MONOCHROME2", 8 if pixels.itemsize == 1 else 12
    )
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = pixels.byteswap().tobytes()
    elif syntax.is_compressed:
        if stream is None and syntax == uid.JPEG2000Lossless:
            stream = imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True, bitspersample=12)
        elif stream is None:
            stream = _ENCODERS[syntax](pixels.view("u2") & 0xFFF)
        dataset.PixelData = encapsulate([stream])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax
    if "PixelPaddingValue" in tags:
        dataset.add_new("PixelPaddingValue", "SS" if signed else "US", tags.pop("PixelPaddingValue"))
    for keyword, value in tags.items():
        if keyword == "PixelData" or not isinstance(value, bytes):
            setattr(dataset, keyword, value)
        else:
            # pydicom refuses to write what is invalid, so this holds its place.
            dataset.add_new(keyword, "LT", "")
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    for keyword, value in tags.items():
        if keyword != "PixelData" and isinstance(value, bytes):
            tag, kind = Tag(keyword), dictionary_VR(keyword)[:2].encode()
            start = struct.pack("<HH", tag.group, tag.element)
            raw = start + kind + struct.pack("<H", len(value)) + value
            path.write_bytes(path.read_bytes().replace(start + b"LT\0\0", raw, 1))
    return path


def check(site, status=0):
    """What `flwr-client check` says of a site, with a state folder beside it."""
    done = command("flwr-client", "check", site, "--json", "--state", site.parent / "state", status=status)
    return json.loads(done.stdout)
