"""The loss: the negative log of the probability that a label allows, for each film and topic."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cxrfed.client.refusal import Refuse
from cxrfed.common import plugins
from cxrfed.common.protocol.messages import Code, Train
from cxrfed.common.records.parts import attributed, output_answers, targets
from cxrfed.common.task.task import Task

# Stands for log 0. Its exponential is exactly 0, and unlike -inf it gives no NaN in a gradient.
_ABSENT = -1e9


def label_loss(logits: Tensor, allowed: Tensor) -> Tensor:
    """Cross-entropy by film, where a coarse label allows several outputs."""
    return logits.logsumexp(dim=1) - logits.masked_fill(~allowed, -torch.inf).logsumexp(dim=1)


def _log(counts: np.ndarray) -> Tensor:
    return torch.tensor(np.log(counts, out=np.full(counts.shape, _ABSENT), where=counts > 0), dtype=torch.float32)


def _floats(values: np.ndarray) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.float32))


class Loss(nn.Module):
    """Cross-entropy. `forward(logits, labels)` gives [film, topic], which is 0 where a label is unknown."""

    def __init__(self, allowed: np.ndarray, topics: np.ndarray, label_weights: Sequence[float] = ()) -> None:
        """`allowed` is [label, output]: the outputs that are right for a label. `topics` is [topic, output]."""
        super().__init__()
        self.criterion: Callable[[Tensor, Tensor], Tensor] = label_loss
        # An unknown label is -1, and so finds these last rows.
        self.allowed = nn.Buffer(torch.tensor(np.vstack([allowed, np.ones(allowed.shape[1], bool)])))
        self.label_weights = _floats(np.append(label_weights or np.ones(len(allowed)), 0))
        self.elsewhere = nn.Buffer(torch.tensor(~topics))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        by_topic = logits[:, None].masked_fill(self.elsewhere, _ABSENT)
        return self.criterion(by_topic.flatten(0, 1), self.allowed[labels.flatten()]).view(labels.shape)

    def weighted(self, losses: Tensor, labels: Tensor) -> Tensor:
        """[film]: what training lowers."""
        return (losses * self.label_weights[labels]).sum(dim=1)


class WithinSiteLoss(Loss):
    """Logit adjustment (Menon et al.; FedLC), extended to coarse labels: which of this site's labels has a film?

    The site's own counts are added to the logits, so the network gains nothing from recognising the site, and its
    outputs become log-likelihood ratios. An answer that the site does not train gets a gradient of exactly 0.
    """

    def __init__(
        self,
        task: Task,
        outputs: np.ndarray,
        films: np.ndarray,
        trained: np.ndarray,
        label_weights: Sequence[float] = (),
    ) -> None:
        """`outputs` has each output's answer, `films` the site's count by label, and `trained` is [answer]."""
        told = task.allowed[:, trained]
        alike = (told[:, None] == told).all(axis=2)
        super().__init__(alike, np.arange(len(task.topics))[:, None] == task.label_topic, label_weights)
        # Weighting a label changes the shares that the network would otherwise have to learn.
        counts = attributed(np.asarray(films, float) * self.label_weights[:-1].numpy(), task.members)
        asked = np.arange(len(task.questions))[:, None] == task.question_of
        held = asked * trained * (task.sides @ counts.sum(axis=0))
        self.log_counts = nn.Buffer(_log(counts))
        self.log_shares = nn.Buffer(_log(held / np.maximum(held.sum(axis=1, keepdims=True), 1e-9)))
        self.to_answers = _floats(np.eye(len(task.answers))[outputs] * trained)
        self.from_questions = _floats(asked * trained)
        self.to_classes = _floats(task.sides)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        answers = logits @ self.to_answers
        # Relative to this site's own mix, so that a question says nothing of the one that it follows.
        answers = answers - (answers[:, None] + self.log_shares).logsumexp(dim=2) @ self.from_questions
        by_label = ((answers @ self.to_classes)[:, None] + self.log_counts).logsumexp(dim=2)
        return super().forward(by_label, labels)


def make_loss(request: Train, stage: int, films: np.ndarray, trained: np.ndarray) -> Loss:
    """`films` is the site's count by label, and `trained` says for each answer whether this stage is to train it."""
    spec, recipe = request.plan.model, request.plan.recipe
    task, outputs = spec.task, output_answers(spec)[stage]
    if recipe.within_site:
        loss: Loss = WithinSiteLoss(task, outputs, films, trained, request.label_weights)
    else:
        topics = task.topic_classes if spec.hierarchy == "flat" else np.ones((1, len(outputs)), bool)
        weights = np.array(request.label_weights or 1) * (task.allowed @ trained)
        loss = Loss(targets(spec)[:, outputs], topics, weights.tolist())
    if recipe.loss:
        if not (criterion := plugins.find("losses", recipe.loss)):
            raise Refuse(Code.BAD_REQUEST, f"no installed package offers the loss {recipe.loss}")
        loss.criterion = criterion
    return loss
