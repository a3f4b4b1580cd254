"""Gives an outside scheduler its view of the cell: first a snapshot, and then the commits from the recording."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Raw, structs

from packhorse.cell.cell import checkpoint_of
from packhorse.control.external import mirror
from packhorse.control.whatif.secret_hiding import hidden_change
from packhorse.master.core.leader import Leader
from packhorse.master.crypto.vault import Vault
from packhorse.master.encoding import to_json
from packhorse.master.history.query import HistoryReader
from packhorse.master.threads import in_thread
from packhorse.model.change import KINDS, Change
from packhorse.model.event import Event
from packhorse.model.external import WaitingTasks
from packhorse.store import recording
from packhorse.wire import api

_T = TypeVar("_T")
_LOOK_EVERY_S = 0.25


async def await_answer(leader: Leader, question: Event[_T], wait_s: float, accept: Callable[[_T], object]) -> _T:
    """Repeat an event until its result satisfies `accept` or the time is up, and return the durable result."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + wait_s
    while clock() < deadline and not accept(leader.tell(question)):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(min(deadline, clock() + _LOOK_EVERY_S)):
                await leader.next_commit().wait()
    answer: _T = await leader.ask(lambda _: leader.tell(question))
    return answer


def waiting_job(wanted: WaitingTasks) -> api.WaitingJob:
    (namespace, name), version, tasks, waiting = wanted
    return api.WaitingJob(namespace=namespace, name=name, version=version, tasks=tasks, waiting=waiting)


class SchedulerFeed:
    """Builds the reply to one sync request, with secret values hidden."""

    def __init__(self, leader: Leader, archive: HistoryReader, vault: Vault, holder: str) -> None:
        self._leader = leader
        self._archive = archive
        self._vault = vault
        self._holder = holder

    async def since(self, epoch: int, revision: int, wanted: list[WaitingTasks]) -> api.CellUpdate:
        """Return the changes after this revision, or a snapshot if the scheduler's copy cannot be continued."""
        counters = await self._leader.ask(lambda cell: structs.replace(cell.counters, time_s=cell.now_s))
        found, settings = None, None
        if epoch == counters.epoch and revision <= counters.revision:
            found = await self._archive.read(self._holder, recording.continuing, revision)
        if found is None:
            checkpoint = await self._leader.ask_at_commit(checkpoint_of)
            changes = mirror.whole(checkpoint)
            counters = checkpoint.records.counters
            settings = checkpoint.settings
        else:
            changes = mirror.synced_changes(found.batches)
            if found.batches and (found.more or found.batches[-1].counters.revision > counters.revision):
                counters = found.batches[-1].counters
        return api.CellUpdate(
            epoch=counters.epoch,
            revision=counters.revision,
            counters=counters,
            settings=settings,
            records=await in_thread(self._encoded, changes),
            behind=bool(found and found.more),
            waiting=list(map(waiting_job, wanted)),
        )

    def _encoded(self, changes: Iterable[Change]) -> list[api.CellRecord]:
        """Encode the changes one at a time, so that the event loop's thread can get the GIL in between."""

        def digest(place: object, value: object) -> str:
            return self._vault.hash(to_json((place, value)))

        return [api.CellRecord(KINDS[type(each)].tag, Raw(to_json(hidden_change(each, digest)))) for each in changes]
