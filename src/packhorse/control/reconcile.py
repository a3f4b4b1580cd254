"""Compares a job with its assignments: which must stop, and which tasks need a place.

This is recomputed from the cell each time and keeps no memory, so an update resumes after a restart, and a
second update in the middle of one is no special case.
"""

import numpy as np
from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.job import Kind
from packhorse.model.machine import MachineState
from packhorse.scheduler.filters import eligible, suitable


class Steps(Struct):
    stop: list[tuple[Assignment, StopCause]] = []
    place: list[int] = []
    in_transition: bool = False


def reconcile(cell: Cell, job: JobState) -> Steps:
    wanted = wanted_tasks(cell, job)
    if not job.assignments:
        return Steps(place=wanted)
    review = _Review(cell, job)
    # A machine that was asked to stop something, and then was lost, will never say that it has.
    review.steps.stop += [(each, each.stop) for each in job.live() if each.stop and review.is_lost(each)]
    review.stop_all_but(set(wanted))
    for task in wanted:
        review.examine(task)
    review.roll()
    return review.steps


def wanted_tasks(cell: Cell, job: JobState) -> list[int]:
    if job.job.stopped:
        return []
    if job.spec.kind is not Kind.SYSTEM:
        return job.indexes()
    # A machine that is away gets no new task, but keeps the one it has.
    wanted, still_suitable = eligible(cell, job), suitable(cell, job)
    for assignment in job.live():
        if assignment.task < len(wanted):
            wanted[assignment.task] = still_suitable[assignment.task]
    rows: list[int] = np.flatnonzero(wanted).tolist()
    return rows


class _Review:
    def __init__(self, cell: Cell, job: JobState) -> None:
        self._cell, self._job, self.steps = cell, job, Steps()
        # Two copies of a batch task, or of a system task on its one machine, would get in each other's way.
        self._max_surge = job.spec.update.max_surge if job.spec.kind is Kind.SERVICE else 0
        self._outdated: list[Assignment] = []  # still serving, with no replacement yet
        self._surging = self._unavailable = 0

    def stop_all_but(self, wanted: set[int]) -> None:
        if self._job.job.stopped:
            cause = StopCause.JOB_STOPPED
        else:
            cause = StopCause.MACHINE_UNFIT if self._job.spec.kind is Kind.SYSTEM else StopCause.SCALED_DOWN
        self.steps.stop += [(each, cause) for each in self._job.live() if each.active and each.task not in wanted]

    def examine(self, task: int) -> None:
        job = self._job
        live = [each for each in job.of_task(task) if each.live]
        active = [each for each in live if each.active]
        fresh = next((each for each in reversed(active) if self._is_fresh(each)), None)
        serving = None
        if not (fresh and self._serves(fresh)) and job.spec.kind is not Kind.BATCH:
            serving = next((each for each in reversed(active) if self._serves(each)), None)
            self._unavailable += serving is None
        for each in active:
            # One on a lost machine is kept until it is replaced: if the machine returns first, it is adopted.
            if each is not fresh and each is not serving and (fresh or each.version not in job.current):
                lost = each.version in job.current and self.is_lost(each)
                self.steps.stop.append((each, StopCause.MACHINE_LOST if lost else StopCause.UPDATED))
        self.steps.in_transition |= serving is not None or len(live) > 1
        if fresh:
            self._surging += any(each is not fresh and not self.is_lost(each) for each in live)
        elif serving:
            self._outdated.append(serving)
        elif not job.finished(task) and (self._max_surge or all(map(self.is_lost, live))):
            self.steps.place.append(task)

    def roll(self) -> None:
        """Replace outdated tasks: beside the old as far as the surge allows, then in their place."""
        if not self._outdated:
            return
        surge = self._outdated[: max(0, self._max_surge - self._surging)]
        self.steps.place += [each.task for each in surge]
        stuck = [each for each in surge if each.task in self._job.causes]
        allowed = self._job.spec.update.max_unavailable
        if allowed is None:
            allowed = int(bool(stuck) or not self._max_surge)
        elif not self._max_surge:
            allowed = max(allowed, 1)
        # Stopping a task for a version that no machine could hold would only lose it.
        if allowed > self._unavailable and eligible(self._cell, self._job).any():
            in_turn = stuck + self._outdated[len(surge) :]
            self.steps.stop += [(each, StopCause.UPDATED) for each in in_turn[: allowed - self._unavailable]]

    def is_lost(self, assignment: Assignment) -> bool:
        return self._cell.machines[assignment.machine].state is MachineState.LOST

    def _is_fresh(self, assignment: Assignment) -> bool:
        irreplaceable = self._job.spec.kind is Kind.SYSTEM
        return assignment.version in self._job.current and (irreplaceable or not self.is_lost(assignment))

    def _serves(self, assignment: Assignment) -> bool:
        return assignment.progress.healthy and not self.is_lost(assignment)
