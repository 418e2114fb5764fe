"""The coordinator's side of a secure sum: Bonawitz et al.'s four exchanges."""

import logging
import secrets
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from cxrfed.common.privacy import shamir
from cxrfed.common.protocol import fixed_point, masks
from cxrfed.common.protocol.messages import Code, Keys, KeyShare, Mask, Request, StartSum, Summed, Unmask
from cxrfed.common.protocol.sums import MIN_SECURE_SITES, SumFormat
from cxrfed.server.federation.queries import Channel, Query, Sites
from cxrfed.server.federation.replies import Cause, Failed, Reason, Sum

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
# Drop-outs with all but this share of a part's weight would leave the others' changes too coarsely rounded.
_LEAST_WEIGHT_LEFT = 1 / 16


class _TooFew(Exception):
    pass


def _require(enough: object) -> None:
    if not enough:
        raise _TooFew


class SecureAggregator:
    def __init__(self, channel: Channel, work: Summed, form: SumFormat) -> None:
        self._channel, self._work, self._form = channel, work, form
        self._failures: dict[str, Reason] = {}
        self._members: dict[str, Keys] = {}
        self._dropped_out = False

    def sum(self, sites: Sites, *, wait: bool) -> Sum | Failed:
        """With `wait`, it starts again for as long as the sum lacks sites that may come back."""
        pause = _FIRST_PAUSE
        while True:
            try:
                return self._attempt(sites, wait)
            except _TooFew:
                reasons = set(self._failures.values())
            if Code.ALREADY_SUMMED in reasons:
                return Failed(Cause.SUMMED_BEFORE, self._failures)
            may_return = reasons - {Code.RUN_SPENT, Cause.REVOKED}
            if not (may_return and wait) and not (self._dropped_out and (wait or pause == _FIRST_PAUSE)):
                return Failed(Cause.TOO_FEW, self._failures)
            log.info(
                f"Without {', '.join(sorted(self._failures))} the secure sum has too few sites. Starting it again."
            )
            self._channel.progress.wait_until(self._failures, None)
            self._channel.clock.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _exchange(
        self, request: Request, among: Collection[int], for_site: Callable[[str], Request] | None = None
    ) -> Iterator[tuple[int, Any]]:
        names = list(self._members)
        asked = [names[index] for index in among]
        query = Query(self._channel, request, asked, quorum=False, any_order=True, for_site=for_site)
        answered = set()
        for name, reply in query:
            answered.add(name)
            yield names.index(name), reply
        lost = {names[index] for index in among} - answered
        self._failures |= dict.fromkeys(lost, Cause.REVOKED) | query.failures
        self._dropped_out |= bool(lost)

    def _attempt(self, sites: Sites, wait: bool) -> Sum | Failed:
        plan, attempt, checks = self._work.plan, secrets.token_hex(16), self._channel.checks
        checks.summing = self._form
        start = Query(self._channel, StartSum(plan, attempt, self._work), sites, quorum=wait, at_least=MIN_SECURE_SITES)
        self._members, self._failures, self._dropped_out = dict(start), start.failures, False
        count, enough = len(self._members), masks.needed(len(self._members))
        _require(count >= enough)
        keys = np.stack([each.keys for each in self._members.values()])
        weights = np.stack([each.part_weights for each in self._members.values()])
        needed = np.array([each.min_contributors for each in self._members.values()])

        def withheld(among: list[int]) -> np.ndarray:
            return masks.withheld_parts(weights[among], needed[among])

        def require_use(among: list[int]) -> None:
            """Some part must be left to see, unless none had anything to hide."""
            _require(len(among) >= enough)
            hidden = withheld(among)[: self._form.essential]
            _require(not hidden.any() or (weights[among, : len(hidden)].any(axis=0) & ~hidden).any())

        require_use(list(range(count)))
        share = KeyShare(plan, attempt, tuple(self._members), keys, weights, tuple(needed.tolist()))
        sealed = dict(self._exchange(share, range(count)))
        senders = sorted(sealed)
        require_use(senders)

        mask = Mask(plan, attempt, tuple(senders), np.stack([sealed[index].shares for index in senders]))
        survivors, words = self._add_masked(mask)
        require_use(survivors)
        _require(not (withheld(survivors) & ~withheld(senders)).any())
        sent_weights, kept_weights = weights[senders].sum(axis=0), weights[survivors].sum(axis=0)
        _require((kept_weights >= _LEAST_WEIGHT_LEFT * sent_weights).all())

        checks.senders = len(senders)
        unmask = Unmask(plan, attempt, tuple(survivors))
        revealed = {index: reply.shares for index, reply in self._exchange(unmask, survivors)}
        _require(len(revealed) >= masks.threshold(count))
        try:
            _unmask(words, keys, senders, survivors, dict(islice(revealed.items(), masks.threshold(count))))
        except OverflowError:
            return Failed(Cause.FALSE_SHARES, self._failures)
        if (integers := fixed_point.from_words(words, self._form)) is None:
            return Failed(Cause.FAILED_CHECKS, self._failures)
        names, hidden = list(self._members), withheld(senders)
        seen = {names[index]: weights[index] * ~hidden for index in survivors}
        return Sum(integers / fixed_point.scales(self._form, sent_weights), seen, hidden, self._failures)

    def _add_masked(self, request: Mask) -> tuple[list[int], fixed_point.Words]:
        """`request` holds the sealed shares of all members. Each is sent only its own."""
        names = list(self._members)

        def for_site(name: str) -> Mask:
            return replace(request, sealed=request.sealed[:, names.index(name)].copy())

        narrow = int(self._form.narrow.sum())
        words = np.zeros(len(self._form.narrow) - narrow + 1, np.uint64), np.zeros(narrow, np.uint32)
        survivors = []
        for index, reply in self._exchange(request, request.senders, for_site):
            survivors.append(index)
            for total, part in zip(words, fixed_point.unpack(reply)):
                total += part
        return sorted(survivors), words


def _unmask(
    words: fixed_point.Words,
    keys: np.ndarray,
    senders: list[int],
    survivors: list[int],
    revealed: dict[int, np.ndarray],
) -> None:
    for sender, secret in zip(senders, shamir.combine(revealed)):
        if sender in survivors:
            masks.apply_mask(words, secret, add=False)
        else:
            for other in survivors:
                masks.apply_mask(words, masks.agree(secret, keys[other, 1], "mask"), add=sender < other)
