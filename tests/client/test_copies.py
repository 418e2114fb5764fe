import csv
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import connected_components

from cxrfed.client.images import dedup, lungs
from cxrfed.client.labels.inventory import Film, Inventory
from cxrfed.client.labels.matching import unread_entry
from cxrfed.client.labels.sheets import Row
from cxrfed.client.patients.splits import remove_leaks
from cxrfed.common.task.catalogue import default_task
from tests.support import SHARED, film, needs_shared


def copies(pictures):
    thumbnails = dedup.thumbnails(np.array([lungs.shrink(picture) for picture in pictures]))
    return sorted(dedup.near_copies(dedup.signatures(thumbnails), lambda index: thumbnails[index].tobytes()))


@pytest.mark.parametrize(
    "curve",
    [
        *(lambda grey: grey + 10, lambda grey: grey - 35, lambda grey: grey * 0.7, lambda grey: grey * 1.6 - 40),
        *(lambda grey: 255 * (grey / 255) ** 0.6, lambda grey: 255 * (grey / 255) ** 1.8),
    ],
)
def test_a_copy_with_another_tone_curve_is_the_same_picture(curve):
    originals = [film(seed, seed % 3) for seed in range(5)]
    toned = [Image.fromarray(curve(each.astype(float)).clip(0, 255).astype(np.uint8)) for each in originals]
    pictures = [*map(Image.fromarray, originals), *toned[:3], *(each.resize((200, 180)) for each in toned[3:])]
    assert copies(pictures) == [(index, index + 5) for index in range(5)]


def test_other_chests_and_one_chest_with_other_lesions_are_other_pictures():
    assert not copies([Image.fromarray(film(seed, label)) for seed in range(60) for label in range(3)])


def test_copies_are_told_from_hundreds_of_look_alikes():
    random, chest = np.random.default_rng(0), Image.fromarray(film(0))
    blotches = (Image.fromarray(each).resize(chest.size) for each in random.integers(0, 256, (200, 24, 24), np.uint8))
    alike = [Image.blend(chest, each, 0.085) for each in blotches]
    pictures = [each for picture in alike for each in (picture, picture.point(lambda grey: 0.8 * grey + 20))]
    assert copies(pictures) == [(index, index + 1) for index in range(0, 400, 2)]


def test_pictures_of_two_grey_levels_are_compared_too():
    drawn = [Image.fromarray(np.kron(film(seed)[::4, ::4] > 90, np.full((4, 4), 99, "u1")) + 50) for seed in (0, 1)]
    assert copies([*drawn, drawn[0].point(lambda grey: grey + 30)]) == [(0, 2)]


@needs_shared
def test_the_field_cases_copies_are_found():
    site = SHARED / "field-cases/copy-other-contrast/site"
    names = ["train/normal/0.png", "train/normal/1.png", "test/normal/brighter.png", "test/normal/flatter.png"]
    assert copies([Image.open(site / name) for name in names]) == [(0, 2), (1, 3)]


@needs_shared
@pytest.mark.parametrize("name", ["hannover", "case-reports"])
def test_a_patients_series_of_real_films_holds_no_copies(name):
    site = SHARED / "cxr/sites" / name
    with (site / "labels.csv").open() as sheet:
        assert not copies([Image.open(site / row["file"]) for row in csv.DictReader(sheet)])


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
@example([(3, 4), (2, 3), (1, 2), (0, 1), (4, 5)])
def test_copies_of_copies_are_one_picture(pairs):
    """Which pairs look alike is planted, since chains of near copies cannot be drawn at will."""
    entries = (unread_entry(str(number))._replace(digest=bytes([number]) * 8) for number in range(12))
    inventory = Inventory([Film(entry, Row(""), (0,), "", "", "", True) for entry in entries])
    with mock.patch.object(dedup, "near_copies", return_value=pairs):
        remove_leaks(inventory, default_task(), bytes, ())
    alike = np.zeros((12, 12))
    for pair in pairs:
        alike[pair] = 1
    count, picture = connected_components(alike, directed=False)
    assert sorted(picture[int(each.entry.name)] for each in inventory.films) == list(range(count))
