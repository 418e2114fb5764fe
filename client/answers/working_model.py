"""The network that requests load their weights into."""

from functools import lru_cache

import torch

from cxrfed.common.config.settings import ModelSpec, Trainable
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.vector import Layout


@lru_cache(maxsize=1)
def working_model(
    spec: ModelSpec, dropout: tuple[float, float], trainable: Trainable, device: torch.device
) -> tuple[Classifier, Layout]:
    """Every request brings or names its weights, so simulated hospitals in one process share one network."""
    model = Classifier(spec, dropout).to(device).freeze(trainable)
    return model, Layout(model)
