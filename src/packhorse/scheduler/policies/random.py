"""The random policy. Its draws are a hash of the cell's counters, so a replay makes the same choices."""

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.scheduler.policy import Scores, Task
from packhorse.scheduler.randomness import scramble


class Random:
    """Picks any machine that fits. Within one plan, no machine gets a second task before the others have one."""

    version = 1
    parts = ("lot",)
    cacheable = False

    def score(self, machines: Machines, task: Task) -> Scores:
        counters = task.cell.counters
        turn_in_plan = np.maximum(machines.last_assignment - counters.assignment, 0)
        return Scores((turn_in_plan + scramble(machines.rows, counters.salt << 32 | counters.assignment))[:, None])
