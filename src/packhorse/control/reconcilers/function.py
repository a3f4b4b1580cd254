"""Reconciles a function, whose tasks are slots that callers lease."""

from packhorse.control.reconcilers.base import Reconciler, ReconcileResult
from packhorse.model.attempt import StopCause


class FunctionReconciler(Reconciler):
    """A slot is never replaced. It is only recalled, and its holder asks for another."""

    def wants(self, task: int) -> bool:
        return not self._job.job.stopped and task in self._job.by_task

    def _tasks(self) -> list[int]:
        return list(self._job.by_task)

    def _reconcile(self) -> ReconcileResult:
        cell = self._cell
        if stops := self._unconditional_stops(self._job.live()):
            return ReconcileResult(stop=stops)
        slots = [each for each in self._job.live() if each.active]
        if lost := [(slot, StopCause.MACHINE_LOST) for slot in slots if cell.given_up(slot)]:
            return ReconcileResult(stop=lost)
        drained = [(slot, StopCause.DRAINED) for slot in slots if cell.machines[slot.machine].draining]
        return ReconcileResult(stop=drained)
