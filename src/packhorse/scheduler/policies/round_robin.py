"""The round-robin policy."""

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.scheduler.policy import Scores, Task


class RoundRobin:
    """Prefers the machine that has gone longest without a new task."""

    version = 1
    parts = ("last_turn",)
    cacheable = False  # a cache lookup would cost more than computing the score

    def score(self, machines: Machines, task: Task) -> Scores:
        return Scores(machines.last_assignment.astype(np.float64)[:, None])
