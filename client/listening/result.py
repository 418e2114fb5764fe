"""What is said of one film, whatever form it is sent in."""

import datetime
import json
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pydicom import Dataset

from cxrfed.client.inference.heatmaps import flagged
from cxrfed.client.inference.predict import model_identity, named_probabilities
from cxrfed.client.inference.targets import targets
from cxrfed.client.pacs.stripping import joined
from cxrfed.common.figures import SYNTHETIC, describe_limits, listed
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.terminal import NOT_A_DEVICE

FLAGGED, NOT_FLAGGED, CANNOT_TELL, NOT_SCORED = "flagged", "not flagged", "cannot tell", "not scored"
_IDS = {
    "patient_id": "PatientID",
    "accession": "AccessionNumber",
    "study_uid": "StudyInstanceUID",
    "instance_uid": "SOPInstanceUID",
}


@dataclass(frozen=True)
class Finding:
    name: str
    call: str
    probability: float
    cutoff: float | None  # without one, the likeliest answer is called


@dataclass(frozen=True)
class Result:
    record: ModelRecord
    call: str
    summary: str
    prediction: str = ""  # this and the next: as `predict` gives them
    probabilities: dict[str, float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    @classmethod
    def not_scored(cls, record: ModelRecord, why: str) -> Self:
        return cls(record, NOT_SCORED, f"Not scored: this film {why.rstrip('.')}. Nothing is said of the patient.")

    @classmethod
    def of(cls, model: SavedModel, scores: np.ndarray, chosen: np.ndarray) -> Self:
        calls, task, findings = model.calls, model.spec.task, []
        for target in targets(task):
            possible = calls.covers[chosen[task.topic_of[target.classes.argmax()]]]
            inside = target.classes[possible]
            call = FLAGGED if inside.all() else CANNOT_TELL if inside.any() else NOT_FLAGGED
            probability = min(float(np.exp(scores[target.classes]).sum()), 1.0)
            findings.append(Finding(target.name, call, probability, model.record.thresholds.get(target.name)))
        spoken = calls.spoken(chosen)
        if called := flagged(calls, chosen):
            call, summary = FLAGGED, f"Flagged: {listed([calls.names[index] for index in called])}."
        elif any(each.call == NOT_FLAGGED for each in findings):
            call, summary = NOT_FLAGGED, "Not flagged. That does not rule out disease."
        else:
            call, summary = CANNOT_TELL, "Undecided: the model cannot tell."
        return cls(model.record, call, summary, spoken, named_probabilities(task, scores), tuple(findings))

    @property
    def limits(self) -> list[str]:
        record = self.record
        names = [f'"{each.name}"' for each in targets(record.task)]
        lines = [f"The model knows only of {listed(names)}."]
        if not record.calibrated:
            lines.append("Its probabilities are not calibrated.")
        if record.synthetic:
            lines.append(SYNTHETIC)
        return lines + describe_limits(record.task, record)

    def notice(self, film: Dataset) -> bytes:
        """For `--notify`."""
        event = {
            "event": self.call,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "message": f"{self.summary} {NOT_A_DEVICE}",
            **{name: joined(film, keyword) for name, keyword in _IDS.items()},
            "prediction": self.prediction,
            "probabilities": self.probabilities,
            "thresholds": self.record.thresholds,
            **model_identity(self.record),
        }
        return f"{json.dumps(event)}\n".encode()
