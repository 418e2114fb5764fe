"""Train the picture judge, cross-validate it by patient, or measure the packaged one.

python -m benchmarks.pictures.judge LUNGS CXR [--train FILE.safetensors | --folds 3]

LUNGS holds images/, masks/ and not-frontal/KIND-PATIENT-N.jpg. CXR holds sites/ and external/, each with a labels.csv.
Only the sites' training splits are fitted, and only they and held-out folds are shown when choosing the margin.
"""

import argparse
import csv
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pictures import drawings, layers, variation
from benchmarks.pictures.lung_finder import films_and_masks, read
from benchmarks.pictures.variation import chance
from cxrfed.client.images import fixed_point, frontal, lungs
from cxrfed.simulation.phantoms import Scanner, draw

CREDIT = "Trained on films of COVID-QU-Ex, RSNA, Kermany et al., Hannover Medical School and Cohen et al. See lungs.md."
SHAPES = {
    **{"to16": (1, 24, 6), "to8": (24, 40), "at8": (40, 40), "to4": (40, 64), "at4": (64, 64)},
    **{"to2": (64, 64), "to1": (64, 64)},
}
STEPS, SIDE = 3000, 96
KINDS = list(frontal.DOUBTS)


@dataclass(frozen=True)
class Picture:
    file: Path
    group: str  # a site, "lateral" or "ct"
    patient: str


def site_films(folder: Path, training: bool) -> list[Picture]:
    pictures = []
    for sheet in sorted([*folder.glob("sites/*/labels.csv"), *folder.glob("external/*/labels.csv")]):
        with sheet.open() as file:
            for row in csv.DictReader(file):
                if (sheet.parts[-3] == "sites" and row["split"] == "train") == training:
                    pictures.append(Picture(sheet.parent / row["file"], sheet.parent.name, row["patient_id"]))
    return pictures


def not_frontal(folder: Path) -> list[Picture]:
    return [Picture(file, *file.stem.split("-")[:2]) for file in sorted((folder / "not-frontal").iterdir())]


def _stack(files: list[Path]) -> Tensor:
    return torch.tensor(np.array([read(file) for file in files]))[:, None] / 255


def _sources(folder: Path, pictures: list[Picture], unseen: list[Picture]) -> list[tuple[str, Tensor, int]]:
    """What a batch is drawn from: the kind, the pictures, and how many of them."""
    pairs = films_and_masks(folder, False) + films_and_masks(folder, True)
    films, masks = (_stack(list(files)) for files in zip(*pairs))
    if unseen:
        # The masks' films have no patient ids, and some are the sites' own. Those of the held-out fold must go.
        outlines = [
            functional.normalize(layers.standardise(functional.avg_pool2d(each, 4)).flatten(1))
            for each in (films, _stack([picture.file for picture in unseen]))
        ]
        fresh = (outlines[0] @ outlines[1].T).amax(dim=1) < 0.97
        films, masks = films[fresh], masks[fresh]

    def group(*names: str) -> Tensor:
        return _stack([picture.file for picture in pictures if picture.group in names])

    random = np.random.default_rng(0)
    scanners = [Scanner(random.uniform(0.7, 1.4), marker=random.choice([None, 0, 1])) for _ in range(300)]
    phantoms = torch.tensor(np.array([draw(number % 3, each, random)[0] for number, each in enumerate(scanners)]))
    phantoms = functional.interpolate(phantoms[:, None] / 255, SIDE, mode="area")
    drawn, drawn_lungs = variation.drawn_chests(1200, SIDE)
    corners = [films[::8, :, row : row + 36, column : column + 36] for row in (0, 60) for column in (0, 30, 60)]
    # One lung is white in the very sick, and then a frontal film is most like a lateral one.
    return [
        ("frontal", films, 10),
        ("frontal", variation.white_out(films, masks, 1), 8),
        ("frontal", group("bethesda", "guangzhou"), 12),
        ("frontal", group("hannover", "case-reports"), 10),
        ("drawn", torch.cat([drawn, phantoms]), 6),
        ("lateral", group("lateral"), 7),
        ("ct", group("ct"), 4),
        ("ct", torch.cat([drawings.coronal_slices(masks[::2]), drawings.axial_slices(700, SIDE)]), 2),
        ("mask", torch.cat([masks, drawn_lungs[:600].round(), (variation.blotches(300, SIDE) > 0.7).float()]), 2),
        ("other", torch.cat([variation.blotches(1200, SIDE), drawings.clutter(1800, SIDE)]), 3),
        ("other", functional.interpolate(torch.cat(corners), SIDE, mode="bilinear"), 1),
    ]


def _batch(sources: list[tuple[str, Tensor, int]]) -> tuple[Tensor, Tensor]:
    pictures = torch.cat([source[torch.randint(len(source), (count,))] for _, source, count in sources])
    names = np.repeat([name for name, _, _ in sources], [count for _, _, count in sources])
    kinds = torch.tensor([KINDS.index("frontal" if name == "drawn" else name) for name in names])
    count, is_film = len(pictures), kinds == 0
    is_mask, is_drawn = torch.tensor(names == "mask"), torch.tensor(names == "drawn")

    inverted = torch.rand(count) < torch.where(is_film, 0.17, 0.08)
    # A border may be added to a film before or after it is inverted.
    early = chance(count, 0.4)
    pictures = torch.where(inverted.view(-1, 1, 1, 1) & early, 1 - pictures, pictures)
    moved = variation.move(pictures, lungs.SIDE, zoom_out=1.6)
    pictures = torch.where(chance(count, 0.3) | is_mask.view(-1, 1, 1, 1), moved, variation.expose(moved))
    pictures = torch.where(inverted.view(-1, 1, 1, 1) & ~early, 1 - pictures, pictures)
    coarse = torch.randperm(count)[:5]
    pictures[coarse] = functional.interpolate(
        functional.avg_pool2d(pictures[coarse], 2), scale_factor=2, mode="bilinear"
    )
    kinds[is_film & inverted] = KINDS.index("inverted")

    turns = torch.randint(1, 4, (count,)) * (torch.rand(count) < torch.where(is_film, 0.19, 0.12))
    turns[is_drawn & (turns == 2)] = 0  # a drawing is much the same upside down
    for quarter in (1, 2, 3):
        pictures[turns == quarter] = pictures[turns == quarter].rot90(quarter, (2, 3))
    kinds[is_film & (turns > 0)] = KINDS.index("turned")
    return pictures, kinds


