"""Replaces a job's tasks that are outdated or on the wrong machine, within the job's disruption allowance."""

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
from packhorse.scheduler.allowance import Allowance
from packhorse.scheduler.sampling import filter_rows

_SWAPS_TRIED = 8

MustLeave = Callable[[Assignment], StopCause | None]


class AllowedDisruptions(NamedTuple):
    tasks: int
    overlap: bool  # the new attempt starts before the old one stops


class Replacer:
    """One pass over a job whose tasks are all to run its newest version: `examine` each task, and then `roll`."""

    def __init__(self, cell: Cell, job: JobState, max_surge: int, must_leave: MustLeave) -> None:
        self._cell, self._job = cell, job
        self._max_surge, self._must_leave = max_surge, must_leave
        self.result = ReconcileResult()
        self._outdated: Stops = []  # still serving, with no replacement yet
        self._down: list[int] = []  # stopped to be replaced, and still exiting
        self._surging = self._unavailable = 0

    def examine(self, task: int) -> None:
        job = self._job
        if len(ids := job.by_task.get(task, [])) == 1 and (only := job.assignments[ids[0]]).active:
            # Nearly every task of a large job is like this, so it gets a short cut.
            if not (fault := self._fault(only)):
                self._unavailable += not self._serves(only) and not job.spec.kind.runs_to_completion
                return
            if fault is StopCause.UPDATED and not job.spec.kind.runs_to_completion and self._serves(only):
                self._outdated.append((only, fault))
                self.result.in_transition = True
                return
        self._tend(task, [each for each in job.of_task(task) if each.live])

    def roll(self) -> None:
        surge_left = self._max_surge - self._surging
        surge_left -= self._place_those_down(surge_left)
        self._replace(self._job, self._outdated, surge_left)

    def allowed_disruptions(self) -> AllowedDisruptions:
        job = self._job
        if self._outdated or self._down:
            return AllowedDisruptions(0, overlap=False)
        if self._max_surge:
            return AllowedDisruptions(self._max_surge - self._surging, overlap=True)
        down = sum(each.withheld for each in job.live()) if job.spec.kind.runs_to_completion else self._unavailable
        return AllowedDisruptions(max(job.spec.update.max_unavailable or 0, 1) - down, overlap=False)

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
        if not (fresh and self._serves(fresh)) and not job.spec.kind.runs_to_completion:
            serving = next((each for each, _ in active if self._serves(each)), None)
            self._unavailable += serving is None and not is_served
        for each, fault in active:
            if each is serving and not fresh:
                self._outdated.append((each, fault or StopCause.UPDATED))
            # One on a lost machine is kept until it is replaced: if the machine returns first, it is adopted.
            elif each is not fresh and each is not serving and (fresh or fault is not StopCause.MACHINE_LOST):
                self.result.stop.append((each, fault or StopCause.UPDATED))
        self.result.in_transition |= not job.spec.kind.runs_to_completion and (serving is not None or len(live) > 1)
        present = [each for each in live if not self._cell.given_up(each)]
        self._surging += max(sum(not each.withheld for each in present) - 1, 0)
        if fresh or serving or task in job.results:
            return
        if any(each.is_giving_way(self._cell.now_s) for each in present):
            self._down.append(task)
        elif self._max_surge or not present:
            self.result.place.append(task)

    def _place_those_down(self, surge_left: int) -> int:
        """They get their next places at once. Returns how many of them may start before their old attempts end."""
        job, result = self._job, self.result
        sound = (task for task in self._down if not any(map(_left_after_a_failure, job.of_task(task))))
        early = set(islice(sound, max(surge_left, 0)))
        result.place = self._down + result.place
        result.keep_place += self._down
        result.after_exit += [task for task in self._down if task not in early]
        return len(early)

    def _replace(self, job: JobState, outdated: Stops, surge_left: int) -> int:
        """Beside the old tasks as far as the surge allows, and then in their place. Returns the surge that it used.

        `job` is in the version that the replacements are to get.
        """
        cell, result, allowed = self._cell, self.result, self._job.spec.update.max_unavailable
        surge = [each.task for each, _ in outdated[: max(surge_left, 0)]]
        result.place += surge
        stuck = any(map(self._found_no_room, surge))
        if not outdated or job.job.awaiting or (allowed is None and self._max_surge and not stuck):
            return len(surge)
        spare = (1 if allowed is None else max(allowed, not self._max_surge)) - self._unavailable
        if spare <= 0:
            return len(surge)
        # A task is stopped only for a replacement that will then fit; otherwise it would just be lost.
        evictable = Allowance(cell, job.spec).sure_victims()
        free_to_move = not job.spec.kind.one_per_machine and not job.spec.volumes
        if free_to_move and filter_rows(cell, job, gone=evictable).room.any():
            result.stop += outdated[len(surge) :][:spare] if allowed is not None or not surge else []
            result.counts_on_room |= stuck
        else:
            supplied = [each for each in outdated if not awaits_assets(cell, job, each[0])]
            result.stop += islice((each for each in supplied if self._makes_room(job, each[0], evictable)), spare)
            if job is self._job:
                result.swap += islice((each for each, _ in supplied if job.may_swap(each)), _SWAPS_TRIED)
            result.stuck = True
        return len(surge)

    def _found_no_room(self, task: int) -> bool:
        return self._job.scheduling.causes.get(task, DECLINED) != DECLINED

    def _makes_room(self, job: JobState, old: Assignment, evictable: Mask) -> bool:
        cell, row = self._cell, self._cell.row(old)
        gone = evictable | cell.occupants.these([old.id])
        if (at_home := job.at_home(old.task)).home:
            return bool(filter_rows(cell, at_home, np.array([cell.machines[at_home.home].number]), gone).room[0])
        if job.spec.volumes and not job.spec.kind.one_per_machine:  # it has yet to get one
            return bool(filter_rows(cell, job, gone=gone).room.any())
        if job.spec.together.mode is Mode.REQUIRE:  # its whole domain must do, not just this machine
            return bool(filter_rows(cell, job, gone=gone).room[row])
        return bool(filter_rows(cell, job, np.array([row]), gone).room[0])

    def _fault(self, assignment: Assignment) -> StopCause | None:
        """Why it should be replaced, if it should."""
        return self._must_leave(assignment) if assignment.version in self._job.current else StopCause.UPDATED

    def _is_abandoned(self, assignment: Assignment) -> bool:
        job = self._job
        return not (assignment.version in job.current or assignment.version in job.approved or self._serves(assignment))

    def _serves(self, assignment: Assignment) -> bool:
        return assignment.progress.healthy and not self._cell.out_of_reach(assignment)


def _left_after_a_failure(assignment: Assignment) -> bool:
    return assignment.stop is not None and assignment.stop.follows_a_failure
