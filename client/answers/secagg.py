"""A hospital's side of one secure sum. Members are known by their place in the coordinator's list of keys."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from filelock import FileLock

from cxrfed.client.refusal import Refuse
from cxrfed.common.privacy import shamir
from cxrfed.common.protocol import fixed_point, masks
from cxrfed.common.protocol.held_weights import weights_of
from cxrfed.common.protocol.messages import (
    MAX_SITES,
    Code,
    DPGradientRequest,
    FeatureMeanRequest,
    Keys,
    KeyShare,
    Mask,
    Masked,
    PixelSumsRequest,
    Revealed,
    Scoring,
    Sealed,
    StartSum,
    Summed,
    Train,
    Unmask,
)
from cxrfed.common.protocol.sums import SumFormat, Summand
from cxrfed.common.storage import private_folder, read_record, write_record

# As the files in a run's `sums/` have always been named.
_STORED_NAMES: dict[type, str] = {PixelSumsRequest: "Survey", FeatureMeanRequest: "Orient"}


@dataclass(frozen=True)
class UnmaskedSum:
    """The one sum that this site has helped to unmask for a piece of work."""

    members: list[str]
    contribution: str


def _require(condition: object) -> None:
    if not condition:
        raise Refuse(Code.BAD_REQUEST, "the secure sum does not follow the protocol, or has too few members")


def _slot(work: Summed) -> str:
    """Names a piece of work by what decides its result."""
    if isinstance(work, Train):
        return f"Train-{work.round}" + (f"-{work.retry}" if work.retry else "")
    if isinstance(work, DPGradientRequest):
        return f"Step-{work.step}"
    if isinstance(work, Scoring):
        films = f"{work.split}-blanked" if work.blank_lungs else work.split
        return f"{type(work).__name__}-{films}-{work.weights.fingerprint()}"
    weights = weights_of(work)
    return _STORED_NAMES[type(work)] + (f"-{weights.fingerprint()}" if weights else "")


class SecureSum:
    def __init__(
        self, request: StartSum, summand: Summand, form: SumFormat, folder: Path, min_contributors: int
    ) -> None:
        """The site keeps its values out of any part that has fewer than `min_contributors`."""
        fixed_point.check_range(summand, form)
        self.attempt, self.work, self.summand = request.attempt, request.work, summand
        self._form, self._min_contributors = form, min_contributors
        self._contribution = hashlib.sha256(summand.vector.data).hexdigest()
        self._file = private_folder(folder / "sums") / f"{_slot(request.work)}.json"
        self._sealing_secret, self._mask_secret, self._own_seed = (secrets.token_bytes(32) for _ in range(3))
        self._roster: KeyShare | None = None
        self._held: dict[int, bytes] = {}
        self._me = -1

    def _refuse_a_second_sum(self, members: list[str]) -> None:
        """Two sums that differ in one site would give that site's part away."""
        remedy = "Restore it, or ask the coordinator to start a new run."
        if self._file.exists() and read_record(self._file, UnmaskedSum, remedy) != UnmaskedSum(
            members, self._contribution
        ):
            raise Refuse(Code.ALREADY_SUMMED)

    def keys(self) -> Keys:
        keys = np.stack([masks.public_key(self._sealing_secret), masks.public_key(self._mask_secret)])
        return Keys(keys, self.summand.part_weights, self._min_contributors)

    def _cipher(self, other: int) -> ChaCha20Poly1305:
        assert self._roster
        return ChaCha20Poly1305(masks.agree(self._sealing_secret, self._roster.keys[other, 0], "shares"))

    def _declarations(self) -> bytes:
        """Sealed with the shares, so that each member vouches to the others for what it contributes to."""
        assert self._roster
        return (
            self._roster.part_weights.astype("<f8").tobytes() + np.array(self._roster.min_contributors, "<u2").tobytes()
        )

    def _withheld(self, among: tuple[int, ...]) -> np.ndarray:
        assert self._roster
        places = list(among)
        return masks.withheld_parts(self._roster.part_weights[places], np.array(self._roster.min_contributors)[places])

    def share(self, request: KeyShare) -> Sealed:
        count, keys, own = len(request.members), request.keys, self.keys()
        _require(self._roster is None and masks.needed(count) <= len(set(request.members)) == count <= MAX_SITES)
        _require((keys.shape, keys.dtype) == ((count, 2, masks.KEY_BYTES), np.uint8))
        _require(request.part_weights.shape == (count, self._form.parts) and len(request.min_contributors) == count)
        mine = np.flatnonzero((keys == own.keys).all(axis=(1, 2)))
        _require(len(mine) == 1 and len(np.unique(keys.reshape(2 * count, -1), axis=0)) == 2 * count)
        me = int(mine[0])
        _require(np.array_equal(request.part_weights[me], own.part_weights))
        _require(request.min_contributors[me] == own.min_contributors)
        self._refuse_a_second_sum(sorted(request.members))
        self._roster, self._me = request, me
        shares = (shamir.split(secret, masks.threshold(count), count) for secret in (self._own_seed, self._mask_secret))
        sealed = [
            self._cipher(other).encrypt(me.to_bytes(12), seed + key, self._declarations())
            for other, (seed, key) in enumerate(zip(*shares))
        ]
        return Sealed(np.frombuffer(b"".join(sealed), np.uint8).reshape(count, -1))

    def mask(self, request: Mask) -> Masked:
        _require(self._roster and not self._held)
        assert self._roster
        count, senders = len(self._roster.members), request.senders
        _require(self._me in senders and len(set(senders) & set(range(count))) == len(senders) >= masks.needed(count))
        _require(request.sealed.shape == (len(senders), masks.SEALED_BYTES))
        try:
            self._held = {
                sender: self._cipher(sender).decrypt(sender.to_bytes(12), row.tobytes(), self._declarations())
                for sender, row in zip(senders, request.sealed)
            }
        except InvalidTag:
            raise Refuse(Code.BAD_REQUEST, "another site's shares were changed on the way") from None
        scale = fixed_point.scales(self._form, self._roster.part_weights[list(senders)].sum(axis=0))
        integers = fixed_point.to_integers(self.summand.vector, scale)
        integers[self._withheld(senders)[self._form.part_of]] = 0
        words = fixed_point.to_words(integers, self._form)
        masks.apply_mask(words, self._own_seed, add=True)
        for other in set(senders) - {self._me}:
            seed = masks.agree(self._mask_secret, self._roster.keys[other, 1], "mask")
            masks.apply_mask(words, seed, add=self._me < other)
        return fixed_point.pack(words)

    def unmask(self, request: Unmask) -> Revealed:
        """For each sender one share: of its own mask if it is in the sum, and else of its pairwise masks."""
        _require(self._held)
        assert self._roster
        survivors, names = set(request.survivors), self._roster.members
        _require(
            self._me in survivors and survivors <= self._held.keys() and len(survivors) >= masks.needed(len(names))
        )
        # A part that was sent must still be hidden after the drop-outs.
        _require(not (self._withheld(tuple(survivors)) & ~self._withheld(tuple(self._held))).any())
        members = sorted(names[index] for index in survivors)
        with FileLock(os.fspath(self._file.parent / "lock")):
            self._refuse_a_second_sum(members)
            write_record(self._file, UnmaskedSum(members, self._contribution), private=True)
        shares = [
            held[: shamir.SHARE_BYTES] if sender in survivors else held[shamir.SHARE_BYTES :]
            for sender, held in self._held.items()
        ]
        return Revealed(np.frombuffer(b"".join(shares), np.uint8).reshape(len(shares), -1))
