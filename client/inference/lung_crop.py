"""`decode.prepare` for a model that crops to the lungs, in PyTorch, so that it can be written into an ONNX file."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cxrfed.client.images import fixed_point, lungs
from cxrfed.common.config.settings import Preprocessing

# Pillow rounds its filter to this many steps.
_FILTER_STEPS = 2**22


def _filter(start: Tensor, end: Tensor, length: int, side: int) -> Tensor:
    """[film, new pixel, old pixel]: Pillow's bilinear filter for the stretch between two shares of an axis."""
    # Pillow holds a box in single precision.
    start, end = ((share * length).float()[:, None, None] for share in (start, end))
    step = (end - start).double() / side
    centres = start.double() + (torch.arange(side).double()[:, None] + 0.5) * step
    weights = (1 - (torch.arange(length).double() + 0.5 - centres).abs() / step.clamp(min=1)).clamp(min=0)
    return (weights / weights.sum(dim=2, keepdim=True) * _FILTER_STEPS + 0.5).floor() / _FILTER_STEPS


def _resize(films: Tensor, boxes: Tensor, side: int) -> Tensor:
    """As `lungs.cut`: along the rows and then the columns, rounding to whole grey levels after each."""
    left, top, right, bottom = boxes.unbind(dim=1)
    narrowed = (films @ _filter(left, right, films.shape[2], side).transpose(1, 2) + 0.5).floor()
    return (_filter(top, bottom, films.shape[1], side) @ narrowed + 0.5).floor()


class _TorchNetwork(fixed_point.Network):
    xp = torch

    def __init__(self, network: fixed_point.Network) -> None:
        self._tensors = {name: torch.tensor(values) for name, values in network.weights.items()}

    def convolve(self, name: str, maps: Tensor, stride: int = 1) -> Tensor:
        kernel, bias = self._tensors[f"{name}.kernel"].permute(3, 2, 0, 1), self._tensors[f"{name}.bias"]
        return functional.conv2d(maps.permute(0, 3, 1, 2), kernel, bias, stride, 1).permute(0, 2, 3, 1)

    def enlarge(self, maps: Tensor) -> Tensor:
        return functional.interpolate(maps.permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1)


class LungCrop(nn.Module):
    """Whole films of any size to a model's input, both in [0, 1]."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self._preprocessing = preprocessing
        self._network = _TorchNetwork(fixed_point.packaged(f"lungs-{preprocessing.lungs}"))

    def forward(self, films: Tensor) -> Tensor:
        levels, crop = (films[:, 0].double() * 255).round(), self._preprocessing.crop
        smalls = _resize(levels, torch.tensor([lungs.WHOLE_FILM]).double(), lungs.SIDE)
        boxes, found = lungs.find_boxes(lungs.find_masks(smalls, self._network), torch)
        trimmed = torch.tensor([crop, crop, 1 - crop, 1 - crop], dtype=torch.float64)
        boxes = torch.where(found[:, None], boxes, trimmed)
        return _resize(levels, boxes, self._preprocessing.side)[:, None].float() / 255
