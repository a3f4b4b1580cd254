"""Round-robin: the machine that has gone longest without a new task."""

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.scheduler.policy import Scores, Task


class RoundRobin:
    version = 1
    parts = ("last_turn",)
    cacheable = False  # looking it up would cost more than it does

    def score(self, machines: Machines, task: Task) -> Scores:
        return Scores(machines.last_assignment.astype(np.float64)[:, None])
