"""Expresses jobs' requests and machines' free room as vectors with the same columns."""

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension, Need
from packhorse.model.job import Resources
from packhorse.scheduler.policy import Floats

GPUS = Dimension.NETWORK + 1  # the column after the plain amounts, and before the custom ones


class ResourceVectors:
    """Builds vectors of CPU, memory, disk, network, GPUs and each custom resource that any job needs."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._custom = sorted({name for job in cell.jobs.values() for name, _ in job.spec.resources.custom})
        self._counted = Need.of_resources(Resources(custom=tuple((name, 1) for name in self._custom)))

    def per_task(self, job: JobState) -> Floats:
        need, custom = job.need, dict(job.need.custom)
        gpus = need.devices * need.device_share / WHOLE_DEVICE
        return np.array([*need.amounts[:GPUS], gpus, *(custom.get(name, 0) for name in self._custom)], np.float64)

    def demand(self, jobs: list[JobState]) -> Floats:
        return sum((job.spec.replicas * self.per_task(job) for job in jobs), np.zeros(GPUS + 1 + len(self._custom)))

    def free(self, rows: Rows) -> Floats:
        machines = Machines.of(self._cell.columns, rows, self._counted)
        return np.column_stack((machines.free[:, :GPUS], machines.gpu_free.sum(axis=1) / WHOLE_DEVICE, machines.extras))
