"""Decides when the master plans moves by itself.

Each reason for a move must last a while before it counts, a task that has been moved is left alone for a while, and all
moves spend a budget. So a passing spike moves nothing, and no load can keep the cell moving.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from packhorse.cell.job_state import JobState
from packhorse.control.rebalancing.budget import EmptyingBudget, RepairBudget
from packhorse.control.rebalancing.mover import Mover
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey
from packhorse.model.move import Goal
from packhorse.model.sizing import DAY_S
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.rebalance import emptying, strain
from packhorse.scheduler.rebalance.planner import propose
from packhorse.scheduler.rebalance.tentative_cell import Scope
from packhorse.scheduler.rebalance.unblocking import blocked_jobs, urgency

_EFFORT = 2000  # about 100 ms
_HOT_FOR_S = 180.0
_URGENT_EVERY_S = 30.0  # production that has waited this long is urgent
_ROUTINE_EVERY_S = 300.0  # lower work must have waited this long
_FORECASTS_EVERY_S = 1800.0
_JOBS_UNBLOCKED = 64
_COOL_DOWN_S = 3600.0  # after a task's move, and after a job's failed move
_JOB_AT_REST_S = 900.0  # spread can wait this long after any move of the job
_COOL_DOWN_FOR_LOWER_WORK_S = DAY_S  # a queue of batch work is always there, and must not keep restarting services


class AutomaticRebalancer:
    """Watches for reasons to move tasks, and gives the mover the moves that the planner finds for them."""

    def __init__(self, ctx: RuleContext, queue: JobQueue, mover: Mover) -> None:
        self._cell = cell = ctx.cell
        self._queue = queue
        self._mover = mover
        self._repairs, self._emptying = RepairBudget(cell), EmptyingBudget(cell)
        self._hot_s: dict[int, float] = {}  # by row, for how long each hot machine's reports have shown it to be
        self._newly_hot: dict[int, None] = {}  # those that have reported since they were last looked at
        self._moved_s: dict[tuple[JobKey, int], float] = {}  # by job and task
        self._looked_s: dict[str, float] = {}  # when each kind of plan was last considered
        self._since_s = cell.now_s
        self._open_machines = cell.columns.takes_work()
        self._turns = Counter[Goal]()  # how many plans have been made for each goal
        self._fruitless = 0  # how many plans in a row have made no room for production

    def note_report(self, machine: str, seconds: float) -> None:
        """Look at a machine's new report of use, which covers this many seconds."""
        cell, row = self._cell, self._cell.machines[machine].number
        if cell.settings.moves_tasks and strain.is_hot_now(cell, row):
            self._hot_s[row] = self._hot_s.get(row, 0) + seconds
            if self._hot_s[row] >= _HOT_FOR_S:
                self._newly_hot[row] = None
        else:
            self._hot_s.pop(row, None)
            self._newly_hot.pop(row, None)

    def tick(self) -> None:
        """Make the plans that are due, except in a mass silence, when most of what looks wrong will mend by itself."""
        cell, every_s = self._cell, self._cell.settings.rebalance_every_s
        if every_s is None or cell.observed.mass_silence:
            return
        routine_s, plans = min(every_s or _ROUTINE_EVERY_S, _ROUTINE_EVERY_S), self._turns.total()
        if self._newly_hot and self._is_due(self._relieve, _URGENT_EVERY_S):
            self._relieve()
        for look, period_s in (
            (self._unblock_production, min(_URGENT_EVERY_S * 2 ** min(self._fruitless, 8), routine_s)),
            (self._forestall, every_s or _FORECASTS_EVERY_S),
            (self._unblock_lower_work, routine_s),
            (self._restore_spread, routine_s),
            (self._empty_machines, every_s or math.inf),
        ):
            # One plan in a tick keeps the master responsive. While moves go on, a plan would only repeat them.
            if self._turns.total() == plans and self._mover.is_idle and self._is_due(look, period_s):
                look()

    def _is_due(self, look: Callable[[], None], every_s: float) -> bool:
        if due := self._cell.now_s - self._looked_s.get(look.__name__, self._since_s) >= every_s:
            self._looked_s[look.__name__] = self._cell.now_s
        return due

    def _relieve(self) -> None:
        """Relieve the machines that have been hot for a while, unless moves from them are already waiting."""
        rows, self._newly_hot = self._newly_hot, {}
        leaving = {self._cell.machines[each.source].number for each in self._cell.round.moves if each.goal is Goal.HOT}
        if hot := [row for row in rows if row not in leaving]:
            self._repair(Goal.HOT, Scope(hot_now=hot, looks_ahead=False), urgent=True)

    def _forestall(self) -> None:
        if strain.expected_to_overload(self._cell):
            self._repair(Goal.HOT, Scope(hot_now=()), urgent=False)

    def _unblock_production(self) -> None:
        blocked = self._blocked(_URGENT_EVERY_S, urgent=True)
        failed = blocked and not self._repair(Goal.BLOCKED, Scope(blocked=blocked), urgent=True)
        self._fruitless = self._fruitless + 1 if failed else 0

    def _unblock_lower_work(self) -> None:
        if blocked := self._blocked(_ROUTINE_EVERY_S, urgent=False):
            self._repair(Goal.BLOCKED, Scope(blocked=blocked), urgent=False, cool_down_s=_COOL_DOWN_FOR_LOWER_WORK_S)

    def _blocked(self, waited_s: float, *, urgent: bool) -> list[JobState]:
        """Return the first few jobs that have waited this long: production and system jobs, or else the others."""
        if not self._queue.any_parked:
            return []
        since_s = self._cell.now_s - min(waited_s, self._cell.settings.rebalance_every_s or waited_s)
        found = (job for job in blocked_jobs(self._cell) if (job.need.production or job.need.system) is urgent)
        waited = (job for job in found if next(iter(job.scheduling.waiting.values())) <= since_s)
        return heapq.nsmallest(_JOBS_UNBLOCKED, waited, key=urgency)

    def _restore_spread(self) -> None:
        """Only machines that were also open at the last look are used, since one that has just come may go again."""
        columns, earlier = self._cell.columns, self._open_machines
        self._open_machines = columns.takes_work()
        if any(job.live_count > 1 and job.spec.may_move for job in self._cell.jobs.values()):
            since_s = self._cell.now_s - _JOB_AT_REST_S
            just_moved = {key for (key, _), at_s in self._moved_s.items() if at_s > since_s}
            targets = np.pad(earlier, (0, len(columns) - len(earlier)))
            self._repair(Goal.SPREAD, Scope(targets=targets, spares=lambda job, _: job.key in just_moved), urgent=False)

    def _empty_machines(self) -> None:
        cell, budget = self._cell, self._emptying
        budget.catch_up()

        def is_worth_it(row: int) -> bool:
            work = emptying.work_on(cell, cell.residents[cell.columns.machines[row].name].values())
            return emptying.is_worth_emptying(cell, work, budget.cost_s(len(work)))

        if any(map(is_worth_it, emptying.candidates(cell, budget.cost_s))):
            budget.spend(self._plan(Goal.EMPTY, Scope(cost_s=budget.cost_s), _COOL_DOWN_S))

    def _repair(self, goal: Goal, scope: Scope, *, urgent: bool, cool_down_s: float = _COOL_DOWN_S) -> int:
        """Plan and begin moves within the budget for repairs, and return their number."""
        allowed = min(self._repairs.left(urgent=urgent), scope.most_moves)
        if not (allowed and any(job.live_count and job.spec.may_move for job in self._cell.jobs.values())):
            return 0
        self._repairs.spend(moves := self._plan(goal, scope._replace(most_moves=allowed), cool_down_s))
        return moves

    def _plan(self, goal: Goal, scope: Scope, cool_down_s: float) -> int:
        """Put the moves for one goal ahead of any that are waiting, and return their number."""
        cell = self._cell
        self._turns[goal] += 1
        scope = scope._replace(effort=_EFFORT, turn=self._turns[goal], spares=self._spared(scope, cool_down_s))
        if moves := propose(cell, [goal], scope).moves:
            planned = {each.assignment for each in moves}
            self._mover.begin([*moves, *(each for each in cell.round.moves if each.assignment not in planned)])
            self._moved_s = {task: at_s for task, at_s in self._moved_s.items() if cell.now_s - at_s < DAY_S}
            self._moved_s |= {(each.job, each.task): cell.now_s for each in moves}
        return len(moves)

    def _spared(self, scope: Scope, cool_down_s: float) -> Callable[[JobState, Assignment], bool]:
        now_s, by_default = self._cell.now_s, not self._cell.settings.rebalance_every_s
        failed = self._mover.failed_since(now_s - _COOL_DOWN_S)

        def spares(job: JobState, task: Assignment) -> bool:
            has_just_moved = now_s - self._moved_s.get((job.key, task.task), -math.inf) < cool_down_s
            must_stay = job.key in failed or (by_default and not job.spec.may_move_unasked)
            return has_just_moved or must_stay or scope.spares(job, task)

        return spares
