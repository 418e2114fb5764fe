"""Shamir's secret sharing. A share belongs to a place in the list of members, counted from 0.

Flower's rebuilds each secret from nothing, in time that grows with the square of the members. Here all the secrets of
a sum share one set of Lagrange coefficients.
"""

import math
import secrets
from collections.abc import Mapping

import numpy as np

_PRIME = 2**521 - 1
SECRET_BYTES, SHARE_BYTES = 32, 66


def split(secret: bytes, threshold: int, members: int) -> list[bytes]:
    coefficients = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for x in range(1, members + 1):
        y = 0
        for coefficient in coefficients:
            y = (y * x + coefficient) % _PRIME
        shares.append(y.to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, np.ndarray]) -> list[bytes]:
    """`shares` holds [secret, byte] by place. Raises OverflowError if they give a number that is no secret."""
    points = [place + 1 for place in shares]
    coefficients = [
        math.prod(x for x in points if x != own) * pow(math.prod(x - own for x in points if x != own), -1, _PRIME)
        for own in points
    ]
    values = (
        sum(coefficient * int.from_bytes(share.tobytes()) for coefficient, share in zip(coefficients, of_secret))
        for of_secret in zip(*shares.values())
    )
    return [(value % _PRIME).to_bytes(SECRET_BYTES) for value in values]
