"""The hospital as the ClientApp of a stock SuperNode, which starts a new process for each message.

Flower sends the text of any exception to the server, so none may pass out of this app.
"""

import logging
import traceback
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto

from cxrfed.client.answers.app import call, make_client_app
from cxrfed.client.answers.responder import Responder
from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.config.policy import Policy
from cxrfed.client.device import choose_device
from cxrfed.client.hospital import Hospital
from cxrfed.client.refusal import Refuse
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Code, Plan, Refusal
from cxrfed.common.terminal import show_log

log = logging.getLogger(__name__)

_NODE_KEYS = ("site", "name", "state", "device", "evaluate-only")


class _SuperNodeSite(HospitalContext):
    def admit(self, plan: Plan, policy: Policy) -> None:
        # A secure sum keeps its keys in memory over four messages, and they must never be written down.
        if policy.needs_secure_sums:
            raise Refuse(Code.NEEDS_SECURE_SUM, "a SuperNode cannot give it; use `flwr-client run`")
        if plan.secure:
            raise Refuse(Code.BAD_REQUEST, "a SuperNode cannot take part in secure aggregation")
        super().admit(plan, policy)


def _answer(message: Message, context: Context) -> Message:
    """Only the SuperNode's own --node-config is read. The run's config comes from the server."""
    config = context.node_config
    if "site" not in config:
        raise InputError(f"--node-config: has no `site`, the folder of films. The keys are {', '.join(_NODE_KEYS)}.")
    folder = Path(str(config["site"]))
    name = str(config.get("name", folder.resolve().name))
    hospital = Hospital(StateFolder(str(config["state"]) if "state" in config else None), folder)
    audit = hospital.audit_log(name)
    audit.record("in", message, message_to_proto(message).SerializeToString(deterministic=True))

    site = _SuperNodeSite(hospital, evaluate_only=config.get("evaluate-only") in (True, "true"))
    responder = Responder(name, site, choose_device(str(config.get("device", "auto"))), holds_weights=False)
    reply = call(make_client_app(responder), message)
    audit.record("out", reply, message_to_proto(reply).SerializeToString(deterministic=True))
    return reply


def _handle(message: Message, context: Context) -> Message:
    show_log()
    try:
        return _answer(message, context)
    except Failure as failure:
        log.error(f"error: {failure}")
    except Exception:
        log.error(traceback.format_exc())
    return Message(wire.encode(Refusal(Code.INTERNAL)), reply_to=message)


app = ClientApp()
for _message_type in set(wire.MESSAGE_TYPES.values()):
    getattr(app, _message_type)()(_handle)
