"""`flwr-client use`: putting a model in use, with the hospital's own targets, unless it is clearly worse."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.calibrate import calibrate
from cxrfed.client.inference.comparison import WORSE, Comparison, NoLabelledFilms, compare
from cxrfed.client.inference.cutoffs import RatePromise
from cxrfed.client.inference.in_use import ModelsInUse
from cxrfed.client.inference.loading import open_model
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.models.folder import save_model
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import Cutoff, ModelRecord

_NAMES = "the new model", "the model in use"


@dataclass(frozen=True)
class Patients:
    """Whom the cut-offs and the comparison may use."""

    split: str
    dataset: str | None
    include_trained: bool


@dataclass
class Candidate:
    """A model as it would be put in use, and what is known of it."""

    folder: Path
    model: SavedModel
    cutoffs: list[dict[str, Any]] = field(default_factory=list)  # that were set again, as `calibrate` gives them
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)  # with the cut-offs or the comparison
    is_in_use: bool = False

    @property
    def is_worse(self) -> bool:
        return self.comparison is not None and self.comparison.verdict == WORSE


def _targets_to_set(before: ModelRecord, new: ModelRecord, notes: list[str]) -> Iterator[Cutoff]:
    """A cut-off that the new model brings for the same question stands."""
    task = new.task
    settled = {task.question_of[task.answers.index(name)] for name in new.set_locally}
    for each in before.cutoffs:
        if each.finding not in task.answers:
            notes.append(f"The new model does not report {each.finding}, so that cut-off ends.")
        elif task.question_of[task.answers.index(each.finding)] not in settled:
            yield each


def _set_again(candidate: Candidate, hospital: Hospital, cutoff: Cutoff, patients: Patients) -> None:
    """A hospital that trained the model may have no other new patients than those of its test split."""
    promise = RatePromise(cutoff.kind, cutoff.rate, cutoff.confidence)
    options: dict[str, Any] = {"include_trained": patients.include_trained, "dataset": patients.dataset}
    attempt = partial(calibrate, candidate.model, hospital, promise, cutoff.finding, **options)
    try:
        try:
            candidate.model, found = attempt()
        except InputError:
            candidate.model, found = attempt(include_test=True)
            candidate.notes.append(f"The cut-off for {cutoff.finding} needed test patients too.")
    except InputError as error:
        what = f"The {cutoff.kind} of {cutoff.rate:g} for {cutoff.finding}"
        raise InputError(f"{what} could not be set on the new model.", *error.lines) from error
    candidate.cutoffs.append(found)


def examine(folder: Path, hospital: Hospital, patients: Patients, device: str) -> Candidate:
    """The cut-offs come first, so that the model is compared as it would be used."""
    candidate = Candidate(folder, open_model(folder, device))
    if not (current := ModelsInUse(hospital).current()):
        return candidate
    with candidate.problems:
        before = open_model(current, device)
        if before.record == candidate.model.record:
            candidate.is_in_use = True
            return candidate
        for cutoff in list(_targets_to_set(before.record, candidate.model.record, candidate.notes)):
            with candidate.problems:
                _set_again(candidate, hospital, cutoff, patients)
        try:
            models = candidate.model, before
            candidate.comparison = compare(models, _NAMES, hospital, patients.split, patients.dataset)
        except NoLabelledFilms:
            candidate.notes.append("The models were not compared, since the site has no labelled films.")
    return candidate


def put_in_use(candidate: Candidate, hospital: Hospital) -> None:
    if not candidate.cutoffs:
        ModelsInUse(hospital).switch_to(candidate.folder)
        return
    with tempfile.TemporaryDirectory(dir=hospital.state.subfolder("models"), prefix=".") as draft:
        save_model(candidate.model.network, Path(draft, "model"), candidate.model.record.facts)
        ModelsInUse(hospital).switch_to(Path(draft, "model"))
