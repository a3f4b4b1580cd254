"""Receipts, by which a request that is sent again is answered and not carried out again."""

from msgspec import Struct

KEPT_S = 900.0


class IdempotencyRecord(Struct, frozen=True, gc=False):
    """It is committed with the change that it is for."""

    holder: str  # the digest of the caller's token
    key: str  # the caller's name for the request
    request: str  # a hash of what was asked
    sealed_answer: bytes
    at_s: float = 0.0  # in cell time


class IdempotencyExpired(Struct, frozen=True):
    before_s: float
