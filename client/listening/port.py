"""The port to which a PACS or an X-ray device sends films: a Storage SCP (PS3.4 annex B)."""

import socket
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from pynetdicom import build_context, evt
from pynetdicom.events import Event
from pynetdicom.service_class import StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import uid_to_service_class

from cxrfed.client.config.listen_settings import ListenSettings
from cxrfed.client.images.dicom import open_dicom
from cxrfed.client.listening.intake import Intake
from cxrfed.client.pacs.archive import NotServed
from cxrfed.client.pacs.receiving import (
    CANNOT_UNDERSTAND,
    MAX_PDU,
    OUT_OF_RESOURCES,
    STORED,
    SYNTAXES,
    ByteLimit,
    addresses,
    new_entity,
    open_port,
)
from cxrfed.common.errors import Failure

_TIMEOUT_SECONDS = 120
_WORK = "Taking films"


class StorePort:
    def __init__(self, site: Path, settings: ListenSettings, intake: Intake) -> None:
        self._intake, self._progress, self._title = intake, intake.progress, settings.aet
        entity, peers = new_entity(settings.aet, _TIMEOUT_SECONDS), addresses(site, "listen", settings.from_)
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, self._opened),
            (evt.EVT_REQUESTED, _accept_storage),
            (evt.EVT_REJECTED, self._rejected),
        ]
        try:
            self.close = open_port(entity, (settings.bind, settings.port), peers, handlers, self._stranger)
        except OSError as error:
            raise Failure(
                f"Cannot listen on {settings.bind} port {settings.port} ({error.strerror}). Free it, or give another "
                "`bind` or `port` under `listen:` in site.yaml."
            ) from error

    def _stranger(self, address: str) -> None:
        self._progress.count("connections turned away")
        self._progress.trouble(address, "was turned away. If it is to send films, list it under `listen.from`")

    def _rejected(self, event: Event) -> None:
        self._progress.count("connections turned away")
        called = event.assoc.requestor.primitive.called_ae_title  # type: ignore[union-attr]
        if called.strip() != self._title.strip():
            why = f"was turned away, since it called {called}. Have it call {self._title}, or change `listen.aet`"
            self._progress.trouble(event.assoc.requestor.address, why)

    def _opened(self, event: Event) -> None:
        limit, link = ByteLimit(), event.assoc.dul.socket
        assert link and link.socket
        link.recv = partial(_receive, link.socket)  # type: ignore[method-assign]
        event.assoc.bind(evt.EVT_DATA_RECV, limit.count)
        event.assoc.bind(evt.EVT_C_STORE, self._store, [limit])

    def _store(self, event: Event, limit: ByteLimit) -> int:
        """Any status but success leaves the film with its sender."""
        limit.reset()
        content = event.encoded_dataset()
        try:
            try:
                dataset = open_dicom(BytesIO(content))
            except Exception:  # pydicom raises many kinds
                raise NotServed("a message was not readable DICOM") from None
            self._intake.take(dataset, lambda: content)
        except (NotServed, OSError, Failure) as fault:
            self._progress.count("refused")
            self._progress.trouble(_WORK, fault)
            return CANNOT_UNDERSTAND if isinstance(fault, NotServed) else OUT_OF_RESOURCES
        self._progress.well(_WORK)
        return STORED


def _receive(connection: socket.socket, count: int) -> bytearray:
    """pynetdicom reads 4 kB at a time, and would wait for the scoring threads to yield after each read."""
    received = bytearray()
    while len(received) < count and (block := connection.recv(min(count - len(received), MAX_PDU))):
        received += block
    return received


def _accept_storage(event: Event) -> None:
    """Of every class, since a PACS that forwards whole studies would try a refused CT series again for ever."""
    offered: dict[str, list[str]] = {}
    for context in event.assoc.requestor.requested_contexts:
        kind = context.abstract_syntax
        if kind and uid_to_service_class(kind) in (StorageServiceClass, VerificationServiceClass):
            offered.setdefault(kind, []).extend(context.transfer_syntax)
    order = {syntax: place for place, syntax in enumerate(SYNTAXES)}
    event.assoc.acceptor.supported_contexts = [
        build_context(kind, sorted(syntaxes, key=lambda syntax: order.get(syntax, len(order))))  # type: ignore[call-overload]
        for kind, syntaxes in offered.items()
    ]
