"""Decides how many processes a master has, from its cores and the size of its cell."""

import math
from typing import NamedTuple

_FEWEST_MACHINES = 100  # In a smaller cell, another process would save less than it costs.
_MACHINES_FOR_A_SHARD = 2500


class ProcessCounts(NamedTuple):
    """`asked` is the number of shards that the operator has chosen, if any. With 0, the master is one process."""

    cores: int
    asked: int | None = None

    @property
    def allows_a_writer(self) -> bool:
        return self.cores > 1 if self.asked is None else self.asked > 0

    def shards(self, machines: int) -> int:
        """Return the number of shards that should have a process. The leader and the writer keep a core each."""
        if self.asked is not None:
            return self.asked
        if machines < _FEWEST_MACHINES or self.cores < 2:
            return 0
        return min(math.ceil(machines / _MACHINES_FOR_A_SHARD), max(self.cores - 2, 1))
