"""Corrects the headroom that the cell keeps for production's peaks, by the compliance that it achieves.

The forecast of a machine's peak is its hourly means plus some room above them. The *headroom* is a factor on that room.
Each missed interval widens it. Each interval in which a well-filled machine had enough narrows it slightly, so that the
two balance when the cell uses half of the misses that its goal allows. A lightly loaded machine proves nothing.
"""

from bisect import bisect_left
from collections.abc import Mapping
from copy import copy

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import peaks, profile_of
from packhorse.cell.need import Dimension
from packhorse.control.transaction.context import RuleContext
from packhorse.control.transaction.pauses import Pauses
from packhorse.model.backoff import Backoff
from packhorse.model.move import Goal
from packhorse.model.usage import INTERVALS_A_DAY, Compliance, Miss, MissCause, meets_goal
from packhorse.scheduler.levelling import hourly_loads
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.rebalance.planner import propose
from packhorse.scheduler.rebalance.tentative_cell import Scope
from packhorse.scheduler.sampling import filter_rows

NARROWEST = 0.75, 1.0  # for CPU and memory. A lack of memory kills, so its forecast is never discounted.
WIDEST = 2.0
_STEP_A_DAY = 0.05  # the widening after a day with as many misses as the goal allows
_LARGEST_STEP = 0.1
_FEWEST_MACHINES = 8  # a smaller cell takes the steps of one this large, since a single miss says little
_WELL_FILLED = 0.9
_WAITED_S = 120.0  # by then, rebalancing has tried to make room
_STEP_FOR_WAITING_WORK = 0.05
_EFFORT = 1000


class Headroom:
    """Gathers the evidence on the forecasts, and changes the headroom."""

    def __init__(self, ctx: RuleContext, queue: JobQueue) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._queue = queue
        self._unhelped = Pauses(ctx.cell, Backoff(first_s=_WAITED_S, longest_s=1800.0))
        self._evidence = np.zeros(2)  # in intervals; above 0, the cell has missed more often than it aims to
        self._due_s = self._cell.now_s + _WAITED_S

    def note_interval(self, row: int, misses: Mapping[int, Miss]) -> None:
        """Count one interval of one machine, with its misses by resource."""
        columns = self._cell.columns
        if not columns.profiled[row]:
            return
        loads = hourly_loads(columns.profiles[row], columns.headroom).max(axis=1) + columns.unprofiled[row]
        self._evidence -= 0.5 * (loads >= _WELL_FILLED * columns.capacity[row, : Dimension.DISK])
        for at, miss in misses.items():
            if miss.cause in (MissCause.GROWTH, MissCause.COINCIDENCE):  # no headroom would prevent the others
                self._evidence[at] += 100 / (100 - self._cell.settings.goals_percent[at])

    def corrected(self) -> tuple[float, float]:
        """Return the headroom that follows from the evidence since the last call."""
        machines = max(int(np.count_nonzero(self._cell.columns.profiled)), _FEWEST_MACHINES)
        steps = (_STEP_A_DAY * self._evidence / (machines * INTERVALS_A_DAY)).clip(max=_LARGEST_STEP)
        self._evidence = np.zeros(2)
        cpu, memory = (self._cell.compliance.headroom + steps).clip(NARROWEST, WIDEST).tolist()
        return cpu, memory

    def record(self, compliance: Compliance) -> None:
        before = self._cell.columns.headroom
        self._ctx.log.record(compliance)
        if self._cell.columns.headroom != before:
            self._ctx.wakeups.note_machines_changed()

    def tick(self) -> None:
        """Narrow the headroom of CPU at once if that alone keeps work waiting, and moves can cover the added risk."""
        cell = self._cell
        if cell.now_s < self._due_s:
            return
        self._due_s = cell.now_s + _WAITED_S / 4
        counted = cell.compliance.counted(cell.now_s)
        is_met = meets_goal(cell.settings.cpu_goal_percent, counted.measured, counted.cpu_short)
        if not (cell.settings.moves_tasks and is_met and cell.columns.profiled_tasks):
            return
        waiting = (each for each in self._queue.parked() if self._has_waited(each))
        if (job := min(waiting, key=lambda each: self._unhelped.last_pause_s(each.key), default=None)) is None:
            return
        if _fits_the_whole_cell(cell, job) and (cpu := _widest_that_fits(cell, job)):
            self.record(structs.replace(cell.compliance, headroom=(cpu, cell.compliance.headroom[1])))
        else:
            self._unhelped.pause([job.key])

    def _has_waited(self, job: JobState) -> bool:
        since_s = min(job.scheduling.waiting.values(), default=self._cell.now_s)
        may_help = job.need.fits_by_peak and job.spec.may_move_unasked and not self._unhelped.is_paused(job.key)
        return may_help and self._cell.now_s - since_s >= _WAITED_S


def _fits_the_whole_cell(cell: Cell, job: JobState) -> bool:
    """Return whether the peak of all production fits the sum of the machines. If not, no move can cure an overload."""
    columns = cell.columns
    rows = np.flatnonzero(columns.ready & (columns.profiled > 0))
    left = (columns.capacity[rows, : Dimension.DISK] - columns.unprofiled[rows]).sum(axis=0)
    return bool((peaks(columns.profiles[rows].sum(axis=0) + profile_of(job.need), (1.0, 1.0)) <= left).all())


def _widest_that_fits(cell: Cell, job: JobState) -> float | None:
    """Return the widest headroom of CPU with which the job would find room, at once or after some moves.

    Return None if that is the present headroom, or if there is none.
    """
    trial, (cpu, memory) = copy(cell), cell.columns.headroom
    trial.columns = copy(cell.columns)

    def finds_room(headroom: float) -> bool:
        trial.columns.headroom = headroom, memory
        if filter_rows(trial, job).room.any():
            return True
        scope = Scope(effort=_EFFORT, blocked=[job], spares=lambda other, _: not other.spec.may_move_unasked)
        return bool(propose(trial, [Goal.BLOCKED], scope).unblocked)

    steps = np.arange(cpu, NARROWEST[0], -_STEP_FOR_WAITING_WORK).round(2).tolist()
    if not (steps and finds_room(NARROWEST[0])):
        return None
    found: float = [*steps, NARROWEST[0]][bisect_left(steps, True, key=finds_room)]
    return found if found < cpu else None
