"""Replaces a job's tasks that are outdated or on the wrong machine, within the job's disruption allowance."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.prefetch import awaits_assets
from packhorse.control.reconcilers.steps import Steps
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.decision import DECLINED
from packhorse.model.job import Kind
from packhorse.model.rules import Mode
from packhorse.scheduler.allowance import Allowance
from packhorse.scheduler.sampling import filter_rows

_SWAPS_TRIED = 8

Outdated = list[tuple[Assignment, StopCause]]


class Spare(NamedTuple):
    tasks: int
    overlap: bool  # the new attempt starts before the old one stops


class Review:
    """One pass over a job whose tasks are all to run its newest version: `examine` each task, and then `roll`."""

    def __init__(self, cell: Cell, job: JobState) -> None:
        self._cell, self._job, self.steps = cell, job, Steps()
        # Two copies of a batch task, or of a task on its one machine, would get in each other's way.
        may_overlap = job.spec.kind is Kind.SERVICE and not (job.spec.volumes or job.spec.at_most_once)
        self._max_surge = job.spec.update.max_surge if may_overlap else 0
        self._outdated: Outdated = []  # still serving, with no replacement yet
        self._down: list[int] = []  # stopped to be replaced, and still exiting
        self._surging = self._unavailable = 0

    def examine(self, task: int) -> None:
        job = self._job
        if len(ids := job.by_task.get(task, [])) == 1 and (only := job.assignments[ids[0]]).active:
            # Nearly every task of a large job is like this, so it gets a short cut.
            if not (fault := self._fault(only)):
                self._unavailable += not self._serves(only) and job.spec.kind is not Kind.BATCH
                return
            if fault is StopCause.UPDATED and job.spec.kind is not Kind.BATCH and self._serves(only):
                self._outdated.append((only, fault))
                self.steps.in_transition = True
                return
        self._tend(task, [each for each in job.of_task(task) if each.live])

    def roll(self) -> None:
        surge_left = self._max_surge - self._surging
        surge_left -= self._place_those_down(surge_left)
        self._replace(self._job, self._outdated, surge_left)

    def spare(self) -> Spare:
        job = self._job
        if self._outdated or self._down:
            return Spare(0, overlap=False)
        if self._max_surge:
            return Spare(self._max_surge - self._surging, overlap=True)
        down = sum(each.withheld for each in job.live()) if job.spec.kind is Kind.BATCH else self._unavailable
        return Spare(max(job.spec.update.max_unavailable or 0, 1) - down, overlap=False)

    def _tend(self, task: int, live: list[Assignment], *, is_served: bool = False) -> None:
        """Of these assignments of the task, keep the newest sound one, and another while only that one serves.

        `is_served` says that an assignment which is not among them serves for the task.
        """
        job = self._job
        active = [(each, self._fault(each)) for each in reversed(live) if each.active]
        if len(active) > 1:  # what an earlier update left unfinished is not worth holding on to
            active = [(each, StopCause.UPDATED if self._is_abandoned(each) else fault) for each, fault in active]
        fresh = next((each for each, fault in active if not fault), None)
        serving = None
        if not (fresh and self._serves(fresh)) and job.spec.kind is not Kind.BATCH:
            serving = next((each for each, _ in active if self._serves(each)), None)
            self._unavailable += serving is None and not is_served
        for each, fault in active:
            if each is serving and not fresh:
                self._outdated.append((each, fault or StopCause.UPDATED))
            # One on a lost machine is kept until it is replaced: if the machine returns first, it is adopted.
            elif each is not fresh and each is not serving and (fresh or fault is not StopCause.MACHINE_LOST):
                self.steps.stop.append((each, fault or StopCause.UPDATED))
        self.steps.in_transition |= job.spec.kind is not Kind.BATCH and (serving is not None or len(live) > 1)
        present = [each for each in live if not self._cell.given_up(each)]
        self._surging += max(sum(not each.withheld for each in present) - 1, 0)
        if fresh or serving or task in job.results:
            return
        if any(each.is_giving_way(self._cell.now_s) for each in present):
            self._down.append(task)
        elif self._max_surge or not present:
            self.steps.place.append(task)

    def _place_those_down(self, surge_left: int) -> int:
        """They get their next places at once. Returns how many of them may start before their old attempts end."""
        job, steps = self._job, self.steps
        sound = (task for task in self._down if not any(map(_left_after_a_failure, job.of_task(task))))
        early = set(islice(sound, max(surge_left, 0)))
        steps.place = self._down + steps.place
        steps.keep_place += self._down
        steps.after_exit += [task for task in self._down if task not in early]
        return len(early)

    def _replace(self, job: JobState, outdated: Outdated, surge_left: int) -> int:
        """Beside the old tasks as far as the surge allows, and then in their place. Returns the surge that it used.

        `job` is in the version that the replacements are to get.
        """
        cell, steps, allowed = self._cell, self.steps, self._job.spec.update.max_unavailable
        surge = [each.task for each, _ in outdated[: max(surge_left, 0)]]
        steps.place += surge
        stuck = any(map(self._found_no_room, surge))
        if not outdated or job.job.awaiting or (allowed is None and self._max_surge and not stuck):
            return len(surge)
        spare = (1 if allowed is None else max(allowed, not self._max_surge)) - self._unavailable
        if spare <= 0:
            return len(surge)
        # A task is stopped only for a replacement that will then fit; otherwise it would just be lost.
        evictable = Allowance(cell, job.spec).sure_victims()
        free_to_move = job.spec.kind is not Kind.SYSTEM and not job.spec.volumes
        if free_to_move and filter_rows(cell, job, gone=evictable).room.any():
            steps.stop += outdated[len(surge) :][:spare] if allowed is not None or not surge else []
            steps.hopeful |= stuck
        else:
            supplied = [each for each in outdated if not awaits_assets(cell, job, each[0])]
            steps.stop += islice((each for each in supplied if self._makes_room(job, each[0], evictable)), spare)
            if job is self._job:
                steps.swap += islice((each for each, _ in supplied if job.may_swap(each)), _SWAPS_TRIED)
            steps.stuck = True
        return len(surge)

    def _found_no_room(self, task: int) -> bool:
        return self._job.scheduling.causes.get(task, DECLINED) != DECLINED

    def _makes_room(self, job: JobState, old: Assignment, evictable: Mask) -> bool:
        cell, row = self._cell, self._cell.row(old)
        gone = evictable | cell.occupants.these([old.id])
        if (at_home := job.at_home(old.task)).home:
            return bool(filter_rows(cell, at_home, np.array([cell.machines[at_home.home].number]), gone).room[0])
        if job.spec.volumes and job.spec.kind is not Kind.SYSTEM:  # it has yet to get one
            return bool(filter_rows(cell, job, gone=gone).room.any())
        if job.spec.together.mode is Mode.REQUIRE:  # its whole domain must do, not just this machine
            return bool(filter_rows(cell, job, gone=gone).room[row])
        return bool(filter_rows(cell, job, np.array([row]), gone).room[0])

    def _fault(self, assignment: Assignment) -> StopCause | None:
        """Why it should be replaced, if it should."""
        return self._misplaced(assignment) if assignment.version in self._job.current else StopCause.UPDATED

    def _misplaced(self, assignment: Assignment) -> StopCause | None:
        """Why it should leave its machine, if it should. A drain moves no batch task, and none that has a volume."""
        kind, machine = self._job.spec.kind, self._cell.machines[assignment.machine]
        if self._job.volume(assignment.task):
            return None
        if kind is not Kind.SYSTEM and self._cell.given_up(assignment):
            return StopCause.MACHINE_LOST
        if assignment.moving_since is not None:
            return StopCause.MIGRATED
        return StopCause.DRAINED if machine.draining and kind is Kind.SERVICE else None

    def _is_abandoned(self, assignment: Assignment) -> bool:
        job = self._job
        return not (assignment.version in job.current or assignment.version in job.approved or self._serves(assignment))

    def _serves(self, assignment: Assignment) -> bool:
        return assignment.progress.healthy and not self._cell.out_of_reach(assignment)


def _left_after_a_failure(assignment: Assignment) -> bool:
    return assignment.stop is not None and assignment.stop.follows_a_failure
