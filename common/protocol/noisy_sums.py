"""The parts of the sums that are sent under differential privacy.

Within sites, a gradient has the parts of `records.parts`: the probe's rows are answers, and the backbone a stage.
"""

import numpy as np

from cxrfed.common.models.network import Classifier
from cxrfed.common.privacy.accounting import schedule
from cxrfed.common.protocol.messages import DPGradientRequest, NoisySum, Summed
from cxrfed.common.records.parts import class_answers

# The weight at which a site counts half. Weighting in proportion would give the least noise, but would let the
# largest site drown out the next; with this, sites of some hundred patients count nearly alike.
_HALF_SCALE = 100


def strongest(weights: np.ndarray, answers: int) -> np.ndarray:
    """[answer, and then the backbone]: a site's weights, with its largest for the backbone."""
    return np.append(weights[:answers], weights[:answers].max() * (weights[answers] > 0))


def site_scales(weights: np.ndarray) -> np.ndarray:
    """What a site multiplies its noisy gradient by. Every site's noise is alike, however few patients it has."""
    return weights / (weights + _HALF_SCALE)


def _parts(request: Summed, size: int) -> np.ndarray:
    if not (isinstance(request, DPGradientRequest) and request.plan.recipe.within_site):
        return np.zeros(size, np.int8)
    task = request.plan.model.task
    parts = np.full(size, len(task.answers), np.int8)
    parts[: request.probe.size] = np.repeat(class_answers(task), request.probe.shape[1])
    return parts


def noisy_parts(request: Summed, model: Classifier) -> np.ndarray:
    """[position]: the part that each number of the reply belongs to."""
    stage, plan = model.stages[0], request.plan
    if not isinstance(request, DPGradientRequest):
        return _parts(request, stage.width + 1)
    size = request.probe.size
    if request.step >= schedule(plan.privacy, plan.rounds).head_steps:
        size += sum(parameter.numel() for parameter in stage.trained(plan.trainable))
    return _parts(request, size)


def noisy_part_weights(request: Summed, reply: NoisySum) -> np.ndarray:
    """[part]: 1 where the site contributes. Elsewhere it sends zeros, without noise."""
    parts = _parts(request, len(reply.vector))
    return (np.bincount(parts, reply.vector != 0) > 0).astype(float)
