"""Backbones by name: timm's, a Hugging Face encoder, or a user's own, all behind one class."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import group_parameters
from torch import Tensor, nn

from cxrfed.common import plugins
from cxrfed.common.config.settings import ModelSpec, Trainable
from cxrfed.common.errors import InputError
from cxrfed.common.fields import HF
from cxrfed.common.models import (
    hugging_face,
    nasnet,  # noqa: F401  (adds itself to timm's models)
)

_EFFICIENTNET_STAGES = 7  # after the stem
ADAPTER = ".lora_"  # in the names of the weights that peft adds

Groups = list[list[nn.Parameter]]


@dataclass(frozen=True)
class FeatureMaps:
    """From one pass, so that the features have gradients with respect to the maps."""

    features: Tensor
    last: Tensor
    finer: Tensor  # at twice the resolution if there is such a map, and else the last again
    as_grid: Callable[[Tensor], Tensor] = lambda maps: maps  # either, or its gradient, as [film, channel, row, column]


@contextmanager
def _outputs_of(modules: Sequence[nn.Module]) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: outputs.append(output)))
        yield outputs


class Backbone:
    """A network from normalised pictures to features. This class serves a user's own, of which nothing is known."""

    def __init__(self, network: Any, architecture: str = "") -> None:
        """With the weights, `architecture` says which function it is. A user's code may change under its name."""
        self.network, self.architecture = network, architecture
        config = getattr(network, "pretrained_cfg", {})
        self.mean: Sequence[float] = config.get("mean", IMAGENET_DEFAULT_MEAN)
        self.deviation: Sequence[float] = config.get("std", IMAGENET_DEFAULT_STD)
        self._came_frozen = {name for name, each in network.named_parameters() if not each.requires_grad}

    def features(self, pictures: Tensor) -> Tensor:
        return self.network(pictures)

    def feature_maps(self, pictures: Tensor) -> FeatureMaps | None:
        """None if the features do not come from a map."""
        with _outputs_of([each for each in self.network.modules() if isinstance(each, nn.Conv2d)]) as outputs:
            features = self.features(pictures)
        maps = [each for each in outputs if min(each.shape[2:]) > 1 and each.requires_grad]
        return FeatureMaps(features, maps[-1], maps[-1]) if maps and features.requires_grad else None

    def blocks(self) -> Groups:
        """The stem's parameters, and then each block's."""
        if hasattr(self.network, "group_matcher"):
            groups = group_parameters(self.network, self.network.group_matcher(coarse=True), return_values=True)
            return [groups[index] for index in sorted(groups)]
        return [group for child in self.network.children() if (group := list(child.parameters()))]

    def stages(self) -> Groups:
        """The stem, and then the blocks in as many stages as an EfficientNet has, at most."""
        stem, *blocks = self.blocks() or [[]]
        parts = np.array_split(np.arange(len(blocks)), _EFFICIENTNET_STAGES)
        return [stem, *([parameter for index in part for parameter in blocks[index]] for part in parts)]

    def private_layers(self, train: str) -> list[nn.Module]:
        """The convolutions and linear layers within `privacy.train`. Normalisation layers never change."""
        blocks = {"head": [], "last_blocks": self.blocks()[-2:], "all": self.blocks()}[train]
        chosen = {parameter for block in blocks for parameter in block} & set(self._unfrozen().values())
        return [
            each for each in self.network.modules() if type(each) in (nn.Conv2d, nn.Linear) and each.weight in chosen
        ]

    def _unfrozen(self) -> dict[str, nn.Parameter]:
        named = self.network.named_parameters()
        return {name: each for name, each in named if without_adapter(name) not in self._came_frozen}

    def trained(self, trainable: Trainable) -> list[nn.Parameter]:
        if trainable.private:
            return [each for layer in self.private_layers(trainable.train) for each in layer.parameters()]
        if trainable.train == "head":
            return []
        early = {parameter for stage in self.stages()[: trainable.frozen_stages] for parameter in stage}
        return [
            parameter
            for name, parameter in self._unfrozen().items()
            if parameter not in early and (trainable.train == "all" or ADAPTER in name)
        ]


