"""Serves the routes that set, list and remove webhooks.

The master calls any URL that a webhook names, so only operators may use these routes.
"""

import base64
import secrets

import httpx
from litestar import Router, delete, get, put

from packhorse.cell.cell import Cell
from packhorse.formats.schema.problems import invalid
from packhorse.master.core.leader import Leader
from packhorse.master.crypto.vault import Vault
from packhorse.master.history.outbox import Outbox
from packhorse.master.history.webhook_sender import WebhookSender, seal_label
from packhorse.master.http import rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.http.parameters import checked_types
from packhorse.model.event import PutWebhook, RefusedError, RemoveWebhook
from packhorse.model.names import JOB_NAME
from packhorse.model.webhook import Webhook
from packhorse.wire import api


def _check_url(url: str) -> None:
    try:
        parts = httpx.URL(url)
        is_valid = parts.scheme in ("http", "https") and parts.host and (parts.port is None or 0 < parts.port < 2**16)
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid or url.split() != [url]:
        raise invalid("a webhook's url is written http://HOST[:PORT]/PATH or https://...")


def _status(cell: Cell, name: str, vault: Vault, trouble: str = "", key: bytes | None = None) -> api.WebhookStatus:
    webhook = cell.webhooks[name]
    url = httpx.URL(vault.open(seal_label(name), webhook.sealed_url).decode())
    return api.WebhookStatus(
        name=name,
        url=str(url.copy_with(userinfo=b"", query=None, fragment=None)),
        types=list(webhook.types),
        namespaces=list(webhook.namespaces),
        batch=webhook.batch,
        delivered=webhook.delivered,
        behind=cell.counters.decision - webhook.delivered,
        trouble=trouble,
        secret=f"whsec_{base64.b64encode(key).decode()}" if key else None,
    )


@get("/", opt=rights.OPERATOR)
async def list_webhooks(leader: Leader, vault: Vault, webhook_sender: WebhookSender) -> list[api.WebhookStatus]:
    """List the webhooks, each with its delivery progress."""
    return await leader.ask(
        lambda cell: [_status(cell, name, vault, webhook_sender.failure(name)) for name in sorted(cell.webhooks)]
    )


@put("/{name:str}", opt=rights.OPERATOR)
async def set_webhook(
    name: str, data: api.WebhookRequest, leader: Leader, writer: IdempotentWriter, vault: Vault, outbox: Outbox
) -> api.WebhookStatus:
    """Create or replace a webhook.

    A new webhook gets events from now on, or from the cursor `after`. A replaced webhook keeps its cursor and its
    secret.
    """
    if not JOB_NAME.allows(name):
        raise invalid(f"a webhook's name takes {JOB_NAME.wording}")
    _check_url(data.url)
    types = checked_types(data.types)
    horizon = await outbox.horizon()
    label = seal_label(name)
    if 0 < (data.after or 0) < horizon:
        raise RefusedError(f"the events up to {horizon} are no longer kept; 0 gives all that are")

    def apply(cell: Cell) -> api.WebhookStatus:
        known = None if data.rotate else cell.webhooks.get(name)
        key = None if known else secrets.token_bytes(32)
        webhook = Webhook(
            name=name,
            sealed_url=vault.seal(label, data.url.encode()),
            sealed_key=known.sealed_key if known else vault.seal(label, key or b""),
            types=types,
            namespaces=tuple(cell.tenant(each).spec.name for each in data.namespaces),
            since={each: cell.tenant(each).record.created_revision for each in data.namespaces},
            batch=data.batch,
        )
        leader.tell(PutWebhook(webhook, horizon if data.after == 0 else data.after))
        return _status(cell, name, vault, key=key)

    return await writer.change(apply)


@delete("/{name:str}", opt=rights.OPERATOR)
async def remove_webhook(name: str, writer: IdempotentWriter) -> None:
    """Remove a webhook. Retention then stops keeping history for its undelivered events."""
    await writer.tell(RemoveWebhook(name))


router = Router("/v1/webhooks", route_handlers=[list_webhooks, set_webhook, remove_webhook])
