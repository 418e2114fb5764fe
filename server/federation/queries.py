"""Putting one request to the sites, and deciding when enough of them have answered."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from flwr.app import Message, RecordDict

from cxrfed.common.errors import Failure
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.held_weights import weights_of, with_weights
from cxrfed.common.protocol.messages import Code, Describe, Description, Refusal, Reply, Request
from cxrfed.common.terminal import duration
from cxrfed.server.federation.checks import ReplyChecks
from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.held_weights import HeldWeights
from cxrfed.server.federation.replies import Cause, Reason, SiteFailed, explain
from cxrfed.server.federation.roster import Roster
from cxrfed.server.progress import Progress
from cxrfed.server.transport.grid import Member, SiteGrid

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 10
_FIRST_REMINDER_SECONDS = 5  # if a site is not connected
_REMIND_SECONDS = 60
_NEVER_EXPIRES = 10 * 365 * 86400.0

# A function is asked again as members come and go, so that a replacement can stand in.
Sites = Collection[str] | Callable[[], Collection[str]]


@dataclass(frozen=True)
class QuorumPolicy:
    deadline: float = 3600.0
    quorum: int | None = None  # a majority of the training sites unless set; with 0, whoever answers
    silence: float = 120.0  # with a quorum in, a site that is silent this long is not waited for; a restart takes less
    strict: bool = False  # as in a simulation: a refusal or a bad reply ends the job


@dataclass(frozen=True)
class Channel:
    """What every query of a job goes through."""

    grid: SiteGrid
    roster: Roster
    checks: ReplyChecks
    policy: QuorumPolicy
    progress: Progress
    clock: Clock
    held_weights: HeldWeights | None
    opened: float  # by the clock; no site could connect before

    def report(self, site: str, reason: Reason) -> None:
        if self.policy.strict and reason not in (Cause.OFFLINE, Code.RUN_SPENT):
            failure = SiteFailed(f"{site} failed: {explain(reason)}.")
            failure.site, failure.reason = site, reason
            raise failure
        self.progress.leave_out(site, reason)
        verb = "cannot take part yet" if reason is Code.AWAITING_APPROVAL else "is left out"
        log.info(f"{site} {verb}: {explain(reason)}.")


@dataclass(frozen=True)
class _Open:
    """A message that a site has yet to answer."""

    message_id: str
    member: Member
    request: Request


class Query:
    """Iterating gives each good reply once. After that, `failures` says why each other site gave none.

    It ends when every site has replied, gone silent or run past the deadline, but never short of `quorum`. While it
    is short, sites that failed are asked again and new members are let in. Outside a round, a request that only
    absent sites could serve ends at the deadline with no replies, if the sites that are present make a quorum.
    """

    def __init__(
        self,
        channel: Channel,
        request: Request,
        sites: Sites,
        *,
        quorum: bool = True,
        at_least: int = 1,
        deadline: float | None = None,
        any_order: bool = False,
        for_site: Callable[[str], Request] | None = None,
    ) -> None:
        """Replies come in the order of the sites' names or, with `any_order`, as they arrive, so that none is held.

        `for_site` gives each site's own part of the request, if the sites need different parts.
        """
        self.failures: dict[str, Reason] = {}
        self._channel, self._roster, self._request = channel, channel.roster, request
        self._sites = sites if callable(sites) else lambda: sites
        self._quorum, self._at_least, self._any_order, self._for_site = quorum, at_least, any_order, for_site
        self._deadline = min(deadline or channel.policy.deadline, channel.policy.deadline)
        self._weights = weights_of(request)
        self._fingerprint = self._weights.fingerprint() if self._weights and channel.held_weights else ""
        self._encoded: dict[object, RecordDict] = {}
        self._open: dict[str, _Open] = {}
        self._ready: dict[str, Reply] = {}
        self._doubted: dict[str, Reply] = {}  # until their site has described itself again
        self._answered: set[str] = set()
        self._resent: set[str] = set()
        self._asked: set[str] = set()
        self._working_since: dict[str, float] = {}
        self._started = self._asked_at = self._reminded_at = channel.clock.now()
        self._seeks_latecomers = isinstance(request, Describe) and not quorum

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        channel = self._channel
        self._ask(self._sites())
        try:
            while True:
                self._collect()
                self._drop_revoked()
                while self._ready and (self._any_order or all(min(self._ready) < name for name in self._open)):
                    yield min(self._ready), self._ready.pop(min(self._ready))
                if self._is_over():
                    break
        finally:
            channel.grid.withdraw(each.message_id for each in self._open.values())
        connected = channel.grid.connected()
        for name in sorted(self._open.keys() & self._asked):
            if channel.held_weights:
                channel.held_weights.forget(name)
            if name not in self.failures:
                late = Cause.NOT_JOINED if self._seeks_latecomers and name not in self._roster.described else Cause.LATE
                self._fail(name, late if name in connected else Cause.OFFLINE)
        self._publish(set(), 0)
        channel.progress.tested_only = set(self._roster.described) - set(self._roster.trainers)
        yield from sorted(self._ready.items())

    def _ask(self, names: Collection[str]) -> None:
        members = self._roster.members()
        for name in sorted((set(names) & members.keys()) - self._open.keys() - self._answered):
            self._asked.add(name)
            self._send(name, members[name], self._request)

    def _content(self, name: str, request: Request) -> RecordDict:
        if request is not self._request:
            return wire.encode(request)
        if self._for_site:
            return wire.encode(self._for_site(name))
        variant = None
        if self._weights and self._channel.held_weights:
            abridged = self._channel.held_weights.for_site(name, self._weights, self._fingerprint)
            request, variant = with_weights(request, abridged), (abridged.held, abridged.change is None)
        if variant not in self._encoded:
            self._encoded[variant] = wire.encode(request)
        return self._encoded[variant]

    def _send(self, name: str, member: Member, request: Request) -> None:
        kind = wire.MESSAGE_TYPES[type(request)]
        message = Message(self._content(name, request), member.node_id, kind, ttl=_NEVER_EXPIRES)
        self._open[name] = _Open(self._channel.grid.push_messages([message])[0], member, request)

    def _fail(self, name: str, reason: Reason) -> None:
        if self.failures.get(name) is not reason:
            self.failures[name] = reason
            self._channel.report(name, reason)

    def _collect(self) -> None:
        senders = {each.message_id: name for name, each in self._open.items()}
        for message in self._channel.grid.pull_messages(list(senders)):
            if (name := senders.pop(message.metadata.reply_to_message_id, None)) is None:
                continue
            sent = self._open.pop(name)
            try:
                reply = wire.decode(message.content, Reply)
            except (wire.Unreadable, ValueError):
                self._fail(name, Cause.UNREADABLE)
            else:
                self._take(name, sent, reply)

    def _flaw(self, name: str, request: Request, reply: Reply) -> Reason | None:
        if isinstance(reply, Refusal):
            return reply.code
        return self._channel.checks.flaw(request, reply, self._roster.descriptions.get(name))

    def _take(self, name: str, sent: _Open, reply: Reply) -> None:
        flaw, held_weights = self._flaw(name, sent.request, reply), self._channel.held_weights
        if isinstance(reply, Description) and not flaw:
            self._roster.note(name, sent.member, reply)
        if isinstance(reply, Refusal) and held_weights:
            held_weights.forget(name)
        if name in self._doubted:
            reply = self._doubted.pop(name)
            self._settle(name, reply, flaw or self._flaw(name, self._request, reply))
        elif sent.request is not self._request:
            if flaw:
                self._fail(name, flaw)
            else:
                self.failures.pop(name, None)
                self._ask(set(self._sites()) - self.failures.keys())
        elif flaw is Code.UNKNOWN_WEIGHTS and name not in self._resent:
            self._resent.add(name)
            self._ask([name])
        elif flaw is Cause.WRONG_COUNTS:
            # Most likely the hospital changed its films.
            self._doubted[name] = reply
            self._send(name, sent.member, Describe(self._request.plan))
        else:
            self._settle(name, reply, flaw)

    def _settle(self, name: str, reply: Reply, flaw: Reason | None) -> None:
        if flaw:
            self._fail(name, flaw)
        else:
            self._ready[name] = reply
            self.failures.pop(name, None)
            self._channel.progress.take_back(name)
        # Asking again cannot help a site whose ε is spent, so it is not waited for.
        if flaw in (None, Code.RUN_SPENT):
            self._answered.add(name)

    def _drop_revoked(self) -> None:
        members = self._roster.members()
        gone = {name for name, sent in self._open.items() if members.get(name) != sent.member}
        for name in sorted(gone | (self._ready.keys() - members.keys())):
            if name in self._open:
                self._channel.grid.withdraw([self._open.pop(name).message_id])
            self._ready.pop(name, None)
            self._doubted.pop(name, None)
            self._answered.discard(name)
            self._fail(name, Cause.REVOKED)

    def _quorum_size(self, voters: set[str]) -> int:
        """0 if whoever answers will do."""
        if not self._quorum or self._channel.policy.quorum == 0:
            return 0
        quorum = self._channel.policy.quorum or len(voters) // 2 + 1
        if len(voters) < max(quorum, self._at_least):
            raise Failure(
                f"Only {len(voters)} training sites are invited, and the run needs {max(quorum, self._at_least)}"
                + (
                    " for secure aggregation. Invite more"
                    if self._at_least > quorum
                    else ". Invite more or lower quorum"
                )
                + ", then give the same command."
            )
        return quorum

    def _silence(self, name: str) -> float:
        """Seconds for which the site could have been heard from, and was not."""
        return min(self._channel.grid.silent_for(name), self._channel.clock.now() - self._channel.opened)

    def _patience_left(self, name: str) -> float:
        """Seconds until the site counts as gone, if it stays silent."""
        return self._channel.policy.silence - self._silence(name)

    def _is_silent(self, name: str) -> bool:
        return self._patience_left(name) < 0

    def _publish(self, sites: set[str], seconds: float | None, *, at_work: bool = False) -> None:
        """A job that is stalled keeps looking for latecomers, and stays stalled while it does."""
        if not (self._seeks_latecomers and self._channel.progress.stalled):
            self._channel.progress.wait_until(sites, seconds, at_work=at_work)

    def _at_work(self, sites: set[str], now: float) -> set[str]:
        """Those of the connected sites that are within their deadline. One that has hung must not hold the queue."""
        channel, before = self._channel, self._working_since
        self._working_since = {name: now if channel.grid.transfer(name) else before.get(name, now) for name in sites}
        overdue = {name for name, since in self._working_since.items() if now - since > channel.policy.deadline}
        for name in overdue:
            channel.progress.leave_out(name, Cause.LATE)
        return sites - overdue

    def _is_over(self) -> bool:
        channel = self._channel
        now, voters, connected = channel.clock.now(), self._roster.voters, set(channel.grid.connected())
        left = self._deadline - (now - self._started)
        pending = {name for name, why in self.failures.items() if why is Code.AWAITING_APPROVAL and self._quorum}
        # The deadline does not cut a transfer that is still moving.
        awaited = {
            name
            for name in (self._open.keys() | pending) & self._asked
            if not self._is_silent(name) and (left > 0 or channel.grid.transfer(name))
        }
        # Sites that have joined and are not asked count towards the quorum.
        quorum, answered = self._quorum_size(voters), len(self._answered & voters)
        idle = voters.intersection(self._roster.described) - self._asked - set(self._sites())
        needed = quorum and min(max(quorum - len(idle), self._at_least), len(voters - idle))
        short, present = answered < needed, idle & connected
        lacking = voters - self._answered - present
        skippable = bool(present) and answered + len(present) >= quorum and not channel.progress.in_round
        seconds: float | None = None
        if not short:
            each = (left if name in connected else min(left, self._patience_left(name)) for name in awaited)
            seconds = max([0.0, *each])
        elif skippable:
            # A site that was gone for one whole deadline is not given another by each request.
            gone = {name for name in lacking if self._silence(name) > self._deadline and name not in connected}
            awaited |= (lacking & self._asked) - gone if left > 0 else set()
            seconds = max(0.0, left)
        else:
            awaited |= lacking
        if seconds is not None and not awaited:
            return True
        working = self._at_work((lacking & connected) - self.failures.keys(), now) if short else set()
        self._publish(awaited, seconds, at_work=answered + len(working) >= needed)
        if now - self._asked_at > _ASK_AGAIN_SECONDS:
            self._asked_at = now
            self._ask(pending & self._asked)
            if short:
                self._recruit()
        is_first = self._reminded_at == self._started and awaited - connected
        pause = min(_FIRST_REMINDER_SECONDS if is_first else _REMIND_SECONDS, self._deadline)
        if now - self._reminded_at > pause and not channel.policy.strict:
            self._reminded_at = now
            states = ", ".join(f"{name} ({self._state_of(name, connected)})" for name in sorted(awaited))
            if seconds is None:
                advice = " Start their clients, or invite a replacement." if awaited - connected else ""
                log.info(f"Waiting for {states}: {answered} of the {needed} sites needed have answered.{advice}")
            else:
                until = f"for at most {duration(seconds)} more" if seconds else "while its transfer goes on"
                log.info(f"Waiting for {states}, {until}.")
        return False

    def _state_of(self, name: str, connected: set[str]) -> str:
        if name not in connected:
            return "not connected"
        if name in self.failures:
            return "awaits approval" if self.failures[name] is Code.AWAITING_APPROVAL else "to be asked again"
        return str(self._channel.grid.transfer(name) or "no answer yet")

    def _recruit(self) -> None:
        members, strangers = self._roster.members(), self._roster.voters - set(self._roster.described)
        if isinstance(self._request, Describe):
            self._ask(strangers | set(self._sites()))
            return
        for name in sorted(strangers - self._open.keys()):
            self._send(name, members[name], Describe(self._request.plan))
        self._ask(set(self._sites()) - strangers)
