"""One way to call each ONNX runtime, on one thread. It needs only NumPy, so it also runs beside an old runtime.

python benchmarks/onnx_runtimes.py RUNTIME FILE FILMS.npz prints the results as JSON.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Run = Callable[[np.ndarray], list[np.ndarray]]  # films to probabilities and predictions
OUTPUTS = ["probabilities", "prediction"]


def _onnxruntime(file: str) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(file, options)
    return lambda films: session.run(OUTPUTS, {"films": films})


def _cv2(file: str) -> Run:
    import cv2

    cv2.setNumThreads(1)
    network = cv2.dnn.readNetFromONNX(file)

    def run(films: np.ndarray) -> list[np.ndarray]:
        network.setInput(films)
        return [output.copy() for output in network.forward(OUTPUTS)]

    return run


def _openvino(file: str) -> Run:
    sys.modules["openvino_telemetry"] = None  # it reports each import to Intel, if that package is installed
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(file, "CPU", settings)
    return lambda films: list(compiled(films).values())


RUNTIMES = {"onnxruntime": _onnxruntime, "cv2": _cv2, "openvino": _openvino}


def load(runtime: str, file: Path | str) -> Run:
    return RUNTIMES[runtime](str(file))


def results(runtime: str, file: Path | str, films: list[np.ndarray]) -> dict:
    """Each 8-bit film by itself, and the median time for one of the first film's size."""
    run, inputs = load(runtime, file), [film[None, None].astype(np.float32) / 255 for film in films]
    outputs, seconds = [run(each) for each in inputs], []
    for _ in range(20):
        started = time.process_time()
        run(inputs[0])
        seconds.append(time.process_time() - started)
    return {
        "version": sys.modules[runtime].__version__.split("-")[0],
        "probabilities": [probabilities.ravel().tolist() for probabilities, _ in outputs],
        "predictions": [prediction.ravel().astype(int).tolist() for _, prediction in outputs],
        "milliseconds": 1000 * statistics.median(seconds),
    }


if __name__ == "__main__":
    print(json.dumps(results(sys.argv[1], sys.argv[2], list(np.load(sys.argv[3]).values()))))
