"""`flwr-client run`: stay connected, and answer."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from cxrfed.client.activity import announced
from cxrfed.client.app import make_client_app
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.device import choose_device, describe_device
from cxrfed.client.hospital import Hospital
from cxrfed.client.patients.opt_out import read_opt_out
from cxrfed.client.privacy.account import open_ledger
from cxrfed.client.privacy.audit import AuditLog
from cxrfed.client.privacy.studies import AwaitsApproval
from cxrfed.client.site_context import SiteFolder
from cxrfed.client.state import State
from cxrfed.client.transport.conversation import converse, when_there_is_room
from cxrfed.client.transport.fleet import Link
from cxrfed.client.transport.session import open_session
from cxrfed.common.notify import Notifier

log = logging.getLogger(__name__)


class _NotifyingSite(SiteFolder):
    """Tells of each study that awaits approval once, however often the coordinator asks."""

    notifier: Notifier | None = None
    _told: frozenset[str] = frozenset()

    def admit(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().admit(*args, **kwargs)
        except AwaitsApproval as waiting:
            study = waiting.study.summary()
            if self.notifier and study["id"] not in self._told:
                self._told |= {study["id"]}
                message = f"A study awaits approval. Read it with `flwr-client studies {study['id']}`."
                facts = {key: study[key] for key in ("id", "run", "site", "title", "purpose", "job")}
                self.notifier.send("awaiting-approval", message, **facts)
            raise


def serve(
    folder: Path, kit: Path, key: Path | None, state: State, device: str, *, once: bool, notify: str | None = None
) -> None:
    link = Link(kit, key)
    context = _NotifyingSite(folder, state, evaluate_only=link.kit.evaluate_only)
    context.notifier = Notifier(notify) if notify else None
    policy = context.policy()
    read_opt_out(folder, read_site_file(folder))  # a list that cannot be read stops the client before it connects
    chosen = choose_device(device)
    link.device = chosen.type
    log.info(f"Computing on {describe_device(chosen)}.")
    with (
        announced(state, folder, link.kit.site, link.kit.authority, describe_device(chosen)) as activity,
        open_session(state.folder, link.kit) as link.session,
    ):
        when_there_is_room(partial(open_ledger, folder, policy, state), link)
        hospital = Hospital(link.kit.site, context, chosen)
        converse(link, make_client_app(hospital), AuditLog(state.audit_log, link.kit.site), activity, once=once)
