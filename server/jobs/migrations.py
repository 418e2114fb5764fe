"""Checkpoints, rounds and queued jobs of earlier releases, in today's format."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.config.training import PLAIN_FEDAVG
from cxrfed.common.records.parts import Parts
from cxrfed.common.storage import to_plain
from cxrfed.common.task.migrations import task_of
from cxrfed.common.task.task import Task

if TYPE_CHECKING:
    from cxrfed.common.models.network import Classifier


def upgrade_queued(settings: dict[str, Any]) -> dict[str, Any]:
    """Before 0.4 a job named only its classes, and its recipe had fewer settings."""
    if "classes" not in settings:
        return settings
    kept = {key: value for key, value in settings.items() if key != "classes"}
    return kept | {"task": to_plain(task_of(settings)), "recipe": to_plain(PLAIN_FEDAVG) | settings["recipe"]}


def upgrade_round(line: dict[str, Any], task: Task) -> dict[str, Any]:
    """Those releases noted contributors by question or, at first, only by round."""
    keys = [question.name for question in task.questions]
    if not task.findings and len(task.topics) == 1 and len(keys) <= 2:
        keys = ["root", "leaf"]
    by_question = [line.get("taught", {}).get(key, line["sites"]) for key in keys]
    by_answer = {answer: by_question[question] for answer, question in zip(task.answers, task.question_of)}
    return {"contributors": by_answer} | line


def upgrade_checkpoint(
    version: int, history: dict[str, Any], arrays: dict[str, np.ndarray], settings: Settings
) -> None:
    if version < 2:
        # Its kept round may owe its score to a fitted head, so any later round replaces it.
        del history["kept_confusions"]
        arrays.pop("outline", None)
    history.setdefault("kept_round", history.pop("best_round", 0))
    for old, new in (("best", "kept"), ("smoothed", "ema")):
        if old in arrays:
            arrays[new] = arrays.pop(old)
    if version < 3:
        history["rounds"] = [upgrade_round(line, settings.task) for line in history["rounds"]]
        for description in history["descriptions"].values():
            # Without weights, each site is asked to describe itself again.
            description.pop("teaching", None)
            description.pop("unhidden", None)
    if settings.privacy.on and not settings.recipe.within_site and version < (3 if settings.hierarchy == "flat" else 4):
        for description in history["descriptions"].values():
            # New noisy counts would cost ε, and here nothing depends on their being the site's latest.
            films = np.array(description["films"][0])
            description["weights"] = Parts(settings.spec, within_site=False).weights(films).tolist()
    if version < 4 and (settings.privacy.on or "first_moment" in arrays):
        _upgrade_arrays(arrays, settings)


def leave_out_frozen(arrays: dict[str, np.ndarray], model: "Classifier") -> None:
    """Up to 0.4 a checkpoint's arrays covered all weights, or all parameters."""
    state, travelling, parameters = model.state_dict(), model.travelling(), dict(model.named_parameters())
    sizes = [tensor.numel() for tensor in state.values()]
    if len(travelling) == len(state) or "current" not in arrays or arrays["current"].size != sum(sizes):
        return
    travels, is_parameter = (np.repeat([name in each for name in state], sizes) for each in (travelling, parameters))
    for name, array in arrays.items():
        for mask in (travels, travels[is_parameter]):
            if array.shape == mask.shape:
                arrays[name] = array[mask]


def _upgrade_arrays(arrays: dict[str, np.ndarray], settings: Settings) -> None:
    # These load PyTorch, which a command that only queues a job does without.
    from cxrfed.common.models.network import Classifier
    from cxrfed.common.models.probe import copy_backbone
    from cxrfed.common.protocol.vector import Layout, load_vector, to_vector

    model = Classifier(settings.spec)
    if settings.privacy.on:
        # Its model had the X head, which training never read. The kept model is made anew from the other arrays.
        before = Classifier(replace(settings.spec, head="x", hierarchy=settings.hierarchy))
        load_vector(before, arrays["current"])
        copy_backbone(before.stages[0], model)
        arrays["current"] = to_vector(model)
        arrays.pop("kept", None)
    elif arrays["first_moment"].size == arrays["current"].size:
        # FedAdam's moments also covered what is no parameter.
        arrays |= {name: arrays[name][Layout(model).is_parameter] for name in ("first_moment", "second_moment")}
