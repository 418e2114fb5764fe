"""Whether a request is over and, if not, whom the job waits for, until when, and what would let it go on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from cxrfed.common.errors import Failure
from cxrfed.common.protocol.messages import Code
from cxrfed.server.federation.replies import Cause, Reason


@dataclass(frozen=True)
class QuorumPolicy:
    deadline: float = 3600.0
    quorum: int | None = None  # a majority of the training sites unless set; with 0, whoever answers
    silence: float = 120.0  # with a quorum in, a site that is silent this long is not waited for; a restart takes less
    strict: bool = False  # as in a simulation: a refusal or a bad reply ends the job


@dataclass(frozen=True, kw_only=True)
class SiteSnapshot:
    votes: bool = True  # it counts towards the quorum
    idle: bool = False  # it has joined the job, and this request is not for it
    asked: bool = True
    open: bool = False  # it has a message to answer
    answered: bool = False
    failure: Reason | None = None  # in this request
    left_out: Reason | None = None  # its last failure in the job, unless it has answered well since
    connected: bool = True
    silence: float = 0.0  # seconds for which it could have been heard from, and was not
    transferring: bool = False
    working_for: float = 0.0  # seconds since it connected, was asked or last moved a transfer


@dataclass(frozen=True, kw_only=True)
class QuerySnapshot:
    """How one request stands."""

    sites: Mapping[str, SiteSnapshot]
    policy: QuorumPolicy
    deadline: float  # seconds; the policy's, or fewer
    elapsed: float = 0.0
    needs_quorum: bool = True
    at_least: int = 1  # answers that the request needs, whatever the quorum
    min_contributors: int = 1  # that the job needs to learn anything
    in_round: bool = False
    takes_newcomers: bool = True  # a site that joins now would be asked


@dataclass(frozen=True, kw_only=True)
class Wait:
    """The log, `status`, the console and the notifications all tell of this record."""

    working: tuple[str, ...] = ()
    blocked: dict[str, Reason] = field(default_factory=dict)  # awaited sites that need a person
    seconds: float | None = None  # at most, for the blocked sites if there are any. None: no deadline ends it
    goes_on: bool = False  # after that time, with other sites
    short_of_quorum: bool = False
    # For a job that is stalled, what would be enough:
    lower_quorum: int | None = None
    invitations: int = 0

    @property
    def sites(self) -> list[str]:
        return sorted([*self.working, *self.blocked])

    @property
    def stalled(self) -> bool:
        return self.seconds is None


def _quorum(snapshot: QuerySnapshot, voters: int) -> int:
    """0 if whoever answers will do."""
    if not snapshot.needs_quorum or snapshot.policy.quorum == 0:
        return 0
    quorum = snapshot.policy.quorum or voters // 2 + 1
    if voters < (fewest := max(quorum, snapshot.at_least)):
        remedy = " for secure aggregation. Invite more" if fewest > quorum else ". Invite more or lower quorum"
        raise Failure(
            f"Only {voters} training sites are invited, and the run needs {fewest}{remedy}, then give the same command."
        )
    return quorum


def _answers_needed(snapshot: QuerySnapshot, voters: int, idle: int) -> int:
    """Idle sites count towards the quorum."""
    quorum = _quorum(snapshot, voters)
    return quorum and min(max(quorum - idle, snapshot.at_least), voters - idle)


def _obstacle(site: SiteSnapshot, policy: QuorumPolicy) -> Reason | None:
    """Why no answer can be expected of it. One that has hung must not hold the queue."""
    if not site.connected:
        return Cause.OFFLINE
    if site.failure or (site.left_out and not site.open):
        return site.failure or site.left_out
    return Cause.LATE if site.working_for > policy.deadline else None


def _is_awaited(site: SiteSnapshot, snapshot: QuerySnapshot) -> bool:
    """Even with a quorum in. The deadline does not cut a transfer that is still moving."""
    may_approve = site.failure is Code.AWAITING_APPROVAL and snapshot.needs_quorum
    has_time = snapshot.elapsed < snapshot.deadline or site.transferring
    return site.asked and (site.open or may_approve) and has_time and site.silence <= snapshot.policy.silence


def _wait(snapshot: QuerySnapshot, names: set[str], obstacles: Mapping[str, Reason], seconds: float | None) -> Wait:
    blocked = {name: obstacles[name] for name in sorted(names & obstacles.keys())}
    return Wait(
        working=tuple(sorted(names - blocked.keys())),
        blocked=blocked,
        seconds=None if seconds is None else max(0.0, seconds),
        goes_on=snapshot.needs_quorum and any(name not in obstacles for name in snapshot.sites),
    )


def decide(snapshot: QuerySnapshot) -> Wait | None:
    """None if the request is over. Raises Failure if too few sites are invited for it ever to be.

    It is over when every site has replied, gone silent or run past the deadline, but never short of a quorum. Outside
    a round, a request that only absent sites could serve ends at the deadline, if those present make a quorum.
    """
    sites, policy, left = snapshot.sites, snapshot.policy, snapshot.deadline - snapshot.elapsed
    voters = {name for name, site in sites.items() if site.votes}
    idle = {name for name in voters if sites[name].idle}
    present = {name for name in idle if sites[name].connected}
    lacking = {name for name in voters - present if not sites[name].answered}
    answered, needed = len(voters - present - lacking), _answers_needed(snapshot, len(voters), len(idle))
    awaited = {name for name, site in sites.items() if _is_awaited(site, snapshot)}
    obstacles = {name: why for name, site in sites.items() if not site.answered and (why := _obstacle(site, policy))}
    at_work, short = lacking - obstacles.keys(), answered < needed

    if short and present and not snapshot.in_round and answered + len(present) >= _quorum(snapshot, len(voters)):
        # A site that was gone for one whole deadline is not given another by each request.
        gone = {name for name in lacking if not sites[name].connected and sites[name].silence > snapshot.deadline}
        awaited |= {name for name in lacking - gone if sites[name].asked and left > 0}
        return replace(_wait(snapshot, awaited, obstacles, left), short_of_quorum=True) if awaited else None

    if (able := answered + len(at_work)) < needed:
        enough = (more for more in count(1) if able + more >= _answers_needed(snapshot, len(voters) + more, len(idle)))
        return replace(
            _wait(snapshot, awaited | lacking, obstacles, None),
            goes_on=False,
            short_of_quorum=True,
            lower_quorum=able + len(present) if able >= max(snapshot.at_least, snapshot.min_contributors) else None,
            invitations=next(enough) if snapshot.takes_newcomers or able >= snapshot.at_least else 0,
        )

    if not (short or awaited):
        return None
    # Enough sites are at work, so one that has declined holds nobody up, though it may be asked again.
    holding_up = {name: why for name, why in obstacles.items() if why in (Cause.OFFLINE, Code.AWAITING_APPROVAL)}
    limits = (
        left if sites[name].connected else min(left, policy.silence - sites[name].silence)
        for name in awaited & holding_up.keys()
    )
    wait = _wait(snapshot, awaited | at_work if short else awaited, holding_up, max(limits, default=left))
    return replace(wait, short_of_quorum=short)
