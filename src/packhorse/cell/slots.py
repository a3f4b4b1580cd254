"""Counts functions' leased slots, and works out how much CPU the idle ones hold.

An idle slot keeps all its memory. It is assumed to be busy for a share p of the time, independently of other slots, so
it counts for that share of its CPU request c.

Many idle slots may be busy at once, so their machine also keeps a margin. By the inequality of Kearns and Saul (1998),
their use exceeds its mean by t with a probability of at most exp(-t² / (2 Σ v c²)), where v = (1 - 2p) / (2 ln((1 - p)
/ p)). The margin is the t at which that probability is what the cell's CPU goal allows.
"""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from msgspec import structs

from packhorse.cell.columns import Columns
from packhorse.cell.need import Dimension, Need
from packhorse.model.hosting import Apart
from packhorse.model.job import JobKey, JobSpec


class IdleSlot(NamedTuple):
    """What one idle slot holds, and what it adds to its machine's margin."""

    need: Need  # with the CPU lowered to its expected use
    spared_milli: int  # the rest of its CPU
    variance: int  # v c² in the formula above


@lru_cache(4096)
def idling(need: Need, busy_percent: float) -> IdleSlot:
    """Return what a slot with this need holds while it is idle."""
    amounts = list(need.amounts)
    busy = busy_percent / 100
    cpu = amounts[Dimension.CPU]
    amounts[Dimension.CPU] = kept = math.ceil(cpu * busy)
    amounts[Dimension.FIRM_CPU] = kept * need.production
    # This is v in the formula above. At p = 0.5 the formula gives 0 / 0, whose limit is 0.25.
    proxy = (
        0.0 if busy >= 1 else 0.25 if math.isclose(busy, 0.5) else (1 - 2 * busy) / (2 * math.log((1 - busy) / busy))
    )
    return IdleSlot(structs.replace(need, amounts=tuple(amounts)), cpu - kept, math.ceil(proxy * cpu * cpu))


class IdleCpuMargins:
    """The CPU that each machine keeps free in case many of its idle slots are busy at once."""

    def __init__(self, columns: Columns, cpu_goal_percent: float) -> None:
        self._columns = columns
        allowed = 1 - cpu_goal_percent / 100
        self._caution = -2 * math.log(allowed) if allowed > 0 else math.inf
        self._sums: dict[tuple[int, Dimension], tuple[int, int]] = {}  # the sums of `spared_milli` and `variance`

    def count(self, row: int, slot: IdleSlot, sign: int) -> None:
        """Add an idle slot with a `sign` of +1, or remove it with -1, and adjust the machine's free room."""
        for dimension in (Dimension.CPU, Dimension.FIRM_CPU)[: 1 + slot.need.production]:
            before = self.of(row, dimension)
            spared, variance = self._sums.pop((row, dimension), (0, 0))
            if any(sums := (spared + sign * slot.spared_milli, variance + sign * slot.variance)):
                self._sums[row, dimension] = sums
            self._columns.hold(row, dimension, self.of(row, dimension) - before)

    def of(self, row: int, dimension: Dimension = Dimension.CPU) -> int:
        """Return a machine's margin. It is never more than what its idle slots would use if all were busy."""
        spared, variance = self._sums.get((row, dimension), (0, 0))
        return math.ceil(min(spared, math.sqrt(self._caution * variance))) if variance else 0


class SlotCounts:
    """How many active slots each function and each namespace has on each machine."""

    def __init__(self) -> None:
        self._counts: dict[JobKey | str, Counter[int]] = {}  # by function or namespace, and then by row

    def count(self, function: JobKey, row: int, sign: int) -> None:
        for owner in (function, function.namespace):
            counts = self._counts[owner] = self._counts.get(owner) or Counter()
            counts[row] += sign
            if not counts[row]:
                del counts[row]
            if not counts:
                del self._counts[owner]

    def to_avoid(self, function: JobSpec) -> Counter[int]:
        """Return, by row, the number of slots that a new slot of this function should keep away from."""
        by_tenant = function.slots is not None and function.slots.apart is Apart.TENANT
        return self._counts.get(function.namespace if by_tenant else function.key) or Counter()
