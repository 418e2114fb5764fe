"""EfficientNet-X and its relatives: a timm backbone under the X head, flat or hierarchical."""

import torch
from torch import Tensor, nn

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.errors import InputError
from cxrfed.common.models import decisions
from cxrfed.common.models.backbones import create_backbone
from cxrfed.common.records.parts import output_answers


class Head(nn.Module):
    """Luz et al.'s head."""

    def __init__(self, features: int, outputs: int, dropout: tuple[float, float]) -> None:
        super().__init__()
        self.norm0, self.drop0 = nn.BatchNorm1d(features), nn.Dropout(dropout[0])
        self.fc1, self.norm1, self.drop1 = nn.Linear(features, 512), nn.BatchNorm1d(512), nn.Dropout(dropout[1])
        self.fc2, self.norm2 = nn.Linear(512, 128), nn.BatchNorm1d(128)
        self.fc3 = nn.Linear(128, outputs)

    def hidden(self, features: Tensor) -> Tensor:
        hidden = self.drop0(self.norm0(features))
        hidden = self.drop1(nn.functional.silu(self.norm1(self.fc1(hidden))))
        return nn.functional.silu(self.norm2(self.fc2(hidden)))

    def forward(self, features: Tensor) -> Tensor:
        return self.fc3(self.hidden(features))


class LinearHead(nn.Module):
    """The X head's last layer alone."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.fc3 = nn.Linear(features, outputs)

    def hidden(self, features: Tensor) -> Tensor:
        return features

    def forward(self, features: Tensor) -> Tensor:
        return self.fc3(features)


class Stage(nn.Module):
    """One whole model: grey films in [0, 1] to logits."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, spec: ModelSpec, outputs: int, dropout: tuple[float, float]) -> None:
        super().__init__()
        side, margin = spec.preprocessing.side, spec.preprocessing.margin
        self.side = side
        self._window = slice(margin, side - margin)
        try:
            self.backbone = create_backbone(spec.backbone, spec.preprocessing.window).eval()
            config = self.backbone.pretrained_cfg
            # Stored with the weights, so a saved model does not depend on timm's tables staying as they are.
            self.register_buffer("mean", torch.tensor(config["mean"]).float().view(-1, 1, 1))
            self.register_buffer("deviation", torch.tensor(config["std"]).float().view(-1, 1, 1))
            with torch.no_grad():
                self.width: int = self.features(torch.zeros(1, 1, side, side)).shape[1]
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"model={spec.backbone}: cannot take films of side {side}. Change model.side.") from error
        self.head = Head(self.width, outputs, dropout) if spec.head == "x" else LinearHead(self.width, outputs)

    def normalised(self, films: Tensor) -> Tensor:
        seen = films[..., self._window, self._window]
        return ((seen - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)

    def features(self, films: Tensor) -> Tensor:
        return self.backbone(self.normalised(films))

    def forward(self, films: Tensor) -> Tensor:
        return self.head(self.features(films))


class Classifier(nn.Module):
    """Grey films in [0, 1] to its own log-probabilities by class. A `Predictor` makes calls of them."""

    def __init__(self, spec: ModelSpec, dropout: tuple[float, float] = (0.0, 0.0)) -> None:
        super().__init__()
        self.spec = spec
        self.stages = [Stage(spec, len(outputs), dropout) for outputs in output_answers(spec)]
        for index, stage in enumerate(self.stages):
            self.add_module(f"stage{index}", stage)
        self.to(memory_format=torch.channels_last).eval()

    @property
    def device(self) -> torch.device:
        return self.stages[0].mean.device

    def forward(self, films: Tensor) -> Tensor:
        return decisions.class_scores(self.spec, [stage(films) for stage in self.stages])
