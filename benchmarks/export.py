"""An exported model beside `predict`, on sites' validation films: in each runtime, in bfloat16 and in 8 bits.

python -m benchmarks.export MODEL SITE... [--runtime NAME[=FOLDER]]... [--bfloat16] [--int8]

NAME is onnxruntime, cv2 or openvino, and FOLDER is where `pip install --no-deps --target` put it. Each SITE has a
labels.csv with the columns file, label and split. The AUROC is of normal against every other label.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper
from sklearn.metrics import roc_auc_score

import cxrfed
from benchmarks import onnx_runtimes
from cxrfed.client.images.decode import prepare, read_film
from cxrfed.client.inference.export import export_onnx
from cxrfed.client.inference.loading import open_model
from cxrfed.common.telemetry import switch_off_telemetry

PRODUCTS = ("Conv", "MatMul", "Gemm")
CALIBRATION_FILMS = 48


def rounded(proto: ModelProto, kind: int, within: str) -> ModelProto:
    """With the factors and results of each product in 16 bits, where the step's name holds `within`.

    That is the least that OpenVINO rounds in bfloat16: its Graph::EnforceInferencePrecision lowers every step up to
    the last product. Sums stay in float32, as they do there.
    """
    result = ModelProto()
    result.CopyFrom(proto)
    graph, constants = result.graph, {each.name: each for each in proto.graph.initializer}
    del graph.node[:]

    def round_into(source: str, target: str) -> str:
        if source in constants:
            values = numpy_helper.to_array(constants[source]).astype(helper.tensor_dtype_to_np_dtype(kind))
            graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), target))
        else:
            graph.node.append(helper.make_node("Cast", [source], [f"{target}/16"], to=kind))
            graph.node.append(helper.make_node("Cast", [f"{target}/16"], [target], to=TensorProto.FLOAT))
        return target

    for node in proto.graph.node:
        if node.op_type not in PRODUCTS or within not in node.name:
            graph.node.append(node)
            continue
        output = node.output[0]
        factors = [round_into(name, f"{output}/{place}") for place, name in enumerate(node.input[:2])]
        graph.node.append(node)
        graph.node[-1].input[:2], graph.node[-1].output[0] = factors, f"{output}/exact"
        round_into(f"{output}/exact", output)
    assert len(graph.node) > len(proto.graph.node), f"no product is named with {within}"
    return result


def quantise(file: Path, out: Path, films: list[np.ndarray], pointwise: bool) -> None:
    """The backbone in 8 bits, with a scale for each channel's weights: all of it, or its 1 x 1 convolutions."""
    from onnxruntime import quantization

    class Films(quantization.CalibrationDataReader):
        feeds = iter({"films": film[None, None].astype(np.float32) / 255} for film in films)

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    def is_pointwise(node: onnx.NodeProto) -> bool:
        return any(each.name == "kernel_shape" and each.ints == [1, 1] for each in node.attribute)

    nodes = [node for node in onnx.load(file).graph.node if "/backbone/" in node.name]
    names = [node.name for node in nodes if not pointwise or (is_pointwise(node) and "/se/" not in node.name)]
    # Unsigned weights, since signed ones overflow on processors without VNNI.
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        file, out, Films(), per_channel=True, nodes_to_quantize=names, activation_type=unsigned, weight_type=unsigned
    )


def labelled(sites: list[Path], split: str) -> list[tuple[Path, bool]]:
    rows = ((site, row) for site in sites for row in csv.DictReader((site / "labels.csv").read_text().splitlines()))
    return [(site / row["file"], row["label"] != "normal") for site, row in rows if row["split"] == split]


def main(folder: Path, sites: list[Path], runtimes: list[str], bfloat16: bool, int8: bool, scratch: Path) -> None:
    model = open_model(folder, "cpu")
    record = model.record

    def pixels(path: Path) -> np.ndarray:
        grey = read_film(path)[1]
        return np.asarray(grey) if record.preprocessing.lungs else prepare(grey, record.preprocessing)

    paths, sick = zip(*labelled(sites, "val"))
    rows = cxrfed.load_model(folder).predict(paths)
    expected = np.array([list(row.probabilities.values()) for row in rows])
    np.savez(scratch / "films.npz", *map(pixels, paths))
    export_onnx(model, file := scratch / "model.onnx")
    proto = onnx.load(file)
    names = json.loads(next(each.value for each in proto.metadata_props if each.key == "classes"))
    normal = names.index("normal")
    print(f"predict: {len(rows)} films, AUROC {roc_auc_score(sick, -expected[:, normal]):.4f}")

    def compare(title: str, file: Path, runtime: str = "onnxruntime") -> None:
        name, _, place = runtime.partition("=")
        words = [sys.executable, "-P", onnx_runtimes.__file__, name, file, scratch / "films.npz"]
        found = json.loads(subprocess.check_output(words, env=os.environ | {"PYTHONPATH": place}))
        probabilities = np.array(found["probabilities"])
        differences = abs(probabilities - expected).max(axis=1)
        changed = sum(names[index] != row.prediction for (index,), row in zip(found["predictions"], rows))
        print(
            f"{title}, {name} {found['version']}: {file.stat().st_size / 1e6:.1f} MB, {found['milliseconds']:.0f} ms; "
            f"largest difference {differences.max():.5f}, {(differences > 0.01).sum()} over 0.01, "
            f"{changed} calls changed, AUROC {roc_auc_score(sick, -probabilities[:, normal]):.4f}",
            flush=True,
        )

    for runtime in runtimes:
        compare("float32", file, runtime)
    other = scratch / "other.onnx"
    if bfloat16:
        onnx.save(rounded(proto, TensorProto.BFLOAT16, "/backbone/"), other)
        compare("bfloat16 backbone", other)
    if int8:
        training = labelled(sites, "train")
        films = [pixels(path) for path, _ in training[:: max(len(training) // CALIBRATION_FILMS, 1)]]
        for pointwise, title in ((False, "int8 backbone"), (True, "int8 1 x 1 convolutions")):
            quantise(file, other, films, pointwise)
            compare(title, other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("sites", type=Path, nargs="+")
    parser.add_argument("--runtime", action="append")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--int8", action="store_true")
    given = parser.parse_args()
    switch_off_telemetry()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.model, given.sites, given.runtime or ["onnxruntime"], given.bfloat16, given.int8, Path(scratch))
