"""DICOM to grey, by PS3.3 C.11: stored values, modality LUT, VOI, then inversion, shutter and orientation."""

import zlib
from collections.abc import Iterator
from itertools import product
from typing import BinaryIO, cast

import numpy as np
import pydicom
from PIL import Image, ImageDraw
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut

from cxrfed.client.images import frontal, grey_levels, lungs, tags
from cxrfed.client.images.clamped import Clamped
from cxrfed.client.images.film import MAX_FILE_BYTES, PAINTED, Refused, Skipped
from cxrfed.client.images.grey_levels import Curve, luminance, to_bytes
from cxrfed.client.images.stored_values import stored_values

# What brings each PatientOrientation to "LF": the patient's left on the right, and the feet below.
_TURNS = {
    "RF": Image.Transpose.FLIP_LEFT_RIGHT,
    "LH": Image.Transpose.FLIP_TOP_BOTTOM,
    "RH": Image.Transpose.ROTATE_180,
    "FL": Image.Transpose.TRANSPOSE,
    "FR": Image.Transpose.ROTATE_270,
    "HL": Image.Transpose.ROTATE_90,
    "HR": Image.Transpose.TRANSVERSE,
}
# A shutter that leaves less of the picture than this is taken for a mistake.
_LEAST_OPEN = 0.1
_MAX_VERTICES = 1000


def is_dicom(start: bytes) -> bool:
    """Without a preamble, a file opens with a low-numbered element of group 2 or 8."""
    return (
        start[128:132] == b"DICM" or start[:4] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and start[3:4] == b"\0")
    )


def open_dicom(file: BinaryIO) -> Dataset:
    """Read the header. The pixels stay in the file until they are asked for."""
    file = cast(BinaryIO, Clamped(file))
    pydicom.filereader.read_preamble(file, force=True)
    meta = pydicom.filereader._read_file_meta_info(file)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        # pydicom inflates such a file whole, however large it turns out.
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (block := file.read(1 << 14)):
            size += len(inflater.decompress(block))
            if size > MAX_FILE_BYTES:
                raise Refused(f"inflates to over {MAX_FILE_BYTES:,} bytes. Export it smaller.")
    file.seek(0)
    dataset = pydicom.dcmread(file, force=True, defer_size=1 << 16)
    if not tags.text(dataset.file_meta, "TransferSyntaxUID"):
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    return dataset


def decode_dicom(dataset: Dataset) -> Image.Image:
    if why := tags.why_skipped(dataset):
        raise Skipped(why)
    if "PixelData" not in dataset:
        raise Refused("ends before its pixels. Export it again.")
    stored = stored_values(dataset)
    photometric = tags.text(dataset, "PhotometricInterpretation").upper()
    if photometric == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)
    inside = _inside_shutter(stored.shape[:2], dataset)
    if stored.ndim == 3:
        values = luminance(stored)
        levels = to_bytes(values, lambda each: each / 255) if stored.itemsize == 1 else grey_levels.stretch(values)
        grey = _as_hung([levels], inside, tags.orientation(dataset))
        sampled = grey_levels.sample(stored)
        grey.info[PAINTED] = grey_levels.is_painted(sampled * (255 / max(int(sampled.max()), 255)))
        return grey

    unpadded = _inside_padding(stored, dataset)
    if unpadded is not None:
        inside = unpadded if inside is None else inside & unpadded
    modality = _modality(stored, dataset)
    curves = _curves(stored, modality, inside, dataset)
    curve = grey_levels.choose_curve(modality(grey_levels.sample(stored)), curves, inside)
    # Both mean that low values are white. The standard pairs them, so they invert once.
    inversions = {photometric == "MONOCHROME1"}
    shape = tags.text(dataset, "PresentationLUTShape").upper()
    if shape in ("INVERSE", "IDENTITY"):
        inversions.add(shape == "INVERSE")
    shown = [to_bytes(stored, lambda cells: curve(modality(cells)), inverted=each) for each in sorted(inversions)]
    return _as_hung(shown, inside, tags.orientation(dataset))


def _as_hung(shown: list[np.ndarray], inside: np.ndarray | None, orientation: str) -> Image.Image:
    """Bone white and head up. The picture settles tags that contradict each other, or that contradict it."""
    greys = [Image.fromarray(each if inside is None else each * inside) for each in shown]
    turns: list[Image.Transpose | None] = [_TURNS.get(orientation)]
    # A workstation may turn a film and leave the tag. A mirrored film cannot be told from a heart on the right.
    if orientation in _TURNS and orientation != "RF":
        turns.append(None)

    def turned(grey: Image.Image, turn: Image.Transpose | None) -> Image.Image:
        return grey if turn is None else grey.transpose(turn)

    if len(greys) == len(turns) == 1:
        return turned(greys[0], turns[0])
    smalls = [Image.fromarray(lungs.shrink(grey)) for grey in greys]
    candidates = np.array([turned(small, turn) for turn, small in product(turns, smalls)])
    leads = frontal.leads(candidates).reshape(len(turns), len(greys))
    fitting = int(np.argmax(leads.max(axis=1) >= 0))
    return turned(greys[leads[fitting].argmax()], turns[fitting])


