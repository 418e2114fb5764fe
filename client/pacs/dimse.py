"""A PACS by DIMSE, in the Study Root model: C-FIND (PS3.4 C.4.1), and C-GET (C.4.3) or C-MOVE (C.4.2)."""

import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pynetdicom import AE, build_context, build_role, evt, sop_class
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import SOPClassExtendedNegotiation
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import QR_FIND_SERVICE_CLASS_STATUS, QR_MOVE_SERVICE_CLASS_STATUS

from cxrfed.client.config.listen_settings import key_of
from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.pacs.archive import (
    MAX_MATCHES,
    RETURN_KEYS,
    TOO_LARGE,
    TOO_MANY,
    UNIQUE_KEYS,
    Declined,
    Faulted,
    FindReply,
    Keys,
    Level,
    NotServed,
    Place,
    Unavailable,
    tls_context,
)
from cxrfed.client.pacs.receiving import MAX_PDU, STORAGE_CLASSES, SYNTAXES, Inbox, MovePort, new_entity, tune
from cxrfed.client.pacs.stripping import joined
from cxrfed.common.errors import InputError

FIND, GET, MOVE = (
    getattr(sop_class, f"StudyRootQueryRetrieveInformationModel{verb}") for verb in ("Find", "Get", "Move")
)

# PS3.4 tables C.4-1 to C.4-3, and the general codes of PS3.7 annex C. C-GET's are among those of C-MOVE.
_STATUSES = QR_FIND_SERVICE_CLASS_STATUS | QR_MOVE_SERVICE_CLASS_STATUS
_SUCCESS, _FAILURES_OR_WARNINGS, _UNKNOWN_DESTINATION = 0x0000, 0xB000, 0xA801
_PENDING = (0xFF00, 0xFF01)
_OUT_OF_RESOURCES = (*range(0xA700, 0xA800), 0x0213)
_MAY_PASS = {*_OUT_OF_RESOURCES, *range(0xC000, 0xD000), 0x0110, 0xFE00, _FAILURES_OR_WARNINGS}
_LOW_PRIORITY = 2
_REJECTED_FOR_GOOD = 1  # PS3.8 9.3.4
_CUT = "the connection was cut, or it did not answer in time"


