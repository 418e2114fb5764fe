"""Reading a DICOM header, in which any optional tag may be malformed, and what it says the picture shows."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydicom import Dataset, uid

from cxrfed.client.images.demographics import age_between
from cxrfed.client.images.film import (
    CAPTURE,
    LATERAL,
    OTHER_MODALITY,
    RAW,
    Header,
    Refused,
    is_frontal_view,
    is_side_view,
    words,
)

_RADIOGRAPHS = {"", "CR", "DX", "DR", "RG", "OT", "SC"}
# Sites name the chest in many languages, so only the standard's terms for other parts rule a film out.
_OTHER_PARTS = {
    *("ABDOMEN", "ABDOMENPELVIS", "PELVIS", "HIP", "SKULL", "HEAD", "NECK", "JAW", "BREAST", "SHOULDER", "CLAVICLE"),
    *("SPINE", "CSPINE", "TSPINE", "LSPINE", "SSPINE", "COCCYX", "EXTREMITY", "ARM", "HUMERUS", "ELBOW", "FOREARM"),
    *("WRIST", "HAND", "FINGER", "THUMB", "LEG", "FEMUR", "THIGH", "KNEE", "ANKLE", "FOOT", "TOE"),
    *("CTSPINE", "TLSPINE", "LSSPINE", "SACRUM", "SCAPULA", "PATELLA", "CALCANEUS", "LIMB", "MANDIBLE", "SINUS"),
}
_CHEST = {"CHEST", "THORAX", "LUNG", "LUNGS", "HEART", "MEDIASTINUM", "RIB", "RIBS"}
# PS3.16's context groups.
_VIEWS, _ANATOMY = "CID4010", "CID4009"
# CID 7010's titles of a rejection note: for quality, for patient safety, wrong worklist entry, retention expired.
_REJECTIONS = {"113001", "113037", "113038", "113039"}
# CID 7203's derivations that change what a film shows: division, mask, subtraction, segmentation, energy weighting.
_ALTERATIONS = {"113046", "113047", "113062", "113076", "113097"}
# The standard has no terms for these, so each maker writes its own.
_ALTERED = re.compile(r"\b((BONE|RIB) ?(SUPPRESS|REMOV)|HEAT ?MAP|SALIENCY|GRAD ?CAM|DOSE (REPORT|INFO|SUMMARY))")
# These also name a protocol or a device's feature, so they count only in a derived image.
_ALTERED_IF_DERIVED = re.compile(r"\b(SUBTRA[CK]T\w*|SOFT ?TISSUE|BONE|BSI|TOMOSYNTHESIS|CAD|AI|OVERLAY|FINDINGS)\b")


def values(dataset: Dataset, keyword: str) -> list[Any]:
    """A tag's values or a sequence's items; none if it is absent, empty or unreadable."""
    try:
        value = dataset.get(keyword)
    except MemoryError:
        raise
    except Exception:  # pydicom parses a value only now, and raises many kinds
        return []
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None or value == "" else [value]


def text(dataset: Dataset, keyword: str) -> str:
    return "\\".join(map(str, values(dataset, keyword))).strip()


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Also with a decimal comma. None at all if one of them is no finite number."""
    try:
        found = [float(str(value).replace(",", ".")) for value in values(dataset, keyword)]
    except ValueError:
        return []
    return found if all(map(math.isfinite, found)) else []


def number(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(dataset, keyword)), None)


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    return [item for item in values(dataset, keyword) if isinstance(item, Dataset)]


@lru_cache(256)
def _standard_meaning(group: str, scheme: str, value: str) -> str:
    # The dictionary of codes takes 0.1 s to load, and most exports hold none.
    from pydicom.sr.codedict import Collection
    from pydicom.sr.coding import Code

    code = Code(value, "SRT" if scheme in ("SNM3", "99SDM") else scheme, "")
    return next((known.meaning for known in Collection(group).concepts.values() if known == code), "")


def _coded(dataset: Dataset, keyword: str, group: str) -> str:
    """The standard's English for a coded concept, since its meaning is written in the site's own language."""
    for item in items(dataset, keyword):
        standard = _standard_meaning(group, text(item, "CodingSchemeDesignator"), text(item, "CodeValue"))
        return standard or text(item, "CodeMeaning")
    return ""


def orientation(dataset: Dataset) -> str:
    """Towards which side of the patient the rows and then the columns run: "LF" in a film as it is usually hung."""
    directions = "".join(str(value).strip().upper()[:1] for value in values(dataset, "PatientOrientation"))
    return directions if len(directions) == 2 and set(directions) <= set("LRAPHF") else ""


