"""Random changes to a whole batch at once, on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_TURN, _ZOOM = math.radians(15), 1.2
_CURVE_PIECES = 4


def _uniform(films: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(films), device=films.device).uniform_(low, high)


def _warp(
    films: Tensor, angle: Tensor, scale: Tensor, stretch: Tensor, right: Tensor, down: Tensor, edge: str = "zeros"
) -> Tensor:
    """A negative `stretch` also flips a film."""
    cos, sin = scale * angle.cos(), scale * angle.sin()
    matrices = torch.stack([cos * stretch, -sin, right, sin * stretch, cos, down], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(films.shape), align_corners=False)
    return functional.grid_sample(films, grid, padding_mode=edge, align_corners=False)


def move_by(films: Tensor, moves: Tensor) -> Tensor:
    """Luz et al.'s rotation within 15°, zoom of up to 20% and flip, from three numbers in [0, 1] a film.

    (0.5, 0, 1) leaves a film as it is.
    """
    turn, zoom, side = moves.to(films).unbind(dim=1)
    angle, flip = (2 * turn - 1) * _TURN, torch.where(side < 0.5, -1, 1)
    return _warp(films, angle, 1 / (1 + zoom * (_ZOOM - 1)), flip, angle * 0, angle * 0)


def _move(films: Tensor) -> Tensor:
    return move_by(films, torch.stack([_uniform(films, 0, 1) for _ in range(3)], dim=1))


def _crop(films: Tensor) -> Tensor:
    """Rotation within 10° and a flip, with a shift that makes the network's central window a random crop."""
    angle = _uniform(films, -math.radians(10), math.radians(10))
    flip = torch.where(_uniform(films, 0, 1) < 0.5, -1, 1)
    right, down = (_uniform(films, -1 / 8, 1 / 8) for _ in "xy")
    return _warp(films, angle, torch.ones_like(angle), flip, right, down)


def _shift(films: Tensor) -> Tensor:
    """A flip, and a shift by whole pixels with mirrored edges. Nothing is blurred and no corner goes black."""
    side, zero = films.shape[-1], films.new_zeros(len(films))
    steps = torch.randint(-(side // 16), side // 16 + 1, (2, len(films)), device=films.device) * (2 / side)
    flip = torch.where(_uniform(films, 0, 1) < 0.5, -1, 1)
    return _warp(films, zero, zero + 1, flip, steps[0], steps[1], "reflection")


def _reframe(films: Tensor) -> Tensor:
    """As if the patient stood otherwise: rotation, zoom, stretch, shift and a flip, with no black corners."""
    angle = _uniform(films, -math.radians(10), math.radians(10))
    scale = _uniform(films, -0.2, 0.1).exp()
    stretch = _uniform(films, -0.1, 0.1).exp() * torch.where(_uniform(films, 0, 1) < 0.5, -1, 1)
    right, down = (_uniform(films, -0.1, 0.1) for _ in "xy")
    return _warp(films, angle, scale, stretch, right, down, "border")


def _rescan(films: Tensor) -> Tensor:
    """As if from another scanner: gamma, sharpness, contrast and noise."""

    def each(low: float, high: float) -> Tensor:
        return _uniform(films, low, high).view(-1, 1, 1, 1)

    films = films.clamp(1e-4, 1) ** each(-0.4, 0.4).exp()
    films = films + each(-0.7, 1) * (functional.avg_pool2d(films, 3, 1, 1, count_include_pad=False) - films)
    return (films - 0.5) * each(0.75, 1.25) + 0.5 + each(0, 0.02) * torch.randn_like(films)


def _retone(films: Tensor) -> Tensor:
    """As if from another maker's processing: more or less local contrast, and a random rising curve of grey levels."""
    surroundings = functional.interpolate(functional.adaptive_avg_pool2d(films, 8), films.shape[-2:], mode="bilinear")
    films = films + _uniform(films, -0.25, 0.75).view(-1, 1, 1, 1) * (films - surroundings)
    rises = torch.empty(len(films), _CURVE_PIECES, device=films.device).uniform_(-0.6, 0.6).softmax(dim=1)
    pieces = ((films * _CURVE_PIECES - piece).clamp(0, 1) for piece in range(_CURVE_PIECES))
    return sum((rise.view(-1, 1, 1, 1) * piece for rise, piece in zip(rises.T, pieces)), torch.zeros_like(films))


_STEPS = {
    "none": (),
    "paper": (_move,),
    "scanner": (_move, _rescan),
    "crop": (_crop,),
    "shift": (_shift,),
    "varied": (_reframe, _rescan),
    "toned": (_reframe, _retone, _rescan),
}


def augment(films: Tensor, kind: str) -> Tensor:
    for step in _STEPS[kind]:
        films = step(films)
    return films
