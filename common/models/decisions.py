"""From a network's outputs to probabilities and calls, in PyTorch, so that it can be written into an ONNX file.

`scores` are log-probabilities, [film, class], which add up to 1 within each topic.
"""

import numpy as np
import scipy  # which loads each of its parts on first use
import torch
from torch import Tensor, nn

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.records.metadata import OperatingPoint
from cxrfed.common.records.parts import class_answers
from cxrfed.common.task.task import Task

_FAR = 1e30


def _among(scores: Tensor, sets: np.ndarray) -> Tensor:
    """[film, set, class]: far below any score where a class is not in the set, [set, class]."""
    return scores[:, None] + scores.new_tensor(np.where(sets, 0, -_FAR))


def log_sums(scores: Tensor, sets: np.ndarray) -> Tensor:
    """[film, set]: the log-probability of each set of classes."""
    return _among(scores, sets).logsumexp(dim=2)


def log_odds(task: Task, scores: Tensor, sets: np.ndarray) -> Tensor:
    """[film, set]: of each set of classes against the rest of its topic."""
    return log_sums(scores, sets) - log_sums(scores, task.topic_classes[task.topic_of[sets.argmax(axis=1)]] & ~sets)


def _normalised(task: Task, logits: Tensor) -> Tensor:
    if len(task.topics) == 1:
        return logits.log_softmax(dim=1)
    return logits - log_sums(logits, task.topic_classes) @ logits.new_tensor(task.topic_classes)


def _joined(task: Task, logits: Tensor) -> Tensor:
    """From logits by answer to scores."""
    given = torch.cat([logits[:, span].log_softmax(dim=1) for span in task.spans], dim=1)
    return given @ logits.new_tensor(task.sides)


def class_scores(spec: ModelSpec, logits: list[Tensor]) -> Tensor:
    """From each stage's outputs. In a factorised model an answer that is no class has a logit of 0."""
    task = spec.task
    if spec.hierarchy == "hierarchical":
        return _joined(task, torch.cat(logits, dim=1))
    if spec.factorised:
        return _joined(task, logits[0] @ logits[0].new_tensor(np.eye(len(task.answers))[class_answers(task)]))
    return _normalised(task, logits[0])


def calibrated(task: Task, decision: OperatingPoint, scores: Tensor, prior_shift: tuple[float, ...] = ()) -> Tensor:
    if decision.scalings:
        logits = log_sums(scores, task.sides)
        scaled = [
            scaling.slope * (logits[:, span] - logits[:, span][:, :1]) + scores.new_tensor(scaling.offsets)
            for scaling, span in zip(decision.scalings, task.spans)
        ]
        scores = _joined(task, torch.cat(scaled, dim=1))
    if decision.calibration:
        slopes, offsets = scores.new_tensor(decision.calibration).unbind(dim=1)
        odds = log_odds(task, scores, np.eye(len(task.classes), dtype=bool))
        scores = _normalised(task, -nn.functional.softplus(-(slopes * odds + offsets)))
    return _normalised(task, scores + scores.new_tensor(prior_shift)) if prior_shift else scores


def _evenly_shifted(task: Task, rates: np.ndarray, scores: Tensor, prior_shift: tuple[float, ...]) -> Tensor:
    """[film, answer]: probabilities whose odds another prevalence moves by one factor, as it moves a threshold.

    The true odds of "sick" fall most for the films of a disease that has become rarer, which would then be missed.
    """
    logit = scipy.special.logit
    moved = logit(task.sides @ (rates * np.exp(prior_shift))) - logit(task.sides @ rates)
    return (log_odds(task, scores - scores.new_tensor(prior_shift), task.sides) + scores.new_tensor(moved)).sigmoid()


def choose(spec: ModelSpec, decision: OperatingPoint, scores: Tensor, prior_shift: tuple[float, ...] = ()) -> Tensor:
    """[film, topic]. Each question is decided by itself, so nothing among the sick classes overrules "healthy".

    An answer with a threshold is chosen by that alone, and else the likeliest other one.
    """
    task, calls = spec.task, decision.calls(spec.task)
    scores = scores.clamp(min=-_FAR / 4)
    ranks = answers = log_sums(scores, task.sides)
    if not (spec.factorised or spec.hierarchy == "hierarchical" or calls.indistinct):
        # A softmax over the classes, as in the papers, names the likeliest class.
        ranks = _among(scores, task.sides).amax(dim=2)
    if decision.thresholds:
        thresholds = scores.new_tensor([decision.thresholds.get(name, 0) for name in task.answers])
        chances = answers.exp()
        if prior_shift and decision.base_rates:
            even = _evenly_shifted(task, np.array(decision.base_rates), scores, prior_shift)
            chances = torch.where(scores.new_tensor(task.sides.sum(axis=1)) > 1, even, chances)
        ranks = torch.where(thresholds > 0, torch.where(chances >= thresholds, 1.0, -_FAR), ranks)
    continues_as = scores.new_tensor(task.sides[calls.continues_as])
    steps = sum((continues_as[span][ranks[:, span].argmax(dim=1)] for span in task.spans), torch.zeros_like(scores))
    # The class for which no question on its path was answered otherwise.
    chosen = _among(steps - scores.new_tensor(task.sides.sum(axis=0)), task.topic_classes).argmax(dim=2)
    return chosen.new_tensor(calls.standing_for)[chosen]
