"""Runs a framework: keeps it registered with the master, and makes sure that each offer is answered."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from packhorse.client import Client, NotFoundError
from packhorse.model.offer import OfferedRoom
from packhorse.model.plan import MOST_PLACEMENTS
from packhorse.scheduling._retry_loop import repeat_until_stopped
from packhorse.wire import api


class Offer:
    """Free room on one machine, which a framework may accept or decline.

    `machine` and `attributes` describe the machine, and `free` is the room on offer. An offer that you neither use nor
    decline is declined for 5 s.
    """

    def __init__(self, cell: Client, name: str, task: Mapping[str, Any], offer: api.ResourceOffer) -> None:
        self._client = cell
        self._framework = name
        self._task = task
        self._id = offer.id
        self.machine = offer.machine
        self.attributes = offer.attributes
        self.free = offer.free
        self.answered = False

    def holds(self, needs: api.Quantities) -> int:
        """Return how many tasks of the size `needs` fit in the offered room."""
        return OfferedRoom(*structs.astuple(self.free)).holds(OfferedRoom(*structs.astuple(needs)), MOST_PLACEMENTS)

    def accept(self, *jobs: Mapping[str, Any]) -> list[api.PlanResult]:
        """Merge each job over the framework's template, submit it, and place its tasks in the offered room.

        The result is empty if the offer has expired or was withdrawn, and then no job is submitted.
        """
        try:
            results = self._client.accept_offer(self._framework, self._id, *({**self._task, **each} for each in jobs))
        except NotFoundError:
            return []
        self.answered = any(each.accepted for each in results)
        return results

    def decline(self, for_s: float = 5.0, *, everywhere: bool = False, unless: api.Quantities | None = None) -> None:
        """Decline the offer, and get no offers of this machine for `for_s` seconds.

        With `everywhere`, get no offers of any machine. With `unless`, a machine that has at least that much free is
        still offered.
        """
        self.answered = True
        with contextlib.suppress(NotFoundError):
            request = api.DeclineRequest(for_s=for_s, everywhere=everywhere, unless=unless)
            self._client.decline_offer(self._framework, self._id, request)


class Framework:
    """A program that is offered free room, and submits its own jobs to fill it.

    `task` is a template, written as a job without a name. `answer` is called with each offer of room that would hold
    one task of the template. The framework's waiting tasks, which were preempted or did not fit an earlier offer, get
    the room before `answer` does.
    """

    def __init__(self, cell: Client, name: str, task: Mapping[str, Any], answer: Callable[[Offer], None]) -> None:
        self._client = cell
        self.name = name
        self._task = task
        self._answer = answer
        self._stop = threading.Event()

    def run(self) -> None:
        """Answer offers until `stop` is called. While the master is down, keep retrying."""
        repeat_until_stopped(self.step, self._stop)
        self._client.deregister_framework(self.name)

    def stop(self) -> None:
        """Make `run` return. Call this from any thread, or from `answer`. The framework's tasks keep running."""
        self._stop.set()

    def step(self, wait_s: float = api.LONGEST_POLL_S) -> None:
        """Wait up to `wait_s` for offers, and answer them. If the master does not know the framework, register it."""
        try:
            found = self._client.offers(self.name, wait_s=wait_s)
        except NotFoundError:
            self._client.register_framework(self.name, self._task)
            return
        for offered in found.offers:
            if found.waiting and self._give_to_waiting(offered, found.waiting):
                return
            offer = Offer(self._client, self.name, self._task, offered)
            if not self._stop.is_set():
                self._answer(offer)
            if not offer.answered:
                offer.decline()

    def _give_to_waiting(self, offer: api.ResourceOffer, waiting: list[api.WaitingJob]) -> bool:
        """Try to place waiting jobs in an offer. Return False if none can use it, so that the offer is still open."""
        try:
            return any(each.accepted for each in self._client.accept_offer(self.name, offer.id, waiting=waiting))
        except NotFoundError:
            return True
