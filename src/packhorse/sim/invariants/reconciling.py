"""Checks reconciling, which examines only the tasks that were touched, against a pass over every task."""

from packhorse.cell.cell import Cell
from packhorse.control.reconcilers.by_kind import reconciler_for
from packhorse.control.reconcilers.rolling import RollingReconciler
from packhorse.sim.invariants.placement import require


def check_nothing_is_missed(cell: Cell) -> None:
    """Call this when the controller is at rest."""
    for job in cell.jobs.values():
        if job.scheduling.error or not isinstance(reconciler := reconciler_for(cell, job), RollingReconciler):
            continue
        waiting = job.scheduling.waiting
        for task, kept, found, stops in reconciler.audit():
            name = f"{job.key}/{task}"
            require(not stops, f"{name} should have been stopped")
            # Time alone ends the wait for an exit that is overdue, and for machines that may have a volume.
            if any(each.live and each.stop for each in job.of_task(task)) and found.exiting is not (task in waiting):
                continue
            require(kept in (None, found), f"the finding that is kept for {name} is out of date")
            may_have_data = job.spec.volumes and not job.volume(task)
            require(task in waiting or may_have_data or not found.missing, f"{name} needs a place, and does not wait")
            may_wait = found.missing or found.exiting or found.in_transition
            require(may_wait or task not in waiting, f"{name} waits, and needs no place")
