"""Defines the types for placement events, and for the webhooks that receive them."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.webhook import MAX_BATCH
from packhorse.wire.api.why import DecisionRecord

EVENT_TYPES = tuple(f"placement.{each}" for each in ("placed", "pending", "preempted", "migrated", "released"))


class PlacementEvent(Struct, frozen=True, kw_only=True):
    """A decision as a CloudEvent. The event has the decision's id."""

    specversion: str = "1.0"
    id: str
    source: str
    type: str
    subject: str  # NAMESPACE/JOB/TASK
    time: datetime
    sequence: str  # the cursor, padded with zeros so that it sorts as text
    datacontenttype: str = "application/json"
    data: DecisionRecord


class WebhookRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """A webhook's settings. Empty `types` or `namespaces` means all. `rotate` asks for a new secret."""

    url: Annotated[str, Meta(max_length=2000)]
    types: Annotated[list[str], Meta(max_length=100)] = []
    namespaces: Annotated[list[str], Meta(max_length=100)] = []
    batch: Annotated[int, Meta(ge=1, le=MAX_BATCH)] | None = None
    after: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    rotate: bool = False


class WebhookStatus(Struct, frozen=True, kw_only=True):
    """A webhook's settings and its delivery progress."""

    name: str
    url: str  # without its user name, password and query
    types: list[str]
    namespaces: list[str]
    batch: int | None
    delivered: int  # the cursor of the last delivery
    behind: int  # the number of decisions after that cursor
    trouble: str  # why the last delivery failed, if it did
    secret: str | None = None  # present only in the reply that creates the secret
