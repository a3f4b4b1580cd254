"""The base of the reconcilers whose tasks are independent, and so can be replaced a few at a time."""

from packhorse.control.reconcilers.base import Reconciler, ReconcileResult
from packhorse.control.reconcilers.replacement import AllowedDisruptions, Replacer
from packhorse.control.reconcilers.trial import TrialReplacer
from packhorse.model.attempt import Assignment, StopCause


class RollingReconciler(Reconciler):
    """A subclass says when a task must leave its machine, and whether a task may run beside its replacement."""

    moves_off_drained_machines = False

    def must_leave(self, assignment: Assignment) -> StopCause | None:
        """Return why the assignment should move to another machine, or None if it may stay."""
        if self._job.volume(assignment.task):  # the task stays with its data
            return None
        if self._cell.given_up(assignment):
            return StopCause.MACHINE_LOST
        if assignment.moving_since is not None:
            return StopCause.MIGRATED
        is_drained = self.moves_off_drained_machines and self._cell.machines[assignment.machine].draining
        return StopCause.DRAINED if is_drained else None

    @property
    def max_surge(self) -> int:
        """How many replacements may start while their old tasks still run."""
        return 0

    def allowed_disruptions(self, wanted: list[int]) -> AllowedDisruptions:
        """Return how many more tasks may be disrupted now."""
        replacer = Replacer(self._cell, self._job, self.max_surge, self.must_leave)
        for task in wanted:
            replacer.examine(task)
        return replacer.allowed_disruptions()

    def _replace_tasks(self, wanted: list[int]) -> ReconcileResult:
        cell, job = self._cell, self._job
        if (rollout := job.job.rollout) and job.approved:
            replacer: Replacer = TrialReplacer(cell, job, self.max_surge, self.must_leave, rollout, wanted)
        else:
            replacer = Replacer(cell, job, self.max_surge, self.must_leave)
        for task in wanted:
            replacer.examine(task)
        replacer.roll()
        return replacer.result
