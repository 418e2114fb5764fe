"""Grad-CAM: where in a film the model found its reasons for a disease."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy  # which loads each of its parts on first use
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from cxrfed.client.device import to_input
from cxrfed.client.images.decode import region
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.models.decisions import log_odds
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.storage import private_folder, write_whole
from cxrfed.common.task.calls import Calls

Point = tuple[float, float]  # as shares of the film's width and height
_PEAK_GRID = 256
FAINTEST = 0.2  # the heat below which there is no colour; a peak has it at half the cut-off's odds


def _above_background(evidence: Tensor) -> Tensor:
    """What is the same everywhere says nothing of a place."""
    above = (evidence - evidence.min().clamp(min=0)).clamp(min=0)
    return above / above.max().clamp(min=1e-30)


@torch.enable_grad()
def grad_cam(model: Predictor, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """[..., row, column]: evidence over the network's window, in [0, 1], for each set of classes, [..., class].

    A cell of the last map sees most of the film, so Grad-CAM is weighted by the evidence in a finer one. Its root does
    best on validation boxes. In a hierarchy the stages' evidence is added.
    """
    film = to_input(pixels[None].copy(), model.device).requires_grad_()
    passes = [maps for stage in model.network.stages if (maps := stage.feature_maps(film))]
    last, finer = [each.last for each in passes], [each.finer for each in passes]
    logits = [stage.head(each.features) for stage, each in zip(model.network.stages, passes)]

    def stacked(maps: Sequence[Tensor]) -> Tensor:
        return torch.cat([passes[0].as_grid(each.detach())[0] for each in maps]).cpu()

    def evidence(odds: Tensor) -> np.ndarray:
        gradients = torch.autograd.grad(odds, last + finer, retain_graph=True)
        coarse = (stacked(last) * stacked(gradients[: len(last)]).mean(dim=(1, 2), keepdim=True)).sum(dim=0)
        fine = (stacked(finer) * stacked(gradients[len(last) :])).clamp(min=0).sum(dim=0)
        enlarged = functional.interpolate(_above_background(coarse)[None, None], fine.shape, mode="bilinear")[0, 0]
        return _above_background(enlarged * fine.sqrt()).numpy()

    (odds,) = log_odds(model.spec.task, model.from_logits(logits), np.atleast_2d(classes))
    found = np.stack(list(map(evidence, odds)))
    return found.reshape(*classes.shape[:-1], *found.shape[1:])


def _window(grey: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """[corner, x or y]: what the network sees, as shares of the film."""
    start, end = np.reshape(region(grey, preprocessing), (2, 2))
    margin = (end - start) * preprocessing.margin / preprocessing.side
    return np.stack([start + margin, end - margin])


def on_film(evidence: np.ndarray, grey: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The evidence at the whole film's own size. What the network never saw is 0."""
    start, end = np.rint(_window(grey, preprocessing) * grey.size).astype(int)
    canvas = Image.new("F", grey.size)
    seen = Image.fromarray(evidence).resize(np.maximum(end - start, 1).tolist(), Image.Resampling.BICUBIC)
    canvas.paste(seen, tuple(start.tolist()))
    return np.asarray(canvas).clip(0, 1)


def peaks(evidence: np.ndarray, grey: Image.Image, preprocessing: Preprocessing) -> list[Point | None]:
    """For each map, [map, row, column]. None if it is empty."""
    (start, end), found = _window(grey, preprocessing), list[Point | None]()
    for each in evidence:
        smooth = np.asarray(Image.fromarray(each).resize((_PEAK_GRID, _PEAK_GRID), Image.Resampling.BICUBIC))
        row, column = divmod(smooth.argmax(), _PEAK_GRID)
        x, y = (start + (np.array([column, row]) + 0.5) / _PEAK_GRID * (end - start)).round(3).tolist()
        found.append((x, y) if each.any() else None)
    return found


def strength(model: Predictor, scores: np.ndarray, classes: np.ndarray) -> float:
    """The heat of a film's peak, on one scale for all films: a half at the cut-off, and rising with the odds."""
    task, thresholds = model.spec.task, model.decision.thresholds
    own = (thresholds.get(answer, 0.5) for answer, side in zip(task.answers, task.sides) if (side == classes).all())
    expit, logit = scipy.special.expit, scipy.special.logit
    return float(expit(2 * (logit(min(np.exp(scores[classes]).sum(), 1)) - logit(next(own, 0.5)))))


