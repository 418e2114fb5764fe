"""The ClientApp. Whatever goes wrong, the coordinator gets a code and the details stay in the hospital's log."""

import errno
import logging
import sqlite3
import traceback
from collections.abc import Callable

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from cxrfed.client.answers.responder import Responder
from cxrfed.client.device import check_gpus, is_out_of_memory
from cxrfed.client.labels.vocabulary import LabelsDoNotFit
from cxrfed.client.oversight.ledger import LedgerError
from cxrfed.client.patients.opt_out import OptOutError
from cxrfed.client.refusal import Refuse
from cxrfed.client.site.datasets import UnknownDataSet
from cxrfed.common.errors import InputError
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.fixed_point import OutOfRange
from cxrfed.common.protocol.messages import MEANINGS, Code, Refusal, Reply, Request
from cxrfed.common.terminal import explain

log = logging.getLogger(__name__)

App = Callable[[Message, Context], Message]


def _diagnose(error: Exception) -> tuple[Code, str]:
    match error:
        case Refuse():
            return error.code, str(error)
        case wire.Unreadable():
            return Code.BAD_REQUEST, ""
        case LabelsDoNotFit():
            return Code.LABELS, str(error)
        case UnknownDataSet():
            return Code.NO_DATASET, str(error)
        case InputError():
            return Code.DATA, str(error)
        case OutOfRange():
            return Code.OUT_OF_RANGE, ""
        case FloatingPointError():
            return Code.DIVERGED, ""
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return Code.DISK_FULL, explain(error)
        case sqlite3.Error(sqlite_errorcode=sqlite3.SQLITE_FULL):
            return Code.DISK_FULL, ""
        case _ if is_out_of_memory(error):
            return Code.OUT_OF_MEMORY, ""
    return Code.INTERNAL, traceback.format_exc()


def make_client_app(responder: Responder) -> ClientApp:
    def handle(message: Message, context: Context) -> Message:
        reply: Reply
        try:
            reply = responder.answer(wire.decode(message.content, Request))
        except (LedgerError, OptOutError):
            raise
        except Exception as error:
            code, detail = _diagnose(error)
            if code not in (Code.UNKNOWN_WEIGHTS, Code.NEEDS_FROZEN):
                log.info(f"{responder.name} declined a request: {MEANINGS[code]}.\n{detail}".strip())
            if code in (Code.INTERNAL, Code.OUT_OF_MEMORY):
                check_gpus()  # ends the client with no reply, so that it is asked again once it has restarted
            if code in (Code.DATA, Code.LABELS):
                responder.read_again()
            reply = Refusal(code)
        return Message(wire.encode(reply), reply_to=message)

    app = ClientApp()
    for message_type in set(wire.MESSAGE_TYPES.values()):
        getattr(app, message_type)()(handle)
    return app


def call(app: App, message: Message) -> Message:
    if message.metadata.message_type not in wire.MESSAGE_TYPES.values():
        return Message(wire.encode(Refusal(Code.BAD_REQUEST)), reply_to=message)
    return app(message, Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {}))
