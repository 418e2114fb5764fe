"""metrics.json of any release, in today's shape."""

from typing import Any

from cxrfed.common.storage import to_plain
from cxrfed.common.task.migrations import task_of
from cxrfed.common.task.task import Task

UNKNOWN_CAUSE = "unreadable, repeated or unlabelled; rounded up"


def _upgrade_summary(summary: dict[str, Any], task: Task, *, is_one_site: bool = False) -> None:
    """Before 0.4 a model called every class. Before 0.3 no figure was said to be within sites, but a site's is."""
    healthy = None if task.healthy is None else task.classes[task.healthy]
    if "healthy_against_sick" not in summary and is_one_site:
        for figures in (summary, summary["intervals"]):
            figures["healthy_against_sick"] = figures["auroc"].get(healthy)
    absent: dict[str, Any] = {
        **dict.fromkeys(("healthy_against_sick", "mean_auroc")),
        "pairs": {},
        "healthy": healthy,
        "focus": [task.classes[index] for index in task.focus],
        "classes_left_out": [],
        "confusion_columns": list(task.classes),
    }
    summary |= absent | summary


def upgrade_results(fields: dict[str, Any]) -> dict[str, Any]:
    if "task" not in fields:
        task, test = task_of(fields), fields["test"]
        fields["task"] = to_plain(task)
        _upgrade_summary(test["all"], task)
        for summary in (*test["sites"].values(), *test["external"].values()):
            _upgrade_summary(summary, task, is_one_site=True)
        for groups in (*test.get("by", {}).values(), *test.get("external_by", {}).values()):
            for summary in groups.values():
                _upgrade_summary(summary, task)
    if audit := fields["shortcut"]:
        audit |= {"sees_a_shortcut": bool(audit["findings"]), "caveats": []} | audit
        for each in audit["classes"].values():
            each.setdefault("within_blanked", None)
    for site in fields["data"].values():
        if isinstance(count := site["left_out"], int):
            site["left_out"] = {UNKNOWN_CAUSE: count} if count else {}
    return fields
