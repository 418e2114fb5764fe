"""The model folder: `model.safetensors`, `model.json` and the model card."""

import hashlib
from pathlib import Path

import safetensors.torch

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.errors import InputError
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.models.card import render_card
from cxrfed.common.models.network import Classifier
from cxrfed.common.records.metadata import ModelMetadata, ModelRecord, fields_of
from cxrfed.common.records.migrations import MODEL_FORMAT, upgraded_model
from cxrfed.common.storage import read_record, to_plain, whole_folder, write_record, write_whole

_GIVE_BACKBONE = "Install the package that offers it or, from Python, give it to load_model."


def save_model(model: Classifier, folder: Path, facts: ModelMetadata, *, replace: bool = True) -> None:
    weights = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()})
    digest = hashlib.sha256(weights).hexdigest()
    record = ModelRecord(**fields_of(model.spec, ModelSpec), **fields_of(facts, ModelMetadata), sha256=digest)
    with whole_folder(folder, replace=replace) as draft:
        write_whole(draft / "model.safetensors", weights)
        write_whole(draft / "MODEL_CARD.md", render_card(model.spec, facts))
        write_record(draft / "model.json", {"classes": record.task.names, **to_plain(record)}, version=MODEL_FORMAT)


def load_model(folder: Path) -> tuple[Classifier, ModelRecord]:
    remedy = "Give a run's whole `model` folder, such as runs/first/model."
    record = read_record(folder / "model.json", ModelRecord, remedy, version=MODEL_FORMAT, upgrade=upgraded_model)
    file = folder / "model.safetensors"
    weights = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(weights).hexdigest() != record.sha256:
        raise InputError(f"{file}: is missing, damaged or from another model. {remedy}")
    try:
        check_backbone(record)
    except InputError as error:
        remedy = str(error) if record.config or record.lora else _GIVE_BACKBONE
        raise InputError(
            f"{folder}: needs the backbone {record.backbone}, which this machine lacks. {remedy}"
        ) from error
    try:
        model = Classifier(record.spec)
        model.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, InputError, safetensors.SafetensorError) as error:
        raise InputError(f"{file}: does not fit the model that model.json describes. {remedy}") from error
    return model, record
