"""Taking films by C-STORE: those that a C-GET or C-MOVE delivers, and a port that only named hosts can reach."""

import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset, uid
from pynetdicom import AE, _config, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.images.film import MAX_FILE_BYTES
from cxrfed.client.pacs.archive import LOSSLESS, LOSSY, tls_context
from cxrfed.common.errors import Failure, InputError

STORAGE_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.SecondaryCaptureImageStorage,
    uid.KeyObjectSelectionDocumentStorage,
)
# Where the PACS offers a choice, the first that it has is taken.
SYNTAXES = (*LOSSLESS, *LOSSY)
MAX_PDU = 1 << 17  # the most that DCMTK, on which many archives are built, sends at once
# PS3.4 table B.2-1, and PS3.7 C.5.
STORED, _NOT_AUTHORISED, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0x0124, 0xA700, 0xC000


def _socket_of(event: Event) -> Any:
    return event.assoc.dul.socket.socket if event.assoc.dul.socket else None


def tune(event: Event, timeout: float) -> None:
    """pynetdicom would wait for ever for the rest of a PDU, and Nagle's algorithm would delay each request."""
    connection = _socket_of(event)
    connection.settimeout(timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def new_entity(title: str, timeout: float) -> AE:
    # pynetdicom would format every message for its log, patients' ids included.
    _config.LOG_HANDLER_LEVEL = "none"
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    entity = AE(title)
    entity.acse_timeout = entity.dimse_timeout = entity.connection_timeout = entity.network_timeout = timeout
    entity.maximum_pdu_size = MAX_PDU
    return entity


class ByteLimit:
    """Cuts a connection on which one message grows larger than any film."""

    _bytes = 0

    def reset(self) -> None:
        self._bytes = 0

    @property
    def overflowed(self) -> bool:
        return self._bytes > MAX_FILE_BYTES

    def count(self, event: Event) -> None:
        self._bytes += len(event.data)
        if self.overflowed:
            with suppress(OSError, AttributeError):
                _socket_of(event).shutdown(socket.SHUT_RDWR)
        elif hasattr(socket, "TCP_QUICKACK"):
            # A PACS that writes a PDU in two parts holds back the second until the first is acknowledged.
            with suppress(OSError, AttributeError):
                _socket_of(event).setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


class Inbox(ByteLimit):
    """Takes films only while one of our own requests is open. pynetdicom calls it from its threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._take: Callable[[Dataset], None] | None = None
        self._error: Exception | None = None
        self.received = 0

    @contextmanager
    def expecting(self, take: Callable[[Dataset], None]) -> Iterator[None]:
        """What `take` raises, such as for a full disk, is raised here: pynetdicom would swallow it."""
        self._take, self._error = take, None
        try:
            yield
        finally:
            with self._lock:
                self._take = None
        if self._error:
            raise self._error

    def store(self, event: Event) -> int:
        with self._lock:
            if not self._take:
                return _NOT_AUTHORISED
            self.reset()
            try:
                dataset = pydicom.dcmread(BytesIO(event.encoded_dataset()))
            except Exception:  # pydicom raises many kinds
                return CANNOT_UNDERSTAND
            try:
                self._take(dataset)
            except Exception as error:
                self._error = error
                return OUT_OF_RESOURCES
            self.received += 1
            return STORED


class _Server(ThreadedAssociationServer):
    peers: frozenset[str]
    note_stranger: Callable[[str], None]

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        """Another address is cut off before a byte is read from it, even of a TLS handshake."""
        assert self.socket
        connection, address = self.socket.accept()
        if (host := address[0].removeprefix("::ffff:")) not in self.peers:
            self.note_stranger(host)
            connection.close()
            raise ConnectionRefusedError
        connection.settimeout(self.ae.acse_timeout)
        if self.ssl_context:
            connection = self.ssl_context.wrap_socket(connection, server_side=True)
        return connection, address


def open_port(
    entity: AE,
    address: tuple[str, int],
    peers: frozenset[str],
    handlers: list[Any],
    note_stranger: Callable[[str], None],
    tls: ssl.SSLContext | None = None,
) -> Callable[[], None]:
    """Serves the `peers` alone, and only if they call `entity` by its title. Returns the function that closes it."""
    entity.require_called_aet = True
    entity.add_supported_context(Verification)  # C-ECHO, by which a PACS administrator tests the port
    handlers = [(evt.EVT_CONN_OPEN, tune, [entity.acse_timeout]), *handlers]
    server = entity.make_server(address, ssl_context=tls, evt_handlers=handlers, server_class=_Server)
    assert isinstance(server, _Server)
    server.peers, server.note_stranger = peers, note_stranger
    threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()

    def close() -> None:
        # pynetdicom's own shutdown serves only the servers that it started itself.
        socketserver.BaseServer.shutdown(server)
        server.server_close()
        entity.shutdown()

    return close


def addresses(site: Path, key: str, hosts: Iterable[str]) -> frozenset[str]:
    """Of the hosts under that key of site.yaml."""
    found = set()
    for host in hosts:
        try:
            found |= {str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
        except (socket.gaierror, UnicodeError):
            raise InputError(f"{site / 'site.yaml'}: the host {host} under `{key}:` is unknown. Correct it.") from None
    return frozenset(found)


class MovePort:
    """Listens on the one address by which this machine reaches the PACS, and to the PACS alone."""

    def __init__(self, site: Path, settings: PacsSettings, own_address: str, inbox: Inbox) -> None:
        self.address = f"{own_address} port {settings.move_port}"
        self._rejected_title = self._stranger = ""
        peers = addresses(site, "pacs", (str(settings.host), *settings.move_from))
        entity = new_entity(str(settings.our_aet), settings.timeout)
        entity.require_calling_aet = [str(settings.move_aet or settings.aet)]
        for kind in STORAGE_CLASSES:
            entity.add_supported_context(kind, list(SYNTAXES))
        handlers: list[Any] = [
            (evt.EVT_DATA_RECV, inbox.count),
            (evt.EVT_C_STORE, inbox.store),
            (evt.EVT_REJECTED, self._note_rejection),
        ]
        tls = tls_context(site, settings, listening=True) if settings.tls else None
        try:
            address = (own_address, settings.move_port or 0)
            self.close = open_port(entity, address, peers, handlers, self._note_stranger, tls)
        except OSError as error:
            raise Failure(
                f"Cannot listen on {self.address} ({error.strerror}). Free it, or give another `pacs.move_port` in "
                "site.yaml and at the PACS."
            ) from error

    def _note_stranger(self, address: str) -> None:
        self._stranger = address

    def _note_rejection(self, event: Event) -> None:
        self._rejected_title = event.assoc.requestor.ae_title

    @property
    def last_refusal(self) -> str:
        if self._rejected_title:
            return f"{self._rejected_title} was turned away: if that is the PACS, give it as `pacs.move_aet`."
        if self._stranger:
            return f"{self._stranger} was turned away: if that is the PACS, list it under `pacs.move_from`."
        return ""
