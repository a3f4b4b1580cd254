"""Empties the machines that are not needed, when the saving is worth the moves.

Most machines of a cell cannot be emptied, and finding that out through the filters is slow. So a quick test on the
amounts of CPU and memory comes first, and needs no copy of the cell.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.cell.occupants import ROW
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.scheduler.rebalance.targets import best_target
from packhorse.scheduler.rebalance.tentative_cell import TentativeCell

_LONGEST_SAVING_S = 12 * 3600.0  # after this long, the machine may well be needed again
_FULL = 0.96  # when the machines in use are this full, their free room will soon be needed by new tasks


def candidates(cell: Cell, cost_s: Callable[[int], float] | None) -> list[int]:
    """Return the rows of the machines that may be worth emptying, by their number of tasks and then by free room."""
    columns, table, size = cell.columns, cell.occupants.table, len(cell.columns)
    chosen = with_room_to_spare(columns) if cost_s else columns.tasks[:size] > 0
    if not chosen.any():
        return []
    places = np.flatnonzero(cell.occupants.work())
    homes = table[ROW].take(places)
    counts = np.bincount(homes, minlength=size)
    chosen &= (counts > 0) & (counts <= (_LONGEST_SAVING_S / cost_s(1) if cost_s else math.inf))
    places = places[chosen.take(homes)]
    amounts = table[: Dimension.DISK].take(places, 1)
    order = np.lexsort((-amounts[1], -amounts[0], table[ROW].take(places)))
    free = columns.free[:size, : Dimension.DISK]
    targets = np.flatnonzero((counts > 0) & columns.takes_work())
    targets = targets[free[targets, 0].argsort(kind="stable")]
    amounts, rows = amounts.take(order, 1), np.flatnonzero(chosen)
    firsts = free[targets, 0].searchsorted(amounts[0])
    _keep_those_that_fit(rows, counts, amounts, firsts, targets, free.take(targets, 0), chosen)
    rows = np.flatnonzero(chosen)
    emptiness = (free.take(rows, 0) / columns.capacity[rows, : Dimension.DISK].clip(1)).min(axis=1)
    ordered: list[int] = rows[np.lexsort((-emptiness, counts.take(rows)))].tolist()
    return ordered


@compiled
def _keep_those_that_fit(
    rows: Rows, counts: Ints, amounts: Ints, went_to: Rows, targets: Rows, free: Ints, chosen: Mask
) -> None:
    """Clear `chosen` for each of these machines whose tasks would not fit, by best fit, in the other targets.

    `amounts` is (2, tasks), machine after machine, with each one's largest task first. `free` is (targets, 2), in
    ascending order of CPU. For each task, `went_to` starts as the first target with enough CPU, and is used up.
    """
    first = 0
    for row in rows:
        task = first
        while task < first + counts[row] and chosen[row]:
            at, cpu, memory = went_to[task], amounts[0, task], amounts[1, task]
            while at < len(targets) and (free[at, 0] < cpu or free[at, 1] < memory or targets[at] == row):
                at += 1
            chosen[row], went_to[task] = at < len(targets), at
            if chosen[row]:
                free[at, 0], free[at, 1] = free[at, 0] - cpu, free[at, 1] - memory
                task += 1
        for placed in range(first, task):
            free[went_to[placed], 0] += amounts[0, placed]
            free[went_to[placed], 1] += amounts[1, placed]
        first += counts[row]


def with_room_to_spare(columns: Columns) -> Mask:
    """Return a mask of the machines whose loss would last, since those in use have enough of every resource free.

    Machines with GPUs and machines without are judged apart.
    """
    size = len(columns)
    has_gpus, found = columns.gpus[:size] > 0, np.zeros(size, np.bool_)
    for alike in (has_gpus, ~has_gpus):
        rows = np.flatnonzero(alike & (columns.tasks[:size] > 0))
        whole = (
            *columns.capacity.take(rows, 0).sum(axis=0)[: Dimension.DISK],
            columns.gpus.take(rows).sum() * WHOLE_DEVICE,
        )
        free = *columns.free.take(rows, 0).sum(axis=0)[: Dimension.DISK], columns.gpu_free.take(rows, 0).sum()
        found[rows] = all(left >= (1 - _FULL) * amount for left, amount in zip(free, whole, strict=True))
    return found


def is_worth_emptying(cell: Cell, tasks: list[Assignment], cost_s: float) -> bool:
    """Return whether emptying the machine that has these tasks saves more than their moves cost.

    Work that has run for long tends to run on. So the machine would have stayed in use for about as long again as its
    newest task has run. A machine with a young task is left alone, and may well run empty by itself.
    """
    saving_s = min(cell.now_s - max(each.placed_at for each in tasks), _LONGEST_SAVING_S)
    return saving_s >= cost_s * len(tasks)


def work_on(cell: Cell, tasks: Iterable[Assignment]) -> list[Assignment]:
    return [each for each in tasks if each.active and not cell.jobs[each.job].need.system]


def empty(tentative: TentativeCell, rows: list[int]) -> None:
    """Empty as many of these machines as the scope allows, in order."""
    cell, cost_s = tentative.cell, tentative.scope.cost_s
    spare = cache(partial(with_room_to_spare, tentative.columns))
    for row in rows:
        if tentative.spent:
            return
        tentative.effort -= 1
        if not (work := work_on(cell, tentative.on(row))):
            continue
        if cost_s and not (spare()[row] and is_worth_emptying(cell, work, cost_s(tentative.moves_made + len(work)))):
            continue
        if all(map(tentative.may_move, work)) and _move_all(tentative, work):
            spare.cache_clear()


def _move_all(tentative: TentativeCell, tasks: list[Assignment]) -> bool:
    """Move all of the tasks or none, largest first, and only to machines that are already in use."""
    mark = tentative.mark()
    for task in sorted(tasks, key=lambda task: _size(tentative, task), reverse=True):
        if tentative.spent or (target := best_target(tentative, task, Goal.EMPTY)) is None:
            tentative.undo(mark)
            return False
        tentative.move(task, target, Goal.EMPTY)
    return True


def _size(tentative: TentativeCell, assignment: Assignment) -> tuple[int, float]:
    need, capacity = (
        tentative.cell.jobs[assignment.job].need,
        tentative.columns.capacity[tentative.cell.row(assignment)],
    )
    shares = (amount / max(whole, 1) for amount, whole in zip(need.charge, capacity.tolist(), strict=False))
    return need.devices * need.device_share, max(shares)
