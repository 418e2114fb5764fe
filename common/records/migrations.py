"""model.json of any released format, in today's."""

from typing import Any

from cxrfed.common.storage import to_plain
from cxrfed.common.task.migrations import stored_healthy, stored_task

MODEL_FORMAT = 4


def upgraded_model(fields: dict[str, Any]) -> dict[str, Any]:
    """`classes` is written for people and their programs. The task says the same, and more."""
    classes = fields.pop("classes")
    if "task" not in fields:
        task = stored_task(classes, fields["hierarchy"])
        fields["task"] = to_plain(task)
        if task.answers[0] != stored_healthy(classes, fields["hierarchy"]):
            for scaling in fields.get("scalings", ()):
                scaling["offsets"].reverse()
    if (provenance := fields.get("provenance")) and "start" not in provenance:
        provenance["start"] = None if provenance["pretrained"] else "random"
        # A continued model's start is that of its first run, which did not note it.
        for ancestor in fields.get("earlier", ())[:1]:
            ancestor["start"] = provenance["start"]
    return fields
