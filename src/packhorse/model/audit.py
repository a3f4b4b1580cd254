"""Who changed what through the API."""

from msgspec import Struct


class AuditEntry(Struct, frozen=True, gc=False):
    seq: int
    at: float
    revision: int
    by: str  # a token's name
    action: str
    namespace: str | None  # None for what belongs to the whole cell
    subject: str
    detail: str
