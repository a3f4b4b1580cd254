"""The scheduling queue: orders the waiting jobs, and parks those that cannot be placed.

Jobs are ordered by level (system jobs first, then by priority), then by their namespace's dominant share, then by
arrival. Jobs of one equivalence class form a *group*. If the first job of a group finds no room, the others will find
none, so the queue tracks state by group:

- An *awake* group has its first job in a heap, from which `next_job` draws.
- A *parked* group did not fit. It costs nothing until one of the `wake_*` methods reports a change that could help.
- A *conditionally awake* group was woken because room came free on some machines. When its turn comes,
  `is_worth_trying` tests only those machines, and parks the group again if the room has gone.
- A group that belongs to an external scheduler is *handed out* instead of woken, until that scheduler answers.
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

# When the reason for waiting changes, at most this many jobs of a group, or tasks of a job, get a new decision.
MAX_REEXPLAINED = 16
_MOST_CHECKS = 8  # a group with more pending checks than this is simply planned again

_Level = tuple[bool, int]
_Entry = tuple[_Level, int, JobKey]  # the level, the arrival number and the job


class NextJob(NamedTuple):
    """The job to plan next."""

    job: JobState
    tasks: int  # the most tasks that it may place before fair share favours another namespace


class _Group:
    """The waiting jobs of one equivalence class, which all have the same level and namespace."""

    __slots__ = ("checks", "entries", "external", "funnel", "key", "unexplained")

    def __init__(self, key: Hashable, *, external: bool) -> None:
        self.key = key
        self.external = external  # an external scheduler places these jobs
        self.entries: list[_Entry] = []  # sorted
        self.funnel: Funnel | None = None  # why it was last parked
        self.unexplained: dict[JobKey, None] = {}  # jobs that have joined or changed since it was last parked
        self.checks: list[RequeueCheck] = []  # what to test, while it is conditionally awake

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return self.funnel.refusals if self.funnel else ()

    def refused_by(self, filters: tuple[str, ...]) -> bool:
        return self.funnel is None or any(each.filter in filters for each in self.refusals)


class JobQueue:
    """Holds every job that has tasks to place.

    Each job is in exactly one group, and no group is empty. A group is in at most one of `_parked`, `_conditional` and
    `_handed_out`. Heap entries are never removed in place: stale ones are dropped when they reach the top.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._groups: dict[Hashable, _Group] = {}
        self._parked: dict[Hashable, _Group] = {}
        self._conditional: dict[Hashable, _Group] = {}
        self._handed_out: dict[Hashable, _Group] = {}
        self._jobs: dict[JobKey, tuple[_Entry, _Group]] = {}
        # For each level and namespace, a heap that holds the first job of each awake group, and stale entries.
        self._heads: dict[_Level, dict[str, list[_Entry]]] = {}
        # The first job of each group that did not fit but could fit later, sorted. Room may be booked for these.
        self._blocked: list[_Entry] = []

    @property
    def awake(self) -> bool:
        return len(self._groups) > len(self._parked) + len(self._handed_out)

    @property
    def any_parked(self) -> bool:
        return bool(self._parked or self._blocked)

    def __contains__(self, key: JobKey) -> bool:
        return key in self._jobs

    def add(self, job: JobState) -> None:
        """Queue a job, or queue it again after a change, and wake its group."""
        self._join(job, equivalence_class(job))

    def set_aside(self, job: JobState) -> None:
        """Park a job that its scheduler failed on or declined. It gets its own group, so it holds up no other job."""
        self._join(job, ("set aside", job.key))
        self.park(job.key, None)

    def _join(self, job: JobState, key: Hashable) -> None:
        self.remove(job.key)
        entry = level(job), job.job.arrival, job.key
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = _Group(key, external=self._cell.external.place(job.spec))
        self._unpark(group)
        insort(group.entries, entry)
        group.unexplained[job.key] = None
        self._jobs[job.key] = entry, group
        self._wake(group)

    def remove(self, key: JobKey) -> None:
        if key not in self._jobs:
            return
        entry, group = self._jobs.pop(key)
        was_parked = self._unpark(group)
        del group.entries[bisect_left(group.entries, entry)]
        group.unexplained.pop(key, None)
        if not group.entries:
            del self._groups[group.key]
        else:
            (self._park if was_parked else self._wake)(group)

    def next_job(self) -> NextJob | None:
        """Return the first awake job by level, fair share and arrival. The job stays in the queue."""
        while self._heads:
            if not (lowest := self._lowest_shares(self._heads[top := min(self._heads)])):
                del self._heads[top]
            elif len(lowest) == 1:
                return NextJob(self._cell.jobs[lowest[0][1][2]], UNBOUNDED)
            else:
                first, rival = nsmallest(2, lowest)
                job = self._cell.jobs[first[1][2]]
                return NextJob(job, tasks_until(self._cell, job, first[0], rival[0]))
        return None

    def _lowest_shares(self, heaps: dict[str, list[_Entry]]) -> list[tuple[float, _Entry]]:
        """Return the share and first job of each namespace that ties for the lowest share, and of the next namespace.

        The heaps of the other namespaces are not examined.
        """
        for removed in heaps.keys() - self._cell.tenants.keys():
            del heaps[removed]
        found: list[tuple[float, _Entry]] = []
        for fair, namespace in sorted(zip(shares(self._cell, heaps), heaps, strict=True)):
            if not self._drop_stale(heaps[namespace]):
                del heaps[namespace]
                continue
            found.append((fair, heaps[namespace][0]))
            if fair > found[0][0]:
                break
        return found

    def _drop_stale(self, heap: list[_Entry]) -> bool:
        """Pop entries until the top is the first job of an awake group. Return whether any entry is left."""
        while heap:
            _, group = self._jobs.get(heap[0][2], (None, None))
            if group and group.entries[0] == heap[0] and group.key not in self._parked and not group.external:
                break
            heappop(heap)
        return bool(heap)

    def handed_out(self, scheduler: str) -> Iterator[JobState]:
        """Yield the jobs that wait for this external scheduler, in queue order."""
        cell = self._cell

        def in_order(group: _Group) -> Iterator[tuple[_Level, float, int, JobKey]]:
            fair = share(cell, group.entries[0][2].namespace)
            return ((rank, fair, arrival, key) for rank, arrival, key in group.entries)

        groups = (group for group in self._handed_out.values() if self._first(group).spec.scheduler == scheduler)
        return (cell.jobs[key] for *_, key in merge(*map(in_order, groups)))

    def _first(self, group: _Group) -> JobState:
        return self._cell.jobs[group.entries[0][2]]

    def parked(self) -> Iterator[JobState]:
        """Yield the first job of each parked group."""
        return map(self._first, self._parked.values())

    def blocked(self) -> Iterator[JobState]:
        """Yield the first job of each group that did not fit but would fit the empty cell, by level and arrival."""
        return (self._cell.jobs[key] for *_, key in self._blocked)

    def park(self, key: JobKey, funnel: Funnel | None) -> list[JobState]:
        """Park the job's group, and return the jobs whose reason for waiting should be recorded.

        Those are all of the group's jobs, unless the funnel can be compared with an earlier one and agrees on whether
        the jobs are hopeless. Then they are the jobs that have joined or changed, plus the first job, or the first few
        if the cause has changed.
        """
        group = self._jobs[key][1]
        before, affected = group.funnel, group.entries
        if funnel and before and funnel.hopeless == before.hopeless:
            affected = affected[: 1 if funnel.cause == before.cause else MAX_REEXPLAINED]
        to_explain = {each: None for *_, each in affected} | group.unexplained
        self._unpark(group)
        group.funnel, group.unexplained = funnel, {}
        self._park(group)
        return [self._cell.jobs[each] for each in to_explain]

    def wake_all(self) -> None:
        self._wake_where(lambda group: True)

    def wake_external(self) -> None:
        """Wake the groups of external schedulers, which may be waiting for reasons that the cell does not know."""
        self._wake_where(lambda group: group.external)

    def wake_for_arrivals(self) -> None:
        """Wake the groups that an affinity refused, because a labelled task has been placed."""
        self._wake_where(lambda group: group.refused_by(affinity.ATTRACTING_FILTERS))

    def wake_for_departures(self) -> None:
        """Wake the groups that an anti-affinity refused, because a task that such a rule may concern has left."""
        self._wake_where(lambda group: group.refused_by(affinity.REPELLING_FILTERS))

    def wake_for_bookings(self) -> None:
        """Wake the groups that a booking refused, because a booking has changed or ended."""
        self._wake_where(lambda group: group.refused_by((claims.BOOKED,)))

    def wake_for_allowance(self) -> None:
        """Wake the groups that may preempt or borrow booked room, because a preemption budget has grown."""
        self.wake_for_bookings()
        preempts = Memo()
        self._wake_conditionally(
            np.arange(len(self._cell.columns)),
            lambda job: preempts(
                (job.spec.priority, job.spec.purchase, job.spec.preemption, job.job.awaits_moves),
                partial(may_preempt, self._cell, job),
            ),
        )

    def wake_for(self, freed_rows: list[int]) -> None:
        """Wake the groups that might use the room that has come free on these machines."""
        self._wake_conditionally(np.array(freed_rows, np.intp), lambda job: True)

    def _wake_conditionally(self, rows: Rows, concerns: Callable[[JobState], bool]) -> None:
        """Wake the parked groups that these machines might help, subject to a cheap check when their turn comes."""
        if not len(rows):
            return
        check = RequeueCheck(self._cell, rows)
        for group in self._conditional.values():
            group.checks = [*group.checks[-_MOST_CHECKS:], check]
        for group in list(self._parked.values()):
            job = self._first(group)
            if not job.scheduling.hopeless and concerns(job) and not check.still_lacking(job, group.refusals):
                self._wake(group)
                if not group.external:
                    self._conditional[group.key], group.checks = group, [check]

    def is_worth_trying(self, job: JobState) -> bool:
        """Return whether to plan the job that `next_job` gave. If the answer is no, its group is parked again."""
        group = self._jobs[job.key][1]
        if self._conditional.pop(group.key, None) is None or len(group.checks) > _MOST_CHECKS:
            return True
        if not (worth_it := any(each.worth_trying(job, group.refusals) for each in group.checks)):
            self._park(group)
        return worth_it

    def _wake_where(self, test: Callable[[_Group], bool]) -> None:
        for group in [group for group in (*self._parked.values(), *self._conditional.values()) if test(group)]:
            self._wake(group)

    def _wake(self, group: _Group) -> None:
        self._unpark(group)
        first = group.entries[0]
        if not group.external:
            heappush(self._heads.setdefault(first[0], {}).setdefault(first[2].namespace, []), first)
            return
        self._handed_out[group.key] = group
        # Keep the group among the blocked, or later jobs would take the free room before its scheduler answered.
        if group.funnel and not group.funnel.hopeless:
            insort(self._blocked, first)

    def _park(self, group: _Group) -> None:
        self._parked[group.key] = group
        # Without a funnel, a group counts as blocked only if it is a system job's, whose key is the job's own.
        if not group.funnel.hopeless if group.funnel else group.key == group.entries[0][2]:
            insort(self._blocked, group.entries[0])

    def _unpark(self, group: _Group) -> bool:
        """Take the group out of every waiting state, and return whether it was parked."""
        self._conditional.pop(group.key, None)
        was_parked = self._parked.pop(group.key, None) is not None
        if was_parked or self._handed_out.pop(group.key, None) is not None:
            at = bisect_left(self._blocked, group.entries[0])
            if self._blocked[at : at + 1] == group.entries[:1]:
                del self._blocked[at]
        return was_parked
