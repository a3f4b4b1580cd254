"""Relieves the machines that are hot, or have lost their room to grow, with as few moves as it can."""

from collections.abc import Callable
from functools import partial

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.need import Need
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.scheduler import growth
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.rebalance import load_factor
from packhorse.scheduler.rebalance.load_factor import TOLERANCE, Loads
from packhorse.scheduler.rebalance.targets import best_target
from packhorse.scheduler.rebalance.tentative_cell import TentativeCell

_COOL = 1 / TOLERANCE  # relief goes on below the point at which it begins, so that it is not soon needed again
_LEAST_GAIN = 0.02  # a move must lower the load factor by this much to be worth a restart
_TASKS_TRIED = 8

_Measure = Callable[[Cell, Rows, Loads], Floats]


def relieve(tentative: TentativeCell) -> None:
    """Move tasks for the machines' present load factors, then for their expected ones, and then for room to grow."""
    cell, hot_now = tentative.cell, tentative.scope.hot_now
    cramped = growth.cramped_rows(cell.columns) if tentative.scope.looks_ahead else []
    if hot_now is None:
        hot_now = [row for row in np.flatnonzero(cell.columns.tasks).tolist() if load_factor.is_busy(cell, row)]
    for row in tentative.in_turn(hot_now):
        _cool(tentative, row, load_factor.present)
    for row in tentative.in_turn(load_factor.expected_to_overload(cell)) if tentative.scope.looks_ahead else ():
        _cool(tentative, row, load_factor.overall)
    with tentative.without_urgency():
        for row in tentative.in_turn(cramped):
            _regain_room_to_grow(tentative, row)


def _regain_room_to_grow(tentative: TentativeCell, row: int) -> None:
    """Move the tasks that take the most of that room, to machines that then still have their own."""
    columns = tentative.columns

    def need_of(task: Assignment) -> Need:
        return tentative.cell.jobs[task.job].needs[task.version]

    def room_of(task: Assignment) -> int:
        return need_of(task).charge.memory_bytes + need_of(task).growth_bytes

    def choose(task: Assignment, rows: Rows) -> int | None:
        return next(iter(rows[growth.spare_bytes(columns, rows) >= room_of(task)].tolist()), None)

    growing = (each for each in tentative.on(row) if need_of(each).growth_bytes and tentative.may_move(each))
    for task in sorted(growing, key=room_of, reverse=True):
        if tentative.spent or growth.spare_bytes(columns, np.array([row])).item() >= 0:
            return
        if (target := best_target(tentative, task, Goal.HOT, partial(choose, task))) is not None:
            tentative.move(task, target, Goal.HOT)


def _cool(tentative: TentativeCell, row: int, measure: _Measure) -> None:
    """Each move takes the smallest task that is enough, or else the task that helps most."""
    rows, limit = np.array([row]), 1.0
    while not tentative.spent:
        there = _machine_loads(tentative, rows)
        if (before := measure(tentative.cell, rows, there).item()) <= limit:
            return
        limit, movable = _COOL, list(filter(tentative.may_move, tentative.on(row)))
        left = measure(tentative.cell, rows, there.plus(_task_loads(tentative, movable), -1))
        # Many small tasks can overload a machine together, so the gain that is asked of each falls with their number.
        gain = min(_LEAST_GAIN, 0.5 / max(len(movable), 1))
        order = [at for at in np.lexsort((abs(left - _COOL), left > _COOL)).tolist() if left[at] < before - gain]
        if not any(_move(tentative, movable[at], measure, before) for at in order[:_TASKS_TRIED]):
            return


def _move(tentative: TentativeCell, task: Assignment, measure: _Measure, source_factor: float) -> bool:
    """Move the task to a machine that stays cool. Failing that, one that stays well below the source will do."""
    added = _task_loads(tentative, [task])

    def choose(rows: Rows) -> int | None:
        after = measure(tentative.cell, rows, _machine_loads(tentative, rows).plus(added))
        at = int(after.clip(_COOL).argmin())
        return rows.item(at) if after[at] <= max(_COOL, source_factor - _LEAST_GAIN) else None

    if (
        target := best_target(tentative, task, Goal.HOT, choose, uses_headroom=measure is load_factor.present)
    ) is not None:
        tentative.move(task, target, Goal.HOT)
    return target is not None


def _demands(tentative: TentativeCell, tasks: list[Assignment]) -> list[tuple[int, int, int]]:
    tentative.effort -= 1 + len(tasks) // 20
    jobs = tentative.cell.jobs
    return [
        load_factor.demand_of(jobs[each.job], jobs[each.job].needs[each.version], tentative.use(each)) for each in tasks
    ]


def _task_loads(tentative: TentativeCell, tasks: list[Assignment]) -> Loads:
    needs = [tentative.cell.jobs[each.job].needs[each.version] for each in tasks]
    return load_factor.task_loads(needs, _demands(tentative, tasks))


def _machine_loads(tentative: TentativeCell, rows: Rows) -> Loads:
    demands = [np.sum([(0, 0, 0), *_demands(tentative, tentative.on(row))], axis=0) for row in rows.tolist()]
    return load_factor.machine_loads(tentative.cell, rows, np.array(demands))
