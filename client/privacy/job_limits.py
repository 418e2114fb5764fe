"""A job may ask only for what its kind needs: approving a count or a test is no consent to training."""

from cxrfed.client.privacy.refusal import Refuse
from cxrfed.common.protocol.messages import (
    Code,
    CountPatients,
    Describe,
    KeyShare,
    Mask,
    Request,
    Scoring,
    StartSum,
    Unmask,
)


def _is_part_of_a_test(request: Request) -> bool:
    work = request.work if isinstance(request, StartSum) else request
    if isinstance(work, Scoring):
        return work.split == "test"
    return isinstance(work, Describe | KeyShare | Mask | Unmask)


def check_request(request: Request) -> None:
    job = request.plan.study.job
    if isinstance(request, CountPatients) != (job == "count") or (
        job == "evaluate" and not _is_part_of_a_test(request)
    ):
        raise Refuse(Code.BAD_REQUEST, f"{type(request).__name__} is no part of a job of the kind {job}")
