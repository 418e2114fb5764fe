"""The training loop."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from timm.models import group_parameters
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from client.data.film_set import FilmSet
from client.device import to_input
from client.training.augment import augment
from client.training.fused import fused
from common.config import Recipe
from common.models.network import Stage


def round_seed(seed: int, site: str, round_number: int, stage: int) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, site, round_number, stage)).encode()).digest()[:7])


def make_optimizer(stage: Stage, recipe: Recipe, learning_rate: float) -> torch.optim.Optimizer:
    """Also freezes the backbone's first stages, the stem being the first."""
    stage.requires_grad_(True)
    if recipe.frozen_stages:
        groups = group_parameters(stage.backbone, stage.backbone.group_matcher(coarse=True), return_values=True)
        for index in sorted(groups)[: recipe.frozen_stages]:
            for parameter in groups[index]:
                parameter.requires_grad_(False)
    return torch.optim.Adam([each for each in stage.parameters() if each.requires_grad], learning_rate, fused=True)


def label_loss(logits: Tensor, allowed: Tensor) -> Tensor:
    """Cross-entropy by film, where a coarse label allows several outputs."""
    return logits.logsumexp(dim=1) - logits.masked_fill(~allowed, -torch.inf).logsumexp(dim=1)


@contextmanager
def _training(stage: Stage, recipe: Recipe) -> Iterator[list[nn.Module]]:
    """Yields the BatchNorm layers whose statistics are to be learnt."""
    norms: list[nn.Module] = [module for module in stage.modules() if isinstance(module, _BatchNorm)]
    stage.train()
    for norm in norms:
        norm.eval()
    try:
        with fused(stage.backbone) if recipe.freeze_statistics else nullcontext():
            yield [] if recipe.freeze_statistics else norms
    finally:
        stage.eval().zero_grad()


def train_stage(
    stage: Stage,
    optimizer: torch.optim.Optimizer,
    films: FilmSet,
    targets: np.ndarray,
    label_weights: np.ndarray,
    recipe: Recipe,
    seed: int,
) -> float:
    """One round's epochs. Returns the mean loss."""
    device = stage.mean.device
    allowed, weights = torch.tensor(targets).to(device), torch.tensor(label_weights).float().to(device)
    parameters = optimizer.param_groups[0]["params"]
    anchors = [parameter.detach().clone() for parameter in parameters] if recipe.fedprox else []
    total = torch.zeros((), device=device)
    torch.manual_seed(seed)
    with _training(stage, recipe) as norms:
        for _ in range(recipe.epochs):
            # Even batches: a last one of two or three films would give wild statistics.
            for indices in np.array_split(torch.randperm(len(films)).numpy(), -(-len(films) // recipe.batch_size)):
                batch = films[indices]
                for norm in norms:
                    norm.training = len(batch) > 1
                labels = torch.from_numpy(batch.labels).to(device)
                logits = stage(augment(to_input(batch.pixels(), device), recipe.augmentation))
                losses = label_loss(logits, allowed[labels])
                optimizer.zero_grad()
                (losses * weights[labels]).mean().backward()
                for parameter, anchor in zip(parameters, anchors):
                    if parameter.grad is not None:
                        parameter.grad.add_(parameter.detach() - anchor, alpha=recipe.fedprox)
                optimizer.step()
                total += losses.detach().sum()
    return max(0.0, total.item()) / len(films) / recipe.epochs


def adopt_statistics(stage: Stage, films: FilmSet, batch_size: int) -> None:
    """Replace the BatchNorm statistics with those of these films."""
    if len(films) > 1:
        parts = np.array_split(np.arange(len(films)), max(1, len(films) // batch_size))
        torch.manual_seed(0)
        torch.optim.swa_utils.update_bn((to_input(films[part].pixels(), stage.mean.device) for part in parts), stage)
