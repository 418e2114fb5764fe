"""Train the packaged starting weights, `model.weights=cxr`, on NIH's training films.

python -m benchmarks.starting_weights FINDINGS BETHESDA PAPER OUT

OUT gets cxr.safetensors, which belongs in common/models/. The same command resumes.
"""

import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional

from benchmarks.boxes import Boxes, grid, inside, read_boxes
from benchmarks.sheets import read_sheet
from cxrfed.client.device import choose_device, to_input
from cxrfed.client.images import dedup, lungs
from cxrfed.client.images.decode import read_film, region
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.training.augment import augment
from cxrfed.client.training.loop import make_optimizer, train_stage
from cxrfed.client.training.loss import WithinSiteLoss
from cxrfed.common.config.settings import Model, Settings
from cxrfed.common.config.training import Recipe
from cxrfed.common.models.network import Stage
from cxrfed.common.models.packaged import ABNORMAL
from cxrfed.common.protocol.messages import Plan, Train, Weights
from cxrfed.common.records.parts import class_answers
from cxrfed.common.task.catalogue import choose_task, task_of_findings
from cxrfed.common.task.task import UNKNOWN
from cxrfed.server.jobs.pretrained import starting_model

NAMES = (*choose_task("nih14").findings, ABNORMAL)
TASK = task_of_findings(NAMES)
# Small pictures teach most of it at a third of the cost.
SIDES = (128,) * 4 + (160,) * 3 + (224,) * 3
# The films are augmented in `BoxedStage`, together with their boxes.
RECIPE = Recipe(learning_rate=8e-4, head_rate=1.0, freeze_statistics=False, augmentation="none", precision="float32")
SETTINGS = Settings(Model(weights="imagenet"), RECIPE, task=TASK, rounds=len(SIDES))
ABNORMAL_WEIGHT, BOX_WEIGHT = 2.0, 1.0  # in the loss, where a finding weighs 1
MAP_SIDE, MAP_TEMPERATURE = 28, 4.0


@dataclass(frozen=True)
class Film:
    source: str
    split: str
    labels: tuple[int, ...]
    boxes: Boxes
    region: lungs.Box
    lungs: np.ndarray
    thumbnail: np.ndarray

    @property
    def is_from_rsna(self) -> bool:
        return UNKNOWN in self.labels


def _labels(text: str, lists_findings: bool) -> tuple[int, ...]:
    """RSNA's labels say only whether a film is abnormal."""
    words = {word.replace("_", " ") for word in text.split("|")}
    present = {name: name in words for name in NAMES} if lists_findings else {}
    present[ABNORMAL] = not words <= {"normal", "no finding"}
    return tuple(2 * index + present[name] if name in present else UNKNOWN for index, name in enumerate(NAMES))


def read_films(findings: Path, bethesda: Path, paper: Path) -> list[Film]:
    """Less the training films that are copies of a validation or test film: all come from one hospital."""
    boxes, films, parts = read_boxes(findings), [], sorted((findings / "sites").iterdir())
    for site in (*parts, bethesda, paper / "train", paper / "external/covidx2-test"):
        for row in (row for row in read_sheet(site / "labels.csv") if row["label"] != "covid-19"):
            grey = read_film(site / row["file"])[1]
            small = lungs.shrink(grey)
            box = region(grey, SETTINGS.spec.preprocessing, small)
            films.append(
                Film(
                    source="findings" if site in parts else site.name,
                    split="test" if site.parent.name == "external" else row["split"],
                    labels=_labels(row["label"], site in parts),
                    boxes=dict(boxes[Path(row["file"]).name]),
                    region=box,
                    lungs=lungs.cut(grey, box, max(SIDES)),
                    thumbnail=dedup.thumbnails(small[None])[0],
                )
            )
    signatures = np.array([np.unpackbits(np.frombuffer(each, np.uint8)) for each in _signatures(films)], np.float32)
    held_out = signatures[[film.split != "train" for film in films]]
    # Equalising and resizing leave a copy under 30 of these bits away, and nearly all other films over 45.
    distances = (signatures @ (1 - held_out.T) + (1 - signatures) @ held_out.T).min(axis=1)
    return [film for film, distance in zip(films, distances) if film.split != "train" or distance > 35]


def _signatures(films: list[Film]) -> list[bytes]:
    return dedup.signatures(np.stack([film.thumbnail for film in films]))


@dataclass(frozen=True, eq=False)
class Pictures:
    """Stands in for a site's cache. Each picture has a second layer: the boxes of one of its findings."""

    films: list[tuple[Film, str | None]]
    side: int

    def pixels(self, number: int) -> np.ndarray:
        film, finding = self.films[number]
        picture = lungs.cut(Image.fromarray(film.lungs), lungs.WHOLE_FILM, self.side)
        marked = inside(grid(film.region, self.side), film.boxes[finding]) if finding else np.zeros_like(picture)
        return np.stack([picture, marked * np.uint8(255)])


def epoch_films(films: list[Film], number: int) -> FilmSet:
    """Half of RSNA's films, whose one question is soon learnt, and all the others, each boxed finding twice."""
    training = [film for film in films if film.split == "train"]
    chosen: list[tuple[Film, str | None]] = [(film, None) for film in training if film.is_from_rsna][number % 2 :: 2]
    for film in (film for film in training if not film.is_from_rsna):
        chosen += [(film, finding) for finding in [*film.boxes] * 2 or [None]]
    # The last column names the boxed finding.
    labels = np.array([(*film.labels, NAMES.index(finding) if finding else UNKNOWN) for film, finding in chosen])
    places = np.arange(len(chosen))
    return FilmSet(np.full(len(chosen), Pictures(chosen, SIDES[number - 1]), object), places, labels, places)


