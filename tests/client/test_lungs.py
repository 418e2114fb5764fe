import numpy as np
import pytest
from PIL import Image, ImageOps

from cxrfed.client.images import fixed_point, lungs
from cxrfed.client.images.cache import FilmCache
from cxrfed.client.images.decode import prepare, region
from cxrfed.client.inference.heatmaps import on_film
from cxrfed.common.config.settings import Preprocessing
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


@needs_shared
def test_the_finder_marks_real_lungs_that_it_was_not_trained_on():
    from benchmarks.pictures.lung_finder import films_and_masks

    dice = []
    for picture, mask in films_and_masks(SHARED / "lungs", held_out=True)[::4]:
        found = lungs.find_lungs(lungs.shrink(Image.open(picture).convert("L"))) > 0.5
        truth = lungs.shrink(Image.open(mask).convert("L")) > 127
        dice.append(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    assert np.mean(dice) > 0.93
