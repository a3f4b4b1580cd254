"""Reads decisions as events.

The table of decisions is the outbox. Its rows are committed with the changes that they tell of, by one writer and in
the order of their `seq`, so a reader needs only a cursor. Readers pull, and none is ever waited for.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from packhorse.master.core.leader import Leader
from packhorse.master.threads import in_thread
from packhorse.master.views.why import decision_record
from packhorse.model.decision import Decision
from packhorse.model.instants import as_datetime
from packhorse.model.webhook import MAX_BATCH
from packhorse.store import history, retention
from packhorse.wire import api

_GATHER_S = 0.05


class Outbox:
    def __init__(self, leader: Leader) -> None:
        self._leader, self._turns = leader, asyncio.Semaphore(2)

    async def follow(self, after: int) -> AsyncIterator[list[Decision]]:
        """Each next few, and none when there has been no news for a while. It raises when this master stops leading."""
        leader = self._leader
        while True:
            found, news = list[Decision](), leader.nearest_commit()
            if leader.cell.counters.decision > after:
                async with self._turns:
                    found = await in_thread(leader.store.read, history.between, after, None, MAX_BATCH)
            yield found
            if found:
                after = found[-1].seq
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(api.WATCH_PULSE_S):
                    await news.wait()
            await asyncio.sleep(_GATHER_S)

    async def horizon(self) -> int:
        """Every event after this one is still kept."""
        async with self._turns:
            return await in_thread(self._leader.store.read, retention.horizon)

    def event(self, decision: Decision, sees: Callable[[str], bool]) -> api.PlacementEvent:
        return api.PlacementEvent(
            id=decision.id,
            source=f"urn:packhorse:cell:{self._leader.cell.counters.salt:08x}",
            type=type_of(decision),
            subject=f"{decision.job.namespace}/{decision.job.name}/{decision.task}",
            time=as_datetime(decision.at),
            sequence=f"{decision.seq:019}",
            data=decision_record(decision, sees),
        )


def type_of(decision: Decision) -> str:
    """That of a refusal is not among the types of event."""
    return f"placement.{decision.outcome}"
