"""Reconciles a gang, whose tasks start, fail and move as one."""

from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.base import Reconciler, ReconcileResult
from packhorse.control.transaction.attempts import did_its_part
from packhorse.model.attempt import Assignment, StopCause, gang_failures
from packhorse.model.job import Kind
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.sampling import filter_rows


class GangReconciler(Reconciler):
    """If one task must stop, all do. No task starts again until the last of the old ones has gone."""

    def _reconcile(self) -> ReconcileResult:
        if stops := self._unconditional_stops(self._job.live()):
            return ReconcileResult(stop=stops)
        return self._replace_tasks(self.wanted_tasks())

    def _replace_tasks(self, wanted: list[int]) -> ReconcileResult:
        cell, job = self._cell, self._job
        if not (active := [each for each in job.live() if each.active]):
            return self._start_again(wanted)
        if any(each.version not in job.current for each in active):
            return ReconcileResult(stop=[(each, StopCause.UPDATED) for each in active])
        lost = {each.id for each in active if cell.given_up(each)}
        if lost or sum(each.active or did_its_part(job, each) for each in job.members()) < job.spec.replicas:
            stops = [(each, StopCause.MACHINE_LOST if each.id in lost else StopCause.GANG_BROKEN) for each in active]
            return ReconcileResult(stop=stops)
        if job.spec.kind is Kind.SERVICE and any(cell.machines[each.machine].draining for each in active):
            if self._could_move(active):
                return ReconcileResult(stop=[(each, StopCause.DRAINED) for each in active])
            return ReconcileResult(stuck=True)
        return ReconcileResult()

    def _start_again(self, wanted: list[int]) -> ReconcileResult:
        """Unless it was evicted, the gang is placed again while its tasks still exit, so that it keeps its room."""
        job, members = self._job, self._job.members()
        out_of_retries = job.spec.retries is not None and gang_failures(members) > job.spec.retries
        if job.results or out_of_retries or not all(each.is_giving_way(self._cell.now_s) for each in job.live()):
            return ReconcileResult()
        evicted = any(each.stop is StopCause.PREEMPTED for each in members)
        return ReconcileResult(place=wanted, keep_place=wanted if (members or job.live_count) and not evicted else [])

    def _could_move(self, active: list[Assignment]) -> bool:
        """Whether the whole gang would find room once it had stopped."""
        cell, job = self._cell, self._job
        without_tasks = JobState(job.job)  # its own tasks would otherwise count against its spread
        gone = PreemptionAllowance(cell, job.spec).sure_victims() | cell.occupants.these(each.id for each in active)
        return int(filter_rows(cell, without_tasks, gone=gone).room.sum()) >= job.spec.replicas
