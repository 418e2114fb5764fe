"""A result as DICOM, in its film's own study: a structured report (PS3.16 TID 1500), and secondary captures."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any
from uuid import NAMESPACE_OID, uuid5

import numpy as np
from highdicom import sc, sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from PIL import Image
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

import cxrfed
from cxrfed.client.inference.predict import model_identity
from cxrfed.client.listening.intake import UIDS
from cxrfed.client.listening.result import CANNOT_TELL, Finding, Result
from cxrfed.client.pacs.stripping import joined
from cxrfed.common.terminal import NOT_A_DEVICE

_MAKER, _SCHEME = "cxrfed", "99CXRFED"
# After the study's own series, in a viewer that sorts by number.
_REPORT_SERIES, _CAPTURE_SERIES = 9901, 9902
_REQUIRED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_OPTIONAL = ("IssuerOfPatientID", "PatientAge", "StudyDescription", "InstitutionName")
_CHEST_X_RAY, _NO_UNITS = Code("399208008", "SCT", "Plain chest X-ray"), Code("1", "UCUM", "no units")
_DEVICE, _SUMMARY = Code("121007", "DCM", "Device"), Code("121111", "DCM", "Summary")


def _own(meaning: str) -> Code:
    """The standard has no code for these, nor for a task's own names."""
    return Code(meaning.upper().replace(" ", "_"), _SCHEME, meaning)


def _uid() -> str:
    return generate_uid(None)


def _evidence(film: Dataset) -> Dataset:
    """highdicom refuses dates and sexes that real headers have, so it sees none. `_file` copies them as they are."""
    evidence = Dataset()
    for keyword in (*_REQUIRED, *UIDS):
        setattr(evidence, keyword, joined(film, keyword) if keyword in UIDS else None)
    return evidence


def _series(number: int, description: str) -> dict[str, Any]:
    return {
        "series_instance_uid": _uid(),
        "series_number": number,
        "series_description": f"cxrfed {description} - research use only",
        "manufacturer": _MAKER,
        "manufacturer_model_name": _MAKER,
        "software_versions": cxrfed.__version__,
        "specific_character_set": "ISO_IR 192",
    }


def _file(document: Dataset, film: Dataset) -> bytes:
    for keyword in (*_REQUIRED, *_OPTIONAL):
        if text := joined(film, keyword):
            document.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=config.IGNORE))
    file = BytesIO()
    document.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _group(name: str, call: str, evidence: Dataset, **parts: Any) -> sr.MeasurementsAndQualitativeEvaluations:
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(_uid(), name),
        qualitative_evaluations=[sr.QualitativeEvaluation(_own("Call"), _own(call))],
        source_images=[sr.SourceImageForMeasurementGroup(evidence.SOPClassUID, evidence.SOPInstanceUID)],
        **parts,
    )


def _measurements(finding: Finding) -> list[sr.Measurement]:
    """A probability that the model is not shown to know would read as an assertion."""
    values = {"Probability": finding.probability, "Cut-off": finding.cutoff} if finding.call != CANNOT_TELL else {}
    return [
        sr.Measurement(_own(name), float(f"{value:.4g}"), _NO_UNITS)
        for name, value in values.items()
        if value is not None
    ]


def report(result: Result, film: Dataset, hospital_id: str) -> bytes:
    evidence, (name, digest) = _evidence(film), model_identity(result.record).values()
    whole = _group("Whole film", result.call, evidence, algorithm_id=sr.AlgorithmIdentification(name, digest))
    texts = [(_own("Intended use"), NOT_A_DEVICE), (_SUMMARY, result.summary)]
    for concept, text in (*texts, *((_own("Limit"), line) for line in result.limits)):
        whole[0].ContentSequence.append(sr.TextContentItem(concept, text, sr.RelationshipTypeValues.CONTAINS))
    # A group names no finding by a code, which a viewer would show as present whatever the call.
    groups = [_group(each.name, each.call, evidence, measurements=_measurements(each)) for each in result.findings]
    device = sr.DeviceObserverIdentifyingAttributes(f"2.25.{uuid5(NAMESPACE_OID, hospital_id).int}", _MAKER)
    observer = sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))  # type: ignore[arg-type]
    root = sr.MeasurementReport(observer, _CHEST_X_RAY, [whole, *groups])[0]
    # The document would copy its content and search it three times, which takes as long as all the rest.
    content, root.ContentSequence = root.ContentSequence, []
    document = sr.EnhancedSR(
        [evidence],
        root,
        sop_instance_uid=_uid(),
        instance_number=1,
        is_complete=True,
        coding_schemes=[CodingSchemeIdentificationItem(_SCHEME, name=_MAKER)],
        **_series(_REPORT_SERIES, "result"),
    )
    document.ContentSequence = content
    return _file(document, film)


def captures(pictures: Sequence[Image.Image], film: Dataset) -> list[bytes]:
    """One series. Its description says "heatmap", by which every reader here passes it over."""
    evidence, series, files = _evidence(film), _series(_CAPTURE_SERIES, "heatmap"), []
    source = Dataset()
    source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID = evidence.SOPClassUID, evidence.SOPInstanceUID
    for number, picture in enumerate(pictures, 1):
        document = sc.SCImage(
            np.asarray(picture),
            "RGB",
            8,
            "PATIENT",
            evidence.StudyInstanceUID,
            sop_instance_uid=_uid(),
            instance_number=number,
            patient_orientation=("L", "F"),
            **series,
        )
        document.PatientOrientation = []  # a mirrored film cannot be told by its look
        document.ConversionType, document.BodyPartExamined = "WSD", "CHEST"
        document.SourceImageSequence, document.ImageComments = [source], NOT_A_DEVICE
        files.append(_file(document, film))
    return files
