"""`flwr-client export`: a model as one ONNX file that needs nothing of this package."""

import json
from importlib.util import find_spec
from pathlib import Path

from cxrfed.common.errors import InputError
from cxrfed.common.figures import SYNTHETIC
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.storage import write_whole
from cxrfed.common.terminal import NOT_A_DEVICE

# A model that crops takes the whole film at any size. A program that resizes to `side` gets one that loses little.
_SIDE_BEFORE_CROP = 1024


def _metadata(record: ModelRecord, answers: list[str]) -> dict[str, str]:
    side, crop = record.preprocessing.side, record.preprocessing.crop
    sizing = f"trim {crop:g} of each edge; resize to {side} by area"
    if record.preprocessing.lungs:
        side, crop, sizing = _SIDE_BEFORE_CROP, 0.0, "the whole film, at its own size or any other"
    return {
        "format": "1",
        "classes": json.dumps(answers),
        "thresholds": json.dumps(record.thresholds),
        "side": str(side),
        "crop": str(crop),
        "lungs": str(record.preprocessing.lungs),
        "input": f"8-bit grey, bone white; {sizing}; divide by 255",
        "run": record.run,
        "notice": f"{NOT_A_DEVICE} {SYNTHETIC * record.synthetic}".strip(),
    }


def export_onnx(model: SavedModel, path: Path) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("--onnx: the exporter is not installed. Install cxrfed with its [onnx] extra.")
    if path.is_dir() or (path.exists() and path.suffix.lower() != ".onnx"):
        raise InputError(f"{path}: exists and is not an .onnx file, so it was kept. Choose another name.")
    from cxrfed.client.inference.export_check import check_against_predict
    from cxrfed.client.inference.export_graph import answers, as_onnx

    proto = as_onnx(model)
    for key, value in _metadata(model.record, answers(model.calls)).items():
        proto.metadata_props.add(key=key, value=value)
    content = proto.SerializeToString()
    check_against_predict(content, model)
    write_whole(path, content)
