"""The masks of Bonawitz et al.'s secure aggregation. Sites add them, and the coordinator takes off what is left."""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from cxrfed.common.privacy.shamir import SHARE_BYTES
from cxrfed.common.protocol.sums import MIN_SECURE_SITES

KEY_BYTES = 32
SEALED_BYTES = 2 * SHARE_BYTES + 16
_BLOCK = 1 << 16


def threshold(members: int) -> int:
    """Shares that rebuild a secret. With a majority, two unmaskings of one sum always have a helper in common."""
    return members // 2 + 1


def needed(members: int) -> int:
    return max(MIN_SECURE_SITES, threshold(members))


def public_key(secret: bytes) -> np.ndarray:
    return np.frombuffer(X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw(), np.uint8)


def agree(secret: bytes, their_key: np.ndarray, purpose: str) -> bytes:
    shared = X25519PrivateKey.from_private_bytes(secret).exchange(
        X25519PublicKey.from_public_bytes(their_key.tobytes())
    )
    return HKDF(hashes.SHA256(), KEY_BYTES, None, f"cxrfed {purpose}".encode()).derive(shared)


def withheld_parts(part_weights: np.ndarray, min_contributors: np.ndarray) -> np.ndarray:
    """[part]: those with fewer contributors than one of them demands. Both arrays are by member."""
    contributes = part_weights > 0
    return np.asarray((contributes * min_contributors[:, None] > contributes.sum(axis=0)).any(axis=0))


def apply_mask(arrays: Sequence[np.ndarray], seed: bytes, *, add: bool) -> None:
    """In place, modulo each array's unsigned type. Each seed serves one sum, so the nonce can be fixed."""
    stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
    for array in arrays:
        # Fresh memory for each block would cost more than the cipher.
        zeros, mask = np.zeros((2, min(_BLOCK, len(array))), array.dtype.newbyteorder("<"))
        for start in range(0, len(array), _BLOCK):
            block = array[start : start + _BLOCK]
            stream.update_into(zeros[: len(block)].data.cast("B"), mask.data.cast("B"))
            (np.add if add else np.subtract)(block, mask[: len(block)], out=block)
