"""Room to grow: the memory that a machine keeps free for production whose use may suddenly rise.

No history foretells a jump in memory, and moving a task takes longer than the jump does. So while any machine stands
empty, the others should have room for all of their tasks to grow by their `Need.growth_bytes` at once. Once every
machine is in use, the room is better spent on levelling the peaks, except by a task whose peaks are not yet known.
This steers placement and moves, and refuses nothing.
"""

import numpy as np

from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.need import Dimension, Need

_TOLERATED = 0.5  # charges drift, so tasks move only from a machine that has less than this share of its room left


def keeps_room_to_grow(columns: Columns, need: Need) -> bool:
    """Return whether the task should leave that room alone. The lower bands need not, since they give way."""
    if need.growth_bytes and not need.profiles:
        return True
    may_matter = need.production and (need.growth_bytes or columns.growth.any())
    return bool(may_matter) and _any_is_empty(columns)


def cramped_rows(columns: Columns) -> list[int]:
    """Return the machines that have lost most of their room to grow, if an empty machine could give it back."""
    wanted, free = columns.growth[: len(columns)], columns.free[: len(columns), Dimension.FIRM_MEMORY]
    rows: list[int] = np.flatnonzero((wanted > 0) & (free < _TOLERATED * wanted)).tolist()
    return rows if rows and _any_is_empty(columns) else []


def spare_bytes(columns: Columns, rows: Rows) -> Ints:
    """Return the memory that each machine has beyond its room to grow. It is negative if some of that room is lost."""
    spare: Ints = columns.free[rows, Dimension.FIRM_MEMORY] - columns.growth.take(rows)
    return spare


def _any_is_empty(columns: Columns) -> bool:
    return bool(np.any(columns.takes_work() & (columns.tasks[: len(columns)] == 0)))


def limits_growth(columns: Columns, machines: Machines, need: Need) -> Mask:
    """Return a mask of the machines where the task would leave too little room to grow. An empty one is the best."""
    planned = machines.tasks - columns.tasks.take(machines.rows)
    growth = columns.growth.take(machines.rows) + (planned + 1) * need.growth_bytes
    left = machines.free[:, Dimension.FIRM_MEMORY] - need.amounts[Dimension.FIRM_MEMORY]
    is_short: Mask = (growth > 0) & (left < growth) & (machines.tasks > 0)
    return is_short
