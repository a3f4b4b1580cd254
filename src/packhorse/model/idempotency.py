"""Defines idempotency records, with which a repeated request gets its first answer and is not carried out again."""

from msgspec import Struct

KEPT_S = 900.0  # how long a record is kept


class IdempotencyRecord(Struct, frozen=True, gc=False):
    """The answer to one request. It is committed together with the changes that the request made."""

    holder: str  # the digest of the caller's token
    key: str  # the idempotency key that the caller chose
    request: str  # a hash of what was asked
    sealed_answer: bytes  # encrypted, since it may hold a token
    at_s: float = 0.0  # in cell time


class IdempotencyExpired(Struct, frozen=True):
    """A change that deletes the idempotency records from before this cell time."""

    before_s: float