def read_header(dataset: Dataset) -> Header:
    dates = (text(dataset, f"{event}Date") for event in ("Study", "Series", "Acquisition", "Content"))
    study_date, birth_date = next(filter(None, dates), ""), text(dataset, "PatientBirthDate")
    return Header(
        text(dataset, "PatientID"),
        text(dataset, "ViewPosition") or _coded(dataset, "ViewCodeSequence", _VIEWS),
        text(dataset, "AccessionNumber"),
        text(dataset, "SOPInstanceUID"),
        text(dataset, "SeriesInstanceUID"),
        text(dataset, "StudyInstanceUID"),
        sex=text(dataset, "PatientSex"),
        age=text(dataset, "PatientAge") or age_between(birth_date, study_date),
        study_date=study_date,
        birth_date=birth_date,
        generation=_generation(dataset),
        sources=" ".join(text(each, "ReferencedSOPInstanceUID") for each in items(dataset, "SourceImageSequence")),
        rejects=" ".join(sorted(rejected_by(dataset))),
        scanner=_scanner(dataset),
    )


def _scanner(dataset: Dataset) -> str:
    unit = text(dataset, "DeviceSerialNumber") or text(dataset, "StationName")
    said = " ".join([text(dataset, "Manufacturer"), text(dataset, "ManufacturerModelName"), unit])
    return " ".join(said.replace("\0", " ").split())[:200]


def _kind(dataset: Dataset) -> str:
    return uid.UID(text(dataset, "SOPClassUID") or text(dataset.file_meta, "MediaStorageSOPClassUID")).name


def _generation(dataset: Dataset) -> int:
    """0 for an exposure or a digitised film; 1 more if derived after the examination, CAPTURE more if captured."""
    if text(dataset, "ConversionType").upper() == "DF":
        return 0
    is_capture = "Secondary Capture" in _kind(dataset) or text(dataset, "Modality").upper() in ("OT", "SC")
    # Many devices call every film DERIVED, but PRIMARY.
    return CAPTURE * is_capture + ({"DERIVED", "SECONDARY"} <= words(text(dataset, "ImageType")))


def _codes(dataset: Dataset, keyword: str) -> set[str]:
    return {text(item, "CodeValue") for item in items(dataset, keyword)}


def rejected_by(note: Dataset) -> set[str]:
    """The images that a rejection note names anywhere. It should list them twice, and some writers fill in one list."""
    titles = items(note, "ConceptNameCodeSequence")
    standard = (title for title in titles if text(title, "CodingSchemeDesignator") in ("DCM", ""))
    if _REJECTIONS.isdisjoint(text(title, "CodeValue") for title in standard):
        return set()
    try:
        return {str(element.value) for element in note.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
    except Exception:  # pydicom raises many kinds
        raise Refused("is a damaged rejection note, whose films stay in use. Export it again.") from None


def _is_altered(dataset: Dataset) -> bool:
    """Whether it says that bones or tissue were taken out of the picture, or a tool's results drawn into it."""
    keywords = ("ImageType", "SeriesDescription", "DerivationDescription")
    said = re.sub(r"[\W_]+", " ", " ".join(text(dataset, keyword) for keyword in keywords).upper())
    said = re.sub(r"\b(NO|NON|WITHOUT) \w+", "", said)
    is_derived = "DERIVED" in said or _generation(dataset)
    return bool(
        _codes(dataset, "DerivationCodeSequence") & _ALTERATIONS
        or _ALTERED.search(said)
        or (is_derived and _ALTERED_IF_DERIVED.search(said))
    )


def _is_lateral(dataset: Dataset) -> bool:
    """By the most trustworthy tag that names a view."""
    for view in (text(dataset, "ViewPosition"), _coded(dataset, "ViewCodeSequence", _VIEWS)):
        if is_side_view(view) or is_frontal_view(view):
            return is_side_view(view)
    if set(orientation(dataset)) & set("AP"):
        return True
    # In a description, a lone L is a side marker.
    return is_side_view(" ".join(word for word in text(dataset, "SeriesDescription").split() if len(word) > 1))


def why_skipped(dataset: Dataset) -> str:
    """Why the header rules out a frontal chest film. Empty if it does not."""
    kind = _kind(dataset)
    if "PixelData" not in dataset and kind and "Image Storage" not in kind and "Rows" not in dataset:
        return "DICOM file without a picture"
    if text(dataset, "Modality").upper() not in _RADIOGRAPHS:
        return OTHER_MODALITY
    parts = words(f"{text(dataset, 'BodyPartExamined')} {_coded(dataset, 'AnatomicRegionSequence', _ANATOMY)}")
    if parts & _OTHER_PARTS and not parts & _CHEST:
        return "another body part"
    if _is_lateral(dataset):
        return LATERAL
    if "PROCESSING" in words(text(dataset, "PresentationIntentType") or kind):
        return RAW
    if "YES" in (text(dataset, "QualityControlImage").upper(), text(dataset, "QualityControlSubject").upper()):
        return "quality-control image"
    if (number(dataset, "NumberOfFrames") or 1) > 1 and "PixelData" in dataset:
        return "several frames in one file"
    if _is_altered(dataset):
        return "altered image (bone suppression, subtraction or a tool's results)"
    return ""