def _batches(sources: list[tuple[str, Tensor, int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Varying a picture costs as much as learning from it, so each is used again, mirrored."""
    while True:
        pictures, kinds = (torch.cat(parts) for parts in zip(*(_batch(sources) for _ in range(50))))
        for shown in (pictures, pictures.flip(-1)):
            for chosen in torch.randperm(len(kinds)).chunk(50):
                yield shown[chosen], kinds[chosen]


def train(folder: Path, pictures: list[Picture], file: Path, unseen: list[Picture]) -> None:
    torch.manual_seed(0)
    sources = _sources(folder, pictures, unseen)
    network = nn.ModuleDict({name: layers.block(*shape) for name, shape in SHAPES.items()})
    network["kind"] = nn.Conv2d(64, len(KINDS), 1)

    batches = _batches(sources)

    def next_loss() -> Tensor:
        batch, kinds = next(batches)
        maps = frontal.features(
            layers.standardise(batch), lambda name, maps, stride: layers.run_block(network, name, maps, stride)
        )
        return functional.cross_entropy(network["kind"](maps).flatten(1), kinds, label_smoothing=0.02)

    layers.fit(network, next_loss, STEPS, 6e-3)
    layers.save(network, file, CREDIT)


def _shrunk(pictures: list[Picture]) -> np.ndarray:
    return np.array([lungs.shrink(Image.open(picture.file).convert("L")) for picture in pictures])


def cross_validate(folder: Path, pictures: list[Picture], folds: int) -> None:
    leads, groups = [], []
    for fold in range(folds):
        unseen = [picture for picture in pictures if zlib.crc32(picture.patient.encode()) % folds == fold]
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "judge.safetensors")
            train(folder, sorted(set(pictures) - set(unseen), key=str), file, unseen)
            scores = frontal.logits(_shrunk(unseen), fixed_point.Network(file))
        leads += list(scores[:, 1:].max(axis=1) - scores[:, 0])
        groups += [picture.group for picture in unseen]
        print(f"After {fold + 1} of {folds} folds, left out:")
        for margin in (0, 0.5, 1, 1.5, 2, 2.5, 3):
            doubted = Counter(group for group, lead in zip(groups, leads) if lead > margin)
            shares = (f"{group} {doubted[group]}/{total}" for group, total in sorted(Counter(groups).items()))
            print(f"margin {margin}:", *shares, flush=True)


def photographs(count: int) -> list[Image.Image]:
    """Random squares of scikit-learn's two sample photographs."""
    random = np.random.default_rng(1)
    whole = [Image.fromarray(each).convert("L") for each in load_sample_images().images]
    squares = []
    for number in range(count):
        photo = whole[number % 2]
        side = random.integers(photo.height // 3, photo.height)
        left, top = random.integers(photo.width - side), random.integers(photo.height - side)
        squares.append(photo.crop((left, top, left + side, top + side)))
    return squares


def measure(folder: Path, cxr: Path) -> None:
    def doubted(smalls: np.ndarray) -> str:
        return f"{sum(map(bool, frontal.doubts(smalls)))}/{len(smalls)}"

    for title, pictures in (("Fitted", site_films(cxr, True)), ("Not fitted", site_films(cxr, False))):
        print(f"{title}, left out:")
        for site in sorted({picture.group for picture in pictures}):
            smalls = _shrunk([picture for picture in pictures if picture.group == site])
            turned = np.concatenate([np.rot90(smalls, quarter, (1, 2)) for quarter in (1, 2, 3)])
            boxes = sum(lungs.lung_box(lungs.find_lungs(small)) is None for small in smalls)
            print(
                f"{site}: as they are {doubted(smalls)}; inverted {doubted(255 - smalls)}; turned {doubted(turned)}; "
                f"no lungs found in {boxes}"
            )
    random = np.random.default_rng(1)
    print("photographs:", doubted(np.array([lungs.shrink(photo) for photo in photographs(100)])))
    phantoms = [draw(number % 3, Scanner(random.uniform(0.7, 1.4)), random)[0] for number in range(300)]
    print("phantoms:", doubted(np.array([lungs.shrink(Image.fromarray(phantom)) for phantom in phantoms])))
    print("masks, fitted:", doubted(_shrunk([Picture(mask, "", "") for _, mask in films_and_masks(folder, True)])))
    print("laterals and CT slices, fitted:", doubted(_shrunk(not_frontal(folder))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lungs", type=Path)
    parser.add_argument("cxr", type=Path)
    parser.add_argument("--train", type=Path)
    parser.add_argument("--folds", type=int)
    arguments = parser.parse_args()
    examples = site_films(arguments.cxr, True) + not_frontal(arguments.lungs)
    if arguments.train:
        train(arguments.lungs, examples, arguments.train, [])
    elif arguments.folds:
        cross_validate(arguments.lungs, examples, arguments.folds)
    else:
        measure(arguments.lungs, arguments.cxr)
