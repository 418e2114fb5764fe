"""The model folder: `model.safetensors` and `model.json`."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
from pydantic import Field

from common.config import ModelSpec
from common.errors import InputError
from common.models.network import Classifier
from common.protocol import Guarantee
from common.storage import read_record, write_record, write_whole


@dataclass(frozen=True)
class ModelRecord(ModelSpec):
    # Empty: the decision is `network.decide`'s.
    thresholds: dict[str, float] = field(default_factory=dict)
    run: Annotated[str, Field(pattern=r"^[\w-]*$")] = ""
    synthetic: bool = False
    privacy: Guarantee | None = None
    sha256: str = ""


def save_model(model: Classifier, folder: Path, **facts: Any) -> None:
    """`facts` are fields of `ModelRecord`."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()})
    write_whole(folder / "model.safetensors", weights)
    spec, digest = model.spec, hashlib.sha256(weights).hexdigest()
    record = ModelRecord(spec.backbone, spec.classes, spec.hierarchy, spec.preprocessing, sha256=digest, **facts)
    write_record(folder / "model.json", record)


def load_model(folder: Path) -> tuple[Classifier, ModelRecord]:
    remedy = "Give the `model` folder of a run, copied whole."
    record = read_record(folder / "model.json", ModelRecord, remedy)
    file = folder / "model.safetensors"
    weights = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(weights).hexdigest() != record.sha256:
        raise InputError(f"{file}: is missing, damaged or from another model. {remedy}")
    model = Classifier(record)
    try:
        model.load_state_dict(safetensors.torch.load(weights))
    except RuntimeError as error:
        raise InputError(f"{file}: does not fit the model that model.json describes. {remedy}") from error
    return model, record
