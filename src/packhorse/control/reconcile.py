"""Compares a job with its assignments: which must stop, and which tasks need a place.

This is recomputed from the cell each time and keeps no memory, so an update resumes after a restart, and a
second update in the middle of one is no special case.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.job_state import JobState
from packhorse.control.fetching import awaits_supplies
from packhorse.control.gangs import review_gang
from packhorse.control.steps import Steps
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.decision import DECLINED
from packhorse.model.job import Kind
from packhorse.model.rules import Mode
from packhorse.model.taint import Effect
from packhorse.scheduler.allowance import Allowance
from packhorse.scheduler.sampling import filter_rows
from packhorse.scheduler.standing import eligible, may_stay

_SWAPS_TRIED = 8


def reconcile(cell: Cell, job: JobState) -> Steps:
    if job.spec.slots:
        return Steps(stop=_recalls(cell, job))
    wanted = wanted_tasks(cell, job)
    if not job.assignments:
        return Steps(place=wanted)
    # These come first, and the rest is worked out once they are on record.
    if dismissals := _dismissals(cell, job, set(wanted)):
        return Steps(stop=dismissals)
    if job.spec.gang:
        return review_gang(cell, job, wanted)
    review = _Review(cell, job, wanted)
    for task in wanted:
        review.examine(task)
    review.roll()
    return review.steps


class Spare(NamedTuple):
    tasks: int
    overlap: bool  # the new attempt starts before the old one stops


def spare_for_moves(cell: Cell, job: JobState) -> Spare:
    """What updates and drains leave of the job's disruption allowance."""
    review = _Review(cell, job, wanted := wanted_tasks(cell, job))
    for task in wanted:
        review.examine(task)
    return review.spare()


def wanted_tasks(cell: Cell, job: JobState) -> list[int]:
    if job.job.stopped:
        return []
    if job.spec.kind is not Kind.SYSTEM:
        return list(job.by_task) if job.spec.slots else job.indexes()
    # A machine that is away, draining or tainted gets no new task, but keeps the one it has.
    wanted = eligible(cell, job).copy()
    for row in (cell.row(each) for each in job.live() if each.active):
        wanted[row] = wanted[row] or may_stay(cell, job.spec, row)
    rows: list[int] = np.flatnonzero(wanted).tolist()
    return rows


def _dismissals(cell: Cell, job: JobState, wanted: set[int]) -> list[tuple[Assignment, StopCause]]:
    """What must stop whether or not anything can replace it."""
    unwanted = StopCause.MACHINE_UNFIT if job.spec.kind is Kind.SYSTEM else StopCause.SCALED_DOWN
    found = []
    for each in job.live():
        machine = cell.machines[each.machine]
        if each.stop:
            if cell.written_off(each):
                found.append((each, each.stop))
        elif each.task not in wanted:
            found.append((each, StopCause.JOB_STOPPED if job.job.stopped else unwanted))
        elif machine.all_taints and any(
            t.effect is Effect.EVICT and not t.tolerated_by(job.spec.tolerations) for t in machine.all_taints
        ):
            found.append((each, StopCause.TAINTED))
    return found


def _recalls(cell: Cell, function: JobState) -> list[tuple[Assignment, StopCause]]:
    """A slot is never replaced. Its holder asks for another."""
    if dismissals := _dismissals(cell, function, set(wanted_tasks(cell, function))):
        return dismissals
    active = [each for each in function.live() if each.active]
    lost = [(each, StopCause.MACHINE_LOST) for each in active if cell.given_up(each)]
    return lost or [(each, StopCause.DRAINED) for each in active if cell.machines[each.machine].draining]


