"""EfficientNet-X and its relatives: a timm backbone under the X head, flat or hierarchical."""

from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from common.config import ModelSpec
from common.errors import InputError
from common.labels import label_members


def stage_outputs(spec: ModelSpec) -> list[np.ndarray]:
    """For each stage, [output, class]: the classes that each of its outputs covers."""
    exact = np.eye(len(spec.classes), dtype=bool)
    return [exact] if spec.hierarchy == "flat" else [np.stack([exact[0], ~exact[0]]), exact[1:]]


def stage_targets(spec: ModelSpec) -> list[np.ndarray]:
    """For each stage, [label, output]: the outputs that are right for a label.

    A label that allows every output, or none, teaches the stage nothing, and its row is all False.
    """
    allowed = [label_members(spec.classes) @ outputs.T for outputs in stage_outputs(spec)]
    return [rows & ~rows.all(axis=1, keepdims=True) for rows in allowed]


def check_backbone(name: str) -> None:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture) or (tag and name not in timm.list_pretrained(f"{architecture}.*")):
        raise InputError(f"model={name}: unknown model. Choose b0 to b5, a baseline, or a name in timm.list_models().")


def _create_backbone(spec: ModelSpec) -> Any:
    check_backbone(spec.backbone)
    config = timm.get_pretrained_cfg(spec.backbone)
    sized: dict[str, Any] = {"img_size": spec.preprocessing.side} if config and config.fixed_input_size else {}
    return timm.create_model(spec.backbone, pretrained=False, num_classes=0, **sized)


class Head(nn.Module):
    """Luz et al.'s head."""

    def __init__(self, features: int, outputs: int, dropout: tuple[float, float]) -> None:
        super().__init__()
        self.norm0, self.drop0 = nn.BatchNorm1d(features), nn.Dropout(dropout[0])
        self.fc1, self.norm1, self.drop1 = nn.Linear(features, 512), nn.BatchNorm1d(512), nn.Dropout(dropout[1])
        self.fc2, self.norm2 = nn.Linear(512, 128), nn.BatchNorm1d(128)
        self.fc3 = nn.Linear(128, outputs)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.drop0(self.norm0(features))
        hidden = self.drop1(nn.functional.silu(self.norm1(self.fc1(hidden))))
        return self.fc3(nn.functional.silu(self.norm2(self.fc2(hidden))))


class Stage(nn.Module):
    """One whole model: grey films in [0, 1] to logits."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, spec: ModelSpec, outputs: int, dropout: tuple[float, float]) -> None:
        super().__init__()
        side = spec.preprocessing.side
        try:
            self.backbone = _create_backbone(spec).eval()
            config = self.backbone.pretrained_cfg
            # Stored with the weights, so a saved model does not depend on timm's tables staying as they are.
            self.register_buffer("mean", torch.tensor(config["mean"]).float().view(-1, 1, 1))
            self.register_buffer("deviation", torch.tensor(config["std"]).float().view(-1, 1, 1))
            with torch.no_grad():
                self.width: int = self.features(torch.zeros(1, 1, side, side)).shape[1]
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"model={spec.backbone}: cannot take films of side {side}. Change model.side.") from error
        self.head = Head(self.width, outputs, dropout)

    def features(self, films: Tensor) -> Tensor:
        return self.backbone(((films - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last))

    def forward(self, films: Tensor) -> Tensor:
        return self.head(self.features(films))


class Classifier(nn.Module):
    """Grey films in [0, 1] to log-probabilities by class."""

    def __init__(self, spec: ModelSpec, dropout: tuple[float, float] = (0.0, 0.0)) -> None:
        super().__init__()
        self.spec = spec
        self.stages = [Stage(spec, len(outputs), dropout) for outputs in stage_outputs(spec)]
        for index, stage in enumerate(self.stages):
            self.add_module(f"stage{index}", stage)
        self.to(memory_format=torch.channels_last).eval()

    @property
    def device(self) -> torch.device:
        return self.stages[0].mean.device

    def forward(self, films: Tensor) -> Tensor:
        root, *second = (stage(films).log_softmax(dim=1) for stage in self.stages)
        return torch.cat([root[:, :1], root[:, 1:] + second[0]], dim=1) if second else root


def decide(log_probabilities: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """The predicted class. In a hierarchy the root alone decides whether a film is of the first class."""
    if spec.hierarchy == "flat":
        return log_probabilities.argmax(axis=1)
    return np.where(log_probabilities[:, 0] >= np.log(0.5), 0, 1 + log_probabilities[:, 1:].argmax(axis=1))
