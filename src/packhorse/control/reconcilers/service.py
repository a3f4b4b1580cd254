"""Reconciles a service, which keeps a number of replicas serving."""

from packhorse.control.reconcilers.rolling import RollingReconciler
from packhorse.model.attempt import Assignment, StopCause


class ServiceReconciler(RollingReconciler):
    """A replacement starts before its old task stops, wherever two copies of a task can run at once."""

    @property
    def max_surge(self) -> int:
        spec = self._job.spec
        return 0 if spec.volumes or spec.at_most_once else spec.update.max_surge

    def must_leave(self, assignment: Assignment) -> StopCause | None:
        if self._job.volume(assignment.task):  # the task stays with its data
            return None
        if self._cell.given_up(assignment):
            return StopCause.MACHINE_LOST
        if assignment.moving_since is not None:
            return StopCause.MIGRATED
        return StopCause.DRAINED if self._cell.machines[assignment.machine].draining else None
