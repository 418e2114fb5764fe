"""The federation folder: its address, its certificates, and who is invited."""

import ipaddress
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from cxrfed.common.errors import InputError
from cxrfed.common.kit import Kit, new_key, parse_private, private_text, public_text, read_public
from cxrfed.common.storage import is_vacant, read_record, removed_on_error, whole_folder, write_record, write_whole
from cxrfed.common.task.task import Task
from cxrfed.server.transport import certificates


@dataclass
class Invitation:
    site: str
    public_key: str
    node_id: int
    evaluate_only: bool
    revoked: bool = False


@dataclass
class Register:
    host: str
    port: int
    bind: str
    invitations: list[Invitation] = field(default_factory=list)
    task: Task | None = None  # of the jobs that name none

    @property
    def members(self) -> dict[str, Invitation]:
        return {invitation.site: invitation for invitation in self.invitations if not invitation.revoked}


def _default_bind(host: str) -> str:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"(?=.{1,253}$)[A-Za-z0-9][A-Za-z0-9-]*(\.[A-Za-z0-9][A-Za-z0-9-]*)*", host):
            raise InputError(
                f"--host {host}: is not a host name or IP address. Give it without https:// or a port."
            ) from None
        return "127.0.0.1" if host == "localhost" else "0.0.0.0"
    return host if address.is_loopback else "::" if address.version == 6 else "0.0.0.0"


class FederationFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity, self.status, self.run_lock = path / "server.pem", path / "status.json", path / "run.lock"
        self._authority, self._authority_key = path / "authority.crt", path / "authority.key"
        self._register = path / "federation.json"
        self._known: tuple[object, Register] | None = None

    def create(self, host: str, port: int, bind: str | None, task: Task | None = None) -> None:
        register = Register(host, port, _default_bind(host), task=task)
        register.bind = bind or register.bind
        if not is_vacant(self.path):
            raise InputError(f"{self.path}: exists and is not empty, so it was kept. Choose another folder.")
        key = new_key()
        with whole_folder(self.path, private=True) as draft:
            write_whole(draft / self._authority_key.name, private_text(key), private=True)
            write_whole(draft / self._authority.name, certificates.authority_certificate(key))
            write_whole(draft / self.identity.name, certificates.server_identity(host, key), private=True)
            write_record(draft / self._register.name, register, private=True)

    def _read(self) -> Register:
        return read_record(self._register, Register, "Give the federation's folder, which `flwr-server init` made.")

    def register(self) -> Register:
        """As it is on disk now, so that a revocation holds from the next request."""
        status = self._register.stat() if self._register.exists() else None
        stamp = status and (status.st_ino, status.st_ctime_ns, status.st_size)
        if self._known is None or self._known[0] != stamp:
            self._known = stamp, self._read()
        return self._known[1]

    @property
    def task(self) -> Task | None:
        """None also if there is no federation here, which is for the job's own checks to say."""
        return self.register().task if self._register.exists() else None

    @contextmanager
    def _changing(self) -> Iterator[Register]:
        self._read()
        with FileLock(self.path / "register.lock"):
            register = self._read()
            yield register
            write_record(self._register, register, private=True)

    def invite(self, site: str, out: Path, *, evaluate_only: bool, public_key: Path | None) -> None:
        if not 0 < len(site) <= 64 or not site.isprintable() or site != site.strip():
            raise InputError(f"{site!r}: a site's name has 1 to 64 printable characters. Choose another.")
        if out.exists():
            raise InputError(f"{out}: already exists, and was not changed. Choose another --out.")
        key = new_key()
        public = public_text(read_public(public_key) if public_key else key.public_key())
        with ExitStack() as undo, self._changing() as register:
            if site in register.members:
                raise InputError(f"{site}: is already invited. To give it a new kit, revoke it first.")
            if any(invitation.public_key == public for invitation in register.invitations):
                raise InputError(f"{public_key}: this key was invited before. Ask the hospital for a new one.")
            private = None if public_key else private_text(key)
            kit = Kit(
                site, register.host, register.port, evaluate_only, self._authority.read_text(), private, register.task
            )
            write_record(out, kit, private=True)
            undo.enter_context(removed_on_error(out))
            register.invitations.append(Invitation(site, public, 2 + secrets.randbits(52), evaluate_only))

    def revoke(self, site: str) -> None:
        with self._changing() as register:
            if site not in register.members:
                raise InputError(f"{site}: is not invited. The sites are: {', '.join(register.members) or 'none'}.")
            register.members[site].revoked = True

    def renew(self) -> None:
        host, key = self._read().host, parse_private(self._authority_key.read_bytes(), self._authority_key)
        write_whole(self.identity, certificates.server_identity(host, key), private=True)
