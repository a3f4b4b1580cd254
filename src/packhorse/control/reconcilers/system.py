"""Reconciles a system job, which has one task on each machine that suits it."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from packhorse.cell.columns import Mask
from packhorse.control.reconcilers.rolling import RollingReconciler
from packhorse.model.attempt import Assignment, StopCause
from packhorse.scheduler.static_filters import eligible, may_stay, rules_key


class SystemReconciler(RollingReconciler):
    """A task's index is its machine's row, so a task is updated where it is and never moves."""

    unwanted_cause = StopCause.MACHINE_UNFIT

    def must_leave(self, assignment: Assignment) -> StopCause | None:
        return None

    @property
    def end(self) -> int:
        return len(self._cell.columns)

    @property
    def terms(self) -> tuple[object, ...]:
        return *super().terms, self._job.need, rules_key(self._job.spec)

    def wants(self, task: int) -> bool:
        """A machine that is away, draining or tainted gets no new task, but keeps the one that it has."""
        job = self._job
        if job.job.stopped or task >= len(self._eligible):
            return False
        return self._eligible.item(task) or (
            any(each.active for each in job.of_task(task)) and may_stay(self._cell, job.spec, task)
        )

    @cached_property
    def _eligible(self) -> Mask:
        return eligible(self._cell, self._job)

    def _tasks(self) -> list[int]:
        wanted = self._eligible.copy()
        for row in self._job.rows_of(self._job.specs, set()).tolist():
            wanted[row] = wanted[row] or may_stay(self._cell, self._job.spec, row)
        rows: list[int] = np.flatnonzero(wanted).tolist()
        return rows

    def _updatable(self) -> Iterator[int]:
        return iter(np.flatnonzero(self._eligible).data)
