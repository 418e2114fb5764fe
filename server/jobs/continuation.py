"""`init=MODEL`: a run that starts from another run's model."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from cxrfed.common.config.settings import ModelSpec, Settings
from cxrfed.common.errors import InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier, load_adapted
from cxrfed.common.models.probe import copy_backbone
from cxrfed.common.parsing.loading import flatten
from cxrfed.common.protocol.messages import Study
from cxrfed.common.records.lineage import MAX_ANCESTORS, Ancestor
from cxrfed.common.records.metadata import Judgement, ModelRecord, Verdict
from cxrfed.common.storage import to_plain
from cxrfed.common.task.catalogue import asks_the_same


def ancestry(record: ModelRecord) -> tuple[Ancestor, ...]:
    """All the runs that made this model, its own last."""
    provenance = record.provenance
    privacy = record.run_privacy if record.earlier else record.privacy
    own = Ancestor(
        record.run,
        record.sha256,
        provenance.recipe if provenance else "",
        provenance.kept_round if provenance else None,
        provenance.training_films if provenance else {},
        tuple(sorted({*provenance.training_films, *(row.name for row in provenance.results[1:])}))
        if provenance
        else (),
        privacy.delta if privacy else None,
        privacy.epsilon if privacy else None,
        adapted=record.adaptation is not None,
        synthetic=record.synthetic,
        start=provenance.start if provenance else None,
    )
    return (*record.earlier, own)


def study_of(settings: Settings, job: Literal["train", "evaluate"], earlier: tuple[Ancestor, ...]) -> Study:
    """It names the model's makers, so that each site keeps the patients it trained on out of the test."""
    runs = tuple(ancestor.run for ancestor in earlier if ancestor.run)
    sites = tuple(sorted({site for ancestor in earlier for site in ancestor.sites}))
    return Study(settings.study, settings.purpose, job, runs, sites, settings.dataset)


def _check_fit(folder: Path, record: ModelRecord, spec: ModelSpec) -> None:
    theirs = dict(flatten(to_plain(record)))
    may_differ = ("factorised",) if record.lora else ("factorised", "lora")
    differences = [
        f"its {key} is {theirs[key]}, and these settings give {value}"
        for key, value in flatten(to_plain(spec))
        if key not in may_differ and not key.startswith("task.") and theirs[key] != value
    ]
    if not asks_the_same(record.task, spec.task):
        differences.append(
            f"it predicts {', '.join(record.task.names)}, and these settings {', '.join(spec.task.names)}"
        )
    if differences:
        raise InputError(
            f"{folder}: does not fit this run ({'; '.join(differences)}). Leave those settings to the model."
        )
    if len(record.earlier) >= MAX_ANCESTORS:
        raise InputError(f"{folder}: already comes from {MAX_ANCESTORS} runs. Extend its run with a higher `rounds`.")


@torch.no_grad()
def _refactor(model: Classifier) -> None:
    """Between a softmax's logits and a factorised head's log-odds, taking logits' mean for their log-sum-exp."""
    task = model.spec.task
    for parameter in model.stages[0].head.fc3.parameters():
        for span in reversed(task.spans) if model.spec.factorised else task.spans:
            sides = torch.tensor(task.sides[span])
            for followed in sides[sides.sum(dim=1) > 1]:
                mean = parameter[followed].mean(dim=0)
                parameter[sides.any(dim=0) & ~followed] += -mean if model.spec.factorised else mean


def initial_model(settings: Settings) -> tuple[Classifier, tuple[Ancestor, ...], list[Judgement]]:
    """The model's weights without its calibration or threshold, which the new run sets again, and its verdicts."""
    folder = Path(settings.init or ".")
    stored, record = load_model(folder)
    model = Classifier(settings.spec)
    if settings.privacy.on:
        _check_fit(
            folder, record, replace(settings.spec, head=record.head, hierarchy=record.hierarchy, factorised=False)
        )
        copy_backbone(stored.stages[0], model)
    else:
        _check_fit(folder, record, settings.spec)
        load_adapted(model, stored.state_dict())
        if record.factorised != settings.spec.factorised:
            _refactor(model)
    return model, ancestry(record), record.judgements or [Judgement(Verdict.UNCHECKED)] * len(record.task.pairs)
