"""Methods that take part in a site's local steps: FedProx, or a researcher's own. See docs/python.md."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from cxrfed.client.refusal import Refuse
from cxrfed.common import plugins
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.models.network import Stage
from cxrfed.common.protocol.messages import Code


@dataclass(frozen=True)
class Step:
    """One batch, as the model in training has just seen it."""

    films: Tensor | None  # None where the backbone is frozen, and the features are those kept at the site
    features: Tensor
    logits: Tensor
    loss: Callable[[Tensor], Tensor]  # the site's own mean loss of any logits for this batch


class Method:
    """One is made for each network, each time that a site trains it or scores with it."""

    def __init__(self, model: Stage, state: dict[str, Tensor], options: Mapping[str, float]) -> None:
        """`state` is as the last round left it, and never leaves the site."""
        self.model, self.state, self.options = model, state, options

    def begin(self, global_model: Stage) -> None:
        """Before a round's first step. `global_model` stays as the coordinator sent it."""

    def penalty(self, step: Step) -> Tensor | float:
        """Added to the batch's mean loss."""
        return 0.0

    def end(self) -> None:
        """After the round's last step. `state` is then saved."""

    def personalise(self) -> None:
        """May change `model` into the one that this site scores with, and keeps."""


class FedProx(Method):
    """Li et al.: each site is held near the shared model."""

    def begin(self, global_model: Stage) -> None:
        pairs = zip(self.model.parameters(), global_model.parameters())
        self._pairs = [(own, shared) for own, shared in pairs if own.requires_grad]

    def penalty(self, step: Step) -> Tensor:
        return (
            self.options["mu"] / 2 * torch.stack([(own - shared).square().sum() for own, shared in self._pairs]).sum()
        )


def methods_of(recipe: LocalTrainConfig, stage: Stage, state: dict[str, Tensor]) -> list[Method]:
    methods: list[Method] = [FedProx(stage, {}, {"mu": recipe.fedprox})] if recipe.fedprox else []
    if recipe.method:
        if not (create := plugins.find("methods", recipe.method)):
            raise Refuse(Code.BAD_REQUEST, f"no installed package offers the method {recipe.method}")
        methods.append(create(stage, state, recipe.options))
    return methods


def snapshot(stage: Stage) -> Stage:
    """A copy that training leaves alone. It shares the parameters that are not trained, which may be most."""
    shared = {id(each): each for each in stage.parameters() if not each.requires_grad}
    return copy.deepcopy(stage, shared).eval().requires_grad_(False)
