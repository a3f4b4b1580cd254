"""Works out the state of each of a job's tasks, and keeps it until the task changes."""

from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.tally import Tally
from packhorse.control.reconcilers.by_kind import reconciler_for
from packhorse.model.attempt import FAILING_STREAK, Assignment, End, Phase, StopCause
from packhorse.model.machine import MachineState
from packhorse.wire import api

_REPLACED = (StopCause.SCALED_DOWN, StopCause.UPDATED, StopCause.DRAINED, StopCause.MACHINE_UNFIT, StopCause.MIGRATED)
_KEPT_ABOVE_TASKS = 16  # the states of a smaller job are quickly worked out again


class Trouble(IntEnum):
    """What is wrong with a task. A job's note names a task with the highest."""

    NONE = 0
    MOVING = 1
    DELAYED = 2  # it is fetching what it needs, or its machine is out of reach
    UNHEALTHY = 3
    WAITING = 4  # it or its replacement has no place, or it has failed for good
    FAILING = 5


class Standing(NamedTuple):
    """What one task adds to its job's summary."""

    state: api.TaskState | None = None  # None if the job neither has the task nor should have it
    healthy: bool = False
    trouble: Trouble = Trouble.NONE
    is_replaced: bool = False  # one of its assignments is stopping for an update, a move or scaling


_ABSENT, _WELL = Standing(), Standing("running", healthy=True)


class TaskStates:
    """The states of one job's tasks at one moment. It costs only as much as has changed since the last one."""

    def __init__(self, cell: Cell, job: JobState) -> None:
        self._cell = cell
        self._job = job
        self._reconciler = reconciler_for(cell, job)

    @property
    def waits_for_approval(self) -> bool:
        """Whether the update has reached every task and is on trial.

        A task that has been given the last approved version since then keeps that version until the trial ends.
        """
        rollout = self._job.job.rollout
        return bool(self._job.approved and rollout and rollout.rolled_s is not None and not rollout.halted)

    def catch_up(self, most: int) -> bool:
        """Work out the states of up to this many tasks, and return whether that was all."""
        if not self._is_kept:
            return True
        self._stale.update(self._standing, most)
        return self._stale.is_up_to_date

    def counts(self) -> Counter[api.TaskState]:
        found = Counter[api.TaskState]()
        for standing, tasks in self._tally.counts():
            if standing.state:
                found[standing.state] += tasks
        return found

    def total(self, test: Callable[[Standing], bool]) -> int:
        return self._tally.total(test)

    def tasks(self, test: Callable[[Standing], object] = lambda each: each.state, start: int = 0) -> Iterator[int]:
        """Yield the tasks that the job should have or still has, or those that pass a test, in order of index."""
        return self._tally.tasks(test, start)

    def worst_trouble(self) -> Trouble:
        return max((each.trouble for each, _ in self._tally.counts()), default=Trouble.NONE)

    def assignment(self, task: int) -> Assignment | None:
        """Return the assignment that represents a task: the newest that is wanted, or else the newest."""
        # This is the usual case, and lists call this method for every task.
        if len(ids := self._job.by_task.get(task, [])) == 1:
            return self._job.assignments[ids[0]]
        found = self._job.of_task(task)
        leaving = [each for each in found if each.is_giving_way(self._cell.now_s)]
        if leaving and found[-1].withheld:
            return leaving[0]  # The newest assignment only holds room until the old one has ended.
        return max(found, key=lambda each: (each.active, each.live, each.id), default=None)

    def moving(self, task: int) -> Assignment | None:
        """Return the task's assignment that rebalancing is replacing, if it has one."""
        live = (each for each in reversed(self._job.of_task(task)) if each.live)
        return next((each for each in live if each.id in self._job.moving or each.stop is StopCause.MIGRATED), None)

    def state(self, task: int) -> api.TaskState:
        job = self._job
        shown = self.assignment(task)
        if shown and shown.live:
            if shown.stop or shown.progress.phase is Phase.STOPPING:
                return "stopping"
            if self._cell.given_up(shown):
                return "pending"
            return "running" if shown.progress.phase is Phase.RUNNING else "starting"
        if task in job.results:
            return "succeeded" if job.results[task] is End.SUCCEEDED else "failed"
        # In a batch gang that is running, a task that has ended has succeeded.
        is_whole_gang = job.spec.gang and job.spec.kind.runs_to_completion and 0 < job.active == job.live_count
        if shown and is_whole_gang and shown.version in job.current:
            return "succeeded"
        return "pending" if self._reconciler.wants(task) else "stopped"

    def is_listed(self, task: int) -> bool:
        """Return whether the job should have the task, or had it when it was stopped."""
        job = self._job
        if not job.job.stopped:
            return self._reconciler.wants(task)
        return task in job.by_task if job.spec.kind.one_per_machine else job.has_index(task)

    @property
    def _is_kept(self) -> bool:
        """The tasks of a gang change each other's states, and a function has ever new tasks."""
        return self._reconciler.end > _KEPT_ABOVE_TASKS and not (self._job.spec.gang or self._job.spec.slots)

    @cached_property
    def _tally(self) -> Tally[Standing]:
        self._stale.update(self._standing)
        return self._stale

    @cached_property
    def _stale(self) -> Tally[Standing]:
        job, end = self._job, self._reconciler.end
        if not self._is_kept:
            return Tally(None, _ABSENT, range(max(end, max(job.by_task, default=-1) + 1)))
        tally = job.tally("status", (self._reconciler.terms, self._fresh_versions - job.current), _ABSENT, end)
        if self._cell.now_s >= tally.expires_s:  # an exit that becomes overdue gives way to its successor
            tally.touched.update(tally.tasks(lambda each: each.is_replaced))
            tally.expires_s = self._cell.now_s + 1
        return tally

    @cached_property
    def _fresh_versions(self) -> set[int]:
        return self._job.current | self._job.approved if self.waits_for_approval else self._job.current

    def _standing(self, task: int) -> Standing:
        cell, job = self._cell, self._job
        live = [each for each in job.of_task(task) if each.live]
        has_cause = task in job.scheduling.causes
        if len(live) == 1 and not (has_cause or job.moving) and self._is_well(live[0]):
            return _WELL
        if not (live or self.is_listed(task)):
            return _ABSENT
        state = self.state(task)
        fresh = [each for each in live if each.active and each.version in self._fresh_versions]
        healthy = any(each.progress.healthy and not cell.out_of_reach(each) for each in fresh)
        if not healthy and any(each.progress.streak >= FAILING_STREAK for each in fresh):
            trouble = Trouble.FAILING
        elif has_cause or state in ("pending", "failed"):
            trouble = Trouble.WAITING
        elif any(each.progress.health_fault and not each.progress.healthy for each in fresh):
            trouble = Trouble.UNHEALTHY
        elif any(each.progress.preparation or cell.out_of_reach(each) for each in fresh):
            trouble = Trouble.DELAYED
        else:
            trouble = Trouble.MOVING if live and self.moving(task) else Trouble.NONE
        return Standing(state, healthy, trouble, any(each.stop in _REPLACED for each in live))

    def _is_well(self, assignment: Assignment) -> bool:
        """Nearly every task is up to date, running and healthy on a ready machine, so such a task gets a short cut."""
        progress = assignment.progress
        runs = progress.healthy and progress.phase is Phase.RUNNING and not (assignment.stop or progress.preparation)
        is_ready = self._cell.machines[assignment.machine].state is MachineState.READY
        return runs and is_ready and assignment.version in self._job.current
