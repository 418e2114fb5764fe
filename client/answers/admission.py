"""Holding the coordinator to the hospital's policy."""

from fnmatch import fnmatch

from cxrfed.client.config.policy import IN_POLICY, Policy
from cxrfed.client.refusal import Refuse
from cxrfed.common.config.settings import MAX_PRIVATE_STEPS
from cxrfed.common.errors import InputError
from cxrfed.common.fields import HF
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.parsing.loading import named_backbone
from cxrfed.common.privacy import accounting
from cxrfed.common.protocol.messages import (
    Code,
    CountPatients,
    Describe,
    FrozenWeights,
    KeyShare,
    Mask,
    Plan,
    Request,
    Scoring,
    StartSum,
    Unmask,
)


def _check_privacy(plan: Plan, policy: Policy) -> None:
    privacy = plan.privacy
    if not privacy.epsilon:
        if policy.require_dp or policy.epsilon_limit:
            raise Refuse(Code.NEEDS_DP)
        return
    if plan.rounds * privacy.steps > MAX_PRIVATE_STEPS:
        raise Refuse(Code.BAD_REQUEST, "too many steps")
    # At the site's own δ, so that a laxer one cannot make a run look cheaper.
    epsilon = privacy.epsilon
    if privacy.delta != policy.delta:
        epsilon = accounting.epsilon(accounting.schedule(privacy, plan.rounds).cost, policy.delta)
    if epsilon > policy.max_run_epsilon:
        raise Refuse(Code.POLICY_EPSILON, f"To allow ε = {epsilon:.3g}, raise `max_run_epsilon` {IN_POLICY}.")


def _architecture(backbone: str) -> str:
    """In a timm name, a dot begins that of the weights."""
    return backbone if backbone.startswith(HF) else backbone.partition(".")[0]


def _check_model(plan: Plan, policy: Policy) -> None:
    backbone = plan.model.backbone
    side = plan.model.preprocessing.side
    if policy.models is not None and not any(
        fnmatch(_architecture(backbone), _architecture(named_backbone(name))) for name in policy.models
    ):
        raise Refuse(Code.POLICY_MODEL, f"To allow {backbone}, add it to `models` {IN_POLICY}.")
    if side > (policy.max_side or side):
        raise Refuse(Code.POLICY_SIDE, f"To allow {side} pixels a side, raise `max_side` {IN_POLICY}.")
    try:
        check_backbone(plan.model)
    except InputError as error:
        raise Refuse(Code.NO_MODEL, str(error)) from None


def check_plan(plan: Plan, policy: Policy) -> None:
    """A count runs no model, and only a training job has epochs."""
    if plan.study.job != "count":
        _check_model(plan, policy)
    epochs = plan.recipe.epochs
    if plan.study.job == "train" and epochs > (policy.max_epochs or epochs):
        raise Refuse(Code.POLICY_EPOCHS, f"To allow {epochs} epochs, raise `max_epochs` {IN_POLICY}.")
    if plan.study.job == "count" and plan.privacy.on:
        raise Refuse(Code.BAD_REQUEST, "a count is exact, so it cannot be private")
    _check_privacy(plan, policy)


def _is_part_of_a_test(request: Request) -> bool:
    work = request.work if isinstance(request, StartSum) else request
    if isinstance(work, Scoring):
        return work.split == "test"
    return isinstance(work, Describe | FrozenWeights | KeyShare | Mask | Unmask)


def check_request(request: Request) -> None:
    """Approving a count or a test is no consent to training."""
    job = request.plan.study.job
    if isinstance(request, CountPatients) != (job == "count") or (
        job == "evaluate" and not _is_part_of_a_test(request)
    ):
        raise Refuse(Code.BAD_REQUEST, f"{type(request).__name__} is no part of a job of the kind {job}")
