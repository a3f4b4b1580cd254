"""Reconciles a system job, which has one task on each machine that suits it."""

import numpy as np

from packhorse.control.reconcilers.rolling import RollingReconciler
from packhorse.model.attempt import Assignment, StopCause
from packhorse.scheduler.static_filters import eligible, may_stay


class SystemReconciler(RollingReconciler):
    """A task's index is its machine's row, so a task is updated where it is and never moves."""

    unwanted_cause = StopCause.MACHINE_UNFIT

    def must_leave(self, assignment: Assignment) -> StopCause | None:
        return None

    def _tasks(self) -> list[int]:
        """A machine that is away, draining or tainted gets no new task, but keeps the one that it has."""
        cell, job = self._cell, self._job
        wanted = eligible(cell, job).copy()
        for row in (cell.row(each) for each in job.live() if each.active):
            wanted[row] = wanted[row] or may_stay(cell, job.spec, row)
        rows: list[int] = np.flatnonzero(wanted).tolist()
        return rows
