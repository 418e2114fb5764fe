"""Grad-CAM: where in a film the model found its reasons for the class it predicted."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from cxrfed.client.device import to_input
from cxrfed.client.images.decode import region
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.models.decisions import log_odds
from cxrfed.common.models.network import Classifier, Stage
from cxrfed.common.storage import private_folder, write_whole


def _maps(stage: Stage, film: Tensor) -> tuple[Tensor, Tensor]:
    """The backbone's last feature map, and the one at twice its resolution if timm names one."""
    named, finer = list(getattr(stage.backbone, "feature_info", ()))[-2:-1], []
    with ExitStack() as hooks:
        for module in (stage.backbone.get_submodule(each["module"]) for each in named):
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: finer.append(output)))
        last = stage.backbone.forward_features(stage.normalised(film))
    return last, next((each for each in finer if isinstance(each, Tensor) and each.ndim == last.ndim), last)


def _above_background(evidence: Tensor) -> Tensor:
    """What is the same everywhere says nothing of a place."""
    above = (evidence - evidence.min().clamp(min=0)).clamp(min=0)
    return above / above.max().clamp(min=1e-30)


@torch.enable_grad()
def grad_cam(model: Classifier, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Evidence for a set of classes over the network's window, in [0, 1]. In a hierarchy the stages' is added.

    A cell of the last map sees most of the film, so Grad-CAM is weighted by the evidence in a finer one.
    """
    film = to_input(pixels[None].copy(), model.device).requires_grad_()
    last, finer = zip(*(_maps(stage, film) for stage in model.stages))
    logits = [stage.head(stage.backbone.forward_head(each)) for stage, each in zip(model.stages, last)]
    gradients = torch.autograd.grad(
        log_odds(model.spec.task, model.from_logits(logits), classes[None]).sum(), last + finer
    )
    channels = -1 if getattr(model.stages[0].backbone, "output_fmt", "NCHW") == "NHWC" else 1

    def stacked(maps: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.detach().movedim(channels, 1)[0] for each in maps]).cpu()

    coarse = (stacked(last) * stacked(gradients[: len(last)]).mean(dim=(1, 2), keepdim=True)).sum(dim=0)
    fine = (stacked(finer) * stacked(gradients[len(last) :])).clamp(min=0).sum(dim=0)
    enlarged = functional.interpolate(_above_background(coarse)[None, None], fine.shape, mode="bilinear")[0, 0]
    return _above_background(enlarged * fine).numpy()


def on_film(evidence: np.ndarray, grey: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The evidence at the whole film's own size. What the network never saw is 0."""
    corners = np.reshape(region(grey, preprocessing), (2, 2)) * grey.size
    margin = (corners[1] - corners[0]) * preprocessing.margin / preprocessing.side
    start, end = np.rint([corners[0] + margin, corners[1] - margin]).astype(int)
    canvas = Image.new("F", grey.size)
    seen = Image.fromarray(evidence).resize(np.maximum(end - start, 1).tolist(), Image.Resampling.BICUBIC)
    canvas.paste(seen, tuple(start.tolist()))
    return np.asarray(canvas).clip(0, 1)


def overlay(grey: Image.Image, heat: np.ndarray) -> Image.Image:
    colours = Image.fromarray((heat * 255).astype(np.uint8))
    colours.putpalette(matplotlib.colormaps["autumn"](np.arange(256), bytes=True)[:, :3].tobytes())
    opacity = Image.fromarray((heat**2 * 150).astype(np.uint8))
    picture = Image.composite(colours.convert("RGB"), grey.convert("RGB"), opacity)
    if not heat.any():
        words = "No heatmap: no part of this film\nmoved the model towards its answer."
        ImageDraw.Draw(picture).text((4, 4), words, "yellow", font_size=max(grey.width / 20, 1))
    return picture


class HeatmapFolder:
    def __init__(self, model: Classifier, folder: Path, paths: list[str]) -> None:
        side = model.spec.preprocessing.side
        if _maps(model.stages[0], torch.zeros(1, 1, side, side, device=model.device))[0].ndim != 4:
            raise InputError(f"--heatmaps: {model.spec.backbone} has no feature map for Grad-CAM. Leave it out.")
        places = [Path(os.path.abspath(path)) for path in paths]
        if any(folder.resolve().is_relative_to(place.resolve()) for place in places):
            raise InputError(f"{folder}: is among the films, where heatmaps would be read as films. Choose another.")
        self._model, self._folder = model, private_folder(folder)
        drives = defaultdict(list)
        for place in places:
            drives[place.anchor].append(place if place.is_dir() else place.parent)
        self._roots = {drive: os.path.commonpath(folders) for drive, folders in drives.items()}

    def write(self, file: str, grey: Image.Image, pixels: np.ndarray, scores: np.ndarray, chosen: np.ndarray) -> None:
        """As DIR/<the file's path below what all the given paths share>.png, with a folder for each Windows drive.

        That shows the call or, among findings, the likeliest. Each called finding also has <path>.<finding>.png.
        """
        source = Path(os.path.abspath(file))
        drive = re.sub(r"\W+", "_", source.anchor).strip("_") if len(self._roots) > 1 else ""
        target = self._folder / drive / source.relative_to(self._roots[source.anchor])
        for folder in reversed(target.relative_to(self._folder).parents):
            private_folder(self._folder / folder)
        calls = self._model.calls
        task, called = calls.task, calls.asserted(chosen)
        maps = {"": max(called or task.named, key=scores.__getitem__)}
        maps |= {f".{task.classes[index]}": index for index in called if len(task.topics) > 1}
        pictures: dict[int, io.BytesIO] = {}
        for ending, index in maps.items():
            if index not in pictures:
                classes = calls.covers[index] if called else task.members[index]
                heat = on_film(grad_cam(self._model, pixels, classes), grey, self._model.spec.preprocessing)
                overlay(grey, heat).save(pictures.setdefault(index, io.BytesIO()), "PNG", compress_level=1)
            write_whole(Path(f"{target}{ending}.png"), pictures[index].getvalue(), private=True)
