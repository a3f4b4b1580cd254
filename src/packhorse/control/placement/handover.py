"""Tasks that were given room which others had yet to leave.

An agent starts such a task as soon as it fits. A gang must start as one, so its orders are withheld until every
machine is clear. So are those of a task that may not run beside its old attempt, or beside a task that it has an
anti-affinity with, and those of one that follows a slot, which its agent does not know of.
If a task outlives its SIGKILL, those that wait for it are placed again.
"""

from msgspec import structs

from packhorse.control.transaction.journal import Journal
from packhorse.model.attempt import OVERDUE_S, Assignment, StopCause
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineState


class Handovers:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._cell = journal, journal.cell
        self._since_s = self._cell.now_s  # a new master has yet to hear what ended while there was none
        self._behind: dict[int, dict[int, JobKey]] = {}  # withheld assignments, each under one that is in its way
        for residents in self._cell.residents.values():
            journal.successors |= {each.id: each.job for each in residents.values() if each.awaits or each.withheld}
            journal.withheld |= {each.id: each.job for each in residents.values() if each.withheld}

    def release(self) -> None:
        """Send the orders of those that no longer wait for anybody."""
        journal, groups = self._journal, dict[object, list[Assignment]]()
        while journal.departed:
            journal.withheld |= self._behind.pop(journal.departed.pop(), {})
        for assignment_id, key in sorted(journal.withheld.items()):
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
            for each in members:
                journal.record(released := structs.replace(each, withheld=False))
                journal.dispatch.run(released)
        journal.withheld = {}

    def tick(self) -> None:
        cell, successors = self._cell, self._journal.successors
        for assignment_id, key in list(successors.items()):
            waiting = cell.jobs[key].assignments.get(assignment_id) if key in cell.jobs else None
            leaving = self._in_the_way(waiting) if waiting and waiting.active and not waiting.started_at else []
            if waiting is None or not (leaving or (waiting.live and waiting.withheld)):
                del successors[assignment_id]
            elif cell.machines[waiting.machine].state is MachineState.READY and any(map(self._overdue, leaving)):
                self._journal.stop(waiting, StopCause.ROOM_NOT_FREED)
                self._journal.revisit(key)

    def _in_the_way(self, waiting: Assignment) -> list[Assignment]:
        occupants, job = self._cell.occupants, self._cell.jobs[waiting.job]
        earlier = job.of_task(waiting.task)[:-1] if waiting.withheld else []
        leaving = [each for each in earlier if each.live and (each.stop or job.spec.gang)]
        places = (occupants.place_of[each] for each in waiting.awaits if each in occupants.place_of)
        return [occupants.at(place)[1] for place in places] + leaving

    def _overdue(self, leaving: Assignment) -> bool:
        return self._cell.now_s > max(leaving.gone_by or 0, self._since_s) + OVERDUE_S + 1
