"""Reconciles a batch job, which runs each of its tasks to a result."""

from packhorse.control.reconcilers.rolling import RollingReconciler


class BatchReconciler(RollingReconciler):
    """A task's replacement starts only once the task has ended or been given up. A drain lets it finish where it is.

    Its tasks serve nobody, so an update stops all the outdated ones together.
    """
