"""Replaces a job's tasks that are outdated or on the wrong machine, within the job's disruption allowance.

Updates, drains and moves share one allowance. `max_surge` replacements may run beside their old tasks, and an old task
stops once its replacement serves. `max_unavailable` tasks may be down at once. If the job does not set that, a task
that serves is stopped early only when the job has no surge or the surge finds no room, and then only one at a time.

A task that serves is never stopped early unless its replacement will then fit. A task *serves* if it is healthy and its
machine is within reach. `trial.py` extends these rules for the time in which a new version is on trial.
"""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.base import ReconcileResult, Stops
from packhorse.control.reconcilers.prefetch import awaits_assets
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.decision import DECLINED
from packhorse.model.rules import Mode
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.sampling import filter_rows

_SWAPS_TRIED = 8

MustLeave = Callable[[Assignment], StopCause | None]


class AllowedDisruptions(NamedTuple):
    """How many more of a job's tasks may be moved now, and in which way."""

    tasks: int
    overlap: bool  # the new attempt starts before the old one stops


class Replacer:
    """One pass over a job whose tasks should all run its newest version. Call `examine` for each task, then `roll`."""

    def __init__(self, cell: Cell, job: JobState, max_surge: int, must_leave: MustLeave) -> None:
        self._cell = cell
        self._job = job
        self._max_surge = max_surge
        self._must_leave = must_leave
        self.result = ReconcileResult()
        self._outdated: Stops = []  # still serving, with no replacement yet
        self._exiting: list[int] = []  # stopped to be replaced, and still exiting
        self._surging = self._unavailable = 0  # the surge that is in use, and the tasks that nothing serves for

    def examine(self, task: int) -> None:
        """Count one task against the allowance, and note what it needs."""
        job = self._job
        if len(ids := job.by_task.get(task, [])) == 1 and (only := job.assignments[ids[0]]).active:
            # Nearly every task of a large job is like this, so it gets a short cut.
            if not (cause := self._replace_cause(only)):
                self._unavailable += not self._serves(only) and not job.spec.kind.runs_to_completion
                return
            if cause is StopCause.UPDATED and not job.spec.kind.runs_to_completion and self._serves(only):
                self._outdated.append((only, cause))
                self.result.in_transition = True
                return
        self._reconcile_task(task, [each for each in job.of_task(task) if each.live])

    def roll(self) -> None:
        """Spend what is left of the allowance on the tasks that `examine` has found."""
        surge_left = self._max_surge - self._surging
        surge_left -= self._place_exiting(surge_left)
        self._replace(self._job, self._outdated, surge_left)

    def allowed_disruptions(self) -> AllowedDisruptions:
        """Return what is left of the allowance for rebalancing, which is nothing while a task awaits replacement."""
        job = self._job
        if self._outdated or self._exiting:
            return AllowedDisruptions(0, overlap=False)
        if self._max_surge:
            return AllowedDisruptions(self._max_surge - self._surging, overlap=True)
        down = sum(each.withheld for each in job.live()) if job.spec.kind.runs_to_completion else self._unavailable
        return AllowedDisruptions(max(job.spec.update.max_unavailable or 0, 1) - down, overlap=False)

    def _reconcile_task(self, task: int, live: list[Assignment], *, is_served: bool = False) -> None:
        """Keep the task's newest assignment that needs no replacing, and an older one for as long as only that serves.

        The others are stopped, and a task that is left with none is given a place. `is_served` says that an assignment
        outside `live` serves for the task.
        """
        job = self._job
        active = [(each, self._replace_cause(each)) for each in reversed(live) if each.active]
        if len(active) > 1:  # drop what an earlier, unfinished update has left behind
            active = [(each, StopCause.UPDATED if self._is_abandoned(each) else cause) for each, cause in active]
        fresh = next((each for each, cause in active if not cause), None)
        serving = None
        if not (fresh and self._serves(fresh)) and not job.spec.kind.runs_to_completion:
            serving = next((each for each, _ in active if self._serves(each)), None)
            self._unavailable += serving is None and not is_served
        for assignment, cause in active:
            if assignment is serving and not fresh:
                self._outdated.append((assignment, cause or StopCause.UPDATED))
            # An assignment on a lost machine is kept until it is replaced. If the machine returns first, it is adopted.
            elif (
                assignment is not fresh and assignment is not serving and (fresh or cause is not StopCause.MACHINE_LOST)
            ):
                self.result.stop.append((assignment, cause or StopCause.UPDATED))
        self.result.in_transition |= not job.spec.kind.runs_to_completion and (serving is not None or len(live) > 1)
        present = [each for each in live if not self._cell.given_up(each)]
        self._surging += max(sum(not each.withheld for each in present) - 1, 0)
        if fresh or serving or task in job.results:
            return
        if any(each.is_giving_way(self._cell.now_s) for each in present):
            self._exiting.append(task)
        elif self._max_surge or not present:
            self.result.place.append(task)

    def _place_exiting(self, surge_left: int) -> int:
        """Place at once the tasks whose old attempts are still exiting.

        Return how many of them use the surge, and so may start before their old attempts have ended.
        """
        job, result = self._job, self.result
        not_failed = (task for task in self._exiting if not any(map(_left_after_a_failure, job.of_task(task))))
        early = set(islice(not_failed, max(surge_left, 0)))
        result.place = self._exiting + result.place
        result.keep_place += self._exiting
        result.after_exit += [task for task in self._exiting if task not in early]
        return len(early)

    def _replace(self, job: JobState, outdated: Stops, surge_left: int) -> int:
        """Replace outdated tasks: beside the old ones as far as the surge allows, and then by stopping old ones first.

        `job` is a view of the job in the version that the replacements get. Return the surge that this has used.
        """
        cell, result, allowed = self._cell, self.result, self._job.spec.update.max_unavailable
        surge = [each.task for each, _ in outdated[: max(surge_left, 0)]]
        result.place += surge
        stuck = any(map(self._found_no_room, surge))
        if not outdated or job.job.awaiting or (allowed is None and self._max_surge and not stuck):
            return len(surge)
        # Without a surge, the update could never begin unless one task may be down.
        may_be_down = 1 if allowed is None or not (allowed or self._max_surge) else allowed
        may_stop = may_be_down - self._unavailable
        if may_stop <= 0:
            return len(surge)
        # A task is stopped only if its replacement will then fit. Otherwise the job would just lose a task.
        evictable = PreemptionAllowance(cell, job.spec).sure_victims()
        free_to_move = not job.spec.kind.one_per_machine and not job.spec.volumes
        if free_to_move and filter_rows(cell, job, gone=evictable).room.any():
            result.stop += outdated[len(surge) :][:may_stop] if allowed is not None or not surge else []
            result.counts_on_room |= stuck
        else:
            fetched = [each for each in outdated if not awaits_assets(cell, job, each[0])]
            result.stop += islice((each for each in fetched if self._makes_room(job, each[0], evictable)), may_stop)
            if job is self._job:
                result.swap += islice((each for each, _ in fetched if job.may_swap(each)), _SWAPS_TRIED)
            result.stuck = True
        return len(surge)

    def _found_no_room(self, task: int) -> bool:
        """Return whether a scheduler has tried to place the task and failed."""
        return self._job.scheduling.causes.get(task, DECLINED) != DECLINED

    def _makes_room(self, job: JobState, old: Assignment, evictable: Mask) -> bool:
        """Return whether the replacement would fit once the old assignment and the evictable tasks had gone."""
        cell, row = self._cell, self._cell.row(old)
        gone = evictable | cell.occupants.these([old.id])
        if (at_home := job.at_home(old.task)).home:
            return bool(filter_rows(cell, at_home, np.array([cell.machines[at_home.home].number]), gone).room[0])
        if job.spec.volumes and not job.spec.kind.one_per_machine:  # the task has no volume yet, so any machine will do
            return bool(filter_rows(cell, job, gone=gone).room.any())
        if job.spec.together.mode is Mode.REQUIRE:  # the whole domain must have room, not just this machine
            return bool(filter_rows(cell, job, gone=gone).room[row])
        return bool(filter_rows(cell, job, np.array([row]), gone).room[0])

    def _replace_cause(self, assignment: Assignment) -> StopCause | None:
        """Return why the assignment should be replaced, or None if it may stay."""
        return self._must_leave(assignment) if assignment.version in self._job.current else StopCause.UPDATED

    def _is_abandoned(self, assignment: Assignment) -> bool:
        """Return whether the assignment does not serve, and runs neither the newest version nor the last good one."""
        job = self._job
        return not (assignment.version in job.current or assignment.version in job.approved or self._serves(assignment))

    def _serves(self, assignment: Assignment) -> bool:
        return assignment.progress.healthy and not self._cell.out_of_reach(assignment)


def _left_after_a_failure(assignment: Assignment) -> bool:
    return assignment.stop is not None and assignment.stop.follows_a_failure
