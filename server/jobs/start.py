"""The start of a job: which sums it hides, waiting for the sites, and refusing what cannot work."""

import logging

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.common.metrics.noisy import gives_a_figure
from cxrfed.common.privacy.accounting import schedule
from cxrfed.common.protocol.messages import MAX_SITES, Code, Plan
from cxrfed.common.protocol.sums import MIN_SECURE_SITES
from cxrfed.server.federation.contributors import announce_contributors, contributors
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Cause, Reason, explain
from cxrfed.server.jobs.checkpoint import Event, RunHistory
from cxrfed.server.jobs.thresholds import check_threshold

log = logging.getLogger(__name__)

_REMIND_SECONDS = 60.0
_POLL_SECONDS = 5.0
# In deviations of the noise. Below this, sites without any test patient would mostly seem to have a few.
_REAL_COUNT = 2.5


def fewest_contributors(settings: Settings) -> int:
    """To each part of a secure sum."""
    return 3 if settings.secure_aggregation is True else MIN_SECURE_SITES


def wants_secure_sums(settings: Settings, trainers: int) -> bool:
    if not settings.secure_aggregation or (settings.secure_aggregation == "auto" and trainers < MIN_SECURE_SITES):
        return False
    if trainers < fewest_contributors(settings):
        raise InputError(
            f"secure_aggregation=true: needs 3 training sites, and this run has {trainers}. Add sites, or leave the "
            "setting out. Secure aggregation is then used with two sites or more."
        )
    if trainers > MAX_SITES:
        raise InputError(
            f"Secure aggregation takes up to {MAX_SITES} training sites, and this run has {trainers}. Choose some "
            "with sites=[...], or add secure_aggregation=false."
        )
    return True


def describe_protection(plan: Plan) -> str:
    privacy = f"ε = {plan.privacy.epsilon:g} at δ = {plan.privacy.delta:g}" if plan.privacy.on else "off"
    hiding = "on" if plan.secure else "its rules apply, without the masks" if plan.min_contributors > 1 else "off"
    return f"Secure aggregation: {hiding}. Differential privacy: {privacy}."


def gather_contributors(federation: Federation) -> dict[str, Reason]:
    """While those that have joined can learn nothing, the training sites that may still join are waited for."""
    reminded = -np.inf
    while True:
        absent = federation.gather()
        awaited = [
            name
            for name, why in sorted(absent.items())
            if name in federation.roster.voters and why not in (Code.STUDY_REFUSED, Code.WITHDRAWN, Cause.REVOKED)
        ]
        if not awaited or contributors(federation).sites:
            federation.require_trainers()
            return absent
        if federation.clock.now() - reminded > _REMIND_SECONDS:
            reminded = federation.clock.now()
            log.info(
                f"Waiting for {', '.join(awaited)}: nothing can be learnt from the others alone. Start their clients, "
                "or cancel the job."
            )
        federation.progress.wait_until(awaited, None)
        federation.clock.sleep(_POLL_SECONDS)


def check_private_test(federation: Federation) -> None:
    """From the noisy counts, which have cost a twentieth of the budget."""
    plan, roster = federation.plan, federation.roster
    if not plan.privacy.on:
        return
    releases, held = schedule(plan.privacy, plan.rounds), {}
    least = _REAL_COUNT * releases.counts.noise_multiplier * len(plan.model.task.topics) ** 0.5
    for name, each in roster.descriptions.items():
        patients = np.array(each.films[2])
        held[name] = patients * (patients - each.set_aside > least), each.set_aside
    groups = [
        [held[name] for name in held.keys() & roster.voters],
        *([held[name]] for name in held.keys() - roster.voters),
    ]
    if not any(gives_a_figure(plan.model.task, group, releases.scores.noise_multiplier) for group in groups):
        raise InputError(
            f"privacy.epsilon={plan.privacy.epsilon:g}: the sites have too few test patients for any result to stand "
            "out from the noise, so the job has stopped after counting them. Raise privacy.epsilon, or add test "
            "patients or a site that is only tested on."
        )


def check_start(federation: Federation, settings: Settings) -> None:
    """Raises InputError if the run could give no model, or say nothing of it."""
    roster = federation.roster
    federation.progress.begin("waiting for the sites")
    gather_contributors(federation)
    check_threshold(settings, roster)
    held = "patients, give or take noise," if settings.privacy.on else "films"
    if sites := sorted(contributors(federation).sites):
        films = np.sum([roster.films_by_site("train")[name] for name in sites], axis=0)
        log.info(f"Training on {settings.task.total(films):,} {held} at {', '.join(sites)}.")
    announce_contributors(federation)
    check_private_test(federation)


def note_withdrawals(federation: Federation, history: RunHistory, failures: dict[str, Reason]) -> None:
    invited = {name: member.node_id for name, member in federation.roster.members().items()}
    left: dict[str, Reason] = {
        name: Cause.REVOKED for name, node_id in history.invited.items() if invited.get(name) != node_id
    }
    noted = {(event.site, event.why) for event in history.withdrawals}
    left |= {name: why for name, why in failures.items() if why is Code.WITHDRAWN and (name, explain(why)) not in noted}
    history.withdrawals += [Event(len(history.rounds), explain(why), name) for name, why in sorted(left.items())]
    history.invited = invited