class DimseArchive:
    def __init__(self, site: Path, settings: PacsSettings, pace: Callable[[], None]) -> None:
        self._site, self._settings, self._pace = site, settings, pace
        self._tls = tls_context(site, settings) if settings.tls else None
        self._entity = new_entity(str(settings.our_aet), settings.timeout)
        self._entity.network_timeout = None
        self._inbox = Inbox()
        self._association: Association | None = None
        self._port: MovePort | None = None
        self._has_answered = False

    def close(self) -> None:
        if self._port:
            self._port.close()
        if self._association:
            self._association.release()

    def _associate(self) -> Association:
        if self._association and self._association.is_established:
            return self._association
        settings = self._settings
        # Only a sheet of series or instance UIDs needs relational queries (PS3.4 C.5.1).
        relational = SOPClassExtendedNegotiation()
        relational.sop_class_uid = FIND
        relational.service_class_application_information = b"\x01"
        contexts = [build_context(FIND), build_context(MOVE if settings.move_port else GET)]
        negotiation: list[Any] = [relational]
        handlers: list[Any] = [(evt.EVT_DATA_RECV, self._inbox.count)]
        if not settings.move_port:
            # A context for each syntax lets the PACS send a film as it is stored.
            contexts += [build_context(kind, syntax) for kind in STORAGE_CLASSES for syntax in SYNTAXES]
            negotiation += [build_role(kind, scp_role=True) for kind in STORAGE_CLASSES]
            handlers.append((evt.EVT_C_STORE, self._inbox.store))
        self._inbox.reset()
        self._association = association = associate(self._entity, settings, self._tls, contexts, negotiation, handlers)
        self._check(association)
        if settings.move_port and not self._port:
            self._port = MovePort(self._site, settings, association.requestor.address, self._inbox)
        return association

    def _check(self, association: Association) -> None:
        settings = self._settings
        offered = {context.abstract_syntax for context in association.accepted_contexts}
        if FIND not in offered:
            raise InputError(
                f"{settings.name}: offers {settings.our_aet} no Study Root C-FIND. Have the PACS allow it."
            )
        if settings.move_port and MOVE not in offered:
            raise InputError(f"{settings.name}: offers no C-MOVE. Remove `pacs.move_port` from site.yaml to use C-GET.")
        if not settings.move_port and GET not in offered:
            raise InputError(
                f"{settings.name}: offers no C-GET. For C-MOVE, give `pacs.move_port` in site.yaml, and register "
                f"{settings.our_aet} at the PACS with this machine's address and that port."
            )

    @contextmanager
    def _request(self) -> Iterator[Association]:
        self._pace()
        association = self._associate()
        self._inbox.reset()
        try:
            yield association
        except BaseException as error:
            # Replies that are still on their way would be taken for those of the next request.
            association.abort()
            if isinstance(error, RuntimeError):  # pynetdicom's word for an association that has just ended
                raise Unavailable(_CUT) from None
            raise

    def find(self, level: Level, keys: Keys, most_rows: int | None = None) -> FindReply:
        identifier = _identifier(level, dict.fromkeys(RETURN_KEYS[level], "") | dict(keys))
        rows, code = [], None
        with self._request() as association:
            for count, (status, found) in enumerate(association.send_c_find(identifier, FIND, priority=_LOW_PRIORITY)):
                code = status.get("Status")
                if count > MAX_MATCHES:
                    raise NotServed(TOO_MANY)
                if code in _PENDING:
                    rows.append({keyword: joined(found or Dataset(), keyword) for keyword in RETURN_KEYS[level]})
        self._has_answered |= code is not None
        # No status means "too many matches", so each PACS ends a capped reply in its own way.
        if code == _SUCCESS or (code is not None and rows):
            return FindReply.of(level, rows, capped=code != _SUCCESS)
        if code in _OUT_OF_RESOURCES:
            raise Unavailable(f"it is out of resources (status {code:04X})")
        raise self._fault("C-FIND", code)

    def retrieve(self, place: Place, take: Callable[[Dataset], None]) -> None:
        settings, level = self._settings, list(UNIQUE_KEYS)[len(place) - 1]
        identifier = _identifier(level, dict(zip(UNIQUE_KEYS.values(), place)))
        operation, before = "C-MOVE" if settings.move_port else "C-GET", self._inbox.received
        with self._request() as association, self._inbox.expecting(take):
            if settings.move_port:
                replies = association.send_c_move(identifier, str(settings.our_aet), MOVE, priority=_LOW_PRIORITY)
            else:
                replies = association.send_c_get(identifier, GET, priority=_LOW_PRIORITY)
            *_, (status, _) = replies
        code, received = status.get("Status"), self._inbox.received - before
        if code == _UNKNOWN_DESTINATION and self._port:
            raise InputError(f"{settings.name}: does not know where to send films. {self._registration}")
        if code not in (_SUCCESS, _FAILURES_OR_WARNINGS):
            raise self._fault(operation, code)
        # A last reply need not give counts. Without them, its warning may stand for a lost film.
        left, failed, *sent = (
            status.get(f"NumberOf{kind}Suboperations") for kind in ("Remaining", "Failed", "Completed", "Warning")
        )
        is_short = left or failed or received < sum(filter(None, sent)) or (code != _SUCCESS and not sent[1])
        if is_short and not (level == "IMAGE" and received):
            raise self._fault(operation, code)

    @property
    def _registration(self) -> str:
        assert self._port
        return f"Register {self._settings.our_aet} at the PACS as {self._port.address}, and let it through firewalls."

    def _fault(self, operation: str, code: int | None) -> NotServed:
        if code is None and self._association:
            # It may still pass for established, and the next request would then wait for the whole timeout.
            self._association.abort()
            self._association = None
        if self._inbox.overflowed:
            return NotServed(TOO_LARGE)
        if code is None and not self._has_answered:
            return Unavailable(f"{_CUT}; it may not know this machine as `our_aet`")
        if code is None:
            return Unavailable(_CUT)
        meaning = _STATUSES.get(code, ("", "unknown"))[1].lower() or "but not all films came"
        why = f"{operation} ended with status {code:04X} ({meaning})"
        if operation == "C-MOVE" and self._port and not self._inbox.received:
            why += f", and no film has ever arrived. {self._port.last_refusal or self._registration}".rstrip(".")
        return Faulted(why) if code in _MAY_PASS else Declined(why)


def associate(
    entity: AE,
    settings: PacsSettings,
    tls: ssl.SSLContext | None,
    contexts: list[PresentationContext],
    negotiation: Sequence[Any] = (),
    handlers: Sequence[Any] = (),
) -> Association:
    """One that is established, unless every context was rejected."""
    host, key = str(settings.host), key_of(settings)
    try:
        association = entity.associate(
            host,
            settings.port or 0,
            contexts,
            str(settings.aet),
            MAX_PDU,
            list(negotiation),
            tls_args=(tls, host) if tls else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, tune, [settings.timeout]), *handlers],
        )
    except (socket.gaierror, UnicodeError):
        raise Unavailable("its host name is unknown") from None
    _keep_replies_for_requests(association)
    answer = association.acceptor.primitive
    if association.is_rejected and answer and answer.result == _REJECTED_FOR_GOOD:
        raise InputError(
            f"{settings.name}: rejects {settings.our_aet} ({answer.reason_str}). Check `aet` and `our_aet` under "
            f"`{key}:` in site.yaml, and that the PACS knows this machine by that title."
        )
    if association.is_rejected:
        raise Unavailable("it takes no more associations")
    if not association.is_established and not association.rejected_contexts:
        if settings.tls:
            raise Unavailable(f"no TLS connection was made; see `host`, `ca` and `certificate` under `{key}:`")
        raise Unavailable("no connection was made")
    return association


def _keep_replies_for_requests(association: Association) -> None:
    """pynetdicom's reactor thread also polls for messages, and pauses during a request only by a flag that races.

    On a busy machine it takes a reply and drops it: a match is then lost without a trace, or the request times out.
    The PACS has nothing to send unasked, so the reactor, which alone polls without blocking, is given nothing.
    """
    get_message = association.dimse.get_msg

    def if_awaited(block: bool = False) -> Any:
        return get_message(block=True) if block else (None, None)

    association.dimse.get_msg = if_awaited  # type: ignore[method-assign]


def _identifier(level: Level, keys: Keys) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values() if isinstance(value, str)):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in keys.items():
        setattr(identifier, keyword, value if isinstance(value, str) else list(value))
    return identifier
