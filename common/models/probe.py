"""What is trained under differential privacy: one linear layer on a backbone's features, and perhaps the backbone."""

import numpy as np
import torch
from torch import Tensor, nn

from cxrfed.common.models.network import Classifier, Stage, load_adapted
from cxrfed.common.records.parts import class_answers, output_answers

# All films' features point much the same way. Damping that direction leaves more of the clipping bound for the rest.
# Centring each site on its own noisy mean ranked validation films no better, and misplaced the decision.
_DAMPING = 0.75
# The typical length of the features travels as one more number beside their direction.
LENGTH_SHARE, LOG_LENGTH_RANGE = 0.25, 8.0


def damp(vectors: Tensor, direction: Tensor) -> Tensor:
    return vectors - _DAMPING * (vectors @ direction)[:, None] * direction


@torch.enable_grad()
def probe_like(model: Classifier, direction: np.ndarray, length: float) -> np.ndarray:
    """[class, feature]: the probe that agrees with the model's first head around the features' mean, to first order."""
    task, head, along = model.spec.task, model.stages[0].head, torch.tensor(direction, dtype=torch.float32)
    slopes = torch.autograd.functional.jacobian(lambda features: head(features[None])[0], along * length) * length
    # The probe has no bias. What lies along the mean stands in for one, and is damped there.
    rows = slopes + (head(along[None] * length)[0].detach() / (1 - _DAMPING) - slopes @ along)[:, None] * along
    return (class_answers(task)[:, None] == output_answers(model.spec)[0]) @ rows.double().numpy()


def copy_backbone(source: Stage, model: Classifier) -> None:
    """Into every stage, with its normalisation."""
    state = {name: tensor for name, tensor in source.state_dict().items() if not name.startswith("head.")}
    for stage in model.stages:
        load_adapted(stage, state, strict=False)


def parameters_of(layers: list[nn.Module]) -> list[nn.Parameter]:
    return [parameter for layer in layers for parameter in layer.parameters()]


class Probe(nn.Module):
    def __init__(self, weight: np.ndarray, direction: np.ndarray) -> None:
        super().__init__()
        self.linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        self.linear.weight.data = torch.tensor(weight, dtype=torch.float32)
        self.direction = nn.Buffer(torch.tensor(direction, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(damp(nn.functional.normalize(features), self.direction))
