"""The model that a run starts from. Only the coordinator fetches weights, and by default it needs none."""

import logging
from pathlib import Path

import safetensors.torch
import timm
import torch
from torch import Tensor

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.models import hugging_face
from cxrfed.common.models.backbones import is_from_timm, without_adapter
from cxrfed.common.models.network import Classifier, load_adapted
from cxrfed.common.models.packaged import load_packaged

log = logging.getLogger(__name__)


def _from_hub(backbone: str) -> dict[str, Tensor]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    config = timm.get_pretrained_cfg(backbone)
    if not (config and config.has_weights):
        raise InputError(
            f"model={backbone}: timm has no ImageNet weights for it. "
            "Add model.weights=random or model.weights=FILE, or choose another model."
        )
    try:
        return timm.create_model(backbone, pretrained=True, num_classes=0).state_dict()
    except Exception as error:
        source = f"huggingface.co/{config.hf_hub_id}" if config.hf_hub_id else config.url
        raise Failure(
            f"The ImageNet weights of {backbone} could not be downloaded ({type(error).__name__}). Download them from "
            f"{source or 'their publisher'} on another machine, and add model.weights=FILE."
        ) from error


def _from_file(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"{path}: is not a file. Give model.weights= a .safetensors or .pth file of timm weights.")
    try:
        # Not by its suffix: a file in the Hugging Face cache has none.
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise InputError(f"{path}: is not a file of weights, or is damaged. Download it again.") from error


def _load_encoder(model: Classifier, source: str) -> None:
    spec, folder = model.spec, None if source == "imagenet" else Path(source)
    encoder = hugging_face.describe(spec.backbone, folder)
    weights = hugging_face.published_weights(spec.backbone, folder, model.stages[0].backbone.config)
    for stage in model.stages:
        load_adapted(stage.backbone, weights)
        stage.mean.copy_(torch.tensor(encoder.mean[: len(stage.mean)]).view(-1, 1, 1))
        stage.deviation.copy_(torch.tensor(encoder.deviation[: len(stage.mean)]).view(-1, 1, 1))


def starting_model(settings: Settings) -> Classifier:
    torch.manual_seed(settings.seed)
    model = Classifier(settings.spec)
    if settings.recipe.within_site:
        for stage in model.stages:
            *hidden, last = (layer for layer in stage.head.children() if isinstance(layer, torch.nn.Linear))
            # With BatchNorm's statistics frozen, PyTorch's own start shrinks the signal at each layer.
            for layer in hidden:
                torch.nn.init.kaiming_normal_(layer.weight)
            # Until a question is learnt, its outputs then favour no side.
            for parameter in last.parameters():
                torch.nn.init.zeros_(parameter)
    source, backbone = settings.model.weights, settings.model.backbone
    if source == "random":
        log.info(f"{backbone} starts from random weights, not ImageNet's, so it needs far more films and rounds.")
        return model
    if source == "cxr":
        load_packaged(model)
        return model
    if settings.model.config:
        _load_encoder(model, source)
        return model
    if source == "imagenet" and not is_from_timm(backbone):
        log.info(f"Starting from the weights that {backbone} comes with.")
        return model
    weights = _from_hub(backbone) if source == "imagenet" else _from_file(Path(source))
    for stage in model.stages:
        state = dict(weights)
        if "pos_embed" in state and hasattr(stage.backbone, "num_prefix_tokens"):
            # Vision transformers' position tables follow the image side.
            state = timm.models.vision_transformer.checkpoint_filter_fn(state, stage.backbone)
        try:
            wanted = set(map(without_adapter, stage.backbone.state_dict()))
            load_adapted(stage.backbone, {name: tensor for name, tensor in state.items() if name in wanted})
        except RuntimeError as error:
            raise InputError(
                f"{source}: these weights do not fit {backbone}. Check model, model.side and model.weights."
            ) from error
    return model
