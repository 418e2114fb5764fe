"""ONNX files give the answers of `predict`, or none."""

import json
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

import cxrfed
from benchmarks import onnx_runtimes
from benchmarks.export import rounded
from cxrfed.client.images import lungs
from cxrfed.client.images.decode import prepare
from cxrfed.client.inference.export import export_onnx
from cxrfed.client.inference.export_guard import CANNOT_LOAD, NOT_A_FILM
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.lung_crop import LungCrop, LungFinder
from cxrfed.common.config.settings import PACKAGED_BACKBONE, ModelSpec, Preprocessing
from cxrfed.common.errors import Failure
from cxrfed.common.models.folder import load_model, save_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.packaged import load_packaged
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.common.task.catalogue import task_of_classes
from tests.client.fitted import COVID, FINDINGS, fitted_model, phantom
from tests.support import ROOT, command

pytestmark = pytest.mark.slow

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120), np.uint8))
PROGRAM = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]


def framed(seed):
    """A phantom off the middle of a larger plate."""
    return ImageOps.expand(Image.fromarray(phantom(seed, seed % 3)).resize((192, 192)), (20, 10, 80, 55))


@dataclass
class Exported:
    file: Path
    about: dict[str, str]
    films: np.ndarray  # prepared as docs/export.md tells
    probabilities: np.ndarray  # by predict
    calls: list[str]

    @property
    def tolerance(self):
        """A crop in float32 has a few pixels one grey level out, which a centred model magnifies."""
        return 1e-4 if self.about["lungs"] == "0" else 5e-3

    def assert_served_by(self, run):
        names = np.array(json.loads(self.about["classes"]))
        for chosen in (slice(1), slice(None), slice(3, 5), slice(5, 6)):
            probabilities, prediction = run(self.films[chosen])
            assert probabilities == pytest.approx(self.probabilities[chosen], abs=self.tolerance)
            called = names[prediction.reshape(len(probabilities), -1).astype(int)]
            present = ["|".join(name for name in each if not name.startswith("no ")) or "none" for each in called]
            assert present == self.calls[chosen]


def exported(folder, pictures):
    out = folder.parent / "out"
    out.mkdir()
    command("flwr-client", "export", folder, "--onnx", out / "model.onnx")
    assert [file.name for file in out.iterdir()] == ["model.onnx"]
    about = {each.key: each.value for each in onnx.load(out / "model.onnx").metadata_props}
    for number, grey in enumerate(pictures):
        grey.save(out / f"{number:02}.png", compress_level=0)
    rows = cxrfed.load_model(folder).predict(sorted(out.glob("*.png")))
    if about["lungs"] == "0":
        side, crop, (width, height) = int(about["side"]), float(about["crop"]), pictures[0].size
        box = (width * crop, height * crop, width * (1 - crop), height * (1 - crop))
        pictures = [grey.resize((side, side), Image.Resampling.BOX, box) for grey in pictures]
    probabilities = np.array([list(row.probabilities.values()) for row in rows])
    films = np.array(pictures, np.float32)[:, None] / 255
    return Exported(out / "model.onnx", about, films, probabilities, [row.prediction for row in rows])


def centred(model, folder, **facts):
    """Saved with last layers that tell `framed` films apart, and give few probabilities near 0 or 1."""
    inputs = torch.tensor(np.array([prepare(framed(seed), model.spec.preprocessing) for seed in range(9)]))
    for stage in model.stages:
        with torch.no_grad():
            logits, last = stage(inputs[:, None] / 255), stage.head.fc3
            last.weight /= logits.std(dim=0)[:, None]
            last.bias.copy_((last.bias - logits.mean(dim=0)) / logits.std(dim=0))
    save_model(model, folder, ModelMetadata(**facts))
    return folder


def small(folder, **changes):
    """The fitted backbone in another kind of model."""
    fitted = load_model(fitted_model(folder.with_name("fitted")))[0]
    torch.manual_seed(0)
    model = Classifier(replace(ModelSpec(fitted.spec.backbone, COVID, "flat", Preprocessing(32), "linear"), **changes))
    for stage in model.stages:
        stage.backbone.load_state_dict(fitted.stages[0].backbone.state_dict())
    return model


def packaged():
    """The default backbone, with its packaged weights, under the default head."""
    torch.manual_seed(0)
    model = Classifier(ModelSpec(PACKAGED_BACKBONE, COVID, preprocessing=Preprocessing(96)))
    load_packaged(model)
    model.stages[0].head.fc3.reset_parameters()
    return model


