"""`decode.prepare` for a model that crops to the lungs, in PyTorch, so that it can be written into an ONNX file.

It keeps to what small runtimes have: float32, four dimensions, and no step that asks for a picture's shape.
One grey level in the finder's input moves the box, so up to the mask every sum is of whole numbers, and exact.
The box is right to 7 digits, which leaves a few pixels of the crop one grey level out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cxrfed.client.images import fixed_point, lungs
from cxrfed.client.images.fixed_point import ACTIVATION_STEPS, CEILING
from cxrfed.common.config.settings import Preprocessing

# Pillow rounds its filter to 2**22 steps. Float32 holds the sums for one digit of them in this base.
_BASE = 2**11
_TOP = CEILING * ACTIVATION_STEPS


def _cut_and_turn(pictures: Tensor, start: Tensor | float, end: Tensor | float, side: int) -> Tensor:
    """Pillow's bilinear resizing of the stretch between two shares of the width. Rows and columns change places."""
    ones = pictures.amax(2, keepdim=True) * 0 + 1
    width, old_centres = ones.sum(3, keepdim=True), (ones.cumsum(3) - 0.5).transpose(2, 3)
    step = (width * end - width * start) / side
    new_centres = width * start + step * (torch.arange(side) + 0.5).view(1, 1, 1, side)
    weights = (step.clamp(min=1) - (old_centres - new_centres).abs()).relu()
    totals = weights.sum(2, keepdim=True)
    high = (weights * _BASE / totals + 0.5).floor()
    low = ((weights * _BASE - high * totals) * _BASE / totals + 0.5).floor()
    return ((pictures @ high + (pictures @ low / _BASE).floor()) / _BASE + 0.5).floor().transpose(2, 3)


def _cut(pictures: Tensor, box: Sequence[Tensor | float], side: int) -> Tensor:
    """As `lungs.cut`."""
    left, top, right, bottom = box
    return _cut_and_turn(_cut_and_turn(pictures, left, right, side), top, bottom, side)


class LungFinder(nn.Module):
    """Whole films in grey levels to the masks of `lungs.find_lungs`. Activations are counted in their steps."""

    def __init__(self, version: int) -> None:
        super().__init__()
        weights = fixed_point.packaged(f"lungs-{version}").weights
        self.layers = nn.ModuleDict()
        for name in sorted({key.split(".")[0] for key in weights}):
            # A fourth column, of zeros, keeps runtimes from Winograd's inexact method for 3 x 3 kernels.
            kernel = functional.pad(torch.tensor(weights[f"{name}.kernel"]).permute(3, 2, 0, 1), (0, 1))
            bias = torch.tensor(weights[f"{name}.bias"]) * ACTIVATION_STEPS
            self.layers[name] = nn.ParameterList([kernel.contiguous(), bias])

    def _convolve(self, name: str, maps: Tensor, stride: int = 1) -> Tensor:
        kernel, bias = self.get_parameter(f"layers.{name}.0"), self.get_parameter(f"layers.{name}.1")
        return functional.conv2d(functional.pad(maps, (1, 2, 1, 1)), kernel, bias, stride)

    def forward(self, levels: Tensor) -> Tensor:
        smalls = _cut(levels, lungs.WHOLE_FILM, lungs.SIDE)
        centred = smalls - smalls.mean((2, 3), keepdim=True)
        deviation = ((centred * centred).mean(3, keepdim=True).mean(2, keepdim=True) + 1).sqrt()
        features = lungs.unet(
            (centred * ACTIVATION_STEPS / deviation).round().clamp(-_TOP, _TOP),
            lambda name, maps, stride: self._convolve(name, maps, stride).clamp(0, _TOP).round(),
            lambda maps: functional.interpolate(maps, scale_factor=2),
        )
        logits = functional.pixel_shuffle(self._convolve("mask", features), 2) / ACTIVATION_STEPS
        return (logits / 4 + 0.5).clamp(0, 1)


class LungCrop(nn.Module):
    """Whole films of any size to a model's input, both in [0, 1]."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self._preprocessing = preprocessing
        self.finder = LungFinder(preprocessing.lungs)

    def forward(self, films: Tensor) -> Tensor:
        levels, crop, side = (films * 255).round(), self._preprocessing.crop, self._preprocessing.side
        masks = self.finder(levels)
        columns, rows = masks.sum(2, keepdim=True), masks.sum(3, keepdim=True).transpose(2, 3)
        edges, found = lungs.find_edges(columns, rows, torch.tensor(lungs.CENTRES, dtype=torch.float32))
        trimmed = (crop, crop, 1 - crop, 1 - crop)
        return _cut(levels, [torch.where(found, edge, other) for edge, other in zip(edges, trimmed)], side) / 255