def overlay(grey: Image.Image, heat: np.ndarray) -> Image.Image:
    import matplotlib  # slow to load

    colours = Image.fromarray((heat * 255).astype(np.uint8))
    colours.putpalette(matplotlib.colormaps["autumn"](np.arange(256), bytes=True)[:, :3].tobytes())
    opacity = Image.fromarray((np.interp(heat, [FAINTEST, 0.6], [0, 130])).astype(np.uint8))
    return Image.composite(colours.convert("RGB"), grey.convert("RGB"), opacity)


def _without_heatmap(grey: Image.Image) -> Image.Image:
    """So that it is not taken for the empty heatmap of a healthy film."""
    picture, words = grey.convert("RGB"), "No heatmap: no part of this film\nmoved the model towards its answer."
    ImageDraw.Draw(picture).text((4, 4), words, "yellow", font_size=max(grey.width / 20, 1))
    return picture


@torch.enable_grad()
def has_feature_map(model: Predictor) -> bool:
    side = model.spec.preprocessing.side
    film = torch.zeros(1, 1, side, side, device=model.device, requires_grad=True)
    return model.network.stages[0].feature_maps(film) is not None


def flagged(calls: Calls, chosen: np.ndarray) -> list[int]:
    """The diseases and findings that a film is called."""
    return [index for index in calls.asserted(chosen) if index != calls.task.healthy]


def heatmap(
    model: Predictor, grey: Image.Image, evidence: np.ndarray | None, peak: float, *, is_called: bool
) -> Image.Image:
    """`peak` is the film's `strength`."""
    if evidence is None or (is_called and not evidence.any()):
        return _without_heatmap(grey)
    # A call shows, even if it won among several classes with under half of the probability.
    return overlay(grey, on_film(evidence, grey, model.spec.preprocessing) * (max(peak, 0.5) if is_called else peak))


class HeatmapFolder:
    def __init__(self, model: Predictor, folder: Path, paths: list[str]) -> None:
        if not has_feature_map(model):
            raise InputError(f"--heatmaps: {model.spec.backbone} has no feature map for Grad-CAM. Leave it out.")
        places = [Path(os.path.abspath(path)) for path in paths]
        if any(folder.resolve().is_relative_to(place.resolve()) for place in places):
            raise InputError(f"{folder}: is among the films, where heatmaps would be read as films. Choose another.")
        self._model, self._folder = model, private_folder(folder)
        calls = model.calls
        # The classes that have a heatmap. Health has no place, and nor has what the model cannot tell.
        self._mapped = [i for i in calls.task.named if not calls.is_undecided[i] and i != calls.task.healthy]
        self.names = [calls.task.classes[index] for index in self._mapped]
        drives = defaultdict(list)
        for place in places:
            drives[place.anchor].append(place if place.is_dir() else place.parent)
        self._roots = {drive: os.path.commonpath(folders) for drive, folders in drives.items()}

    def _target(self, file: str) -> Path:
        """DIR/<the file's path below what all the given paths share>, with a folder for each Windows drive."""
        source = Path(os.path.abspath(file))
        drive = re.sub(r"\W+", "_", source.anchor).strip("_") if len(self._roots) > 1 else ""
        target = self._folder / drive / source.relative_to(self._roots[source.anchor])
        for folder in reversed(target.relative_to(self._folder).parents):
            private_folder(self._folder / folder)
        return target

    def write(
        self, file: str, grey: Image.Image, pixels: np.ndarray, scores: np.ndarray, chosen: np.ndarray
    ) -> dict[str, Point]:
        """Returns the peaks by class.

        <path>.png shows the disease that is called or, if none is, nearest to being called. Among several findings,
        each called one also has <path>.<finding>.png.
        """
        model, target = self._model, self._target(file)
        calls, preprocessing = model.calls, model.spec.preprocessing
        task, sets = calls.task, calls.covers[self._mapped]
        evidence = dict(zip(self._mapped, grad_cam(model, pixels, sets))) if self._mapped else {}
        strengths = {index: strength(model, scores, calls.covers[index]) for index in evidence}
        called = flagged(calls, chosen)
        maps = {"": max(called or evidence, key=strengths.__getitem__, default=None)}
        maps |= {f".{task.classes[index]}": index for index in called if len(task.topics) > 1}
        pictures: dict[int | None, io.BytesIO] = {}
        for ending, index in maps.items():
            if index not in pictures:
                own, peak = (None, 0.0) if index is None else (evidence[index], strengths[index])
                picture = heatmap(model, grey, own, peak, is_called=index in called)
                picture.save(pictures.setdefault(index, io.BytesIO()), "PNG", compress_level=1)
            write_whole(Path(f"{target}{ending}.png"), pictures[index].getvalue(), private=True)
        found = peaks(np.array(list(evidence.values())), grey, preprocessing)
        return {name: point for name, point in zip(self.names, found) if point}