TWO_CLASSES = task_of_classes(["normal", "abnormal"])
CENTRED = {
    "of the default backbone": lambda folder: centred(packaged(), folder),
    "cropping": lambda folder: centred(small(folder, preprocessing=Preprocessing(72, margin=4, lungs=1)), folder),
    "hierarchical": lambda folder: centred(
        small(folder, hierarchy="hierarchical", preprocessing=Preprocessing(32, crop=0.1)),
        folder,
        thresholds={"sick": 0.4},
    ),
    "of two classes": lambda folder: centred(
        small(folder, task=TWO_CLASSES, head="x"), folder, thresholds={"abnormal": 0.4}
    ),
    "of the first format": lambda folder: centred(small(folder), folder, calibration=((1.5, 0.2), (90, 0), (0.7, -1))),
}
KINDS = CENTRED | {
    "of two classes alike": lambda folder: fitted_model(folder, unsupported=(1,)),
    "undecided": lambda folder: fitted_model(folder, unsupported=(0, 1)),
    "of findings": lambda folder: fitted_model(folder, FINDINGS),
    "very sure": lambda folder: fitted_model(folder, COVID, shift=300),
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    made = {}

    def of(kind):
        if kind not in made:
            folder = KINDS[kind](tmp_path_factory.mktemp("export") / "model")
            pictures = [framed(n) if kind in CENTRED else Image.fromarray(phantom(n, n % 3)) for n in range(23)]
            made[kind] = exported(folder, [*pictures, NOISE.resize(pictures[0].size)])
        return made[kind]

    return of


def load(runtime, file, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    pytest.importorskip(runtime)
    return onnx_runtimes.load(runtime, file)


@pytest.mark.parametrize("runtime", onnx_runtimes.RUNTIMES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_runtime_gives_the_answers_of_predict_at_any_batch_size(export, kind, runtime, monkeypatch):
    model = export(kind)
    assert np.ptp(model.probabilities, axis=0).max() > 0.3
    model.assert_served_by(load(runtime, model.file, monkeypatch))


def test_every_kind_of_call_is_exported(export):
    assert set(export("hierarchical").calls) == set(export("cropping").calls) == set(COVID.classes)
    assert set(export("of two classes alike").calls) == {"normal", "pneumonia or covid-19"}
    assert set(export("undecided").calls) == {"undecided"}
    assert set(export("of findings").calls) == {"none", "mass", "nodule", "mass|nodule"}


def test_the_file_names_its_classes_and_cut_offs_and_no_path(export):
    model = export("hierarchical")
    assert json.loads(model.about["classes"]) == list(COVID.classes)
    assert json.loads(model.about["thresholds"]) == {"sick": 0.4}
    assert b"site-packages" not in model.file.read_bytes()


def test_the_file_asks_little_of_a_runtime(export):
    proto = onnx.load(export("cropping").file)
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.ir_version, [(each.domain, each.version) for each in proto.opset_import]) == (7, [("", 14)])
    values = onnx.shape_inference.infer_shapes(proto).graph.value_info
    assert onnx.TensorProto.DOUBLE not in {each.type.tensor_type.elem_type for each in values}
    session = onnxruntime.InferenceSession(export("cropping").file)
    assert [(each.name, each.type, each.shape) for each in session.get_inputs() + session.get_outputs()] == [
        ("films", "tensor(float)", ["batch", 1, None, None]),
        ("probabilities", "tensor(float)", ["batch", 3]),
        ("prediction", "tensor(int64)", ["batch"]),
    ]


@pytest.mark.parametrize("runtime", onnx_runtimes.RUNTIMES)
def test_a_model_that_crops_takes_films_of_any_size(export, runtime, monkeypatch):
    model = export("cropping")
    run, stored = load(runtime, model.file, monkeypatch), cxrfed.load_model(model.file.parents[1] / "model")
    for size in ((50, 70), (384, 384), (1201, 997)):
        grey = framed(1).resize(size)
        grey.save(file := model.file.with_name("sized.tif"))
        expected = list(stored.predict([file])[0].probabilities.values())
        assert run(np.asarray(grey, np.float32)[None, None] / 255)[0][0] == pytest.approx(expected, abs=model.tolerance)
    side = int(model.about["side"])
    resized = [framed(seed).resize((side, side), Image.Resampling.BOX) for seed in range(3)]
    assert run(np.array(resized, np.float32)[:, None] / 255)[0] == pytest.approx(model.probabilities[:3], abs=0.05)


@settings(max_examples=20)
@given(st.integers(0, 3), *[st.integers(33, 900) | st.sampled_from([64, 192, 384, 640])] * 2)
def test_the_crop_in_float32_is_the_same_crop(seed, width, height):
    preprocessing, grey = (
        Preprocessing(64, crop=0.05, lungs=1),
        (framed(seed) if seed else NOISE).resize((width, height)),
    )
    levels = torch.tensor(np.array(grey))[None, None].float()
    assert np.array_equal(LungFinder(1)(levels)[0, 0].numpy(force=True), lungs.find_lungs(lungs.shrink(grey)))
    cropped = (LungCrop(preprocessing)(levels / 255)[0, 0] * 255).round().numpy(force=True)
    assert abs(cropped - prepare(grey, preprocessing)).max() <= 1


@pytest.mark.parametrize("runtime", onnx_runtimes.RUNTIMES)
def test_a_runtime_that_rounds_to_16_bits_gives_no_answer(export, runtime, tmp_path, monkeypatch):
    model = export("cropping")
    proto = onnx.load(model.file)
    # The weights alone, since OpenCV and OpenVINO would leave out a Cast to bfloat16.
    for constant in proto.graph.initializer:
        if constant.data_type == onnx.TensorProto.FLOAT:
            values = torch.tensor(onnx.numpy_helper.to_array(constant)).bfloat16().float().numpy()
            constant.CopyFrom(onnx.numpy_helper.from_array(values, constant.name))
    onnx.save(proto, file := tmp_path / "rounded.onnx")
    if runtime == "openvino":
        with pytest.raises(RuntimeError, match=CANNOT_LOAD):
            load(runtime, file, monkeypatch)
    else:
        run = load(runtime, file, monkeypatch)
        with pytest.raises(Exception, match=r"needs float32|normalize_axis"):
            run(model.films)


@pytest.mark.parametrize("kind", [onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16])
def test_rounding_only_while_it_runs_is_caught_too(export, kind):
    model = export("undecided")
    proto = onnx.load(model.file)
    last = [node.name for node in proto.graph.node if node.op_type == "Conv" and node.name.startswith("guard")][-1]
    session = onnxruntime.InferenceSession(rounded(proto, kind, last).SerializeToString())
    with pytest.raises(Exception, match="Switch off the runtime's 16-bit arithmetic"):
        session.run(None, {"films": model.films})


@pytest.mark.parametrize("runtime", onnx_runtimes.RUNTIMES)
def test_a_film_that_was_scaled_wrongly_gets_no_answer(export, runtime, monkeypatch):
    model = export("undecided")
    run, (sound, film) = load(runtime, model.file, monkeypatch), model.films[:2]
    for wrong in (film * 255, film * 2 - 1, (film * 4095 / 255).clip(0, 1), film * 4095 / 65535, film * np.nan):
        run(np.array([sound, sound]))
        if runtime == "openvino":
            probabilities, prediction = run(np.array([sound, wrong]))
            assert np.isnan(probabilities).all() and prediction.min() >= len(json.loads(model.about["classes"]))
            continue
        with pytest.raises(Exception, match=f"{NOT_A_FILM}|normalize_axis"):
            run(np.array([sound, wrong]))
    assert np.isfinite(run(np.array([film * 0, film * 1.2]))[0]).all()


def test_a_file_that_differs_from_predict_is_not_written(tmp_path):
    model = open_model(fitted_model(tmp_path / "model"), "cpu")
    # As in a backbone that takes another path while it is exported.
    model.network.stages[0].head.fc3.register_forward_hook(
        lambda _, __, logits: logits * (0.9 if torch.jit.is_tracing() else 1)
    )
    (file := tmp_path / "model.onnx").write_bytes(b"an earlier export")
    with pytest.raises(Failure, match="other probabilities than predict"):
        export_onnx(model, file)
    assert file.read_bytes() == b"an earlier export"


@pytest.fixture
def program(export, tmp_path, monkeypatch, capsys):
    """The manual's program, for a kind of model and the film.png that the test writes."""
    monkeypatch.chdir(tmp_path)

    def run(kind):
        shutil.copy(export(kind).file, "model.onnx")
        exec(PROGRAM, {})
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("kind", ["cropping", "hierarchical", "of two classes alike", "undecided", "of findings"])
def test_the_manuals_program_says_what_predict_says(export, program, kind):
    model, on_its_side = export(kind), Image.Exif()
    on_its_side[ExifTags.Base.Orientation] = 6
    for number in range(3):
        grey = Image.open(model.file.with_name(f"{number:02}.png"))
        stored = [grey, grey.convert("RGB"), grey.transpose(Image.Transpose.ROTATE_90)][number]
        stored.save("film.png", exif=on_its_side if number == 2 else b"")
        said, _, probabilities = program(kind).partition(" [")
        assert (re.sub(r"no \w+\|?", "", said).strip("|") or "none") == model.calls[number]
        assert json.loads(f"[{probabilities}") == pytest.approx(model.probabilities[number], abs=model.tolerance)


def test_the_manuals_program_refuses_what_it_would_misread(program):
    levels = phantom(0, 0).astype(np.uint16)
    for deep in (levels * 257, levels * 16, np.dstack([levels * 100] * 3)):
        Path("film.png").write_bytes(imagecodecs.png_encode(deep))
        with pytest.raises(SystemExit, match="8 bits"):
            program("undecided")
    for faint in (levels // 4, levels // 12 + 100):
        Image.fromarray(faint.astype(np.uint8)).save("film.png")
        with pytest.raises(SystemExit, match="too faint"):
            program("undecided")
