"""Paying for each private reply in the ledger, within the ε that its run first declared."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cxrfed.client.oversight.ledger import Ledger, Release, now, spent
from cxrfed.client.refusal import Refuse
from cxrfed.common.privacy.accounting import Mechanism, schedule
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Code, DPGradientRequest, Plan, Reply, Request
from cxrfed.common.storage import private_folder, read_record, write_record, write_whole

_STEPS = ("DPGradientRequest", "Step")  # the second in ledgers from before 0.3


@dataclass(frozen=True)
class DeclaredBudget:
    epsilon: float
    delta: float


class RunBudget:
    def __init__(self, site: str, plan: Plan, division: str, ledger: Ledger, folder: Path) -> None:
        """Refuses a run that the site's lifetime limit has no room for, before anything is spent on it."""
        assert plan.privacy.epsilon
        self._site = site
        self._run = plan.run
        self._division = division
        self._ledger = ledger
        self._replies = folder / "replies"
        self._promise = DeclaredBudget(plan.privacy.epsilon, plan.privacy.delta)
        others = [release for release in ledger.read().releases if not self._is_mine(release)]
        ledger.check_room(others, schedule(plan.privacy, plan.rounds).cost)
        file = private_folder(folder) / "promise.json"
        if not file.exists():
            write_record(file, self._promise, private=True)
        if (first := read_record(file, DeclaredBudget, "Restore it, or ask for a new run.")) != self._promise:
            raise Refuse(Code.BAD_REQUEST, f"the run began with ε = {first.epsilon:g} at δ = {first.delta:g}")

    def _is_mine(self, release: Release) -> bool:
        return (release.run, release.site) == (self._run, self._site)

    def _mine(self, releases: list[Release]) -> list[Release]:
        return [release for release in releases if self._is_mine(release)]

    def spent(self) -> float:
        return spent(self._mine(self._ledger.read().releases), self._promise.delta)

    def _check_room(self, releases: list[Release]) -> None:
        if (total := spent(self._mine(releases), self._promise.delta)) > self._promise.epsilon:
            raise Refuse(
                Code.RUN_SPENT, f"its ε would come to {total:.2f}, over the {self._promise.epsilon:g} declared"
            )

    def pay(self, request: Request, split: str, mechanism: Mechanism, compute: Callable[[], Reply]) -> Any:
        """A request that comes again, as after a crash, gets its stored reply, which reveals nothing new."""
        file = private_folder(self._replies) / hashlib.sha256(wire.to_bytes(request) + split.encode()).hexdigest()
        earlier = self._ledger.read().releases
        if file.exists() and any(each.reply == file.name for each in self._mine(earlier)):
            return wire.from_bytes(file.read_bytes(), Reply)
        # A step that was answered otherwise before must not take the share of a later one.
        steps_paid = sum(each.kind in _STEPS for each in self._mine(earlier))
        if isinstance(request, DPGradientRequest) and steps_paid > request.step:
            raise Refuse(
                Code.RUN_SPENT, f"{steps_paid} steps have been paid for, so step {request.step + 1} is skipped"
            )
        release = Release(
            now(),
            self._run,
            self._site,
            type(request).__name__,
            split,
            self._division,
            mechanism.noise_multiplier,
            mechanism.sample_rate,
            file.name,
        )
        self._check_room([*earlier, release])
        file.unlink(missing_ok=True)
        reply = compute()
        # Again under the ledger's lock, since another client may share it.
        self._ledger.record(release, self._check_room)
        write_whole(file, wire.to_bytes(reply), private=True)
        return reply
