"""What the console's page shows."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from markupsafe import Markup

from cxrfed.common.errors import InputError
from cxrfed.common.pages import plots
from cxrfed.common.storage import read_record
from cxrfed.common.terminal import duration, explain
from cxrfed.server.jobs.queue import Entry, JobQueue
from cxrfed.server.jobs.rounds_file import read_rounds
from cxrfed.server.status import ago, describe_causes, describe_wait, is_amiss, read_status

_PAST_JOBS = 50


@dataclass(frozen=True)
class Training:
    entry: Entry
    rounds: list[dict[str, Any]] = field(default_factory=list)
    trouble: str = ""  # why its rounds cannot be read

    @property
    def is_private(self) -> bool:
        return self.entry.settings.get("privacy", {}).get("mode") == "dp"

    @property
    def kept_round(self) -> int | None:
        with contextlib.suppress(InputError):
            if self.entry.state == "finished":
                return read_record(Path(self.entry.out, "metrics.json"), dict, "").get("kept_round")
        return None


def _latest_training(entries: list[Entry]) -> Training | None:
    """The run that made a round last. One that never began, or failed before its first round, has nothing to show."""
    begun = (each for each in entries if each.state not in ("queued", "cancelled") or each.waiting_for)
    for entry in sorted(begun, key=lambda each: (each.state == "running", each.changed), reverse=True):
        try:
            if entry.kind == "train" and (rounds := read_rounds(Path(entry.out))):
                return Training(entry, rounds)
        except (InputError, OSError) as error:
            return Training(entry, trouble=explain(error) if isinstance(error, OSError) else str(error))
    return None


def _with_code(text: str) -> Markup:
    """Messages put commands between backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return Markup.escape(text)
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in enumerate(parts))


def _urgency(item: tuple[str, dict[str, Any]]) -> tuple[bool, bool, str]:
    """Sites that need attention come first, and revoked ones last. Rows do not move with each request."""
    name, site = item
    return site["state"] == "revoked", not is_amiss(site), name.casefold()


@lru_cache(maxsize=1)
def _curves(rounds: str, kept: int | None) -> str | None:
    """The page is asked for every few seconds, and drawing takes a good part of one."""
    return plots.by_round({"": json.loads(rounds)}, plots.LEARNING, kept)


def _caption(rounds: Sequence[Mapping[str, Any]], kept: int | None) -> str:
    if not (scored := [line for line in rounds if line.get("val_auroc") is not None]):
        return ""
    line = next((line for line in scored if line["round"] == kept), scored[-1])
    which = "which was kept" if line["round"] == kept else "the latest"
    return f"Validation AUROC within sites: {line['val_auroc']:.3f} in round {line['round']}, {which}."


def page_values(queue: JobQueue) -> dict[str, Any]:
    status, entries = read_status(queue.federation, queue), queue.entries()
    is_open = [job for job in status["jobs"] if job["state"] in ("queued", "running")]
    past = [job for job in reversed(status["jobs"]) if job not in is_open][:_PAST_JOBS]
    shown = {job["number"] for job in past}
    training = _latest_training(entries)
    rounds = training.rounds if training else []
    kept = training.kept_round if training else None
    return {
        "name": queue.federation.path.resolve().name,
        "status": status,
        "sites": sorted(status["sites"].items(), key=_urgency),
        "wait": describe_wait(status),
        "current": next((job for job in is_open if job["state"] == "running"), None),
        "set_aside": [job for job in is_open if job["state"] == "queued" and job["waiting_for"]],
        "jobs": [*is_open, *past],
        "reported": {entry.number for entry in entries if entry.number in shown and queue.report_of(entry)},
        "training": training,
        "rounds_by_site": Counter(name for line in rounds for name in line.get("sites", ())),
        "charts": _curves(json.dumps(rounds), kept),
        "caption": _caption(rounds, kept),
        "ago": ago,
        "duration": duration,
        "describe_causes": describe_causes,
        "is_amiss": is_amiss,
        "with_code": _with_code,
    }
