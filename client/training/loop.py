"""The training loop."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cxrfed.client.device import to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.training import accelerate
from cxrfed.client.training.augment import augment, move_by
from cxrfed.client.training.features import cached_features
from cxrfed.client.training.feed import Feed
from cxrfed.client.training.gradients import Gradients
from cxrfed.client.training.loss import Loss
from cxrfed.client.training.methods import Method, snapshot
from cxrfed.common.config.settings import Trainable
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.models.network import Stage
from cxrfed.common.protocol.messages import Train

_WARM_UP = 0.05  # of the run


def round_seed(seed: int, site: str, round_number: int, stage: int) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, site, round_number, stage)).encode()).digest()[:7])


def make_optimizer(stage: Stage, recipe: LocalTrainConfig, learning_rate: float) -> torch.optim.Optimizer:
    """What the recipe does not train then needs no gradient."""
    stage.requires_grad_(False)
    for parameter in (*stage.trained(Trainable.of(recipe)), *stage.head.parameters()):
        parameter.requires_grad_(True)
    groups = [
        {"params": [each for each in stage.backbone.parameters() if each.requires_grad], "multiple": 1.0},
        {"params": list(stage.head.parameters()), "multiple": recipe.head_rate},
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, learning_rate, recipe.momentum, weight_decay=recipe.weight_decay, fused=True)
    betas = (recipe.momentum, 0.999)
    return torch.optim.Adam(groups, learning_rate, betas, weight_decay=recipe.weight_decay, fused=True)


def cyclic_share(rounds_done: float, cycle_rounds: int | None) -> float:
    """Of the learning rate: a triangle from a tenth up to the whole and back."""
    return 1 - 0.9 * abs(2 * (rounds_done / cycle_rounds % 1) - 1) if cycle_rounds else 1.0


def scheduled_share(rounds_done: float, rounds: int, recipe: LocalTrainConfig, restart: int = 0) -> float:
    """The share of the learning rate that applies this far into a run. A cosine starts anew after `restart` rounds."""
    share = cyclic_share(rounds_done, recipe.cycle_rounds)
    if recipe.schedule == "cosine":
        progress = min(1.0, max(0.0, rounds_done - restart) / max(1, rounds - restart))
        share *= min(1.0, progress / _WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
    return share


def steps_an_epoch(films: int, recipe: LocalTrainConfig) -> int:
    """Smaller batches give a small site its `min_steps`, so long as each holds two films."""
    return max(math.ceil(films / recipe.batch_size), min(recipe.min_steps, films // 2))


@contextmanager
def _training(stage: Stage, recipe: LocalTrainConfig) -> Iterator[list[nn.Module]]:
    """Yields the BatchNorm layers whose statistics are to be learnt."""
    learning = stage.head if recipe.train == "head" else stage
    norms: list[nn.Module] = [module for module in learning.modules() if isinstance(module, _BatchNorm)]
    learning.train()
    for norm in norms:
        norm.eval()
    try:
        with accelerate.for_training(stage):
            yield [] if recipe.freeze_statistics else norms
    finally:
        stage.eval().zero_grad()


def train_stage(
    stage: Stage,
    optimizer: torch.optim.Optimizer,
    films: FilmSet,
    loss: Loss,
    request: Train,
    seed: int,
    methods: Sequence[Method] = (),
) -> float:
    """One round's epochs. Returns the mean loss. Nothing in a step waits for the device."""
    device = stage.mean.device
    recipe = request.plan.recipe
    is_cached = recipe.train == "head" and recipe.augmentation == "none" and films.moves is None
    feed = Feed(films, device, cached_features(stage, films) if is_cached else None)
    count = min(len(films), (recipe.max_steps or len(films)) * recipe.batch_size)
    steps = steps_an_epoch(count, recipe)
    # At the whole rate, the noise of smaller batches keeps the backbone from learning a faint sign.
    damping = math.ceil(count / recipe.batch_size) / steps if recipe.scale_rate else 1
    total = torch.zeros((), device=device)
    torch.manual_seed(seed)
    for method in methods:
        method.begin(snapshot(stage))
    with _training(stage, recipe) as norms:
        gradients = Gradients(stage, norms, loss, recipe, methods, of_features=is_cached)
        for epoch in range(recipe.epochs):
            # Even batches: a last one of two or three films would give wild statistics.
            for step, batch in enumerate(feed.batches(torch.randperm(len(films))[:count], steps)):
                inputs = batch.inputs if batch.moves is None else move_by(batch.inputs, batch.moves)
                total += gradients.compute(augment(inputs, recipe.augmentation), batch.labels)
                rounds_done = request.round - 1 + (epoch + (step + 0.5) / steps) / recipe.epochs
                rate = request.learning_rate * scheduled_share(
                    rounds_done, request.plan.rounds, recipe, request.restart
                )
                for group, share in zip(optimizer.param_groups, (damping, 1)):
                    group["lr"] = rate * group["multiple"] * share
                optimizer.step()
    for method in methods:
        method.end()
    # Not the built-in max, which would turn a NaN into 0.
    return total.clamp(min=0).item() / count / recipe.epochs


def adopt_statistics(stage: Stage, films: FilmSet, batch_size: int) -> None:
    """Replace the BatchNorm statistics with those of these films."""
    if len(films) > 1:
        parts = np.array_split(np.arange(len(films)), max(1, len(films) // batch_size))
        torch.manual_seed(0)
        torch.optim.swa_utils.update_bn((to_input(films[part].pixels(), stage.mean.device) for part in parts), stage)
