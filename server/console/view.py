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
from cxrfed.server.console.counts import Counts, read_counts
from cxrfed.server.jobs.queue import JobEntry, JobQueue
from cxrfed.server.report.rounds_file import read_rounds
from cxrfed.server.status import SiteStatus, ago, read_status

_PAST_JOBS = 50


@dataclass(frozen=True)
class Training:
    entry: JobEntry
    rounds: list[dict[str, Any]] = field(default_factory=list)
    trouble: str = ""  # why its rounds cannot be read

    @property
    def is_private(self) -> bool:
        return self.entry.settings.get("privacy", {}).get("mode") == "dp"

    @property
    def kept_round(self) -> int | None:
        with contextlib.suppress(InputError):
            if self.entry.has_results:
                return read_record(Path(self.entry.out, "metrics.json"), dict, "").get("kept_round")
        return None


def _latest_training(entries: list[JobEntry]) -> Training | None:
    """The run that made a round last. One that never began, or failed before its first round, has nothing to show."""
    begun = (each for each in entries if each.state not in ("queued", "cancelled") or each.wait or each.has_results)
    for entry in sorted(begun, key=lambda each: (each.state == "running", each.changed), reverse=True):
        try:
            if entry.kind == "train" and (rounds := read_rounds(Path(entry.out))):
                return Training(entry, rounds)
        except (InputError, OSError) as error:
            return Training(entry, trouble=explain(error) if isinstance(error, OSError) else str(error))
    return None


def with_code(text: str) -> Markup:
    """Messages put commands between backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return Markup.escape(text)
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in enumerate(parts))


def _urgency(item: tuple[str, SiteStatus]) -> tuple[bool, bool, str]:
    """Sites that need attention come first, and revoked ones last. Rows do not move with each request."""
    name, site = item
    return site.state == "revoked", not site.is_amiss, name.casefold()


@lru_cache(maxsize=1)
def _curves(rounds: str, kept: int | None) -> list[str]:
    """The page is asked for every few seconds, and drawing takes a good part of one."""
    charts = (plots.by_round({"": json.loads(rounds)}, [series], kept) for series in plots.LEARNING)
    return list(filter(None, charts))


def _caption(rounds: Sequence[Mapping[str, Any]], kept: int | None) -> str:
    if not (scored := [line for line in rounds if line.get("val_auroc") is not None]):
        return ""
    line = next((line for line in scored if line["round"] == kept), scored[-1])
    which = "which was kept" if line["round"] == kept else "the latest"
    return f"Validation AUROC within sites: {line['val_auroc']:.3f} in round {line['round']}, {which}."


def _latest_count(queue: JobQueue, entries: list[JobEntry]) -> tuple[int, Counts] | None:
    for entry in reversed(entries):
        with contextlib.suppress(InputError):
            if entry.kind == "count" and (file := queue.results_of(entry).get("counts")):
                return entry.number, read_counts(file)
    return None


def _links(queue: JobQueue, entry: JobEntry) -> list[str]:
    links = [*queue.results_of(entry), "settings"]
    return [*links, "log"] if queue.log_file(entry.number).exists() else links


def page_values(queue: JobQueue) -> dict[str, Any]:
    status, entries = read_status(queue), queue.entries()
    is_open = [job for job in status.jobs if job.is_open]
    jobs = [*is_open, *[job for job in reversed(status.jobs) if not job.is_open][:_PAST_JOBS]]
    shown = {job.number for job in jobs}
    training = _latest_training(entries)
    rounds = training.rounds if training else []
    kept = training.kept_round if training else None
    return {
        "name": queue.federation.path.resolve().name,
        "status": status,
        "sites": sorted(status.sites.items(), key=_urgency),
        "current": next((job for job in is_open if job.state == "running"), None),
        "news": [job for job in jobs if job.number in status.news and job.state != "running"],
        "jobs": jobs,
        "links": {entry.number: _links(queue, entry) for entry in entries if entry.number in shown},
        "count": _latest_count(queue, entries),
        "training": training,
        "rounds_by_site": Counter(name for line in rounds for name in line.get("sites", ())),
        "charts": _curves(json.dumps(rounds), kept),
        "caption": _caption(rounds, kept),
        "ago": ago,
        "duration": duration,
    }
