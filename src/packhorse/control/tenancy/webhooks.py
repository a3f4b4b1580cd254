"""Keeps the webhooks, and how far each has got."""

from msgspec import structs

from packhorse.control.transaction.journal import Journal
from packhorse.model.event import NotFoundError, PutWebhook, RefusedError, WebhookDelivered
from packhorse.model.webhook import MAX_WEBHOOKS, WebhookRemoved


def put(journal: Journal, request: PutWebhook) -> None:
    """One that is replaced keeps its place, so a receiver can move without missing an event."""
    cell, known = journal.cell, journal.cell.webhooks.get(request.webhook.name)
    if not known and len(cell.webhooks) >= MAX_WEBHOOKS:
        raise RefusedError(f"a cell has at most {MAX_WEBHOOKS} webhooks; remove one, or follow /v1/events")
    if (after := request.after) is None:
        after = known.delivered if known else cell.counters.decision
    elif after > cell.counters.decision:
        raise RefusedError(f"there is no event {after:,} yet; the last is {cell.counters.decision:,}")
    journal.record(structs.replace(request.webhook, delivered=after))


def remove(journal: Journal, name: str) -> None:
    if name not in journal.cell.webhooks:
        raise NotFoundError(f"there is no webhook {name[:70]}; `packhorse webhook list` shows them")
    journal.record(WebhookRemoved(name))


def note_delivery(journal: Journal, news: WebhookDelivered) -> None:
    """It is no news if the webhook has been set anew or removed meanwhile."""
    if journal.cell.webhooks.get(news.webhook.name) == news.webhook:
        journal.record(structs.replace(news.webhook, delivered=news.seq))
