"""A framework's side of offers: stay registered, and see that each offer is answered."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from packhorse.client import Client, NotFoundError
from packhorse.model.offer import OfferedRoom
from packhorse.model.plan import MOST_PLACEMENTS
from packhorse.scheduling._persistence import repeat
from packhorse.wire import api


class Offer:
    """Room on one machine. One that is neither used nor declined is declined for 5 s."""

    def __init__(self, cell: Client, name: str, task: Mapping[str, Any], offer: api.ResourceOffer) -> None:
        self._client, self._framework, self._task, self._id = cell, name, task, offer.id
        self.machine, self.attributes, self.free = offer.machine, offer.attributes, offer.free
        self.answered = False

    def holds(self, needs: api.Quantities) -> int:
        """How many tasks that need so much."""
        return OfferedRoom(*structs.astuple(self.free)).holds(OfferedRoom(*structs.astuple(needs)), MOST_PLACEMENTS)

    def accept(self, *jobs: Mapping[str, Any]) -> list[api.PlanResult]:
        """Each job is laid over the framework's task, and submitted. The list is empty if the offer was rescinded."""
        try:
            results = self._client.accept_offer(self._framework, self._id, *({**self._task, **each} for each in jobs))
        except NotFoundError:
            return []
        self.answered = any(each.accepted for each in results)
        return results

    def decline(self, for_s: float = 5.0, *, everywhere: bool = False, unless: api.Quantities | None = None) -> None:
        """For this long, be offered nothing on this machine, or on any, unless so much is free there."""
        self.answered = True
        with contextlib.suppress(NotFoundError):
            request = api.DeclineRequest(for_s=for_s, everywhere=everywhere, unless=unless)
            self._client.decline_offer(self._framework, self._id, request)


class Framework:
    """`task` is a job without a name. `answer` is called with each offer of room that would hold one of its tasks.

    Tasks of its own that wait, since they were preempted or did not fit an offer, are given the room first.
    """

    def __init__(self, cell: Client, name: str, task: Mapping[str, Any], answer: Callable[[Offer], None]) -> None:
        self._client, self.name, self._task, self._answer = cell, name, task, answer
        self._stop = threading.Event()

    def run(self) -> None:
        """Until `stop`. It waits out a master that is down."""
        repeat(self.step, self._stop)
        self._client.deregister_framework(self.name)

    def stop(self) -> None:
        """From any thread, or from `answer`. Its tasks run on."""
        self._stop.set()

    def step(self, wait_s: float = api.LONGEST_POLL_S) -> None:
        try:
            found = self._client.offers(self.name, wait_s=wait_s)
        except NotFoundError:
            self._client.register_framework(self.name, self._task)
            return
        for each in found.offers:
            if found.waiting and self._served(each, found.waiting):
                return
            offer = Offer(self._client, self.name, self._task, each)
            if not self._stop.is_set():
                self._answer(offer)
            if not offer.answered:
                offer.decline()

    def _served(self, offer: api.ResourceOffer, waiting: list[api.WaitingJob]) -> bool:
        """Whether the offer has gone. If none of them can use it, it stays open."""
        try:
            return any(each.accepted for each in self._client.accept_offer(self.name, offer.id, waiting=waiting))
        except NotFoundError:
            return True
