"""One round, as a line of rounds.jsonl."""

from typing import Any

import cxrfed
from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.task.task import Task
from cxrfed.server.federation.replies import Reason, explain

UNMEASURED: dict[str, Any] = {
    **dict.fromkeys(("val_films", "val_loss", "val_accuracy", "val_balanced_accuracy", "val_auprc")),
    **dict.fromkeys(("val_auroc", "val_healthy_against_sick", "val_among_sick")),
    "val_by_site": {},
}


def taught_keys(task: Task) -> list[str]:
    """[question]: its key under `taught`."""
    if task.findings or len(task.topics) > 1 or len(task.questions) > 2:
        return [question.name for question in task.questions]
    return ["root", "leaf"][: len(task.questions)]


def round_line(
    spec: ModelSpec, contributors: dict[str, list[str]], missed: dict[str, Reason], **figures: Any
) -> dict[str, Any]:
    """`contributors` is by answer."""
    taught = {
        key: sorted({name for answer in question.answers for name in contributors.get(answer, ())})
        for key, question in zip(taught_keys(spec.task), spec.task.questions)
    }
    if spec.task.has_follow_ups and spec.hierarchy == "flat" and not spec.factorised:
        taught = {"flat": figures["sites"]}
    why = {name: explain(reason) for name, reason in sorted(missed.items())}
    return figures | {"contributors": contributors, "taught": taught, "missed": why, "version": cxrfed.__version__}
