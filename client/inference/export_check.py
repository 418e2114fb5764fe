"""Running an ONNX file beside `predict`, before anyone relies on it."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from cxrfed.client.images.decode import prepare
from cxrfed.client.inference.predict import predict
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import Failure
from cxrfed.common.models.predictor import SavedModel

_MOST_DIFFERENCE = 0.01
# A model may be sure of every drawn picture, and then only its small probabilities show a fault.
_MOST_RELATIVE, _NEGLIGIBLE = 0.25, 1e-9


def _drawn_chests() -> list[Image.Image]:
    """Two pairs of lungs, and a picture with none. Export has no real film at hand, and must need none."""
    y, x = np.mgrid[:1:291j, :1:330j]
    grain = np.random.default_rng(0).normal(0, 4, x.shape)
    chests = []
    for middle, size in ((0.5, 0.16), (0.44, 0.11), (0.5, 0)):
        in_lungs = 9 * (abs(x - middle) - 0.2) ** 2 + 2 * (y - 0.47) ** 2 < size
        levels = np.where(in_lungs, 55, 165) + 50 * y + 10 * np.sin(60 * y + 9 * x) + grain
        chests.append(Image.fromarray(levels.clip(0, 255).astype(np.uint8)))
    return chests


def _refusal(cause: str) -> Failure:
    return Failure(f"The ONNX file {cause}, so it was not written. Use predict, or train another backbone.")


def check_against_predict(content: bytes, model: SavedModel) -> None:
    chests, preprocessing = _drawn_chests(), model.spec.preprocessing
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{number}.png")) for number in range(len(chests))]
        for chest, file in zip(chests, files):
            chest.save(file, compress_level=0)
        rows = list(predict(model, files, state=StateFolder(Path(folder, "no state"))))
    expected = np.array([list((row.probabilities or {}).values()) for row in rows])
    pixels = chests if preprocessing.lungs else [prepare(chest, preprocessing) for chest in chests]
    films = np.array(pixels, np.float32)[:, None] / 255
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        # Neither batch is of the size that was traced.
        batches = [session.run(None, {"films": batch}) for batch in (films[:1], films)]
    except Exception as error:  # its errors share no class
        raise _refusal(f"fails in ONNX Runtime ({error})") from error
    names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    for probabilities, prediction in batches:
        wanted = expected[: len(probabilities)]
        difference = abs(probabilities - wanted)
        if not (difference <= np.minimum(_MOST_DIFFERENCE, _MOST_RELATIVE * wanted + _NEGLIGIBLE)).all():
            raise _refusal(f"gives other probabilities than predict, by up to {difference.max():.2g}")
        for row, called in zip(rows, names[prediction.reshape(len(prediction), -1)]):
            call = model.calls.spoken(np.array([model.calls.names.index(name) for name in called]))
            if call != row.prediction:
                raise _refusal(f'says "{call}" where predict says "{row.prediction}"')
