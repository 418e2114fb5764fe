"""`flwr-client run`: stay connected, and answer."""

import logging
from functools import partial
from pathlib import Path

from cxrfed.client.activity import announced
from cxrfed.client.app import make_client_app
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.device import choose_device, describe_device
from cxrfed.client.hospital import Hospital
from cxrfed.client.patients.opt_out import read_opt_out
from cxrfed.client.privacy.account import open_ledger
from cxrfed.client.privacy.audit import AuditLog
from cxrfed.client.site_context import SiteFolder
from cxrfed.client.state import State
from cxrfed.client.transport.conversation import converse, when_there_is_room
from cxrfed.client.transport.fleet import Link
from cxrfed.client.transport.session import open_session

log = logging.getLogger(__name__)


def serve(folder: Path, kit: Path, key: Path | None, state: State, device: str, *, once: bool) -> None:
    link = Link(kit, key)
    context = SiteFolder(folder, state, evaluate_only=link.kit.evaluate_only)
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
