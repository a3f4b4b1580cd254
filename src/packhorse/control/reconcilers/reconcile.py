"""Compares a job with its assignments: which must stop, and which tasks need a place.

This is recomputed from the cell each time and keeps no memory, so an update resumes after a restart, and a
second update in the middle of one is no special case.
"""

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.gang import review_gang
from packhorse.control.reconcilers.replacement import Review, Spare
from packhorse.control.reconcilers.steps import Steps
from packhorse.control.reconcilers.trial import TrialReview
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.job import Kind
from packhorse.model.taint import Effect
from packhorse.scheduler.static_filters import eligible, may_stay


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
    rollout = job.job.rollout
    review = TrialReview(cell, job, rollout, wanted) if rollout and job.approved else Review(cell, job)
    for task in wanted:
        review.examine(task)
    review.roll()
    return review.steps


def spare_for_moves(cell: Cell, job: JobState) -> Spare:
    """What updates and drains leave of the job's disruption allowance."""
    review = Review(cell, job)
    for task in wanted_tasks(cell, job):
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
