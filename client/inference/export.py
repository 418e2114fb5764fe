"""`flwr-client export`: a model as one ONNX file that needs nothing of this package."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from cxrfed.client.inference.lung_crop import LungCrop
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.figures import SYNTHETIC
from cxrfed.common.models.metadata import ModelRecord
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.storage import write_whole
from cxrfed.common.task.calls import Calls
from cxrfed.common.terminal import NOT_A_DEVICE

# A model that crops takes the whole film at any size. A program that resizes to `side` gets one that loses little.
_SIDE_BEFORE_CROP = 1024


def _answers(calls: Calls) -> list[str]:
    """What `prediction` numbers: the classes that have probabilities, and then any other call."""
    return list(dict.fromkeys([*calls.task.names, *calls.names]))


class _Whole(nn.Module):
    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        self.model, self.network = model, model.network
        self.places = nn.Buffer(torch.tensor([_answers(model.calls).index(name) for name in model.calls.names]))
        preprocessing = model.spec.preprocessing
        self.crop = LungCrop(preprocessing) if preprocessing.lungs else nn.Identity()

    def forward(self, films: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.model(self.crop(films))
        task = self.model.spec.task
        chosen = self.model.choose(scores)
        return scores[:, list(task.named)].exp(), self.places[chosen if len(task.topics) > 1 else chosen[:, 0]]


def _metadata(record: ModelRecord) -> dict[str, str]:
    side, crop = record.preprocessing.side, record.preprocessing.crop
    sizing = f"trim {crop:g} of each edge; resize to {side} by area"
    if record.preprocessing.lungs:
        side, crop, sizing = _SIDE_BEFORE_CROP, 0.0, "the whole film, at its own size or any other"
    return {
        "format": "1",
        "classes": json.dumps(_answers(record.calls(record.task))),
        "thresholds": json.dumps(record.thresholds),
        "side": str(side),
        "crop": str(crop),
        "lungs": str(record.preprocessing.lungs),
        "input": f"8-bit grey, bone white; {sizing}; divide by 255",
        "run": record.run,
        "notice": f"{NOT_A_DEVICE} {SYNTHETIC * record.synthetic}".strip(),
    }


def export_onnx(model: SavedModel, path: Path) -> None:
    record = model.record
    if not importlib.util.find_spec("onnxscript"):
        raise InputError("--onnx: the exporter is not installed. Install cxrfed with its [onnx] extra.")
    if path.is_dir() or (path.exists() and path.suffix.lower() != ".onnx"):
        raise InputError(f"{path}: exists and is not an .onnx file, so it was kept. Choose another name.")
    shape, free_axes = (record.preprocessing.side,) * 2, {0: "batch"}
    if record.preprocessing.lungs:
        shape, free_axes = (300, 280), {0: "batch", 2: "height", 3: "width"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _Whole(model).eval().to(memory_format=torch.contiguous_format),
                (torch.zeros(2, 1, *shape),),
                input_names=["films"],
                output_names=["probabilities", "prediction"],
                dynamic_shapes={"films": free_axes},
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        raise Failure(f"{record.backbone}: PyTorch cannot write this backbone as ONNX. Train another one.") from error
    assert program
    proto = program.model_proto
    # The exporter notes a stack trace, with this machine's paths, on every node.
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        del part.metadata_props[:]
    for key, value in _metadata(record).items():
        proto.metadata_props.add(key=key, value=value)
    write_whole(path, proto.SerializeToString())