class TimmBackbone(Backbone):
    def __init__(self, name: str, window: int) -> None:
        config = timm.get_pretrained_cfg(name)
        sized: dict[str, Any] = {"img_size": window} if config and config.fixed_input_size else {}
        super().__init__(timm.create_model(name, pretrained=False, num_classes=0, **sized), name)

    def feature_maps(self, pictures: Tensor) -> FeatureMaps | None:
        named = list(getattr(self.network, "feature_info", ()))[-2:-1]
        with _outputs_of([self.network.get_submodule(each["module"]) for each in named]) as outputs:
            last = self.network.forward_features(pictures)
        if last.ndim != 4:
            return None
        finer = next((each for each in outputs if isinstance(each, Tensor) and each.ndim == 4), last)
        channels = -1 if getattr(self.network, "output_fmt", "NCHW") == "NHWC" else 1
        return FeatureMaps(self.network.forward_head(last), last, finer, lambda maps: maps.movedim(channels, 1))


class HuggingFaceBackbone(Backbone):
    """Its features are the mean of the patch tokens, after the class token if it has one, as DINOv2's authors probe."""

    def __init__(self, name: str, config: str, window: int) -> None:
        super().__init__(hugging_face.build(name, config, window), config)
        channels = self.network.config.num_channels
        self.mean, self.deviation = [0.5] * channels, [0.5] * channels  # until its own are loaded
        self._patches = window // hugging_face.patch_side(self.network.config)
        self._options = hugging_face.accepted(self.network.forward, interpolate_pos_encoding=True)

    def _as_grid(self, last: Tensor) -> Tensor:
        if last.ndim == 4:
            return last
        side = self._patches
        return last[:, -(side**2) :].transpose(1, 2).reshape(-1, self.network.config.hidden_size, side, side)

    def feature_maps(self, pictures: Tensor) -> FeatureMaps:
        last = self.network(pictures, **self._options).last_hidden_state
        features = self._as_grid(last).mean(dim=(2, 3))
        if last.ndim == 3 and last.shape[1] > self._patches**2:
            features = torch.cat([last[:, 0], features], dim=1)
        return FeatureMaps(features, last, last, self._as_grid)

    def features(self, pictures: Tensor) -> Tensor:
        return self.feature_maps(pictures).features

    def blocks(self) -> Groups:
        """What follows the last block, such as a normalisation, counts as part of it."""
        stack = next(each for each in self.network.modules() if isinstance(each, nn.ModuleList))
        places = {parameter: place for place, block in enumerate(stack, 1) for parameter in block.parameters()}
        groups: Groups = [[] for _ in range(len(stack) + 1)]
        place = 0
        for parameter in self.network.parameters():
            groups[place := places.get(parameter, place)].append(parameter)
        return groups


def without_adapter(name: str) -> str:
    """A weight's name from before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def _add_adapters(network: nn.Module, name: str, rank: int) -> None:
    """LoRA (Hu et al.), on every linear layer."""
    hugging_face.require("peft", "recipe.train=lora")
    import peft

    if not (layers := [path for path, each in network.named_modules() if type(each) is nn.Linear]):
        raise InputError(f"recipe.train=lora: {name} has no linear layer to adapt. Choose recipe.train=head or all.")
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), network)


def is_from_timm(name: str) -> bool:
    architecture, _, tag = name.partition(".")
    return timm.is_model(architecture) and (not tag or name in timm.list_pretrained(f"{architecture}.*"))


def check_backbone(spec: ModelSpec) -> None:
    """That this machine can build it, as far as that is known without doing so."""
    name = spec.backbone
    if spec.lora:
        hugging_face.require("peft", "recipe.train=lora")
    if name.startswith(HF):
        hugging_face.checked_config(name, spec.config, spec.preprocessing.window)
    elif not is_from_timm(name) and not plugins.find("backbones", name):
        raise InputError(
            f"model={name}: unknown model. Choose b0 to b5, resnet50, another name in timm.list_models() or "
            "hf:OWNER/NAME, or install the package that offers it."
        )


def own_side(name: str) -> int | None:
    """The side of the pictures that its ImageNet weights were trained on."""
    config = timm.get_pretrained_cfg(name) if is_from_timm(name) else None
    return config.input_size[-1] if config else None


def create_backbone(spec: ModelSpec) -> Backbone:
    check_backbone(spec)
    name, window = spec.backbone, spec.preprocessing.window
    backbone: Backbone
    if name.startswith(HF):
        backbone = HuggingFaceBackbone(name, spec.config, window)
    else:
        backbone = TimmBackbone(name, window) if is_from_timm(name) else Backbone(plugins.find("backbones", name)())
    if spec.lora:
        _add_adapters(backbone.network, name, spec.lora)
    return backbone
