"""Defines webhooks, which receive the cell's placement events."""

from msgspec import Struct

MAX_WEBHOOKS, MAX_BATCH = 16, 200


class Webhook(Struct, frozen=True, kw_only=True):
    """One receiver of events, the events that it wants, and how far delivery to it has got."""

    name: str
    sealed_url: bytes  # encrypted, since it may hold a password
    sealed_key: bytes  # the encrypted key that requests are signed with
    types: tuple[str, ...] = ()  # empty means all types
    namespaces: tuple[str, ...] = ()  # empty means all namespaces
    batch: int | None = None  # the most events in one request; None sends each event alone
    delivered: int = 0  # it has received every event up to this `seq`
    # The first and last revision of each namespace. Another namespace of the same name may belong to another team,
    # whose events the receiver must not get.
    since: dict[str, int] = {}
    until: dict[str, int] = {}

    def is_for(self, namespace: str, revision: int) -> bool:
        is_named = not self.namespaces or namespace in self.namespaces
        return is_named and self.since.get(namespace, 0) <= revision <= self.until.get(namespace, revision)


class WebhookRemoved(Struct, frozen=True):
    """A change that deletes a webhook."""

    name: str
