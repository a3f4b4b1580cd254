"""The E-PVM policy (Amir et al., 2000), in which a resource's price is exponential in its load.

The base of the exponent is the number of machines, as in the paper. The policy evens out load. That leaves spare room
on every machine, but fragments the cell's free room.
"""

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.cell.need import PLAIN, WHOLE_DEVICE, Dimension
from packhorse.scheduler.policy import Scores, Task


class EPvm:
    """Prefers the machine on which the task raises the sum of the resources' prices least."""

    version = 1
    parts = ("cpu", "memory", "disk", "network", "gpu")
    cacheable = True

    def score(self, machines: Machines, task: Task) -> Scores:
        # Columns line up with Dimension, and GPUs take the place of ports.
        capacity, free = machines.capacity[:, PLAIN].copy(), machines.free[:, PLAIN].copy()
        capacity[:, Dimension.PORTS] = machines.gpus * WHOLE_DEVICE
        free[:, Dimension.PORTS] = machines.gpu_free.sum(axis=1)
        added = np.tile(task.need.amounts[PLAIN], (len(machines), 1))
        added[:, Dimension.PORTS] = machines.share * task.need.devices

        base, size = float(max(len(task.cell.columns), 2)), np.maximum(capacity, 1)
        load = np.minimum((capacity - free) / size, 1.0)
        return Scores(base ** (load + added / size) - base**load)
