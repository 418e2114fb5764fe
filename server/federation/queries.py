"""Putting one request to the sites, and collecting their replies for as long as `waiting.decide` says."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flwr.app import Message, RecordDict

from cxrfed.common.protocol import wire
from cxrfed.common.protocol.held_weights import weights_of, with_weights
from cxrfed.common.protocol.messages import Code, Describe, Description, FrozenWeights, Refusal, Reply, Request
from cxrfed.common.terminal import duration
from cxrfed.server.federation.checks import ReplyChecks
from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.held_weights import HeldWeights
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.replies import Cause, Reason, SiteFailed, explain
from cxrfed.server.federation.roster import Roster
from cxrfed.server.federation.waiting import QuerySnapshot, QuorumPolicy, SiteSnapshot, Wait, decide
from cxrfed.server.transport.grid import Member, SiteGrid

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 10
_FIRST_REMINDER_SECONDS = 5  # if a site is not connected
_REMIND_SECONDS = 60
# A site that is connected describes itself at once, unless it is still reading its films; then it joins a later round.
_LATECOMER_SECONDS = 5.0
_NEVER_EXPIRES = 10 * 365 * 86400.0
_BRIEFLY: dict[Reason, str] = {
    Cause.OFFLINE: "not connected",
    Cause.LATE: "past the deadline",
    Code.AWAITING_APPROVAL: "awaits approval",
}

# A function is asked again as members come and go, so that a replacement can stand in.
Sites = Collection[str] | Callable[[], Collection[str]]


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
    frozen_weights: Callable[[], FrozenWeights]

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

    While it is short of its quorum, sites that failed are asked again and new members are let in.
    """

    def __init__(
        self,
        channel: Channel,
        request: Request,
        sites: Sites,
        *,
        quorum: bool = True,
        at_least: int = 1,
        latecomers: bool = False,
        any_order: bool = False,
        for_site: Callable[[str], Request] | None = None,
    ) -> None:
        """Replies come in the order of the sites' names or, with `any_order`, as they arrive, so that none is held.

        `for_site` gives each site's own part of the request, if the sites need different parts.
        A look for `latecomers` is brief, and leaves whatever the job waits for as it is.
        """
        self.failures: dict[str, Reason] = {}
        self._channel, self._roster, self._request = channel, channel.roster, request
        self._sites = sites if callable(sites) else lambda: sites
        self._quorum, self._at_least, self._any_order, self._for_site = quorum, at_least, any_order, for_site
        self._latecomers, self._takes_newcomers = latecomers, callable(sites) or isinstance(request, Describe)
        self._deadline = min(_LATECOMER_SECONDS, channel.policy.deadline) if latecomers else channel.policy.deadline
        self._weights = weights_of(request)
        self._fingerprint = self._weights.fingerprint() if self._weights and channel.held_weights else ""
        self._encoded: dict[object, RecordDict] = {}
        self._open: dict[str, _Open] = {}
        self._ready: dict[str, Reply] = {}
        self._doubted: dict[str, Reply] = {}  # until their site has described itself again
        self._answered: set[str] = set()
        self._resent: set[tuple[str, Reason]] = set()
        self._asked: set[str] = set()
        self._working_since: dict[str, float] = {}
        self._started = self._asked_at = self._reminded_at = channel.clock.now()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        channel = self._channel
        self._ask(self._sites())
        try:
            while True:
                self._collect()
                members = self._roster.members()
                self._drop_revoked(members)
                while self._ready and (self._any_order or all(min(self._ready) < name for name in self._open)):
                    yield min(self._ready), self._ready.pop(min(self._ready))
                now = channel.clock.now()
                wait = decide(self._snapshot(members, now))
                if not self._latecomers:
                    channel.progress.note_wait(wait)
                if wait is None:
                    break
                self._ask_again(wait, now)
                self._remind(wait, now)
        finally:
            channel.grid.withdraw(each.message_id for each in self._open.values())
        connected = channel.grid.connected()
        for name in sorted(self._open.keys() & self._asked):
            if channel.held_weights:
                channel.held_weights.forget(name)
            if name not in self.failures:
                late = Cause.NOT_JOINED if self._latecomers and name not in self._roster.described else Cause.LATE
                self._fail(name, late if name in connected else Cause.OFFLINE)
        channel.progress.tested_only = set(self._roster.described) - set(self._roster.trainers)
        yield from sorted(self._ready.items())

    def _ask(self, names: Collection[str]) -> None:
        members = self._roster.members()
        for name in sorted((set(names) & members.keys()) - self._open.keys() - self._answered):
            self._asked.add(name)
            self._send(name, members[name], self._request)

    @cached_property
    def _frozen(self) -> FrozenWeights:
        return self._channel.frozen_weights()

    @cached_property
    def _frozen_content(self) -> RecordDict:
        return wire.encode(self._frozen)

    def _content(self, name: str, request: Request) -> RecordDict:
        if isinstance(request, FrozenWeights):
            return self._frozen_content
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

    def _take_back(self, name: str) -> None:
        self.failures.pop(name, None)
        self._channel.progress.take_back(name)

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
        if isinstance(reply, Refusal) and flaw is not Code.NEEDS_FROZEN and held_weights:
            held_weights.forget(name)
        if name in self._doubted:
            reply = self._doubted.pop(name)
            self._settle(name, reply, flaw or self._flaw(name, self._request, reply))
        elif isinstance(sent.request, FrozenWeights) and not flaw:
            self._ask([name])
        elif sent.request is not self._request:
            if flaw:
                self._fail(name, flaw)
            else:
                self._take_back(name)
                self._ask(set(self._sites()) - self.failures.keys())
        elif flaw is Code.UNKNOWN_WEIGHTS and (name, flaw) not in self._resent:
            self._resent.add((name, flaw))
            self._ask([name])
        elif flaw is Code.NEEDS_FROZEN and (name, flaw) not in self._resent:
            self._resent.add((name, flaw))
            self._send(name, sent.member, self._frozen)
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
            self._take_back(name)
        # Asking again cannot help a site whose ε is spent, so it is not waited for.
        if flaw in (None, Code.RUN_SPENT):
            self._answered.add(name)

    def _drop_revoked(self, members: dict[str, Member]) -> None:
        gone = {name for name, sent in self._open.items() if members.get(name) != sent.member}
        for name in sorted(gone | (self._ready.keys() - members.keys())):
            if name in self._open:
                self._channel.grid.withdraw([self._open.pop(name).message_id])
            self._ready.pop(name, None)
            self._doubted.pop(name, None)
            self._answered.discard(name)
            self._fail(name, Cause.REVOKED)

    def _snapshot(self, members: Collection[str], now: float) -> QuerySnapshot:
        channel, grid = self._channel, self._channel.grid
        voters, connected = self._roster.voters, set(grid.connected())
        idle = set(self._roster.described) - self._asked - set(self._sites())
        moving = {name for name in self._open if grid.transfer(name)}
        self._working_since = {
            name: now if name in moving else self._working_since.get(name, now)
            for name in connected - self.failures.keys()
        }
        sites = {
            name: SiteSnapshot(
                votes=name in voters,
                idle=name in idle,
                asked=name in self._asked,
                open=name in self._open,
                answered=name in self._answered,
                failure=self.failures.get(name),
                left_out=channel.progress.left_out.get(name),
                connected=name in connected,
                silence=min(grid.silent_for(name), now - channel.opened),
                transferring=name in moving,
                working_for=now - self._working_since.get(name, now),
            )
            for name in members
        }
        return QuerySnapshot(
            sites=sites,
            policy=channel.policy,
            deadline=self._deadline,
            elapsed=now - self._started,
            needs_quorum=self._quorum,
            at_least=self._at_least,
            min_contributors=self._request.plan.min_contributors,
            in_round=channel.progress.in_round,
            takes_newcomers=self._takes_newcomers,
        )

    def _ask_again(self, wait: Wait, now: float) -> None:
        if now - self._asked_at > _ASK_AGAIN_SECONDS:
            self._asked_at = now
            if self._quorum:
                self._ask({name for name in self._asked if self.failures.get(name) is Code.AWAITING_APPROVAL})
            if wait.short_of_quorum:
                self._recruit()

    def _remind(self, wait: Wait, now: float) -> None:
        is_first = self._reminded_at == self._started and Cause.OFFLINE in wait.blocked.values()
        pause = min(_FIRST_REMINDER_SECONDS if is_first else _REMIND_SECONDS, self._deadline)
        if now - self._reminded_at <= pause or self._channel.policy.strict or self._latecomers:
            return
        self._reminded_at = now
        states = {name: _BRIEFLY.get(why, "to be asked again") for name, why in wait.blocked.items()}
        states = states or {name: str(self._channel.grid.transfer(name) or "no answer yet") for name in wait.working}
        whom = f"Waiting for {', '.join(f'{name} ({state})' for name, state in states.items())}"
        if wait.seconds is None:
            log.info(f"{whom}. Too few sites can answer, so no deadline ends this wait.")
        elif wait.seconds:
            log.info(f"{whom}, for at most {duration(wait.seconds)} more.")
        else:
            log.info(f"{whom}, {'until enough have answered' if wait.short_of_quorum else 'while a transfer goes on'}.")

    def _recruit(self) -> None:
        members, strangers = self._roster.members(), self._roster.voters - set(self._roster.described)
        if isinstance(self._request, Describe):
            self._ask(strangers | set(self._sites()))
            return
        for name in sorted(strangers - self._open.keys()):
            self._send(name, members[name], Describe(self._request.plan))
        self._ask(set(self._sites()) - strangers)