class BoxedStage(Stage):
    """Keeps a batch's feature map and boxes for the loss."""

    def features(self, films: Tensor) -> Tensor:
        pictures, marked = augment(films[:, 0], "toned").split(1, dim=1)
        self.marked = functional.adaptive_avg_pool2d((marked > 0.5).float(), MAP_SIDE).flatten(1)
        # Only the trained layers of the backbone learn statistics.
        for norm in self.modules():
            if isinstance(norm, torch.nn.BatchNorm1d) or (
                isinstance(norm, torch.nn.BatchNorm2d) and not norm.weight.requires_grad
            ):
                norm.training = False
        self.cells = self.backbone.forward_features(self.normalised(pictures))
        self.pooled = self.backbone.forward_head(self.cells)
        return self.pooled


class BoxedLoss(WithinSiteLoss):
    """Adds the cross-entropy between a finding's Grad-CAM, as a distribution over places, and its boxes."""

    def __init__(self, stage: BoxedStage, labels: np.ndarray) -> None:
        weights = np.where(TASK.label_topic == NAMES.index(ABNORMAL), ABNORMAL_WEIGHT, 1).tolist()
        every = np.ones(len(TASK.answers), bool)
        super().__init__(TASK, class_answers(TASK), TASK.count(labels[:, :-1]), every, weights)
        vars(self)["stage"] = stage  # not as a submodule

    def _misplacement(self, odds: Tensor) -> Tensor:
        stage = self.stage
        (slopes,) = torch.autograd.grad(odds.sum(), stage.pooled, create_graph=True)
        evidence = torch.einsum("fcyx,fc->fyx", stage.cells, slopes)[:, None] / MAP_TEMPERATURE
        places = functional.interpolate(evidence, MAP_SIDE, mode="bicubic").flatten(1)
        return functional.cross_entropy(places, functional.normalize(stage.marked, p=1), reduction="none")

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        odds, boxed = logits[:, 1::2] - logits[:, ::2], labels[:, -1:]
        # What is boxed is also where the film is abnormal.
        self.misplaced = self._misplacement(odds.gather(1, boxed.clamp(min=0))) + self._misplacement(odds[:, -1]) / 2
        return super().forward(logits, labels[:, :-1])

    def weighted(self, losses: Tensor, labels: Tensor) -> Tensor:
        return super().weighted(losses, labels[:, :-1]) + BOX_WEIGHT * self.misplaced


@torch.no_grad()
def validation_aurocs(stage: Stage, films: list[Film], side: int) -> str:
    held = [film for film in films if film.split == "val"]
    pixels = np.stack([lungs.cut(Image.fromarray(film.lungs), lungs.WHOLE_FILM, side) for film in held])
    batches = to_input(pixels, stage.mean.device).split(16)
    logits = torch.cat([stage.head(Stage.features(stage, batch)) for batch in batches]).cpu().numpy()
    odds, labels = logits[:, 1::2] - logits[:, ::2], np.array([film.labels for film in held])
    is_rsna = np.array([film.is_from_rsna for film in held])
    found = {name: roc_auc_score(labels[~is_rsna, at] % 2, odds[~is_rsna, at]) for at, name in enumerate(NAMES)}
    found["RSNA's abnormal"] = roc_auc_score(labels[is_rsna, -1] % 2, odds[is_rsna, -1])
    return ", ".join(f"{name} {value:.3f}" for name, value in found.items())


def main(findings: Path, bethesda: Path, paper: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    films = read_films(findings, bethesda, paper)
    sources, counts = np.unique([film.source for film in films if film.split == "train"], return_counts=True)
    print("Training films:", dict(zip(sources.tolist(), counts.tolist())), flush=True)
    stage = BoxedStage.__new__(BoxedStage)
    vars(stage).update(vars(starting_model(SETTINGS).stages[0].to(choose_device("auto"))))
    for layer in (stage.head.drop0, stage.head.drop1):
        layer.p = RECIPE.dropout[0]
    optimizer, checkpoint, done = make_optimizer(stage, RECIPE, RECIPE.learning_rate), out / "checkpoint.pt", 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        stage.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    plan = Plan("", SETTINGS.spec, RECIPE.local, SETTINGS.seed, SETTINGS.rounds)
    request = Train(plan, Weights("", np.empty(0)), 1, RECIPE.learning_rate)
    for number in range(done + 1, len(SIDES) + 1):
        chosen, started = epoch_films(films, number), time.monotonic()
        loss = train_stage(
            stage, optimizer, chosen, BoxedLoss(stage, chosen.labels), replace(request, round=number), seed=number
        )
        torch.save((number, stage.state_dict(), optimizer.state_dict()), checkpoint)
        print(f"Epoch {number}: {len(chosen)} films, {time.monotonic() - started:.0f} s, loss {loss:.3f}", flush=True)
        if number == len(SIDES) or SIDES[number] != SIDES[number - 1]:
            print("Validation AUROC:", validation_aurocs(stage, films, SIDES[number - 1]), flush=True)
    halved = {name: each.half() if each.is_floating_point() else each for name, each in stage.state_dict().items()}
    halved = {name: each.cpu().contiguous() for name, each in halved.items()}
    safetensors.torch.save_file(halved, out / "cxr.safetensors", {"findings": ",".join(NAMES)})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
