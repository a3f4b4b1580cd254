"""Reconciles a gang, whose tasks start, fail and move as one."""

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.steps import Steps
from packhorse.control.transaction.attempts import did_its_part
from packhorse.model.attempt import Assignment, StopCause, gang_failures
from packhorse.model.job import Kind
from packhorse.scheduler.allowance import Allowance
from packhorse.scheduler.sampling import filter_rows


def review_gang(cell: Cell, job: JobState, wanted: list[int]) -> Steps:
    """No task starts again until the last of the old ones has gone."""
    if not (active := [each for each in job.live() if each.active]):
        return _start_again(cell, job, wanted)
    if any(each.version not in job.current for each in active):
        return Steps(stop=[(each, StopCause.UPDATED) for each in active])
    lost = {each.id for each in active if cell.given_up(each)}
    if lost or sum(each.active or did_its_part(job, each) for each in job.members()) < job.spec.replicas:
        return Steps(stop=[(e, StopCause.MACHINE_LOST if e.id in lost else StopCause.GANG_BROKEN) for e in active])
    if job.spec.kind is Kind.SERVICE and any(cell.machines[each.machine].draining for each in active):
        if _could_move(cell, job, active):
            return Steps(stop=[(each, StopCause.DRAINED) for each in active])
        return Steps(stuck=True)
    return Steps()


def _start_again(cell: Cell, job: JobState, wanted: list[int]) -> Steps:
    """Unless it was evicted, the gang is placed again while its tasks still exit, so that it keeps its room."""
    members = job.members()
    out_of_retries = job.spec.retries is not None and gang_failures(members) > job.spec.retries
    if job.results or out_of_retries or not all(each.is_giving_way(cell.now_s) for each in job.live()):
        return Steps()
    evicted = any(each.stop is StopCause.PREEMPTED for each in members)
    return Steps(place=wanted, keep_place=wanted if (members or job.live_count) and not evicted else [])


def _could_move(cell: Cell, job: JobState, active: list[Assignment]) -> bool:
    """Its own tasks count against its spread, which they will not once they have stopped."""
    stand_in = JobState(job.job)
    gone = Allowance(cell, job.spec).sure_victims() | cell.occupants.these(each.id for each in active)
    room = filter_rows(cell, stand_in, gone=gone).room
    return int(room.sum()) >= job.spec.replicas
