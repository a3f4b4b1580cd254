"""Stores the webhooks, and how far the delivery to each has got."""

from msgspec import structs

from packhorse.control.transaction.context import RuleContext
from packhorse.model.event import NotFoundError, PutWebhook, RefusedError, WebhookDelivered
from packhorse.model.webhook import MAX_WEBHOOKS, WebhookRemoved


def put(ctx: RuleContext, request: PutWebhook) -> None:
    """Add or replace a webhook. A replaced one keeps its position, so a receiver can move without missing an event."""
    cell, known = ctx.cell, ctx.cell.webhooks.get(request.webhook.name)
    if not known and len(cell.webhooks) >= MAX_WEBHOOKS:
        raise RefusedError(f"a cell has at most {MAX_WEBHOOKS} webhooks; remove one, or follow /v1/events")
    if (after := request.after) is None:
        after = known.delivered if known else cell.counters.decision
    elif after > cell.counters.decision:
        raise RefusedError(f"there is no event {after:,} yet; the last is {cell.counters.decision:,}")
    ctx.log.record(structs.replace(request.webhook, delivered=after))


def remove(ctx: RuleContext, name: str) -> None:
    if name not in ctx.cell.webhooks:
        raise NotFoundError(f"there is no webhook {name[:70]}; `packhorse webhook list` shows them")
    ctx.log.record(WebhookRemoved(name))


def note_delivery(ctx: RuleContext, event: WebhookDelivered) -> None:
    """Advance the webhook's position, unless the webhook has been replaced or removed in the meantime."""
    if ctx.cell.webhooks.get(event.webhook.name) == event.webhook:
        ctx.log.record(structs.replace(event.webhook, delivered=event.seq))
