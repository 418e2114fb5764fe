"""The packaged starting weights, `model.weights=cxr`: a B0-X that was trained on chest films. cxr.md credits them."""

from pathlib import Path

import numpy as np
import safetensors
import torch

from cxrfed.common.models.network import Classifier, Head
from cxrfed.common.records.parts import output_answers
from cxrfed.common.task.catalogue import is_among
from cxrfed.common.task.task import Question, Task

FILE = Path(__file__).with_name("cxr.safetensors")
ABNORMAL = "abnormal"


def _known_outputs(task: Task, question: Question, known: list[str]) -> list[int]:
    """The places among the `known` findings of those that ask the same, or nearly."""
    if len(question.answers) != 2 or not question.positive:
        return []
    asked = [index for index, name in enumerate(known) if is_among(question.positive, [name])]
    is_about_health = task.healthy is not None and task.classes[task.healthy] in question.answers
    if is_about_health and not (asked and question.is_finding):
        return sorted({*asked, known.index(ABNORMAL)})
    return [] if question.given else asked


@torch.no_grad()
def load_packaged(model: Classifier) -> None:
    """A question that the weights know starts from their output for it, and any other from even odds."""
    with safetensors.safe_open(FILE, "pt") as file:
        known, names = file.metadata()["findings"].split(","), file.keys()
        state = {name: file.get_tensor(name).float() for name in names}
    task = model.spec.task
    # [answer, known output]. A known finding has two outputs, for its absence and its presence.
    mixture = np.zeros((len(task.answers), 2 * len(known)), np.float32)
    for question, span in zip(task.questions, task.spans):
        # Only the negative answer is set, since the positive one may be no class and so have no output.
        negative = span.start + (question.answers[0] == question.positive)
        for index in (places := _known_outputs(task, question, known)):
            mixture[negative, 2 * index : 2 * index + 2] = np.array([1, -1]) / len(places)
    for stage, answers in zip(model.stages, output_answers(model.spec)):
        if isinstance(stage.head, Head):
            rows = torch.from_numpy(mixture[answers])
            head = {name: rows @ state[name] for name in ("head.fc3.weight", "head.fc3.bias")}
        else:
            head = stage.head.state_dict(prefix="head.")
        own = stage.state_dict()
        stage.load_state_dict({name: each for name, each in (state | head).items() if name in own})
