"""Whom a request waits for, as a table."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.common.errors import Failure
from cxrfed.common.protocol.messages import Code
from cxrfed.server.federation.replies import Cause
from cxrfed.server.federation.waiting import QuerySnapshot, QuorumPolicy, SiteSnapshot, Wait, decide

DONE = SiteSnapshot(answered=True)
BUSY = SiteSnapshot(open=True)
UPLOADING = SiteSnapshot(open=True, transferring=True)
HUNG = SiteSnapshot(open=True, working_for=601)
SILENT = SiteSnapshot(open=True, connected=False, silence=20)
GONE = SiteSnapshot(open=True, connected=False, silence=121)
LONG_GONE = SiteSnapshot(open=True, connected=False, silence=601)
UNAPPROVED = SiteSnapshot(failure=Code.AWAITING_APPROVAL)
REFUSES = SiteSnapshot(failure=Code.STUDY_REFUSED)
ASKED_AGAIN = SiteSnapshot(failure=Code.STUDY_REFUSED, open=True)
REFUSED_BEFORE = SiteSnapshot(asked=False, left_out=Code.STUDY_REFUSED)
LATE_BEFORE = SiteSnapshot(open=True, left_out=Cause.LATE)
NEWCOMER = SiteSnapshot(asked=False)
IDLE = SiteSnapshot(idle=True, asked=False)
EXTERNAL = SiteSnapshot(votes=False, answered=True)
OFFLINE, REFUSED, AWAITING = Cause.OFFLINE, Code.STUDY_REFUSED, Code.AWAITING_APPROVAL


def snapshot(sites, quorum=None, **facts):
    return QuerySnapshot(sites=dict(zip("abcdefgh", sites)), policy=QuorumPolicy(600, quorum), deadline=600, **facts)


def timed(seconds, working="", short=False, goes_on=True, **blocked):
    return Wait(working=tuple(working), blocked=blocked, seconds=seconds, goes_on=goes_on, short_of_quorum=short)


def stalled(lower_quorum, invitations, working="", **blocked):
    remedies = {"lower_quorum": lower_quorum, "invitations": invitations}
    return Wait(working=tuple(working), blocked=blocked, short_of_quorum=True, **remedies)


TABLE = {
    "all have answered": (snapshot([DONE, DONE]), None),
    "all are at work": (snapshot([BUSY, BUSY], elapsed=100), timed(500, "ab", short=True)),
    "a quorum waits for one at work": (snapshot([DONE, DONE, BUSY], elapsed=100), timed(500, "c")),
    "but not past the deadline": (snapshot([DONE, DONE, BUSY], elapsed=600), None),
    "unless its transfer moves": (snapshot([DONE, DONE, UPLOADING], elapsed=700), timed(0, "c")),
    "a silent site has two minutes": (snapshot([DONE, DONE, SILENT]), timed(100, c=OFFLINE)),
    "and no more": (snapshot([DONE, DONE, GONE]), None),
    "its time is known before the others answer": (snapshot([BUSY, BUSY, SILENT]), timed(100, "ab", True, c=OFFLINE)),
    "one that is gone is not named": (snapshot([BUSY, BUSY, GONE]), timed(600, "ab", short=True)),
    "approval is awaited": (snapshot([BUSY, DONE, UNAPPROVED], elapsed=1), timed(599, "a", True, c=AWAITING)),
    "until the deadline": (snapshot([DONE, DONE, UNAPPROVED], elapsed=600), None),
    "but not for the hand-over": (snapshot([DONE, UNAPPROVED], needs_quorum=False), None),
    "a refusal holds nobody up": (snapshot([BUSY, BUSY, REFUSES]), timed(600, "ab", short=True)),
    "nor when it is asked again": (snapshot([BUSY, BUSY, ASKED_AGAIN]), timed(600, "abc", short=True)),
    "nor in a later round": (snapshot([BUSY, BUSY, REFUSED_BEFORE], in_round=True), timed(600, "ab", short=True)),
    "but it is no help either": (snapshot([DONE, GONE, REFUSED_BEFORE]), stalled(1, 2, b=OFFLINE, c=REFUSED)),
    "a site that was late gets its turn": (snapshot([DONE, LATE_BEFORE]), timed(600, "b", short=True)),
    "a newcomer can make the quorum": (snapshot([DONE, GONE, NEWCOMER]), timed(600, "c", short=True)),
    "a hung site stalls": (snapshot([DONE, HUNG], elapsed=601), stalled(1, 1, b=Cause.LATE)),
    "those at work count": (snapshot([BUSY, DONE, REFUSES], quorum=3), stalled(2, 1, "a", c=REFUSED)),
    "a test site does not": (snapshot([GONE, EXTERNAL]), stalled(None, 2, a=OFFLINE)),
    "no quorum is lower than a secure sum": (snapshot([DONE, REFUSES], at_least=2), stalled(None, 1, b=REFUSED)),
    "or than the contributors": (snapshot([DONE, DONE, GONE], 3, min_contributors=3), stalled(None, 1, c=OFFLINE)),
    "idle sites make the quorum": (snapshot([DONE, IDLE, IDLE]), None),
    "only an absent site could serve": (snapshot([GONE, IDLE, IDLE], elapsed=60), timed(540, short=True, a=OFFLINE)),
    "that is skipped at the deadline": (snapshot([GONE, IDLE, IDLE], elapsed=600), None),
    "and at once the next time": (snapshot([LONG_GONE, IDLE, IDLE]), None),
    "but never in a round": (
        snapshot([GONE, IDLE, IDLE], in_round=True, takes_newcomers=False),
        stalled(None, 0, a=OFFLINE),
    ),
    "a count goes on with anyone": (snapshot([DONE, SILENT, SILENT], 0), timed(100, b=OFFLINE, c=OFFLINE)),
    "but not with nobody": (snapshot([SILENT, UNAPPROVED], 0), timed(600, goes_on=False, a=OFFLINE, b=AWAITING)),
    "a secure sum may start again": (
        snapshot([DONE, SILENT], needs_quorum=False),
        timed(100, "", False, False, b=OFFLINE),
    ),
}


@pytest.mark.parametrize("case", TABLE)
def test_decide(case):
    situation, expected = TABLE[case]
    assert decide(situation) == expected


@pytest.mark.parametrize(
    ("facts", "remedy"), [({"quorum": 2}, "lower quorum"), ({"at_least": 2}, "secure aggregation")]
)
def test_too_few_invited_sites_end_the_job(facts, remedy):
    with pytest.raises(Failure, match=f"Only 1 training sites are invited, and the run needs 2.*{remedy}"):
        decide(snapshot([DONE, EXTERNAL], **facts))


STATES = st.sampled_from([DONE, BUSY, HUNG, SILENT, GONE, GONE, UNAPPROVED, REFUSES, REFUSED_BEFORE, IDLE])


@given(st.lists(STATES, min_size=3, max_size=4), st.sampled_from([None, 2, 3]), st.integers(1, 2))
def test_each_remedy_ends_the_stall_and_no_fewer_invitations_do(sites, quorum, at_least):
    def is_stalled(sites, quorum):
        policy = QuorumPolicy(600, quorum)
        named = {str(index): site for index, site in enumerate(sites)}
        wait = decide(QuerySnapshot(sites=named, policy=policy, deadline=600, at_least=at_least, in_round=True))
        return wait if wait and wait.stalled else None

    if wait := is_stalled(sites, quorum):
        assert wait.blocked and not (wait.lower_quorum and is_stalled(sites, wait.lower_quorum))
        assert not is_stalled(sites + [BUSY] * wait.invitations, quorum)
        assert is_stalled(sites + [BUSY] * (wait.invitations - 1), quorum)
