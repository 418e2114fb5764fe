"""The kit: the one file that a hospital gets from the coordinator, and the keys that go with it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cxrfed.common.errors import InputError
from cxrfed.common.storage import removed_on_error, write_whole
from cxrfed.common.task.task import Task


@dataclass(frozen=True)
class Kit:
    site: str
    host: str
    port: int
    evaluate_only: bool
    authority: str  # the certificate that signs the coordinator's
    private_key: str | None  # None if the hospital made its own
    task: Task | None = None  # what the federation means to predict, if its coordinator has said

    @property
    def federation(self) -> str:
        """Tells federations apart, wherever their coordinators are reached."""
        return hashlib.sha256(self.authority.encode()).hexdigest()[:16]

    @property
    def coordinator(self) -> str:
        return f"{self.host}:{self.port}"


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def private_text(key: ec.EllipticCurvePrivateKey) -> str:
    pem = serialization.Encoding.PEM
    return key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def parse_private(text: bytes, source: Path) -> ec.EllipticCurvePrivateKey:
    load = serialization.load_ssh_private_key if b"OPENSSH" in text else serialization.load_pem_private_key
    try:
        key = load(text, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{source}: holds no elliptic-curve private key without a password. Use `flwr-client keygen`.")
    return key


def read_public(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        text = path.read_bytes()
        key = serialization.load_pem_public_key(text) if b"-----" in text else serialization.load_ssh_public_key(text)
    except (OSError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.key_size < 256:
        raise InputError(f"{path}: is missing, or is not a usable key. Ask for the .pub file of `flwr-client keygen`.")
    return key


def write_key_pair(path: Path) -> Path:
    public, key = path.with_name(f"{path.name}.pub"), new_key()
    if path.exists() or public.exists():
        raise InputError(f"{path}: a key of this name exists, and was kept. Choose another name.")
    write_whole(path, private_text(key), private=True)
    with removed_on_error(path):
        write_whole(public, public_text(key.public_key()))
    return public


def make_private(path: Path) -> None:
    """A key that came by mail or on a stick is often readable by all."""
    if os.name == "posix" and path.stat().st_mode & 0o077:
        try:
            path.chmod(0o600)
        except OSError:
            if path.stat().st_mode & 0o007:
                raise InputError(f"{path}: other users can read this key. Copy it, and `chmod 600` the copy.") from None
