"""Giving a finished run's model to that run's members, and to nobody else."""

import logging

from cxrfed.common.models.folder import load_model
from cxrfed.common.protocol.messages import Code, Describe, Finish, Weights
from cxrfed.common.protocol.vector import to_vector
from cxrfed.server.federation.federation import Federation
from cxrfed.server.jobs.run_folder import RunFolder

log = logging.getLogger(__name__)

_DECLINED = (Code.WITHDRAWN, Code.STUDY_REFUSED)


def hand_over(federation: Federation, folder: RunFolder) -> None:
    federation.progress.begin("handing over the model")
    record, invited = folder.record(), federation.roster.members()
    if record.members is None:
        # A run that ended before its members were recorded names them in its results.
        members = invited.keys() & folder.results().data.keys()
    else:
        members = {name for name, member in invited.items() if record.members.get(name) == member.node_id}
    model, stored = load_model(folder.model)
    weights = Weights(federation.layout.digest, to_vector(model.freeze(federation.plan.trainable)))
    request = Finish(federation.plan, weights, stored.facts)
    # A site that has refused the study, left it or never approved it declines this, and so is sent no weights.
    willing = federation.query(Describe(federation.plan), members - set(record.delivered), quorum=False)
    # One that has no ε left for its counts has still taken part, and receiving the model costs none.
    spent = {name for name, why in willing.failures.items() if why is Code.RUN_SPENT}
    replies = federation.query(request, willing.ok.keys() | spent, quorum=False)
    record.delivered += replies.ok
    folder.save_record(record)
    failures = willing.failures | replies.failures
    if missed := sorted(name for name in failures.keys() - replies.ok.keys() if failures[name] not in _DECLINED):
        log.info(f"{', '.join(missed)} did not collect the model. The same command offers it again.")
