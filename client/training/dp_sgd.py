"""Sums over patients in which no patient has a length above 1, however many films they have."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


def clipped_sum(patients: np.ndarray, of_films: Callable[[np.ndarray], Tensor], width: int, batch: int) -> np.ndarray:
    """`of_films` gives a row for each of the films at some positions. A patient is the mean of their rows."""
    _, owners, films = np.unique(patients, return_inverse=True, return_counts=True)
    order, total = np.argsort(owners, kind="stable"), torch.zeros(width, dtype=torch.float64)
    unfinished: Tensor | float = 0.0
    for start in range(0, len(order), batch):
        positions = order[start : start + batch]
        rows, who = of_films(positions).cpu(), owners[positions]
        means = torch.zeros(who[-1] - who[0] + 1, width)
        means.index_add_(0, torch.tensor(who - who[0]), rows / torch.tensor(films[who])[:, None])
        means[0] += unfinished
        # A patient whose films go on into the next batch is clipped only when all of them are in.
        goes_on = start + batch < len(order) and owners[order[start + batch]] == who[-1]
        means, unfinished = (means[:-1], means[-1]) if goes_on else (means, 0.0)
        # One patient's overflow must not show in the sum.
        whole = means.nan_to_num(0, 0, 0).double()
        total += whole.T @ (1 / whole.norm(dim=1).clamp(min=1))
    return total.numpy()


def _convolution_gradients(layer: nn.Conv2d, activations: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    """Each film as a group of its own. Opacus's rule takes memory quadratic in a depthwise layer's channels."""
    films, (outputs, *kernel) = len(backprops), layer.weight.shape
    weight = conv2d_weight(
        activations[0].flatten(0, 1)[None],
        (films * outputs, *kernel),
        backprops.flatten(0, 1)[None],
        layer.stride,
        layer.padding,
        layer.dilation,
        films * layer.groups,
    )
    gradients: dict[Tensor, Tensor] = {layer.weight: weight.reshape(films, outputs, *kernel)}
    return gradients | ({} if layer.bias is None else {layer.bias: backprops.sum((2, 3))})


@contextmanager
def per_sample_gradients(network: nn.Module, layers: list[nn.Module]) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields a function from films' losses to a gradient for each film. All else is frozen and in eval mode."""
    from opacus.grad_sample import GradSampleModule, register_grad_sampler  # slow to load

    register_grad_sampler(nn.Conv2d)(_convolution_gradients)
    network.eval().requires_grad_(False)
    for module in network.modules():
        if hasattr(module, "inplace"):
            vars(module)["inplace"] = False
    trained = nn.ModuleList(layers).train().requires_grad_(True)
    hooked = GradSampleModule(trained, loss_reduction="sum")

    def gradients(losses: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # about inputs that need no gradient
            losses.sum().backward()
        rows = torch.cat([vars(parameter)["grad_sample"].flatten(1) for parameter in trained.parameters()], dim=1)
        hooked.zero_grad(set_to_none=True)
        return rows

    try:
        yield gradients
    finally:
        hooked.to_standard_module()
        # Opacus keeps these from a pass that failed, and would size the next batch's gradients by them.
        for layer in layers:
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
        network.eval()
