"""Chooses the reconciler for a job."""

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.base import Reconciler
from packhorse.control.reconcilers.batch import BatchReconciler
from packhorse.control.reconcilers.function import FunctionReconciler
from packhorse.control.reconcilers.gang import GangReconciler
from packhorse.control.reconcilers.replacement import AllowedDisruptions
from packhorse.control.reconcilers.rolling import RollingReconciler
from packhorse.control.reconcilers.service import ServiceReconciler
from packhorse.control.reconcilers.system import SystemReconciler
from packhorse.model.job import Kind

_BY_KIND: dict[Kind, type[RollingReconciler]] = {
    Kind.SERVICE: ServiceReconciler,
    Kind.BATCH: BatchReconciler,
    Kind.SYSTEM: SystemReconciler,
}


def reconciler_for(cell: Cell, job: JobState) -> Reconciler:
    if job.spec.slots:
        return FunctionReconciler(cell, job)
    if job.spec.gang:  # a gang may be a service or a batch job
        return GangReconciler(cell, job)
    return _BY_KIND[job.spec.kind](cell, job)


def wanted_tasks(cell: Cell, job: JobState) -> list[int]:
    return reconciler_for(cell, job).wanted_tasks()


def allowed_moves(cell: Cell, job: JobState) -> AllowedDisruptions:
    """Return what updates and drains leave of the job's disruption allowance."""
    return _BY_KIND[job.spec.kind](cell, job).allowed_disruptions()
