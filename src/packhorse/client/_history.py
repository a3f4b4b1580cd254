"""The calls that read the record, and those for events and webhooks."""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from packhorse.client._errors import NotFoundError, UnavailableError
from packhorse.client._polling import OutageTolerance
from packhorse.client._transport import Transport
from packhorse.model.names import JOB_NAME
from packhorse.wire import api

_T = TypeVar("_T")
Moment = datetime | float | str | None  # text is ISO 8601, or how long ago, such as "2h"


class History:
    """`Client.history`. Rows come oldest first, and are fetched a page at a time as they are needed.

    Without `namespace`, they are of all that the token is for; but a `job` is in the client's own.
    """

    def __init__(self, transport: Transport, default_namespace: str) -> None:
        self._transport, self._default_namespace = transport, default_namespace

    def decisions(
        self,
        job: str | None = None,
        task: int | None = None,
        *,
        machine: str | None = None,
        outcomes: Iterable[str] = (),
        namespace: str | None = None,
        start: Moment = None,
        end: Moment = None,
    ) -> Iterator[api.DecisionRecord]:
        about = {"job": job, "task": task, "machine": machine, "outcome": list(outcomes) or None}
        return self._rows("decisions", api.DecisionRecord, namespace, start, end, **about)

    def occupancy(
        self,
        job: str | None = None,
        task: int | None = None,
        *,
        machine: str | None = None,
        namespace: str | None = None,
        start: Moment = None,
        end: Moment = None,
    ) -> Iterator[api.Occupancy]:
        return self._rows("occupancy", api.Occupancy, namespace, start, end, job=job, task=task, machine=machine)

    def preemptions(
        self,
        job: str | None = None,
        task: int | None = None,
        *,
        machine: str | None = None,
        namespace: str | None = None,
        start: Moment = None,
        end: Moment = None,
    ) -> Iterator[api.PreemptionRecord]:
        about = {"job": job, "task": task, "machine": machine}
        return self._rows("preemptions", api.PreemptionRecord, namespace, start, end, **about)

    def neighbours(
        self, namespace: str | None = None, *, machine: str | None = None, start: Moment = None, end: Moment = None
    ) -> Iterator[api.Neighbour]:
        """It takes a token for the whole cell."""
        return self._rows(
            "neighbours", api.Neighbour, namespace or self._default_namespace, start, end, machine=machine
        )

    def policies(self, *, start: Moment = None, end: Moment = None) -> Iterator[api.PolicyVersion]:
        return self._rows("policies", api.PolicyVersion, None, start, end)

    def changes(
        self,
        *,
        token: str | None = None,
        subject: str | None = None,
        namespace: str | None = None,
        start: Moment = None,
        end: Moment = None,
    ) -> Iterator[api.ChangeRecord]:
        return self._rows("changes", api.ChangeRecord, namespace, start, end, token=token, subject=subject)

    def unmet(
        self, *, namespace: str | None = None, start: Moment = None, end: Moment = None
    ) -> Iterator[api.UnmetDemand]:
        """The largest first. Without `start`, of one day."""
        return self._rows("unmet", api.UnmetDemand, namespace, start, end)

    def metering(
        self, *, namespace: str | None = None, start: Moment = None, end: Moment = None
    ) -> Iterator[api.MeteredUse]:
        return self._rows("metering", api.MeteredUse, namespace, start, end)

    def extent(self) -> api.Extent:
        """Answers about earlier times lack what retention has exported."""
        return self._transport.call("GET", "/v1/history/extent", api.Extent)

    def verify(
        self, *, policy: str | None = None, start: Moment = None, end: Moment = None
    ) -> Iterator[api.Verification]:
        """For operators. It yields as it goes, and the last is `done`."""
        for news in self._transport.lines("/v1/history/verify", api.Verification, policy=policy, **_span(start, end)):
            if news.error:
                raise UnavailableError(f"the verification failed: {news.error}")
            yield news
            if news.done:
                return
        raise UnavailableError("the verification was broken off; try again")

    def events(
        self,
        after: int | None = None,
        *,
        namespace: str | None = None,
        job: str | None = None,
        task: int | None = None,
        types: Iterable[str] = (),
        follow: bool = True,
    ) -> Iterator[api.PlacementEvent]:
        """Those after an event's `sequence`, or from now; 0 is the oldest that are kept.

        It resumes by itself after a break or a failover, and raises TooOldError if it cannot.
        """
        tolerance = OutageTolerance()
        query = self._about(namespace, job=job, task=task) | {"type": list(types) or None, "follow": follow}
        while True:
            with tolerance.attempt():
                for message in self._transport.server_sent("/v1/events", after=after, **query):
                    tolerance.reset()
                    if message.get("event") == "end":
                        return
                    if "data" in message:
                        yield msgspec.json.decode(message["data"], type=api.PlacementEvent)
                    after = int(message["id"])
            time.sleep(0.1)

    def webhooks(self) -> list[api.WebhookStatus]:
        return self._transport.call("GET", "/v1/webhooks", list[api.WebhookStatus])

    def set_webhook(self, name: str, request: api.WebhookRequest) -> api.WebhookStatus:
        """The reply holds the secret only if it is new."""
        return self._transport.call("PUT", _webhook(name), api.WebhookStatus, request)

    def remove_webhook(self, name: str) -> None:
        self._transport.call("DELETE", _webhook(name), type(None))

    def _about(self, namespace: str | None, **about: Any) -> dict[str, Any]:
        return about | {"namespace": namespace or (self._default_namespace if about.get("job") else None)}

    def _rows(
        self, what: str, kind: type[_T], namespace: str | None, start: Moment, end: Moment, **about: Any
    ) -> Iterator[_T]:
        query, returns = self._about(namespace, **about) | _span(start, end), list[kind]  # type: ignore[valid-type]
        for page in self._transport.pages(f"/v1/history/{what}", returns, slow_s=api.HISTORY_S, **query):
            yield from page


def _span(start: Moment, end: Moment) -> dict[str, Any]:
    return {key: at.timestamp() if isinstance(at, datetime) else at for key, at in (("from", start), ("to", end))}


def _webhook(name: str) -> str:
    if not JOB_NAME.allows(name):
        raise NotFoundError(f"there can be no webhook {name[:70]!r}; a name takes {JOB_NAME.wording}")
    return f"/v1/webhooks/{name}"
