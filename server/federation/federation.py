"""The sites, as a job or a strategy sees them."""

import logging
from typing import Any

import numpy as np

from cxrfed.common.errors import InputError
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol import fixed_point
from cxrfed.common.protocol.held_weights import apply_change, quantize
from cxrfed.common.protocol.masks import withheld_parts
from cxrfed.common.protocol.messages import Code, Describe, FrozenWeights, Plan, Request, Summed, Train, Weights
from cxrfed.common.protocol.sums import MIN_SECURE_SITES, SumFormat, sum_format, summand
from cxrfed.common.protocol.vector import Layout
from cxrfed.server.federation.checks import ReplyChecks, declared_weights
from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.held_weights import HeldWeights
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.queries import Channel, Query, Sites
from cxrfed.server.federation.replies import Cause, Failed, Reason, Replies, Sum
from cxrfed.server.federation.roster import Roster
from cxrfed.server.federation.secagg import SecureAggregator
from cxrfed.server.federation.waiting import QuorumPolicy
from cxrfed.server.transport.grid import SiteGrid

log = logging.getLogger(__name__)


class Federation:
    def __init__(
        self,
        grid: SiteGrid,
        plan: Plan,
        model: Classifier,
        policy: QuorumPolicy,
        progress: Progress,
        clock: Clock | None = None,
        *,
        chosen: tuple[str, ...] | None = None,
        sites_hold_weights: bool = False,
        opened: float | None = None,
    ) -> None:
        """`opened` is when, by the clock, sites could first connect, if that was before now."""
        self.plan, self.model, self.layout = plan, model, Layout(model)
        self.roster, self.progress, self.clock = Roster(grid, chosen), progress, clock or Clock()
        held_weights = HeldWeights() if sites_hold_weights else None
        opened = self.clock.now() if opened is None else opened
        checks = ReplyChecks(plan, model, self.layout)
        self._channel = Channel(
            grid, self.roster, checks, policy, progress, self.clock, held_weights, opened, self._frozen_weights
        )
        grid.limit_replies(checks.largest_reply)

    def _frozen_weights(self) -> FrozenWeights:
        stages = dict(zip(self.plan.frozen, self.model.stages)).values()
        return FrozenWeights(self.plan, tuple(stage.frozen_vector() for stage in stages))

    def query(self, request: Request, sites: Sites, *, quorum: bool = True) -> Replies:
        """Without `quorum`, it goes on with whoever answers, even nobody."""
        query = Query(self._channel, request, sites, quorum=quorum)
        return Replies(dict(query), query.failures)

    def quantized(self, before: np.ndarray, after: np.ndarray, round: int) -> np.ndarray:
        """`after`, rounded so that a site which holds `before` needs only 8 bits a parameter to make it."""
        if not np.isfinite(after).all():
            return after
        held = Weights(self.layout.digest, before)
        change = quantize(held, after, self.layout, np.random.default_rng([self.plan.seed, round]))
        result = apply_change(held, change, self.layout)
        if self._channel.held_weights:
            self._channel.held_weights.changes.use(result.fingerprint(), change)
        return result.vector

    def gather(self) -> dict[str, Reason]:
        """Has new members describe themselves, and says why any has not. The first time, it waits for a quorum."""
        roster, request = self.roster, Describe(self.plan)
        asked = roster.members().keys() - roster.described
        if not roster.described:
            query = Query(self._channel, request, asked, at_least=MIN_SECURE_SITES if self.plan.secure else 1)
        else:
            if not self.plan.privacy.on:
                # These may have added films, and no other reply of theirs would show it.
                asked |= roster.voters - set(roster.trainers)
            query = Query(self._channel, request, asked, quorum=False, latecomers=True)
        list(query)
        return {
            name: Cause.NOT_JOINED if why is Cause.LATE else why
            for name, why in query.failures.items()
            if name not in roster.described
        }

    def require_trainers(self) -> None:
        if not self.roster.trainers:
            raise InputError("No site has enough training patients. Add films, or invite another site.")
        strangers = self.roster.voters - set(self.roster.described)
        if self.plan.secure and len(self.roster.trainers) + len(strangers) < MIN_SECURE_SITES:
            raise InputError(
                f"Only {self.roster.trainers[0]} has enough training patients, and secure aggregation needs two such "
                "sites. Start a run with secure_aggregation=false, or invite another site and give the same command."
            )

    def sum(self, request: Summed, sites: Sites, *, quorum: bool = True) -> Sum | Failed:
        """The sum of the sites' replies: a secure one if the plan says so, and then never an open one."""
        form = sum_format(request, self.model, self.layout)
        if not self.plan.secure:
            return self._open_sum(request, form, sites, quorum)
        total = SecureAggregator(self._channel, request, form).sum(lambda: self._enough_to_mask(sites), wait=quorum)
        if isinstance(total, Sum) and not self._is_sound(request, total):
            return Failed(Cause.FAILED_CHECKS, total.failures)
        return total

    def _enough_to_mask(self, sites: Sites) -> set[str]:
        """Sites that contribute nothing can still help to mask parts whose contributors let them be seen."""
        trainers = set(self.roster.trainers)
        asked = trainers.intersection(sites() if callable(sites) else sites)
        return asked if len(asked) >= MIN_SECURE_SITES else trainers

    def _is_sound(self, request: Summed, total: Sum) -> bool:
        return self._channel.checks.sum_is_sound(request, total.vector, total.total_weights)

    def _open_sum(self, request: Summed, form: SumFormat, sites: Sites, quorum: bool) -> Sum | Failed:
        """It rounds as a secure sum does, and withholds what the plan would, so that masking changes no model."""
        asked, totals = sorted(sites() if callable(sites) else sites), np.ones(form.parts)
        rounds = len(self.roster.trainers) >= MIN_SECURE_SITES
        if isinstance(request, Train) and asked:
            declared = (declared_weights(request, self.roster.descriptions[name]) for name in asked)
            totals = np.sum(list(declared), axis=0)
        scale = fixed_point.scales(form, totals)
        exact: Any = 0
        rounded: Any = 0
        weights: dict[str, np.ndarray] = {}
        too_large: dict[str, Reason] = {}
        query = Query(
            self._channel, request, sites, quorum=quorum, at_least=min(self.plan.min_contributors, 2), any_order=rounds
        )
        for name, reply in query:
            part = summand(request, reply, self.layout)
            if rounds:
                try:
                    fixed_point.check_range(part, form)
                except fixed_point.OutOfRange:
                    too_large[name] = Code.OUT_OF_RANGE
                    self._channel.report(name, Code.OUT_OF_RANGE)
                    continue
                rounded += fixed_point.to_integers(part.vector, scale)
            exact += part.vector
            weights[name] = part.part_weights
        failures = query.failures | too_large
        if not weights:
            return Failed(Cause.TOO_FEW, failures)
        # The rounding was made to fit all that were asked.
        vector = rounded / scale if rounds and sorted(weights) == asked else exact
        needed = np.array([self.roster.descriptions[name].min_contributors for name in weights])
        withheld = withheld_parts(np.array(list(weights.values())), needed)
        seen = {name: each * ~withheld for name, each in weights.items()}
        if withheld.any():
            if not any(each[: form.essential].any() for each in seen.values()):
                return Failed(Cause.TOO_FEW, failures)
            vector = vector * ~withheld[form.part_of]
        return Sum(vector, seen, withheld, failures)
