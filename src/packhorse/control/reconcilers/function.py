"""Reconciles a function, whose tasks are slots that callers lease."""

from packhorse.control.reconcilers.base import Reconciler, ReconcileResult
from packhorse.model.attempt import StopCause


class FunctionReconciler(Reconciler):
    """A slot is never replaced. It is only recalled, and its holder asks for another."""

    def _tasks(self) -> list[int]:
        return list(self._job.by_task)

    def _replace_tasks(self, wanted: list[int]) -> ReconcileResult:
        cell = self._cell
        slots = [each for each in self._job.live() if each.active]
        if lost := [(slot, StopCause.MACHINE_LOST) for slot in slots if cell.given_up(slot)]:
            return ReconcileResult(stop=lost)
        drained = [(slot, StopCause.DRAINED) for slot in slots if cell.machines[slot.machine].draining]
        return ReconcileResult(stop=drained)
