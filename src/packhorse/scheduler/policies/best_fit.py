"""The best-fit policy. It measures what is left of each resource against the largest machine's capacity."""

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.cell.need import PLAIN, WHOLE_DEVICE, Dimension
from packhorse.scheduler.policy import Floats, Scores, Task


class BestFit:
    """Prefers the machine with the least left over after the placement."""

    version = 2
    parts = ("cpu", "memory", "disk", "network", "gpu")
    cacheable = True
    packs = True

    def score(self, machines: Machines, task: Task) -> Scores:
        # Columns line up with Dimension, and GPUs take the place of ports.
        left = (machines.free - task.need.amounts)[:, PLAIN].astype(np.float64)
        left[:, Dimension.PORTS] = machines.gpu_free.sum(axis=1) - machines.share * task.need.devices
        return Scores(left * _weights(task))


def _weights(task: Task) -> Floats:
    columns, amounts = task.cell.columns, task.need.amounts
    # Disk and bandwidth that the task does not ask for say nothing about how well it fits.
    counted = (True, True, amounts[Dimension.DISK] > 0, amounts[Dimension.NETWORK] > 0, True)

    def compute() -> Floats:
        largest = columns.capacity[:, PLAIN].max(axis=0)
        largest[Dimension.PORTS] = columns.gpus.max() * WHOLE_DEVICE
        weights: Floats = np.array(counted) / np.maximum(largest, 1)
        # The published baseline for GPU cells fits only CPU and GPU, so memory just breaks near ties.
        if columns.gpus.any():
            weights[Dimension.MEMORY] /= 100
        return weights

    return columns.derived(("best-fit", counted), compute)
