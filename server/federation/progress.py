"""How far a run is, for the terminal and for `flwr-server status`."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from rich.live import Live
from rich.text import Text

from cxrfed.common.terminal import duration, notices, printable
from cxrfed.server.federation.replies import Cause, Reason
from cxrfed.server.federation.waiting import Wait

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, rounds: int) -> None:
        self.rounds, self.round = rounds, 0
        self.activity = "starting"
        self.in_round = False
        self.waiting: tuple[Wait | None, float | None] = None, None  # and until when, in seconds since 1970
        self.left_out: dict[str, Reason] = {}  # why, until the site next answers well
        self.tested_only: set[str] = set()  # the sites that have joined, and send no updates
        self._stalled_since: float | None = None
        self._stalled_before = 0.0  # seconds, earlier in this activity
        self._round_began = 0.0
        self._durations: list[float] = []

    def begin(self, activity: str) -> None:
        self.activity = activity
        self.note_wait(None)
        self._stalled_before = 0.0

    def begin_round(self, number: int) -> None:
        self.round, self.in_round, self._round_began = number, True, time.monotonic()

    def end_rounds(self) -> None:
        self.in_round = False

    def leave_out(self, site: str, reason: Reason) -> None:
        """A revoked kit's name may be given to a new one. The dictionary is replaced, since other threads read it."""
        self.left_out = {
            name: why for name, why in (self.left_out | {site: reason}).items() if why is not Cause.REVOKED
        }

    def take_back(self, site: str) -> None:
        if site in self.left_out:
            self.left_out = {name: why for name, why in self.left_out.items() if name != site}

    def note_wait(self, wait: Wait | None) -> None:
        self.waiting = wait, time.time() + wait.seconds if wait and wait.seconds is not None else None
        if self.stalled:
            self._stalled_before = self.stalled_seconds
        self._stalled_since = time.monotonic() if wait and wait.stalled else None
        if wait:
            self.left_out = self.left_out | {name: why for name, why in wait.blocked.items() if why is Cause.LATE}

    def wait_until(self, sites: Iterable[str], seconds: float | None) -> None:
        """For a wait between requests, on sites that have been left out. With None, no deadline ends it."""
        blocked = {name: self.left_out.get(name, Cause.NOT_JOINED) for name in sorted(sites)}
        stalled = seconds is None
        self.note_wait(Wait(blocked=blocked, seconds=seconds, short_of_quorum=stalled, invitations=int(stalled)))

    @property
    def stalled(self) -> bool:
        return self._stalled_since is not None

    @property
    def stalled_seconds(self) -> float:
        """Attempts that come to nothing do not start the count again."""
        since = self._stalled_since
        return 0.0 if since is None else self._stalled_before + time.monotonic() - since

    def finished(self, durations: list[float]) -> None:
        """Call with the seconds that each round so far took."""
        self._durations, self._round_began = durations, time.monotonic()

    @property
    def seconds_left(self) -> float | None:
        """For the rounds. None while the job is stalled, or once this round has taken far longer than the last few."""
        recent, spent = sorted(self._durations[-3:]), time.monotonic() - self._round_began
        if not (recent and self.in_round) or self.stalled:
            return None
        usual = recent[(len(recent) - 1) // 2]
        left = usual * (self.rounds - len(self._durations)) - min(spent, usual)
        return left if left > 0 and spent < 2 * usual + 1 else None

    @property
    def time_left(self) -> str:
        left = self.seconds_left
        return f", about {duration(left)} left" if left else ""

    def announce(self, line: Mapping[str, Any]) -> None:
        """Say how a round went, from its line in rounds.jsonl."""
        names = {"train_loss": "loss", "val_auroc": "validation AUROC within sites"}
        facts = "".join(f"{name} {line[key]:.3f}, " for key, name in names.items() if line[key] is not None)
        log.info(f"round {line['round']}/{self.rounds}: {facts}{duration(line['seconds'])}{self.time_left}")

    def _line(self) -> Text:
        wait, _ = self.waiting
        line = f"{self.activity} ({', '.join(wait.sites)})" if wait else self.activity
        if self.rounds:
            line = f"round {self.round}/{self.rounds}{self.time_left}: {line}"
        return Text(printable(line), no_wrap=True, overflow="ellipsis")

    def live(self) -> Live:
        return Live(
            get_renderable=self._line, console=notices, transient=True, refresh_per_second=2, redirect_stdout=False
        )
