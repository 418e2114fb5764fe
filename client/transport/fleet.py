"""The hospital's end of Flower's Fleet API. It dials out, opens no port, and fetches no code.

A large message travels in pieces. When `receive` or `send` fails, the same call goes on from the last whole piece.
"""

import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufClientInterceptor, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from google.protobuf.message import DecodeError

from cxrfed.client.oversight.audit import AuditLog
from cxrfed.client.transport.causes import LinkDown, explain_failure
from cxrfed.client.transport.proxy import proxy_for
from cxrfed.client.transport.session import Session
from cxrfed.common import transport
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.kit import Kit, make_private, parse_private
from cxrfed.common.protocol.messages import VERSION
from cxrfed.common.storage import read_record
from cxrfed.common.transport import LARGEST_PIECE, WHOLE_MESSAGE, Piece, Transfer, TransferLog

_SILENCE_SECONDS = 30.0
_TLS_RECORD = 16 * 1024
# A cut wastes half a piece, and each piece a round trip: at 100 ms and a cut a minute, each costs under 5% of the time.
_PIECE_SECONDS = 2.0
_PIECE_STEP = 4


class _Pace:
    """The size of the next piece in one direction: what the link has lately carried in `_PIECE_SECONDS`."""

    def __init__(self) -> None:
        self._size = 4 * WHOLE_MESSAGE

    @contextmanager
    def piece(self, message_id: str, size: int, start: int) -> Iterator[Piece]:
        piece = Piece(message_id, size, start, min(size, start + self._size))
        tried = self._size
        started = time.monotonic()
        # This stands if the piece fails, so that even a link that lasts only moments gets some through.
        self._size = max(_TLS_RECORD, tried // _PIECE_STEP)
        yield piece
        if piece.end - piece.start < tried:
            self._size = tried
            return
        fitting = tried * _PIECE_SECONDS / max(time.monotonic() - started, 1e-6)
        self._size = int(max(_TLS_RECORD, min(fitting, tried * _PIECE_STEP, LARGEST_PIECE)))


class _SmallWrites(httpx.SyncByteStream):
    """A timeout covers one write. With small ones, it measures silence and not the length of the body."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._content), _TLS_RECORD):
            yield self._content[start : start + _TLS_RECORD]


@dataclass
class _Download:
    head: Piece
    content: bytearray
    log: TransferLog


@dataclass
class _Upload:
    reply: Message
    content: bytes
    log: TransferLog
    done: int = 0


class _Fleet(FleetHttpClient):
    """Flower's own constructor would follow redirects, and leave the proxy variables to httpx."""

    def __init__(self, kit: Kit, tls: ssl.SSLContext, *interceptors: ProtobufClientInterceptor) -> None:
        self._base_url = f"https://{f'[{kit.host}]' if ':' in kit.host else kit.host}:{kit.port}"
        self._interceptors, self._retry_invoker = interceptors, None
        try:
            self._client = httpx.Client(
                verify=tls,
                timeout=httpx.Timeout(_SILENCE_SECONDS, connect=10),
                # A redirect would let the coordinator aim requests at the hospital's own network.
                follow_redirects=False,
                trust_env=False,
                proxy=proxy_for(kit.host, kit.port),
            )
        except (httpx.InvalidURL, ValueError, ImportError):  # the last for SOCKS. Their text may quote a password.
            raise LinkDown("proxy setting", kit) from None


def read_kit(file: Path) -> Kit:
    return read_record(file, Kit, "Give --kit the file that the coordinator sent, unchanged.")


class Link:
    def __init__(self, kit_file: Path, key_file: Path | None) -> None:
        self.kit = kit = read_kit(kit_file)
        source = key_file or kit_file
        if key_file and not key_file.is_file():
            raise InputError(f"{key_file}: is missing. Give the private key that `flwr-client keygen` made.")
        if not key_file and not kit.private_key:
            raise InputError(f"{kit_file}: holds no key, since this site made its own. Add --key KEY.")
        make_private(source)
        key = parse_private(key_file.read_bytes() if key_file else str(kit.private_key).encode(), source)
        try:
            # Trusts the federation's authority and no other.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(cadata=kit.authority)
        except (ssl.SSLError, ValueError) as error:
            raise InputError(f"{kit_file}: its certificate is damaged. Ask the coordinator for a new kit.") from error
        self._fleet = _Fleet(kit, tls, self, NodeAuthHttpInterceptor(key, key.public_key()))
        self.session = Session()
        self.device: str | None = None  # the kind that it computes on
        self.disk_full = False
        self._reached = False
        self._download: _Download | None = None
        self._upload: _Upload | None = None
        self._download_pace = _Pace()
        self._upload_pace = _Pace()

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        """Flower's client passes each request through here."""
        headers = {
            transport.PROTOCOL_HEADER: str(VERSION),
            transport.RELEASE_HEADER: transport.RELEASE,
            transport.DEVICE_HEADER: self.device,
            transport.SESSION_HEADER: self.session.id,
            transport.REPLACES_HEADER: self.session.replaces,
            transport.DISK_FULL_HEADER: "1" if self.disk_full else None,
        }
        context.request.headers.update({name: value for name, value in headers.items() if value})
        context.request.stream = _SmallWrites(context.request.content)
        response = call_next(context)
        self._reached = True
        return response

    @contextmanager
    def _diagnosing(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, DecodeError, ValueError) as error:
            raise explain_failure(error, self.kit, reached_before=self._reached) from error

    def greet(self) -> int:
        """Ask whether the key is accepted, without taking the place of a client that runs."""
        with self._diagnosing():
            return self._fleet.ActivateNode(fleet_pb2.ActivateNodeRequest()).node_id

    def heartbeat(self) -> None:
        with self._diagnosing():
            self._fleet.SendNodeHeartbeat(heartbeat_pb2.SendNodeHeartbeatRequest())

    def receive(self, audit: AuditLog | None = None) -> Message | None:
        """Wait a few seconds for a message, and then for as long as it keeps arriving."""
        with self._diagnosing():
            answer = self._fleet.PullMessages(fleet_pb2.PullMessagesRequest())
            if not answer.messages_list:
                self._download = None
                return None
            proto = answer.messages_list[0]
            if answer.message_object_trees:
                body = self._fetch(Piece.parse(answer.message_object_trees[0].object_id))
                if body is None:
                    return None
                proto.MergeFromString(body)
            message = message_from_proto(proto)
        if audit:
            audit.record("in", message, proto.SerializeToString(deterministic=True))
        self._download = None
        return message

    def _fetch(self, head: Piece) -> bytes | None:
        """None if the coordinator has taken the message back."""
        if self._download is None or self._download.head != head:
            self._download = _Download(head, bytearray(), TransferLog(self.kit.site))
        content = self._download.content
        while len(content) < head.size:
            with self._download_pace.piece(head.message_id, head.size, len(content)) as piece:
                answer = self._fleet.PullObject(message_pb2.PullObjectRequest(object_id=str(piece)))
            if not answer.object_found:
                return None
            if len(answer.object_content) != piece.end - piece.start:
                raise ValueError("the piece is not the one that was asked for")
            content += answer.object_content
            self._download.log.update(Transfer("download", len(content), head.size))
        return bytes(content)

    def send(self, reply: Message, audit: AuditLog | None = None) -> bool:
        """False if the coordinator no longer waits for this reply."""
        if self._upload is None or self._upload.reply is not reply:
            content = message_to_proto(reply).SerializeToString(deterministic=True)
            if audit:
                audit.record("out", reply, content)
            self._upload = _Upload(reply, content, TransferLog(self.kit.site))
        self.disk_full = False
        with self._diagnosing():
            taken = self._push(self._upload)
        self._upload = None
        return taken

    def _push(self, upload: _Upload) -> bool:
        message_id = upload.reply.metadata.reply_to_message_id
        size = len(upload.content)
        if size <= WHOLE_MESSAGE:
            whole = fleet_pb2.PushMessagesRequest(messages_list=[message_pb2.Message.FromString(upload.content)])
            return message_id in self._fleet.PushMessages(whole).results
        while upload.done < size:
            with self._upload_pace.piece(message_id, size, upload.done) as piece:
                content = upload.content[piece.start : piece.end]
                answer = self._fleet.PushObject(
                    message_pb2.PushObjectRequest(object_id=str(piece), object_content=content)
                )
            if not answer.stored:
                return False
            upload.done = piece.end
            upload.log.update(Transfer("upload", upload.done, size))
        return True


def diagnose(kit_file: Path, key_file: Path | None) -> dict[str, str | None]:
    try:
        link = Link(kit_file, key_file)
        link.greet()
    except Failure as failure:
        return {"cause": failure.cause if isinstance(failure, LinkDown) else "kit", "why": str(failure)}
    return {"cause": None, "why": f"the coordinator accepts this site as {link.kit.site}."}
