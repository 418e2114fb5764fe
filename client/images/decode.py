"""The one way from a file to a model's input, for training and prediction alike."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps
from pydicom import Dataset

from cxrfed.client.images import archives, dicom, lungs, tags
from cxrfed.client.images.film import (
    FILM_SUFFIXES,
    MAX_FILE_BYTES,
    MAX_PIXELS,
    NO_HEADER,
    OPTED_OUT,
    PAINTED,
    STRAY,
    TOO_LARGE_FILE,
    Header,
    Refused,
    Skipped,
    check_size,
)
from cxrfed.client.images.grey_levels import is_faint, is_painted, luminance, stretch
from cxrfed.client.images.library_warnings import quiet_decoders
from cxrfed.common.config.settings import Preprocessing

_FORMATS = ("PNG", "JPEG", "TIFF")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0")


def read_film(
    path: Path, withhold: Callable[[Header], bool] | None = None
) -> tuple[Header, Image.Image | Skipped | Refused]:
    """The film in 8-bit grey, or why there is none. A skipped file keeps its header, so rows still find it.

    `withhold` is asked once the header is known, and before any pixel is decoded.
    """
    header = NO_HEADER
    try:
        with _opened(path) as (file, dataset):
            if dataset is not None:
                header = tags.read_header(dataset)
            if withhold and withhold(header):
                raise Skipped(OPTED_OUT)
            return header, _visible(_decode_picture(file) if dataset is None else dicom.decode_dicom(dataset))
    except Exception as error:
        return header, _outcome(error, "it" if header is NO_HEADER else "its pixel data")


def peek(path: Path) -> tuple[Header, Skipped | Refused | None]:
    """As much of `read_film` as is known without decoding a pixel."""
    try:
        with _opened(path) as (_, dataset):
            if dataset is None:
                return NO_HEADER, None
            why = tags.why_skipped(dataset)
            return tags.read_header(dataset), Skipped(why) if why else None
    except Exception as error:
        return NO_HEADER, _outcome(error, "it")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, Dataset | None]]:
    """A picture's file, with its header if it is DICOM."""
    if path.name.startswith("._"):
        raise Skipped(STRAY)
    with archives.open_file(path) as file, quiet_decoders():
        start = file.read(262)
        # A DICOM preamble may itself be a TIFF header.
        is_dicom = dicom.is_dicom(start)
        if not is_dicom and not start.startswith(_SIGNATURES):
            suffix = Path(archives.unpacked_name(path.name)).suffix.lower()
            # Workbooks and other documents are zip files too, but have a suffix of their own.
            is_document = start.startswith(b"PK") and suffix[1:].isalpha() and ".zip" not in path.name.lower()
            if archives.looks_packed(start) and (suffix in FILM_SUFFIXES or not is_document):
                raise Refused("is an archive, or part of one, that is not named .zip or .tar. Rename it, or unpack it.")
            if suffix not in FILM_SUFFIXES:
                raise Skipped(STRAY)
            raise Refused(f"{'is not DICOM, PNG, JPEG or TIFF inside' if start else 'is empty'}. Export it again.")
        if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
            raise Refused(TOO_LARGE_FILE)
        file.seek(0)
        yield file, dicom.open_dicom(file) if is_dicom else None


def _outcome(error: Exception, part: str) -> Skipped | Refused:
    """What to tell the user. A decoder's own words would mean nothing to them, and may quote the header."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Skipped | Refused):
        return error.with_traceback(None)
    if isinstance(error, Image.DecompressionBombError):
        return Refused(f"has more pixels than the limit of {MAX_PIXELS:,}. Export it smaller.")
    if isinstance(error, OSError) and error.strerror:
        return Refused(f"cannot be read ({error.strerror}). Check the path and its permissions.")
    return Refused(f"is damaged or cut short: {part} cannot be decoded. Export it again.")


def _visible(grey: Image.Image) -> Image.Image:
    """The picture, stretched if it was saved nearly black or white."""
    # A sample settles it for nearly every film.
    for picture in (_sampled(grey, 16), grey):
        darkest, brightest = cast(tuple[int, int], picture.getextrema())
        if not is_faint(darkest / 255, brightest / 255):
            return grey
    if darkest == brightest:
        raise Refused("is blank: every pixel has the same value. Export it again.")
    return Image.fromarray(stretch(np.asarray(grey)))


def _sampled(picture: Image.Image, side: int) -> Image.Image:
    return picture.resize((min(picture.width, side), min(picture.height, side)), Image.Resampling.NEAREST)


def region(grey: Image.Image, preprocessing: Preprocessing, small: np.ndarray | None = None) -> lungs.Box:
    """What a model is given: the lungs' box if it crops and they are found, else the film less its trimmed borders.

    `small` is `lungs.shrink(grey)`, for a caller that has it already.
    """
    if preprocessing.lungs:
        mask = lungs.find_lungs(lungs.shrink(grey) if small is None else small, preprocessing.lungs)
        if box := lungs.lung_box(mask):
            return box
    crop = preprocessing.crop
    return crop, crop, 1 - crop, 1 - crop


def prepare(grey: Image.Image, preprocessing: Preprocessing, small: np.ndarray | None = None) -> np.ndarray:
    """Cut the model's region from the full-size film, and resize it."""
    side, (left, top, right, bottom) = preprocessing.side, region(grey, preprocessing, small)
    if preprocessing.lungs:
        return lungs.cut(grey, (left, top, right, bottom), side)
    # By area averaging when shrinking, as the paper does.
    box = (grey.width * left, grey.height * top, grey.width * right, grey.height * bottom)
    shrinks = min(grey.size) * (1 - 2 * preprocessing.crop) >= side
    return np.asarray(grey.resize((side, side), Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR, box))


def _to_grey(picture: Image.Image) -> Image.Image:
    grey = picture.convert("L")
    if Image.getmodebase(picture.mode) != "L":
        grey.info[PAINTED] = is_painted(np.asarray(_sampled(picture, 128).convert("RGB")))
    return grey


def _decode_picture(file: BinaryIO) -> Image.Image:
    file.seek(0)
    start = file.read(25)
    # Given a path, Pillow maps an uncompressed TIFF into memory and garbles it if it is stored on its side.
    with Image.open(file, formats=_FORMATS) as picture:
        check_size(*picture.size)
        fields = getattr(picture, "tag_v2", {})
        bits = start[24] if picture.format == "PNG" else max(fields.get(ExifTags.Base.BitsPerSample, (8,)))
        if bits <= 8:
            ImageOps.exif_transpose(picture, in_place=True)
            if picture.has_transparency_data:
                black = Image.new("RGBA", picture.size, "black")
                return _to_grey(Image.alpha_composite(black, picture.convert("RGBA")))
            return _to_grey(picture)
        file.seek(0)
        # Pillow cuts deep colour to 8 bits, and ignores that 0 is white in a deep TIFF.
        values = (imagecodecs.png_decode if picture.format == "PNG" else imagecodecs.tiff_decode)(file.read())
        if values.ndim == 3:
            values = np.moveaxis(values, 0, -1) if fields.get(ExifTags.Base.PlanarConfiguration) == 2 else values
            values = luminance(values) if values.shape[-1] >= 3 else values[..., 0]
        inverted = fields.get(ExifTags.Base.PhotometricInterpretation) == 0
        grey = Image.fromarray(stretch(np.nan_to_num(values, posinf=0, neginf=0), inverted=inverted))
        grey.getexif()[ExifTags.Base.Orientation] = picture.getexif().get(ExifTags.Base.Orientation, 1)
        return ImageOps.exif_transpose(grey)
