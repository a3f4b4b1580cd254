"""Holds the summaries, each for as long as its cost calls for."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from packhorse.cell.cell import Cell
from packhorse.master.cell_usage import requested
from packhorse.master.leader import Leader
from packhorse.master.overview.machine_map import machine_map
from packhorse.master.overview.queue import queue
from packhorse.master.overview.rationed import SharedResult
from packhorse.master.overview.timeline import Timeline, moment
from packhorse.master.savings import machines_for, savings
from packhorse.model.access import Credential
from packhorse.model.sizing import CpuMemory
from packhorse.wire import api

_T = TypeVar("_T")


class Overview:
    def __init__(self, leader: Leader) -> None:
        self._leader, self.timeline = leader, Timeline(leader)
        self._map, self._now = SharedResult[api.MachineMap](), SharedResult[api.Moment]()
        self._queues, self._saved = SharedResult[api.Queue](), SharedResult[api.SavedMachines]()

    async def machine_map(self) -> api.MachineMap:
        return await self._ask(self._map, machine_map)

    async def moments(self, span: str) -> list[api.Moment]:
        return self.timeline.over(span, await self._ask(self._now, lambda cell: moment(cell, self._leader.wall_s)))

    async def queue(self, caller: Credential) -> api.Queue:
        return await self._ask(self._queues, lambda cell: queue(cell, caller.sees), caller.namespaces)

    async def saved(self) -> api.SavedMachines:
        return await self._durable(await self._saved.get(self._count_savings))

    async def _count_savings(self) -> api.SavedMachines:
        found, cell = await savings(self._leader.cell), self._leader.cell
        asked = requested(cell)
        return api.SavedMachines(
            ready=int(cell.columns.ready.sum()),
            idle=len(found.idle),
            could_be_emptied=len(found.could_be_emptied),
            needed_as_requested=machines_for(cell, CpuMemory(asked.cpu_milli, asked.memory_bytes)),
            needed_as_charged=found.needed_as_charged,
            needed_as_suggested=found.needed_as_suggested,
            complete=found.complete,
        )

    async def _ask(self, kept: SharedResult[_T], question: Callable[[Cell], _T], key: Hashable = None) -> _T:
        async def work_out() -> _T:
            return question(self._leader.cell)

        return await self._durable(await kept.get(work_out, key))

    async def _durable(self, answer: _T) -> _T:
        return await self._leader.ask(lambda _: answer)
