"""Writing DICOM files for tests."""

import imagecodecs
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

_ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=1, bitspersample=12),
    uid.JPEGExtended12Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, level=98, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
}


def write_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, **tags):
    dataset, signed = pydicom.Dataset(), pixels.dtype.kind == "i"
    dataset.SOPClassUID, dataset.Modality = uid.DigitalXRayImageStorageForPresentation, "DX"
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 if pixels.itemsize == 1 else 12)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = pixels.byteswap().tobytes()
    elif syntax.is_compressed:
        if syntax == uid.JPEG2000Lossless:
            stream = imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True, bitspersample=12)
        else:
            stream = _ENCODERS[syntax](pixels.view("u2") & 0xFFF)
        dataset.PixelData = encapsulate([stream])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax
    if "PixelPaddingValue" in tags:
        dataset.add_new("PixelPaddingValue", "SS" if signed else "US", tags.pop("PixelPaddingValue"))
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return path
