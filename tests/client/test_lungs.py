import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from cxrfed.client.images import fixed_point, lungs
from cxrfed.client.images.cache import FilmCache
from cxrfed.client.images.decode import prepare, region
from cxrfed.client.inference.export import export_onnx
from cxrfed.client.inference.heatmaps import on_film
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.lung_crop import LungCrop
from cxrfed.client.inference.predict import predict
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.models.folder import save_model
from cxrfed.common.models.metadata import ModelMetadata
from cxrfed.common.models.network import Classifier
from cxrfed.simulation.phantoms import Scanner, draw
from tests.support import ROOT, SHARED, film, needs_shared, save_film

CROPPED = Preprocessing(64, lungs=1)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120), np.uint8))


def framed(seed, label=0):
    """A phantom off the middle of a larger plate."""
    return ImageOps.expand(Image.fromarray(film(seed, label)).resize((384, 384)), (40, 20, 160, 110))


def test_the_box_follows_the_lungs_and_keeps_every_lesion():
    for seed in range(6):
        pixels, lesions = draw(1 + seed % 2, Scanner(), np.random.default_rng(seed))
        left, top, right, bottom = np.array(region(Image.fromarray(pixels), CROPPED)) * 128
        rows, columns = np.nonzero(lesions)
        assert left < columns.min() < columns.max() < right and top < rows.min() < rows.max() < bottom
        assert (right - left) * (bottom - top) < 0.7 * 128**2
        plate = framed(seed, 1 + seed % 2)
        on_plate = (np.reshape(region(plate, CROPPED), (2, 2)) * plate.size - (40, 20)) / 3
        assert on_plate.ravel() == pytest.approx([left, top, right, bottom], abs=8)


def test_the_crop_is_cut_from_the_full_size_film():
    large = np.asarray(framed(0)).astype(int)
    striped = Image.fromarray(
        (large + 20 * np.where(np.arange(large.shape[1]) % 4 < 2, 1, -1)).clip(0, 255).astype("u1")
    )
    assert np.abs(np.diff(prepare(striped, Preprocessing(256, lungs=1)).astype(int))).mean() > 10


def test_without_a_pair_of_lungs_the_whole_film_is_used():
    assert region(NOISE, CROPPED) == lungs.WHOLE_FILM
    assert region(NOISE, Preprocessing(64, crop=0.125, lungs=1)) == (0.125, 0.125, 0.875, 0.875)
    one_lung = lungs.find_lungs(lungs.shrink(Image.fromarray(film(0))))
    one_lung[:, 32:] = 0
    assert lungs.lung_box(one_lung) is None


def test_version_one_is_frozen():
    y, x = np.mgrid[:64, :64]
    small = np.where(9 * (abs(x - 31) - 13) ** 2 + 2 * (y - 30) ** 2 < 650, 50 + y, 170 + y).astype(np.uint8)
    assert lungs.lung_box(lungs.find_lungs(small, 1)) == pytest.approx(
        (0.1210603811, 0.1751260809, 0.8602148061, 0.8346634166), abs=1e-9
    )
    assert sum(file.stat().st_size for file in (ROOT / "client/images").glob("*.safetensors")) < 1_000_000


@pytest.mark.parametrize("name", ["lungs-1", "judge"])
def test_no_sum_in_a_packaged_network_is_rounded(name):
    weights = fixed_point.packaged(name).weights
    for layer in {key.split(".")[0] for key in weights}:
        largest = abs(weights[f"{layer}.kernel"]).sum(axis=(0, 1, 2)) * 2 * fixed_point.CEILING
        largest += abs(weights[f"{layer}.bias"])
        assert largest.max() * fixed_point.WEIGHT_STEPS * fixed_point.ACTIVATION_STEPS < 2**24


def test_the_cache_keeps_cropped_and_whole_films_apart(tmp_path):
    grey = Image.open(save_film(tmp_path / "site/a.png", 0))
    for preprocessing in (Preprocessing(64), CROPPED, Preprocessing(64)):
        cache = FilmCache(tmp_path / "cache", preprocessing)
        (entry,) = cache.refresh(tmp_path / "site", {"a.png": ""})
        assert np.array_equal(cache.pixels(entry.id), prepare(grey, preprocessing))


