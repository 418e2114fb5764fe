"""The gradients of one batch: by replaying CUDA graphs where that works, and otherwise in as many parts as fit."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from cxrfed.client.device import is_out_of_memory, kept_on_device, release_freed_memory
from cxrfed.client.training import accelerate
from cxrfed.client.training.cuda_graph import CapturedPasses, Workspace
from cxrfed.client.training.loss import Loss
from cxrfed.client.training.methods import Method, Step
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.models.network import Stage

log = logging.getLogger(__name__)

# Each capture keeps its own copy of the gradients. A hospital needs two; a simulation's sites may need more.
_MAX_CAPTURES = 16
_PADDED_TO = 8


class Gradients:
    def __init__(
        self,
        stage: Stage,
        norms: list[nn.Module],
        loss: Loss,
        recipe: LocalTrainConfig,
        methods: Sequence[Method] = (),
        *,
        of_features: bool = False,
    ) -> None:
        """`norms` are the BatchNorm layers whose statistics are learnt. The inputs are films, unless `of_features`."""
        self._methods, self._of_features = methods, of_features
        self._stage = stage
        self._norms = norms
        self._device = stage.mean.device
        self._loss = loss.to(self._device)
        self._halved = accelerate.uses_bfloat16(recipe.precision, stage)
        self._parts = 1
        # A graph would freeze whatever a user's own backbone decides in Python. The loss is never captured.
        self._captures = accelerate.on_gpu(self._device) and type(stage.backbone).__module__.startswith("timm.")
        self._captures &= not (methods or of_features)
        # What a captured pass depends on, beside the shape of its batch.
        trained = tuple(parameter.requires_grad for parameter in stage.parameters())
        self._kind = (trained, bool(norms), self._halved, accelerate.level())

    def compute(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Sets each parameter's gradient of the batch's mean loss, and returns the summed loss."""
        while True:
            count = min(self._parts, len(inputs))
            try:
                if passes := self._captured(inputs):
                    return self._replay(passes, inputs, labels)
                return self._in_parts(inputs, labels, count)
            except (RuntimeError, MemoryError) as error:
                # BatchNorm needs two films to learn statistics from.
                divisible = len(inputs) >= 2 * count * (2 if self._norms else 1)
                if not is_out_of_memory(error) or not (divisible or self._captures):
                    raise
            passes = None
            self._make_room()

    def _make_room(self) -> None:
        self._stage.zero_grad()
        if self._captures:
            self._captures = False
            release_freed_memory()
            log.info("Memory ran out, so training goes on without CUDA graphs.")
        else:
            self._parts *= 2
            log.info(f"Memory ran out, so each batch is now taken in {self._parts} parts.")

    def _features(self, inputs: Tensor) -> Tensor:
        for norm in self._norms:
            norm.training = len(inputs) > 1
        if self._of_features:
            return inputs
        with torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False) if self._halved else nullcontext():
            return self._stage.features(inputs).float()

    def _logits(self, inputs: Tensor) -> Tensor:
        return self._stage.head(self._features(inputs))

    def _mean_loss(self, labels: Tensor, logits: Tensor) -> Tensor:
        return self._loss.weighted(self._loss(logits, labels), labels).mean()

    def _backward(self, logits: Tensor, labels: Tensor, share: float = 1.0, penalty: Tensor | float = 0.0) -> Tensor:
        losses = self._loss(logits, labels)
        ((self._loss.weighted(losses, labels).mean() + penalty) * share).backward()
        return losses.detach().sum()

    def _of_part(self, inputs: Tensor, labels: Tensor, share: float) -> Tensor:
        features = self._features(inputs)
        logits = self._stage.head(features)
        step = Step(None if self._of_features else inputs, features, logits, partial(self._mean_loss, labels))
        return self._backward(logits, labels, share, sum(method.penalty(step) for method in self._methods))

    def _in_parts(self, inputs: Tensor, labels: Tensor, count: int) -> Tensor:
        self._stage.zero_grad()
        parts = zip(inputs.tensor_split(count), labels.tensor_split(count))
        return torch.stack([self._of_part(part, its, len(part) / len(inputs)) for part, its in parts]).sum()

    def _replay(self, passes: CapturedPasses, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = passes.forward(inputs).requires_grad_()
        loss = self._backward(logits, labels)
        assert logits.grad is not None
        passes.backward(logits.grad)
        return loss

    def _captured(self, inputs: Tensor) -> CapturedPasses | None:
        if not self._captures:
            return None
        # Padding would change the statistics that are learnt. Without those it lets like sizes share a capture.
        size = len(inputs) if self._norms else math.ceil(len(inputs) / _PADDED_TO) * _PADDED_TO
        shape = (size, *inputs.shape[1:])
        kept = kept_on_device(self._stage)
        captures = kept.setdefault("captures", {})
        key = (self._kind, shape)
        if key not in captures:
            if len(captures) >= _MAX_CAPTURES:
                return None
            if not any(captures.values()):
                kept["workspace"] = Workspace(self._device)
            captures[key] = self._capture(inputs.new_zeros(shape), kept["workspace"])
        return captures[key]

    def _capture(self, inputs: Tensor, workspace: Workspace) -> CapturedPasses | None:
        try:
            return CapturedPasses(self._stage, self._logits, inputs, workspace)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            log.info(f"This network trains without CUDA graphs, since it cannot be captured: {error}")
            return None
