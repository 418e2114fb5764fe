"""Random changes to a whole batch at once, on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def _uniform(films: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(films), device=films.device).uniform_(low, high)


def _move(films: Tensor) -> Tensor:
    """Luz et al.'s: rotation within 15°, zoom of up to 20%, and a flip half the time."""
    angle = _uniform(films, -math.radians(15), math.radians(15))
    scale = 1 / _uniform(films, 1, 1.2)
    flip = torch.where(_uniform(films, 0, 1) < 0.5, -1, 1)
    cos, sin, zero = scale * angle.cos(), scale * angle.sin(), torch.zeros_like(angle)
    matrices = torch.stack([cos * flip, -sin, zero, sin * flip, cos, zero], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(films.shape), align_corners=False)
    return functional.grid_sample(films, grid, align_corners=False)


def _rescan(films: Tensor) -> Tensor:
    """As if from another scanner: gamma, sharpness, contrast and noise."""

    def each(low: float, high: float) -> Tensor:
        return _uniform(films, low, high).view(-1, 1, 1, 1)

    films = films.clamp(1e-4, 1) ** each(-0.4, 0.4).exp()
    films = films + each(-0.7, 1) * (functional.avg_pool2d(films, 3, 1, 1, count_include_pad=False) - films)
    return (films - 0.5) * each(0.75, 1.25) + 0.5 + each(0, 0.02) * torch.randn_like(films)


_STEPS = {"none": (), "paper": (_move,), "scanner": (_move, _rescan)}


def augment(films: Tensor, kind: str) -> Tensor:
    for step in _STEPS[kind]:
        films = step(films)
    return films
