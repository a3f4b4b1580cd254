"""The order in which jobs are tried, and the parking of those that cannot be placed.

Jobs of one equivalence class share a lane. When the first finds no room, none of them will, so the whole
lane is parked and costs nothing until a change could help it. A lane of an outside scheduler is never awake:
where another would be woken, it is handed out, and stays so until its scheduler has answered.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from heapq import heappop, heappush, merge, nsmallest
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.fit import UNBOUNDED
from packhorse.cell.job_state import JobState
from packhorse.cell.memo import Memo
from packhorse.model.decision import Funnel, Refusal
from packhorse.model.job import JobKey
from packhorse.scheduler import affinity, claims
from packhorse.scheduler.fair_share import level, share, shares, tasks_until
from packhorse.scheduler.filters import equivalence_class
from packhorse.scheduler.preemption import may_preempt
from packhorse.scheduler.requeue import RequeueCheck

MAX_REEXPLAINED = 16  # how many waiting jobs of a lane, and tasks of a job, get a decision when their reason changes
_MOST_PROSPECTS = 8

_Level = tuple[bool, int]
_Entry = tuple[_Level, int, JobKey]  # with the job's arrival


class NextJob(NamedTuple):
    job: JobState
    tasks: int  # the most that it may place before another namespace is due


class _Lane:
    __slots__ = ("entries", "funnel", "key", "outside", "prospects", "untold")

    def __init__(self, key: Hashable, *, outside: bool) -> None:
        self.key, self.outside = key, outside
        self.entries: list[_Entry] = []  # sorted; all are of one level and one namespace
        self.funnel: Funnel | None = None  # why it was last parked
        self.untold: dict[JobKey, None] = {}  # jobs that have come or changed since
        self.prospects: list[RequeueCheck] = []  # while it is roused

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return self.funnel.refusals if self.funnel else ()

    def refused_by(self, filters: tuple[str, ...]) -> bool:
        return self.funnel is None or any(each.filter in filters for each in self.refusals)


class JobQueue:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._lanes: dict[Hashable, _Lane] = {}
        self._parked: dict[Hashable, _Lane] = {}
        self._roused: dict[Hashable, _Lane] = {}  # awake only for what has changed on some machines
        self._out: dict[Hashable, _Lane] = {}
        self._jobs: dict[JobKey, tuple[_Entry, _Lane]] = {}
        # By level and namespace, a heap with the first of each awake lane, among outdated entries.
        self._heads: dict[_Level, dict[str, list[_Entry]]] = {}
        self._blocked: list[_Entry] = []  # sorted: the first of each parked lane that time might help

    @property
    def awake(self) -> bool:
        return len(self._lanes) > len(self._parked) + len(self._out)

    @property
    def any_parked(self) -> bool:
        return bool(self._parked or self._blocked)

    def __contains__(self, key: JobKey) -> bool:
        return key in self._jobs

    def add(self, job: JobState) -> None:
        """Have the job tried, or tried again."""
        self._join(job, equivalence_class(job))

    def set_aside(self, job: JobState) -> None:
        """Park a job that its scheduler failed on, or declined, in a lane of its own, where it holds up no other."""
        self._join(job, ("set aside", job.key))
        self.park(job.key, None)

    def _join(self, job: JobState, key: Hashable) -> None:
        self.remove(job.key)
        entry = level(job), job.job.arrival, job.key
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = _Lane(key, outside=self._cell.external.place(job.spec))
        self._unpark(lane)
        insort(lane.entries, entry)
        lane.untold[job.key] = None
        self._jobs[job.key] = entry, lane
        self._wake(lane)

    def remove(self, key: JobKey) -> None:
        if key not in self._jobs:
            return
        entry, lane = self._jobs.pop(key)
        was_parked = self._unpark(lane)
        del lane.entries[bisect_left(lane.entries, entry)]
        lane.untold.pop(key, None)
        if not lane.entries:
            del self._lanes[lane.key]
        else:
            (self._park if was_parked else self._wake)(lane)

    def next_job(self) -> NextJob | None:
        """By priority, then by fair share, then by arrival."""
        while self._heads:
            if not (foremost := self._foremost(self._heads[top := min(self._heads)])):
                del self._heads[top]
            elif len(foremost) == 1:
                return NextJob(self._cell.jobs[foremost[0][1][2]], UNBOUNDED)
            else:
                first, rival = nsmallest(2, foremost)
                job = self._cell.jobs[first[1][2]]
                return NextJob(job, tasks_until(self._cell, job, first[0], rival[0]))
        return None

    def _foremost(self, heaps: dict[str, list[_Entry]]) -> list[tuple[float, _Entry]]:
        """The share and first job of the namespaces with the lowest share, and of the next. Others are not tidied."""
        for removed in heaps.keys() - self._cell.tenants.keys():
            del heaps[removed]
        found: list[tuple[float, _Entry]] = []
        for fair, namespace in sorted(zip(shares(self._cell, heaps), heaps, strict=True)):
            if not self._tidy(heaps[namespace]):
                del heaps[namespace]
                continue
            found.append((fair, heaps[namespace][0]))
            if fair > found[0][0]:
                break
        return found

    def _tidy(self, heap: list[_Entry]) -> bool:
        while heap:
            _, lane = self._jobs.get(heap[0][2], (None, None))
            if lane and lane.entries[0] == heap[0] and lane.key not in self._parked and not lane.outside:
                break
            heappop(heap)
        return bool(heap)

    def handed_out(self, scheduler: str) -> Iterator[JobState]:
        """In the order of their turns."""
        cell = self._cell

        def in_order(lane: _Lane) -> Iterator[tuple[_Level, float, int, JobKey]]:
            fair = share(cell, lane.entries[0][2].namespace)
            return ((rank, fair, arrival, key) for rank, arrival, key in lane.entries)

        lanes = (lane for lane in self._out.values() if self._first(lane).spec.scheduler == scheduler)
        return (cell.jobs[key] for *_, key in merge(*map(in_order, lanes)))

    def _first(self, lane: _Lane) -> JobState:
        return self._cell.jobs[lane.entries[0][2]]

    def parked(self) -> Iterator[JobState]:
        """The first job of each parked lane."""
        return map(self._first, self._parked.values())

    def blocked(self) -> Iterator[JobState]:
        """The first job of each parked lane that the empty cell could hold, by priority and arrival."""
        return (self._cell.jobs[key] for *_, key in self._blocked)

    def park(self, key: JobKey, funnel: Funnel | None) -> list[JobState]:
        """Park the job's lane, and return the jobs in it to which its cause may be news."""
        lane = self._jobs[key][1]
        before, told = lane.funnel, lane.entries
        if funnel and before and funnel.hopeless == before.hopeless:
            told = told[: 1 if funnel.cause == before.cause else MAX_REEXPLAINED]
        news = {each: None for *_, each in told} | lane.untold
        self._unpark(lane)
        lane.funnel, lane.untold = funnel, {}
        self._park(lane)
        return [self._cell.jobs[each] for each in news]

    def wake_all(self) -> None:
        self._wake_where(lambda lane: True)

    def wake_external(self) -> None:
        """They may have reasons to wait that the cell knows nothing of."""
        self._wake_where(lambda lane: lane.outside)

    def wake_for_neighbours(self) -> None:
        """A labelled task has come or gone."""
        self._wake_where(lambda lane: lane.refused_by(affinity.FILTER_NAMES))

    def wake_for_bookings(self) -> None:
        """A booking has changed or ended."""
        self._wake_where(lambda lane: lane.refused_by((claims.BOOKED,)))

    def wake_for_allowance(self) -> None:
        """More may be preempted than before, so more may also borrow booked room."""
        self.wake_for_bookings()
        preempts = Memo()
        self._rouse(
            np.arange(len(self._cell.columns)),
            lambda job: preempts(
                (job.spec.priority, job.spec.purchase, job.spec.preemption), partial(may_preempt, self._cell, job)
            ),
        )

    def wake_for(self, freed_rows: list[int]) -> None:
        self._rouse(np.array(freed_rows, np.intp), lambda job: True)

    def _rouse(self, rows: Rows, concerns: Callable[[JobState], bool]) -> None:
        """Give lanes a turn on condition. By then the room may be taken, and they are parked again at little cost."""
        if not len(rows):
            return
        prospects = RequeueCheck(self._cell, rows)
        for lane in self._roused.values():
            lane.prospects = [*lane.prospects[-_MOST_PROSPECTS:], prospects]
        for lane in list(self._parked.values()):
            job = self._first(lane)
            if not job.scheduling.hopeless and concerns(job) and not prospects.still_lacking(job, lane.refusals):
                self._wake(lane)
                if not lane.outside:
                    self._roused[lane.key], lane.prospects = lane, [prospects]

    def is_worth_trying(self, job: JobState) -> bool:
        """For the job whose turn it is. If it is not, it is parked again."""
        lane = self._jobs[job.key][1]
        if self._roused.pop(lane.key, None) is None or len(lane.prospects) > _MOST_PROSPECTS:
            return True
        if not (worth_it := any(each.worth_trying(job, lane.refusals) for each in lane.prospects)):
            self._park(lane)
        return worth_it

    def _wake_where(self, test: Callable[[_Lane], bool]) -> None:
        for lane in [lane for lane in (*self._parked.values(), *self._roused.values()) if test(lane)]:
            self._wake(lane)

    def _wake(self, lane: _Lane) -> None:
        self._unpark(lane)
        first = lane.entries[0]
        if not lane.outside:
            heappush(self._heads.setdefault(first[0], {}).setdefault(first[2].namespace, []), first)
            return
        self._out[lane.key] = lane
        if lane.funnel and not lane.funnel.hopeless:  # or what has come free would be gone before its answer came
            insort(self._blocked, first)

    def _park(self, lane: _Lane) -> None:
        self._parked[lane.key] = lane
        if not lane.funnel.hopeless if lane.funnel else lane.key == lane.entries[0][2]:  # or it is a system job's
            insort(self._blocked, lane.entries[0])

    def _unpark(self, lane: _Lane) -> bool:
        self._roused.pop(lane.key, None)
        was_parked = self._parked.pop(lane.key, None) is not None
        if was_parked or self._out.pop(lane.key, None) is not None:
            at = bisect_left(self._blocked, lane.entries[0])
            if self._blocked[at : at + 1] == lane.entries[:1]:
                del self._blocked[at]
        return was_parked
