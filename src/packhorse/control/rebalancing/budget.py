"""Limits how many tasks the master moves by itself. Both budgets grow with the cell, and a new leader starts afresh."""

import math

from packhorse.cell.cell import Cell
from packhorse.model.sizing import DAY_S

_LEAST_MOVES = 20  # added to each budget, so that a small cell can move anything at all

_REPAIRS_AN_HOUR = 0.1  # for each running task

_EMPTYING_A_MONTH = 0.15  # for each task that has run in the month
_MONTH_S = 30 * DAY_S
_MOVE_COST_S = 120.0  # while none of the budget is spent


class RepairBudget:
    """A token bucket for the moves that prevent overload, make room and restore spread. It refills in an hour."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._spent, self._spent_s = 0.0, cell.now_s

    def left(self, *, urgent: bool) -> int:
        """Return how many moves may be made now. Half of the bucket is kept for urgent moves."""
        size = _LEAST_MOVES + _REPAIRS_AN_HOUR * sum(self._cell.columns.tasks_by_band)
        self._spent = max(self._spent - size * (self._cell.now_s - self._spent_s) / 3600, 0)
        self._spent_s = self._cell.now_s
        return max(int((size if urgent else size / 2) - self._spent), 0)

    def spend(self, moves: int) -> None:
        self._spent += moves


class EmptyingBudget:
    """Prices the moves that empty machines. The price rises as the budget is spent, so the best are still made."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._started = self._moved = 0.0  # both fade over a month
        self._counted_s, self._counted_assignment = cell.now_s, cell.counters.assignment

    def catch_up(self) -> None:
        """Count the tasks that have started since the last call."""
        cell = self._cell
        kept = math.exp((self._counted_s - cell.now_s) / _MONTH_S)
        self._started = self._started * kept + cell.counters.assignment - self._counted_assignment
        self._moved *= kept
        self._counted_s, self._counted_assignment = cell.now_s, cell.counters.assignment

    def cost_s(self, moves: int) -> float:
        """Return the time of a machine that each move must save, if this many more are made."""
        tasks = max(self._started - self._moved, sum(self._cell.columns.tasks_by_band))
        share_left = 1 - (self._moved + moves) / (_LEAST_MOVES + _EMPTYING_A_MONTH * tasks)
        return _MOVE_COST_S / share_left if share_left > 0 else math.inf

    def spend(self, moves: int) -> None:
        self._moved += moves
