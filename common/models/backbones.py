"""Backbones by name: timm's, or a user's own."""

from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from cxrfed.common import plugins
from cxrfed.common.errors import InputError
from cxrfed.common.models import nasnet  # noqa: F401  (adds itself to timm's models)


def is_from_timm(name: str) -> bool:
    architecture, _, tag = name.partition(".")
    return timm.is_model(architecture) and (not tag or name in timm.list_pretrained(f"{architecture}.*"))


def check_backbone(name: str) -> None:
    if not is_from_timm(name) and not plugins.find("backbones", name):
        raise InputError(
            f"model={name}: unknown model. Choose b0 to b5, resnet50 or another name in timm.list_models(), "
            "or install the package that offers it."
        )


def own_side(name: str) -> int | None:
    """The side of the pictures that its ImageNet weights were trained on."""
    config = timm.get_pretrained_cfg(name) if is_from_timm(name) else None
    return config.input_size[-1] if config else None


def create_backbone(name: str, window: int) -> Any:
    """It maps colour pictures of side `window` to features, and has a `pretrained_cfg` with their normalisation."""
    check_backbone(name)
    if not is_from_timm(name):
        backbone = plugins.find("backbones", name)()
        usual = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
        backbone.pretrained_cfg = usual | getattr(backbone, "pretrained_cfg", {})
        return backbone
    config = timm.get_pretrained_cfg(name)
    sized: dict[str, Any] = {"img_size": window} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained=False, num_classes=0, **sized)
