"""Follows the tasks that were given room which other tasks have yet to leave.

Usually the agent gets the order at once, and starts the task as soon as it fits. The order is *withheld* until the way
is clear in these cases:
- The task belongs to a gang, which must start on all of its machines together.
- The task may not run beside its own old attempt, or beside a task with which it has an anti-affinity.
- The task follows a slot, which the agent does not know of.

If a task outlives its SIGKILL, the tasks that wait for it are placed again.
"""

from collections.abc import Iterable

from msgspec import structs

from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import OVERDUE_S, Assignment, StopCause
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineState


class Successors:
    """Sends withheld orders when their way is clear, and gives up on room that does not come free."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._since_s = self._cell.now_s  # a new leader has yet to hear what ended during the failover
        self._behind: dict[int, dict[int, JobKey]] = {}  # withheld assignments, by an assignment that blocks them
        self._successors: dict[int, JobKey] = {}  # all the assignments that wait for others to leave
        self._to_check: dict[int, JobKey] = {}  # the withheld ones whose way may now be clear
        for residents in self._cell.residents.values():
            self._add(each for each in residents.values() if each.awaits or each.withheld)

    def _add(self, successors: Iterable[Assignment]) -> None:
        for successor in successors:
            self._successors[successor.id] = successor.job
            if successor.withheld:
                self._to_check[successor.id] = successor.job

    def release(self) -> None:
        """Send the orders of the assignments that no longer wait for another."""
        ctx, groups = self._ctx, dict[object, list[Assignment]]()
        self._add(ctx.wakeups.take_successors())
        for departed in ctx.wakeups.take_departures():
            self._to_check |= self._behind.pop(departed, {})
        for assignment_id, key in sorted(self._to_check.items()):
            job = self._cell.jobs.get(key)
            if job and (each := job.assignments.get(assignment_id)) and each.withheld and each.live:
                if not job.specs[each.version].gang:
                    groups[each.id] = [each]
                elif key not in groups:
                    groups[key] = [peer for peer in job.live() if peer.withheld and job.specs[peer.version].gang]
        for members in groups.values():
            obstacles = (self._in_the_way(each) if each.active else [each] for each in members)
            if found := next(filter(None, obstacles), None):
                self._behind.setdefault(found[-1].id, {}).update({each.id: each.job for each in members})
                continue
            for member in members:
                ctx.log.record(released := structs.replace(member, withheld=False))
                ctx.dispatch.run(released)
        self._to_check = {}

    def tick(self) -> None:
        """Stop each successor that waits for a task which should have gone long ago, so that it is placed again."""
        self._add(self._ctx.wakeups.take_successors())
        cell, successors = self._cell, self._successors
        for assignment_id, key in list(successors.items()):
            waiting = cell.jobs[key].assignments.get(assignment_id) if key in cell.jobs else None
            leaving = self._in_the_way(waiting) if waiting and waiting.active and not waiting.started_at else []
            if waiting is None or not (leaving or (waiting.live and waiting.withheld)):
                del successors[assignment_id]
            elif cell.machines[waiting.machine].state is MachineState.READY and any(map(self._overdue, leaving)):
                self._ctx.assignments.stop(waiting, StopCause.ROOM_NOT_FREED)
                self._ctx.wakeups.revisit(key)

    def _in_the_way(self, waiting: Assignment) -> list[Assignment]:
        """Return the assignments that must end before this one can start."""
        occupants, job = self._cell.occupants, self._cell.jobs[waiting.job]
        earlier = job.of_task(waiting.task)[:-1] if waiting.withheld else []
        leaving = [each for each in earlier if each.live and (each.stop or job.spec.gang)]
        places = (occupants.place_of[each] for each in waiting.awaits if each in occupants.place_of)
        return [occupants.at(place)[1] for place in places] + leaving

    def _overdue(self, leaving: Assignment) -> bool:
        return self._cell.now_s > max(leaving.gone_by or 0, self._since_s) + OVERDUE_S + 1
