"""A wait or a job's end in words, with only the remedies that can help that job."""

import datetime
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cxrfed.common.figures import listed
from cxrfed.common.protocol.messages import Code
from cxrfed.common.terminal import duration
from cxrfed.server.federation.replies import Cause, Reason
from cxrfed.server.federation.waiting import Wait
from cxrfed.server.jobs.queue import JobEntry

_NAMED_AT_WORK = 4
_APPROVE = ("flwr-client studies", "flwr-client approve ID")
_CHECK = "Ask the hospital to check SITE, its folder of films.", ("flwr-client check SITE",)
_RECONSIDER = "It joins if the hospital approves after all. The first command shows the study's ID.", _APPROVE
_LOOK = "Ask the hospital to look at its client.", ("flwr-client status",)
# The other reasons name their own remedy.
_AT_THE_HOSPITAL: dict[Reason, tuple[str, tuple[str, ...]]] = {
    Cause.OFFLINE: (
        "Ask the hospital to start its client, with its folder of films and its kit.",
        ("flwr-client run SITE --kit KIT",),
    ),
    Cause.LATE: _LOOK,
    Code.INTERNAL: _LOOK,
    Code.DATA: _CHECK,
    Code.AWAITING_APPROVAL: ("Ask the hospital to approve it. The first command shows the study's ID.", _APPROVE),
    Code.STUDY_REFUSED: _RECONSIDER,
    Code.WITHDRAWN: _RECONSIDER,
}


@dataclass(frozen=True)
class Remedy:
    text: str
    commands: tuple[str, ...] = ()
    at_hospital: bool = False  # where the commands are given


@dataclass(frozen=True)
class Obstacle:
    reason: Reason
    why: str
    is_trouble: bool = False  # its client runs, and is turned away


def describe_wait(wait: Wait, until: float | None) -> str:
    """`until` is in seconds since 1970."""
    if wait.stalled or until is None:
        whom = listed(list(wait.blocked) or wait.sites)
        return f"Waiting for {whom}. The job has too few sites to go on, so no deadline ends this wait."
    at_work = listed(wait.working) if len(wait.working) <= _NAMED_AT_WORK else f"{len(wait.working)} sites"
    whom = f"Waiting for {listed(list(wait.blocked)) or f'answers from {at_work}'}"
    if (left := until - time.time()) <= 0:
        return f"{whom}, {'until enough have answered' if wait.short_of_quorum else 'while a transfer goes on'}."
    when = f"{datetime.datetime.fromtimestamp(until).astimezone():%Y-%m-%d %H:%M %Z} at the latest ({duration(left)})"
    if wait.blocked and wait.goes_on:
        return f"{whom}, until {when}. The job then goes on without {'them' if len(wait.blocked) > 1 else 'it'}."
    return f"{whom}, until {when}."


def describe_end(entry: JobEntry) -> str:
    if entry.cancelled_after:
        return f"Job {entry.number} was cancelled after round {entry.cancelled_after}, and has kept its best round."
    endings = {"cancelled": "was cancelled before it made anything new", "stopped": "was stopped before it ended"}
    return f"Job {entry.number} {endings.get(entry.state, f'has {entry.state}')}."


def _command(name: str, federation: Path, *words: str) -> str:
    return shlex.join(["flwr-server", name, str(federation.resolve()), *words])


def _resumption(entry: JobEntry, federation: Path, **changes: float) -> str:
    """The run's folder holds every setting but these two."""
    values = {key: entry.settings.get(key) for key in ("deadline", "quorum")} | changes
    words = (f"{key}={value:g}" for key, value in values.items() if value)
    return _command("run", federation, f"out={entry.out}", *words)


def remedies_for_sites(obstacles: Mapping[str, Obstacle]) -> list[Remedy]:
    """One for each cause, which names its sites."""
    remedies = []
    for each in dict.fromkeys(obstacles.values()):
        names = listed([name for name, obstacle in obstacles.items() if obstacle == each])
        advice, commands = _LOOK if each.is_trouble else _AT_THE_HOSPITAL.get(each.reason, ("", ()))
        # What follows the semicolon is the reason's own, shorter advice.
        why = each.why.partition("; ")[0] if advice else each.why
        remedies.append(Remedy(f"{names}: {why}. {advice}".strip(), commands, at_hospital=True))
    return remedies


def remedies_for_stall(entry: JobEntry, wait: Wait, federation: Path) -> list[Remedy]:
    remedies, pause = [], _command("cancel", federation, entry.out, "--pause")
    late = [name for name, why in wait.blocked.items() if why is Cause.LATE]
    if late and (deadline := entry.settings.get("deadline")):
        resume = _resumption(entry, federation, deadline=4 * deadline)
        text = f"If {listed(late, 'or')} is only slow, resume the run with a longer `deadline`."
        remedies.append(Remedy(text, (pause, resume)))
    if quorum := wait.lower_quorum:
        whom = "the one site" if quorum == 1 else f"the {quorum} sites"
        resume = _resumption(entry, federation, quorum=quorum)
        remedies.append(Remedy(f"Or lower the run's quorum, and go on with {whom} that can answer.", (pause, resume)))
    if wait.invitations and not entry.settings.get("sites"):
        whom = "another site" if wait.invitations == 1 else f"{wait.invitations} more sites"
        remedies.append(Remedy(f"Or invite {whom}.", (_command("invite", federation, "NAME", "--out", "NAME.kit"),)))
    give_up = "Or end the run. If it has trained a round, its best round is kept as a model."
    return [*remedies, Remedy(give_up, (_command("cancel", federation, entry.out),))]


def remedies_for_end(entry: JobEntry, federation: Path) -> list[Remedy]:
    if entry.kind != "train" or not Path(entry.out, "checkpoint.safetensors").is_file():
        return []
    text = "Once that is put right, resume the run." if entry.error else "To go on, resume the run."
    return [Remedy(text, (_resumption(entry, federation),))]