class _Review:
    def __init__(self, cell: Cell, job: JobState, wanted: list[int]) -> None:
        self._cell, self._job, self.steps = cell, job, Steps()
        # The tasks that may move to the new version, if not all may.
        self._updatable: set[int] | None = None
        if (rollout := job.job.rollout) and (rollout.halted or not rollout.promoted):
            reachable = (task for task in wanted if job.spec.kind is not Kind.SYSTEM or eligible(cell, job)[task])
            self._updatable = set(islice(reachable, 0 if rollout.halted else job.spec.update.canary))
        # Two copies of a batch task, or of a task on its one machine, would get in each other's way.
        may_overlap = job.spec.kind is Kind.SERVICE and not (job.spec.volumes or job.spec.at_most_once)
        self._max_surge = job.spec.update.max_surge if may_overlap else 0
        self._outdated: list[tuple[Assignment, StopCause]] = []  # still serving, with no replacement yet
        self._down: list[int] = []  # stopped to be replaced and still exiting, so a replacement now is a surge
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
        live = [each for each in job.of_task(task) if each.live]
        active = [(each, self._fault(each)) for each in reversed(live) if each.active]
        if len(active) > 1:  # what an earlier update left unfinished is not worth holding on to
            stale = [each.version not in job.current and not self._serves(each) for each, _ in active]
            active = [
                (each, StopCause.UPDATED if out else fault) for (each, fault), out in zip(active, stale, strict=True)
            ]
        fresh = next((each for each, fault in active if not fault), None)
        serving = None
        if not (fresh and self._serves(fresh)) and job.spec.kind is not Kind.BATCH:
            serving = next((each for each, _ in active if self._serves(each)), None)
            self._unavailable += serving is None
        for each, fault in active:
            if each is serving and not fresh:
                self._outdated.append((each, fault or StopCause.UPDATED))
            # One on a lost machine is kept until it is replaced: if the machine returns first, it is adopted.
            elif each is not fresh and each is not serving and (fresh or fault is not StopCause.MACHINE_LOST):
                self.steps.stop.append((each, fault or StopCause.UPDATED))
        self.steps.in_transition |= serving is not None or len(live) > 1
        present = [each for each in live if not self._cell.given_up(each)]
        self._surging += max(len(present) - 1, 0)
        if not (fresh or serving or task in job.results) and (self._max_surge or not present):
            planned = any(each.stop in (StopCause.UPDATED, StopCause.DRAINED) for each in present)
            (self._down if planned else self.steps.place).append(task)

    def roll(self) -> None:
        """Replace outdated tasks: beside the old as far as the surge allows, then in their place."""
        surge_left = max(0, self._max_surge - self._surging)
        surge = [each.task for each, _ in self._outdated[: max(0, surge_left - len(self._down))]]
        self.steps.place += self._down[:surge_left] + surge
        stuck = any(self._job.causes.get(task, DECLINED) != DECLINED for task in surge)
        allowed = self._job.spec.update.max_unavailable
        if not self._outdated or self._job.job.awaiting or (allowed is None and self._max_surge and not stuck):
            return
        spare = (1 if allowed is None else max(allowed, not self._max_surge)) - self._unavailable
        if spare <= 0:
            return
        # A task is stopped only for a replacement that will then fit; otherwise it would just be lost.
        evictable = Allowance(self._cell, self._job.spec).sure_victims()
        free_to_move = self._job.spec.kind is not Kind.SYSTEM and not self._job.spec.volumes
        if free_to_move and filter_rows(self._cell, self._job, gone=evictable).room.any():
            self.steps.stop += self._outdated[len(surge) :][:spare] if allowed is not None or not surge else []
            self.steps.hopeful = stuck
        else:
            supplied = [each for each in self._outdated if not awaits_supplies(self._cell, self._job, each[0])]
            self.steps.stop += islice((each for each in supplied if self._makes_room(each[0], evictable)), spare)
            self.steps.swap += islice((each for each, _ in supplied if self._job.may_swap(each)), _SWAPS_TRIED)
            self.steps.stuck = True

    def spare(self) -> Spare:
        job = self._job
        if self._outdated or self._down:
            return Spare(0, overlap=False)
        if self._max_surge:
            return Spare(self._max_surge - self._surging, overlap=True)
        down = sum(each.withheld for each in job.live()) if job.spec.kind is Kind.BATCH else self._unavailable
        return Spare(max(job.spec.update.max_unavailable or 0, 1) - down, overlap=False)

    def _makes_room(self, old: Assignment, evictable: Mask) -> bool:
        cell, row = self._cell, self._cell.row(old)
        gone = evictable | cell.occupants.these([old.id])
        if (job := self._job.as_seen_by(old.task)).home:
            return bool(filter_rows(cell, job, np.array([cell.machines[job.home].number]), gone).room[0])
        if self._job.spec.volumes and self._job.spec.kind is not Kind.SYSTEM:  # it has yet to get one
            return bool(filter_rows(cell, self._job, gone=gone).room.any())
        if self._job.spec.together.mode is Mode.REQUIRE:  # its whole domain must do, not just this machine
            return bool(filter_rows(cell, self._job, gone=gone).room[row])
        return bool(filter_rows(cell, self._job, np.array([row]), gone).room[0])

    def _fault(self, assignment: Assignment) -> StopCause | None:
        """Why it should be replaced, if it should. A drain moves no batch task, and none that has a volume."""
        kind, machine = self._job.spec.kind, self._cell.machines[assignment.machine]
        if assignment.version not in self._job.current and (
            self._updatable is None or assignment.task in self._updatable
        ):
            return StopCause.UPDATED
        if self._job.volume(assignment.task):
            return None
        if kind is not Kind.SYSTEM and self._cell.given_up(assignment):
            return StopCause.MACHINE_LOST
        if assignment.moving_since is not None:
            return StopCause.MIGRATED
        return StopCause.DRAINED if machine.draining and kind is Kind.SERVICE else None

    def _serves(self, assignment: Assignment) -> bool:
        return assignment.progress.healthy and not self._cell.out_of_reach(assignment)
