"""A received instance as it is stored: its pixels untouched, and only the tags that cxrfed reads."""

from io import BytesIO

import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.tag import Tag

from cxrfed.client.images import tags
from cxrfed.client.pacs.archive import NotServed

KEPT = frozenset(
    {
        # Whose film it is, and when. The birth date gives the age, and tells apart people who share an id.
        *("SpecificCharacterSet", "PatientID", "PatientSex", "PatientAge", "PatientBirthDate", "AccessionNumber"),
        *("IssuerOfPatientID", "SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"),
        *(f"{event}Date" for event in ("Study", "Series", "Acquisition", "Content")),
        # What it shows.
        *("Modality", "BodyPartExamined", "ViewPosition", "PatientOrientation", "SeriesDescription"),
        *("ViewCodeSequence", "AnatomicRegionSequence", "CodeValue", "CodingSchemeDesignator", "CodeMeaning"),
        *("PresentationIntentType", "QualityControlImage", "QualityControlSubject"),
        # Its scanner, for `monitor`.
        *("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber", "StationName"),
        # Whether it was made from another image.
        *("ImageType", "ConversionType", "DerivationDescription", "DerivationCodeSequence"),
        *("SourceImageSequence", "ReferencedSOPInstanceUID"),
        # Its pixels.
        *("Rows", "Columns", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation", "NumberOfFrames"),
        *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
        *("PixelPaddingValue", "PixelPaddingRangeLimit"),
        # How to show them.
        *("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "VOILUTFunction", "PresentationLUTShape"),
        *("ModalityLUTSequence", "VOILUTSequence", "LUTDescriptor", "LUTData"),
        *(f"{colour}PaletteColorLookupTableDescriptor" for colour in ("Red", "Green", "Blue")),
        *(f"{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue")),
        *(f"Segmented{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue")),
        *("ShutterShape", "CenterOfCircularShutter", "RadiusOfCircularShutter", "VerticesOfThePolygonalShutter"),
        *(f"Shutter{edge}Edge" for edge in ("LeftVertical", "RightVertical", "UpperHorizontal", "LowerHorizontal")),
    }
)
_KEPT_TAGS = frozenset(map(Tag, KEPT))
_SEQUENCES = [keyword for keyword in KEPT if keyword.endswith("Sequence")]


def joined(dataset: Dataset, keyword: str) -> str:
    """A tag's text as it was written, with any backslash in it."""
    return "\\".join(map(str, tags.values(dataset, keyword))).strip(" \0")


def _strip(dataset: Dataset) -> None:
    for tag in set(dataset.keys()) - _KEPT_TAGS:
        del dataset[tag]
    for keyword in _SEQUENCES:
        items = tags.items(dataset, keyword)
        for item in items:
            _strip(item)
        if not items and keyword in dataset:
            delattr(dataset, keyword)


def _is_cut_short(dataset: Dataset, syntax: uid.UID) -> bool:
    """pydicom drops compressed pixels that have no end, but keeps what there is of plain ones."""
    if "PixelData" not in dataset:
        return True
    if syntax.is_encapsulated:
        return False
    rows, columns, bits = (tags.number(dataset, keyword) or 0 for keyword in ("Rows", "Columns", "BitsAllocated"))
    return len(dataset.PixelData or b"") < rows * columns * bits // 8


def stripped(dataset: Dataset) -> bytes:
    """The file to store. Changes `dataset`."""
    return as_file(dataset, strip=True)


def as_file(dataset: Dataset, *, strip: bool = False) -> bytes:
    try:
        syntax = uid.UID(dataset.file_meta.TransferSyntaxUID)
        if _is_cut_short(dataset, syntax):
            raise NotServed("the film came without all of its pixels")
        if strip:
            _strip(dataset)
        dataset.preamble = bytes(128)
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = syntax
        file = BytesIO()
        pydicom.dcmwrite(file, dataset, enforce_file_format=True)
    except (NotServed, MemoryError):
        raise
    except Exception:  # pydicom raises many kinds
        raise NotServed("the film is damaged, or in a private transfer syntax") from None
    return file.getvalue()