@pytest.mark.parametrize("preprocessing", [Preprocessing(64), CROPPED, Preprocessing(32, lungs=1)])
def test_blanking_hides_the_lesions_and_leaves_the_rest(preprocessing):
    for seed in range(6):
        pixels, lesions = draw(1 + seed % 2, Scanner(), np.random.default_rng(seed))
        grey = Image.fromarray(pixels)
        prepared = prepare(grey, preprocessing)
        box = tuple(np.array(region(grey, preprocessing)) * 128)
        diseased = np.asarray(Image.fromarray(lesions).resize(prepared.shape, box=box))
        blanked = lungs.blank_lungs(prepared[None])[0]
        assert (blanked[diseased] == 128).all() and (blanked == prepared).mean() > 0.2


def test_a_heatmap_lies_where_the_crop_was_cut():
    plate, evidence = framed(0), np.zeros((8, 8), np.float32)
    evidence[1, 6] = 1
    heat = on_film(evidence, plate, CROPPED)
    left, top, right, bottom = np.array(region(plate, CROPPED)) * (plate.size * 2)
    assert heat.shape == (plate.height, plate.width) and not heat[int(bottom) + 1 :].any()
    peak = (top + (bottom - top) * 1.5 / 8, left + (right - left) * 6.5 / 8)
    assert np.unravel_index(heat.argmax(), heat.shape) == pytest.approx(peak, abs=2)


@pytest.mark.parametrize("grey", [framed(1), Image.fromarray(film(2)).resize((50, 70)), NOISE])
def test_the_crop_in_pytorch_is_the_same_crop(grey):
    preprocessing = Preprocessing(64, crop=0.05, lungs=1)
    cropped = LungCrop(preprocessing)(torch.tensor(np.array(grey))[None, None] / 255)
    assert np.array_equal((cropped[0, 0] * 255).round().numpy(), prepare(grey, preprocessing))


@pytest.mark.slow
def test_an_exported_model_crops_as_predict_does(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    torch.manual_seed(0)
    model = Classifier(ModelSpec("test_efficientnet", preprocessing=CROPPED, head="linear"))
    plates = [framed(seed, seed) for seed in range(3)] + [NOISE]
    # Random weights hardly tell films apart, so the last layer is scaled until they do.
    with torch.no_grad():
        inputs = torch.tensor(np.array([prepare(plate, CROPPED) for plate in plates]))[:, None] / 255
        logits, last = model.stages[0](inputs), model.stages[0].head.fc3
        scale = 1 / logits[:3].std(dim=0).mean()
        last.weight *= scale
        last.bias.copy_((last.bias - logits[:3].mean(dim=0)) * scale)
    save_model(model, tmp_path / "model", ModelMetadata())
    model = open_model(tmp_path / "model", "cpu")
    for number, plate in enumerate(plates):
        plate.save(tmp_path / f"{number}.png")
    rows = list(predict(model, [str(tmp_path / f"{number}.png") for number in range(4)]))
    expected = np.array([list(row.probabilities.values()) for row in rows])
    assert np.ptp(expected[:3], axis=0).max() > 0.2

    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    side = int(session.get_modelmeta().custom_metadata_map["side"])

    def run(pictures):
        return session.run(None, {"films": np.array(pictures, np.float32)[:, None] / 255})[0]

    assert np.concatenate([run(plates[:3]), run(plates[3:])]) == pytest.approx(expected, abs=1e-3)
    resized = [plate.resize((side, side), Image.Resampling.BOX) for plate in plates[:3]]
    assert run(resized) == pytest.approx(expected[:3], abs=0.05)


@needs_shared
def test_the_finder_marks_real_lungs_that_it_was_not_trained_on():
    from benchmarks.pictures.lung_finder import films_and_masks

    dice = []
    for picture, mask in films_and_masks(SHARED / "lungs", held_out=True)[::4]:
        found = lungs.find_lungs(lungs.shrink(Image.open(picture).convert("L"))) > 0.5
        truth = lungs.shrink(Image.open(mask).convert("L")) > 127
        dice.append(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    assert np.mean(dice) > 0.93
