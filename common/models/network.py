"""EfficientNet-X and its relatives: a backbone under the X head, flat or hierarchical."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cxrfed.common.config.settings import ModelSpec, Trainable
from cxrfed.common.errors import InputError
from cxrfed.common.models import decisions
from cxrfed.common.models.backbones import ADAPTER, FeatureMaps, create_backbone, without_adapter
from cxrfed.common.models.frozen import as_vector, digest_of, fill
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
            self._backbone = create_backbone(spec)
            self.backbone = self._backbone.network.eval()
            # Stored with the weights, so a saved model does not depend on timm's tables staying as they are.
            self.register_buffer("mean", torch.tensor(self._backbone.mean).float().view(-1, 1, 1))
            self.register_buffer("deviation", torch.tensor(self._backbone.deviation).float().view(-1, 1, 1))
            with torch.no_grad():
                self.width: int = self.features(torch.zeros(1, 1, side, side)).shape[1]
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"model={spec.backbone}: cannot take films of side {side}. Change model.side.") from error
        self.head = Head(self.width, outputs, dropout) if spec.head == "x" else LinearHead(self.width, outputs)
        # In a run: the weights that it never changes, their hash once they are loaded, and whether that is all of them.
        self.frozen: frozenset[str] = frozenset()
        self.frozen_digest = ""
        self.has_fixed_features = False

    def normalised(self, films: Tensor) -> Tensor:
        seen = films[..., self._window, self._window]
        return ((seen - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)

    def features(self, films: Tensor) -> Tensor:
        return self._backbone.features(self.normalised(films))

    def feature_maps(self, films: Tensor) -> FeatureMaps | None:
        return self._backbone.feature_maps(self.normalised(films))

    def forward(self, films: Tensor) -> Tensor:
        return self.head(self.features(films))

    def trained(self, trainable: Trainable) -> list[nn.Parameter]:
        """Of the backbone."""
        return self._backbone.trained(trainable)

    def private_layers(self, train: str) -> list[nn.Module]:
        return self._backbone.private_layers(train)

    def freeze(self, trainable: Trainable) -> None:
        """Adapters are never among the frozen weights, so that runs with and without them share the rest."""
        trained, is_trained = set(self.trained(trainable)), trainable.train != "head" and not trainable.private
        parameters = self.backbone.named_parameters("backbone", remove_duplicate=False)
        names = {name for name, each in parameters if each not in trained and ADAPTER not in name}
        for path, module in self.backbone.named_modules(prefix="backbone", remove_duplicate=False):
            if not is_trained or (isinstance(module, _BatchNorm) and not trainable.statistics):
                names |= {name for name, _ in module.named_buffers(path, recurse=False)}
        self.frozen, self.frozen_digest = frozenset(names & self.state_dict().keys()), ""
        self.has_fixed_features = trainable.train == "head"

    def _frozen_tensors(self) -> list[Tensor]:
        return [tensor for name, tensor in self.state_dict().items() if name in self.frozen]

    @property
    def frozen_size(self) -> int:
        return sum(tensor.numel() for tensor in self._frozen_tensors())

    def frozen_vector(self) -> np.ndarray:
        return as_vector(self._frozen_tensors())

    def load_frozen(self, vector: np.ndarray, digest: str) -> None:
        """Raises ValueError if it does not fit."""
        fill(self._frozen_tensors(), vector)
        self.frozen_digest = digest

    @torch.no_grad()
    def fingerprint(self) -> bytes:
        """Stages with the same one give the same features."""
        frozen = self.frozen_digest or (digest_of(self.frozen_vector()) if self.frozen else "")
        state = self.state_dict()
        rest = [each for name, each in state.items() if name not in self.frozen and not name.startswith("head.")]
        if not self._backbone.architecture:
            ramp = torch.linspace(0, 1, self.side**2, device=self.mean.device)
            rest.append(self.features(ramp.view(1, 1, self.side, self.side)))
        described = self._backbone.architecture, self._window, frozen, digest_of(as_vector(rest))
        return hashlib.sha256(repr(described).encode()).digest()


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

    def freeze(self, trainable: Trainable) -> "Classifier":
        for stage in self.stages:
            stage.freeze(trainable)
        return self

    def frozen_digests(self) -> tuple[str, ...]:
        """[stage]; empty if nothing is frozen."""
        return tuple(digest_of(stage.frozen_vector()) for stage in self.stages if stage.frozen)

    def travelling(self) -> dict[str, Tensor]:
        """The weights that are not frozen."""
        frozen = {f"stage{index}.{name}" for index, stage in enumerate(self.stages) for name in stage.frozen}
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen}


def load_adapted(module: nn.Module, state: dict[str, Tensor], *, strict: bool = True) -> None:
    """Loads weights that may be from before the module had adapters. Those then stay as they are."""
    own = module.state_dict()
    names = {without_adapter(name): name for name in own}
    adapters = {name: tensor for name, tensor in own.items() if ADAPTER in name}
    module.load_state_dict(adapters | {names.get(name, name): tensor for name, tensor in state.items()}, strict)