def _inside_padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    ends = tags.numbers(dataset, "PixelPaddingValue")
    if not ends:
        return None
    # Written unsigned by some devices even when the pixels are signed.
    padding = np.array(ends + tags.numbers(dataset, "PixelPaddingRangeLimit"), int)
    padding = padding.astype(np.int16) if stored.dtype.kind == "i" else padding
    inside = (stored < int(padding.min())) | (stored > int(padding.max()))
    return inside if inside.any() else None


def _inside_shutter(shape: tuple[int, ...], dataset: Dataset) -> np.ndarray | None:
    """PS3.3 C.7.6.11, which counts rows and columns from 1. A shape that is described only in part is ignored."""
    kinds = {str(kind).strip().upper() for kind in tags.values(dataset, "ShutterShape")}
    if not kinds:
        return None
    rows, columns = np.ogrid[1 : shape[0] + 1, 1 : shape[1] + 1]
    inside = np.ones(shape, bool)

    def places(*keywords: str) -> list[float]:
        return [min(max(place, -1e5), 1e5) for keyword in keywords for place in tags.numbers(dataset, keyword)]

    edges = places(
        *(f"Shutter{edge}Edge" for edge in ("LeftVertical", "RightVertical", "UpperHorizontal", "LowerHorizontal"))
    )
    if "RECTANGULAR" in kinds and len(edges) == 4:
        left, right, top, bottom = edges
        inside &= ((columns >= left) & (columns <= right)) & ((rows >= top) & (rows <= bottom))
    circle = places("CenterOfCircularShutter", "RadiusOfCircularShutter")
    if "CIRCULAR" in kinds and len(circle) == 3:
        row, column, radius = circle
        inside &= (columns - column) ** 2 <= radius**2 - (rows - row) ** 2
    vertices = places("VerticesOfThePolygonalShutter")
    if "POLYGONAL" in kinds and 3 <= len(vertices) // 2 <= _MAX_VERTICES:
        polygon = Image.new("1", (shape[1], shape[0]))
        ImageDraw.Draw(polygon).polygon([(x - 1, y - 1) for y, x in zip(vertices[::2], vertices[1::2])], fill=1)
        inside &= np.asarray(polygon)
    return inside if inside.mean() >= _LEAST_OPEN else None


def _table(dataset: Dataset, keyword: str) -> tuple[np.ndarray, float, float] | None:
    """The first usable lookup table of a sequence: its entries, the value that the first maps, and their bits."""
    for item in tags.items(dataset, keyword):
        descriptor, data = tags.numbers(item, "LUTDescriptor"), tags.values(item, "LUTData")
        if len(descriptor) != 3 or not data:
            continue
        count, first, bits = descriptor
        if isinstance(data[0], bytes):
            words = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
            kind = np.dtype("u1" if len(data[0]) == count else words)
            entries = np.frombuffer(data[0], kind, len(data[0]) // kind.itemsize)
        else:
            entries = np.array(data if isinstance(data[0], int) else [])
        if entries.size and entries.max() > entries.min():
            return entries.astype(np.float32), first, min(bits, 16)
    return None


def _looked_up(entries: np.ndarray, first: float) -> Curve:
    return lambda values: entries[np.rint(values - first).clip(0, len(entries) - 1).astype(np.int32)]


def _modality(stored: np.ndarray, dataset: Dataset) -> Curve:
    """From stored values to those that a window speaks of."""
    if table := _table(dataset, "ModalityLUTSequence"):
        entries, first, _ = table
        # A table that misses the pixels gives most of them its first or last entry.
        sampled = grey_levels.sample(stored).astype(np.float32)
        if ((sampled >= first) & (sampled < first + len(entries))).mean() > 0.5:
            return lambda cells: _looked_up(entries, first)(cells.astype(np.float32))
    slope, intercept = tags.number(dataset, "RescaleSlope") or 1, tags.number(dataset, "RescaleIntercept") or 0
    # Past these bounds float32 would lose the picture.
    if table or not (1e-12 < abs(slope) < 1e12 and abs(intercept / slope) < 1e6):
        slope, intercept = 1, 0
    return lambda cells: cells.astype(np.float32) * slope + intercept


def _window(centre: float, width: float, function: str) -> Curve:
    if function == "SIGMOID":
        return lambda values: 0.5 + np.tanh(2 * (values - centre) / width) / 2
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-3)
    return lambda values: (values - centre) / width + 0.5


def _curves(stored: np.ndarray, modality: Curve, inside: np.ndarray | None, dataset: Dataset) -> Iterator[Curve]:
    """The ways in which the file asks to be shown, the most binding first."""
    if table := _table(dataset, "VOILUTSequence"):
        entries, first, bits = table
        yield _looked_up(entries / np.float32(max(2**bits - 1, entries.max())), first)
        # Some devices declare more bits than their entries use.
        yield _looked_up(entries / entries.max(), first)
    centre, width = tags.number(dataset, "WindowCenter"), tags.number(dataset, "WindowWidth") or 0
    if centre is not None and 1e-12 < width < 1e30 and abs(centre) < 1e30:
        yield _window(centre, width, tags.text(dataset, "VOILUTFunction").upper())
    # Eight bits are ready for display, as in a PNG. More bits are seldom all used.
    elif tags.number(dataset, "BitsStored") == 8 and stored.dtype.kind == "u" and (modality(stored) == stored).all():
        yield lambda values: values / 255
    else:
        used = stored if inside is None or not inside.any() else stored[inside]
        ends = used if "ModalityLUTSequence" in dataset else np.array([used.min(), used.max()])
        yield grey_levels.full_range(modality(ends))
