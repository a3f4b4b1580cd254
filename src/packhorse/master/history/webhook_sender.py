"""Delivers events to webhooks: in order, at least once, and signed as Standard Webhooks 1.0 describes."""

import asyncio
import base64
import contextlib
import hmac
import logging
import random
import ssl
import time
from functools import partial

import httpx
import msgspec

from packhorse import __version__, background
from packhorse.logbook import event
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.crypto.keys import Keys
from packhorse.master.encoding import to_json
from packhorse.master.history.outbox import Outbox, type_of
from packhorse.master.threads import in_thread
from packhorse.model.backoff import Backoff
from packhorse.model.decision import Decision
from packhorse.model.event import WebhookDelivered
from packhorse.model.webhook import Webhook
from packhorse.store.database import StoreError
from packhorse.wire import api

_LOOK_EVERY_S, _NOTE_EVERY_S = 0.25, 1.0
_TIMEOUT_S = 15.0
_BACKOFF = Backoff(first_s=0.25, longest_s=60.0, jitter=(0.75, 1.0))
_MOST_REPLY_BYTES = 2**16

log = logging.getLogger(__name__)


def seal_label(name: str) -> str:
    return f"webhook {name}"


class WebhookSender:
    """One for each webhook, while this master leads."""

    def __init__(self, leader: Leader, outbox: Outbox, keys: Keys) -> None:
        self._leader, self._outbox, self._keys = leader, outbox, keys
        self._running: dict[str, tuple[_Delivery, asyncio.Task[None]]] = {}

    def trouble(self, name: str) -> str:
        return self._running[name][0].trouble if name in self._running else ""

    async def serve(self) -> None:
        try:
            while True:
                await asyncio.sleep(_LOOK_EVERY_S)
                wanted = self._leader.cell.webhooks if self._leader.leading else {}
                for name, (delivery, task) in list(self._running.items()):
                    if task.done() or wanted.get(name) != delivery.webhook:
                        self._running.pop(name)[1].cancel()
                for name in wanted.keys() - self._running.keys():
                    delivery = _Delivery(self._leader, self._outbox, self._keys, wanted[name])
                    delivering = background.restarting(f"delivering to webhook {name}", delivery.serve)
                    self._running[name] = delivery, asyncio.create_task(delivering)
        finally:
            for _, task in self._running.values():
                task.cancel()


class _Delivery:
    def __init__(self, leader: Leader, outbox: Outbox, keys: Keys, webhook: Webhook) -> None:
        self._leader, self._outbox, self.webhook, self.trouble = leader, outbox, webhook, ""
        self._open = partial(keys.vault.open, seal_label(webhook.name))
        self._at, self._noted_s = webhook.delivered, time.monotonic()

    async def serve(self) -> None:
        agent = {"User-Agent": f"packhorse/{__version__}"}
        with contextlib.suppress(LeaderUnavailableError, StoreError):  # another takes its place
            durable = await self._leader.ask(lambda cell: cell.counters.decision)  # and so is the webhook
            trust = await in_thread(ssl.create_default_context)  # the system's authorities, which are slow to load
            async with httpx.AsyncClient(headers=agent, timeout=None, verify=trust, trust_env=False) as http:
                async for found in self._outbox.follow(self._at):
                    wanted, size = list(filter(self._wants, found)), self.webhook.batch or 1
                    for start in range(0, len(wanted), size):
                        await self._deliver(http, some := wanted[start : start + size])
                        self._advance(some[-1].seq)
                    self._advance(found[-1].seq if found else max(self._at, durable))  # a restore skips numbers

    def _wants(self, decision: Decision) -> bool:
        """By the cell's copy of the webhook, which is the first to know that a namespace has gone."""
        webhook = self._leader.cell.webhooks.get(self.webhook.name, self.webhook)
        is_of_type = type_of(decision) in (webhook.types or api.EVENT_TYPES)
        return is_of_type and webhook.is_for(decision.job.namespace, decision.revision)

    def _advance(self, seq: int) -> None:
        """The cursor is committed only now and then, so a new leader may send the last second's events again."""
        self._at = seq
        if seq > self.webhook.delivered and time.monotonic() - self._noted_s >= _NOTE_EVERY_S:
            self._leader.tell(WebhookDelivered(self.webhook, seq))
            self.webhook, self._noted_s = msgspec.structs.replace(self.webhook, delivered=seq), time.monotonic()

    async def _deliver(self, http: httpx.AsyncClient, decisions: list[Decision]) -> None:
        """It never gives up, since the next event must not overtake this one."""
        events = [self._outbox.event(each, lambda _: True) for each in decisions]
        failures = 0
        body = to_json(events if self.webhook.batch else events[0])
        name = "_".join(dict.fromkeys((events[0].id, events[-1].id)))
        while trouble := await self._post(http, name, body):
            if trouble != self.trouble:
                log.warning(
                    "webhook %s: %s; trying again",
                    self.webhook.name,
                    trouble,
                    extra=event("webhook.failed", webhook=self.webhook.name),
                )
            self.trouble = trouble
            failures += 1
            await asyncio.sleep(_BACKOFF.jittered_s(failures, random.random()))
            self._advance(self._at)
        self.trouble = ""

    async def _post(self, http: httpx.AsyncClient, name: str, body: bytes) -> str:
        """Returns what went wrong."""
        self._leader.check_lease()
        url, key = self._open(self.webhook.sealed_url).decode(), self._open(self.webhook.sealed_key)
        sent = str(int(self._leader.wall_s))
        signature = base64.b64encode(hmac.digest(key, f"{name}.{sent}.".encode() + body, "sha256")).decode()
        headers = {"webhook-id": name, "webhook-timestamp": sent, "webhook-signature": f"v1,{signature}"}
        headers["Content-Type"] = f"application/cloudevents{'-batch' if self.webhook.batch else ''}+json"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                http.stream("POST", url, content=body, headers=headers) as reply,
            ):
                async for _ in reply.aiter_raw():  # to the end, so that the connection can be used again
                    if reply.num_bytes_downloaded > _MOST_REPLY_BYTES:
                        break
        except TimeoutError:
            return f"it did not answer within {_TIMEOUT_S:g}s"
        except (httpx.HTTPError, OSError) as error:
            return f"cannot reach it ({str(error) or type(error).__name__})"
        return "" if reply.is_success else f"it answered {reply.status_code}"
