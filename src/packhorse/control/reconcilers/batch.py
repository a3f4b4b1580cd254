"""Reconciles a batch job, which runs each of its tasks to a result."""

from packhorse.control.reconcilers.rolling import RollingReconciler
from packhorse.model.attempt import Assignment, StopCause


class BatchReconciler(RollingReconciler):
    """A task's replacement starts only once the task has ended or been given up. A drain lets it finish where it is.

    Its tasks serve nobody, so an update stops all the outdated ones together.
    """

    def must_leave(self, assignment: Assignment) -> StopCause | None:
        if self._job.volume(assignment.task):  # the task stays with its data
            return None
        if self._cell.given_up(assignment):
            return StopCause.MACHINE_LOST
        return None if assignment.moving_since is None else StopCause.MIGRATED
