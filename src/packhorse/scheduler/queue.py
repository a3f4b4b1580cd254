"""The order in which jobs are tried, and the parking of those that cannot be placed.

Jobs of one equivalence class share a lane. When the first finds no room, none of them will, so the whole
lane is parked and costs nothing until a change could help it.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable
from heapq import heappop, heappush
from math import inf

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import DIMENSION_NAMES
from packhorse.model.decision import Funnel
from packhorse.model.job import JobKey, Kind
from packhorse.scheduler import affinity
from packhorse.scheduler.filters import equivalence_class, narrow

_Entry = tuple[tuple[int, ...], JobKey]


def _rank(job: JobState) -> tuple[int, ...]:
    """System jobs go first, or other work would fill a new machine before they land."""
    return job.spec.kind is not Kind.SYSTEM, -job.spec.priority, job.job.arrival


class _Lane:
    __slots__ = ("entries", "funnel", "key", "untold")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.entries: list[_Entry] = []  # sorted
        self.funnel: Funnel | None = None  # why it was last parked
        self.untold: dict[JobKey, None] = {}  # jobs that have come or changed since


class Queue:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._lanes: dict[Hashable, _Lane] = {}
        self._parked: dict[Hashable, _Lane] = {}
        self._jobs: dict[JobKey, tuple[_Entry, _Lane]] = {}
        self._heads: list[_Entry] = []  # a heap with the first of each awake lane, among outdated entries

    def add(self, job: JobState) -> None:
        """Have the job tried, or tried again."""
        self._join(job, equivalence_class(job))

    def set_aside(self, job: JobState) -> None:
        """Park a job that the scheduler failed on in a lane of its own, where it holds up no other."""
        self._join(job, ("set aside", job.key))
        self.park(job.key, None)

    def _join(self, job: JobState, key: Hashable) -> None:
        self.remove(job.key)
        entry = _rank(job), job.key
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(key))
        insort(lane.entries, entry)
        lane.untold[job.key] = None
        self._jobs[job.key] = entry, lane
        self._wake(lane)

    def remove(self, key: JobKey) -> None:
        if key not in self._jobs:
            return
        entry, lane = self._jobs.pop(key)
        del lane.entries[bisect_left(lane.entries, entry)]
        lane.untold.pop(key, None)
        if not lane.entries:
            del self._lanes[lane.key]
            self._parked.pop(lane.key, None)
        elif lane.key not in self._parked:
            self._wake(lane)

    def first(self) -> JobState | None:
        while self._heads:
            entry = self._heads[0]
            _, lane = self._jobs.get(entry[1], (None, None))
            if lane and lane.entries[0] == entry and lane.key not in self._parked:
                return self._cell.jobs[entry[1]]
            heappop(self._heads)
        return None

    def park(self, key: JobKey, funnel: Funnel | None) -> list[JobState]:
        """Park the job's lane, and return the jobs in it to which its cause may be news."""
        lane = self._jobs[key][1]
        same_cause = funnel and lane.funnel and funnel.cause == lane.funnel.cause
        news = {key: None} | lane.untold if same_cause else [each for _, each in lane.entries]
        lane.funnel, lane.untold = funnel, {}
        self._parked[lane.key] = lane
        return [self._cell.jobs[each] for each in news]

    def wake_all(self) -> None:
        for lane in list(self._parked.values()):
            self._wake(lane)

    def wake_for_neighbours(self) -> None:
        """Wake the lanes that affinity holds back, since a labelled task has come or gone."""
        for lane in list(self._parked.values()):
            if lane.funnel is None or any(each.filter in affinity.FILTER_NAMES for each in lane.funnel.refusals):
                self._wake(lane)

    def wake_for(self, freed_rows: list[int]) -> None:
        """Wake the lanes whose task now fits on one of these machines, or fails there for a new reason."""
        if not self._parked:
            return
        cell, rows = self._cell, np.array(freed_rows, np.intp)
        most_free = dict(zip(DIMENSION_NAMES, cell.columns.free.take(rows, 0).max(axis=0).tolist(), strict=True))
        for lane in list(self._parked.values()):
            known = lane.funnel.refusals if lane.funnel else ()
            if known and most_free.get(known[-1].filter, inf) < (known[-1].needs or 0):
                continue  # what it lacked, it still lacks
            job = cell.jobs[lane.entries[0][1]]
            room, refusals = narrow(cell, job, Machines.of(cell.columns, rows, job.need))
            if room.any() or refusals[-1].cause not in [each.cause for each in known]:
                self._wake(lane)

    def _wake(self, lane: _Lane) -> None:
        self._parked.pop(lane.key, None)
        heappush(self._heads, lane.entries[0])
