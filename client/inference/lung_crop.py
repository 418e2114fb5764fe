"""`decode.prepare` for a model that crops to the lungs, in PyTorch, so that it can be written into an ONNX file."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cxrfed.client.images import lungs
from cxrfed.client.images.fixed_point import ACTIVATION_STEPS, CEILING, packaged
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


def _quantile(profiles: Tensor, share: float) -> Tensor:
    before = profiles.cumsum(dim=1) - profiles
    return ((share * profiles.sum(dim=1, keepdim=True) - before) / profiles.clamp(min=1e-9)).clamp(0, 1).mean(dim=1)


class LungCrop(nn.Module):
    """Whole films of any size to a model's input, both in [0, 1]."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self._preprocessing = preprocessing
        for name, values in packaged(f"lungs-{preprocessing.lungs}").weights.items():
            tensor = torch.tensor(values)
            tensor = tensor.permute(3, 2, 0, 1).contiguous() if tensor.ndim == 4 else tensor
            self.register_buffer(name.replace(".", "_"), tensor)

    def forward(self, films: Tensor) -> Tensor:
        levels = (films[:, 0].double() * 255).round()
        small = _resize(levels, torch.tensor([lungs.WHOLE_FILM]).double(), lungs.SIDE)
        return _resize(levels, self._boxes(self._masks(small)), self._preprocessing.side)[:, None].float() / 255

    def _convolve(self, name: str, maps: Tensor, stride: int) -> Tensor:
        return functional.conv2d(maps, getattr(self, f"{name}_kernel"), getattr(self, f"{name}_bias"), stride, 1)

    def _layer(self, name: str, maps: Tensor, stride: int) -> Tensor:
        return (self._convolve(name, maps, stride).clamp(0, CEILING) * ACTIVATION_STEPS).round() / ACTIVATION_STEPS

    def _masks(self, small: Tensor) -> Tensor:
        mean = small.mean(dim=(1, 2), keepdim=True)
        deviation = ((small * small).mean(dim=(1, 2), keepdim=True) - mean * mean + 1).sqrt()
        scores = ((small - mean) / deviation * ACTIVATION_STEPS).round() / ACTIVATION_STEPS
        features = lungs.unet(
            scores.clamp(-CEILING, CEILING).float()[:, None],
            self._layer,
            lambda maps: functional.interpolate(maps, scale_factor=2),
        )
        logits = functional.pixel_shuffle(self._convolve("mask", features, 1), 2)[:, 0]
        return (logits.double() / 4 + 0.5).clamp(0, 1)

    def _boxes(self, masks: Tensor) -> Tensor:
        columns, rows = masks.sum(dim=1), masks.sum(dim=2)
        left, right = _quantile(columns, lungs.TAIL), _quantile(columns, 1 - lungs.TAIL)
        top, bottom = _quantile(rows, lungs.TAIL), _quantile(rows, 1 - lungs.TAIL)
        width, height, area = right - left, bottom - top, columns.sum(dim=1)
        off_centre = ((torch.arange(lungs.SIDE).double() + 0.5) / lungs.SIDE - (left + right)[:, None] / 2).abs()
        in_middle = ((width[:, None] / 10 - off_centre) * lungs.SIDE + 0.5).clamp(0, 1)
        is_pair = (columns * in_middle).sum(dim=1) <= lungs.MOST_IN_MIDDLE * area
        found = is_pair & (area >= lungs.LEAST_AREA * lungs.SIDE**2)
        edges = [
            left - lungs.SIDE_MARGIN * width,
            top - lungs.TOP_MARGIN * height,
            right + lungs.SIDE_MARGIN * width,
            bottom + lungs.BOTTOM_MARGIN * height,
        ]
        crop = self._preprocessing.crop
        trimmed = torch.tensor([crop, crop, 1 - crop, 1 - crop], dtype=torch.float64)
        return torch.where(found[:, None], torch.stack(edges, dim=1).clamp(0, 1), trimmed)
