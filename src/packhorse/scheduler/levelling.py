"""Levelling: the costs that send measured production to the machine where it raises the hourly peaks least.

A machine's *load* in an hour of the day is the sum of its production tasks' hourly peaks, as a share of its capacity.
The part above the hourly means is scaled by the cell's headroom. The load is more cautious than the expected peak in
`headroom`, so it steers placement and refuses nothing. A machine is *overcommitted* if its load exceeds 1 in any hour.
"""

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.loads import FIRST_PEAK, peaks, profile_of
from packhorse.cell.need import FIRM, Dimension, Need
from packhorse.cell.occupants import TIER
from packhorse.model.sizing import HOURS
from packhorse.scheduler.headroom import expected_peaks
from packhorse.scheduler.policy import Floats

# Levelling spreads free room thinly. So one machine keeps room for a task this many times as large as the largest.
_ROOM_KEPT = 2
_SMALL_CELL = 500  # a larger cell nearly always has such room somewhere, and takes long to search


def hourly_loads(profiles: Ints, headroom: tuple[float, float]) -> Floats:
    """Return the load in each hour, in millicores and bytes, for profiles whose last two axes are (2, WIDTH)."""
    means, highest = profiles[..., :HOURS], profiles[..., FIRST_PEAK:]
    loads: Floats = means + (highest - means) * np.array(headroom)[:, None]
    return loads


def rise_and_overcommit(columns: Columns, rows: Rows, need: Need, planned: Ints) -> tuple[Floats, Mask]:
    """Return how much the task raises each machine's peaks, and whether it would then be overcommitted.

    The rise is the growth in the sum over the hours of load⁴, for each unit of the task. It is 0 on an idle machine,
    and 1 on one that is full whenever the task is busy. `planned` counts such tasks that the columns do not show yet.
    """
    rises, highest = np.empty((2, len(rows)))
    machines = columns.profiles, columns.unprofiled, columns.capacity
    _level(*machines, rows, planned, profile_of(need), columns.headroom, rises, highest)
    # An empty machine is the best that a very spiky task can get. With no measured task, the charges say what fits.
    has_neighbours = columns.tasks.take(rows) + planned if need.profiles else columns.profiled.take(rows)
    return rises, (highest > 1 + 1e-9) & (has_neighbours > 0)


@compiled
def _level(
    profiles: Ints,
    unprofiled: Ints,
    capacity: Ints,
    rows: Rows,
    planned: Ints,
    one: Ints,
    headroom: tuple[float, float],
    rises: Floats,
    highest: Floats,
) -> None:
    for m, row in enumerate(rows):
        growth = size = top = 0.0
        for r in range(2):
            there, per_unit = profiles[row, r], 1 / max(capacity[row, r], 1)
            for h in range(HOURS):
                added = (one[r, h] + headroom[r] * (one[r, FIRST_PEAK + h] - one[r, h])) * per_unit
                before = there[h] + headroom[r] * (there[FIRST_PEAK + h] - there[h]) + unprofiled[row, r]
                before = before * per_unit + planned[m] * added
                growth += (before + added) ** 4 - before**4
                size += added
                top = max(top, before + added)
        rises[m], highest[m] = growth / max(4 * size, 1e-12), top


def last_large_room(cell: Cell, need: Need) -> tuple[int, int] | None:
    """Return the row of the only machine that could still take a very large task, and how many of these it can spare.

    If none could, it is the machine that comes nearest. Return None if several could.
    """
    columns = cell.columns
    rows = np.flatnonzero(columns.takes_work())
    if not 2 <= len(rows) <= _SMALL_CELL or np.count_nonzero(columns.tasks.take(rows) == 0) > 1:
        return None
    table, capacity = cell.occupants.table, columns.capacity[rows, : Dimension.DISK]
    largest = np.maximum(table[FIRM].max(axis=1, where=table[TIER] > 0, initial=1), need.charge)
    wanted = np.minimum(_ROOM_KEPT * largest, capacity).clip(1)
    left = capacity - expected_peaks(columns).take(rows, 0)
    could_take = (left / wanted).min(axis=1)
    if np.count_nonzero(could_take >= 1) > 1:
        return None
    at = int(could_take.argmax())
    spare = (left[at] - wanted[at]) / peaks(profile_of(need), columns.headroom).clip(1)
    return rows.item(at), max(int(spare.min()), 0)
