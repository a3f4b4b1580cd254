"""Decides when the master plans moves by itself.

Each reason for a move must last a while before it counts, a task that has been moved is left alone for a while, and all
moves spend a budget. So a passing spike moves nothing, and no load can keep the cell moving.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.rebalancing.budget import EmptyingBudget, RepairBudget
from packhorse.control.rebalancing.mover import Mover
from packhorse.control.transaction.context import RuleContext
from packhorse.control.transaction.pauses import Pauses
from packhorse.model.attempt import Assignment
from packhorse.model.backoff import Backoff
from packhorse.model.job import JobKey
from packhorse.model.move import Goal
from packhorse.model.sizing import DAY_S
from packhorse.scheduler import growth
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.rebalance import emptying, load_factor
from packhorse.scheduler.rebalance.planner import Proposal, propose
from packhorse.scheduler.rebalance.tentative_cell import Scope
from packhorse.scheduler.rebalance.unblocking import blocked_jobs, urgency

_EFFORT = 2000  # about 100 ms
_HOT_FOR_S = 180.0
_URGENT_EVERY_S = 30.0  # production that has waited this long is urgent
_ROUTINE_EVERY_S = 300.0  # lower work must have waited this long
_FORECASTS_EVERY_S = 1800.0
_LONGEST_WAIT_S = 600.0  # of a system job that could preempt, while none of its tasks is placed
_JOBS_UNBLOCKED = 64
_COOL_DOWN_S = 3600.0  # after a task's move, and after a job's failed move
_JOB_AT_REST_S = 900.0  # spread can wait this long after any move of the job
_COOL_DOWN_FOR_LOWER_WORK_S = DAY_S  # a queue of batch work is always there, and must not keep restarting services


class _Wait(NamedTuple):
    """Since when a system job has had this many tasks waiting for moves."""

    since_s: float
    tasks: int


class AutomaticRebalancer:
    """Watches for reasons to move tasks, and gives the mover the moves that the planner finds for them."""

    def __init__(self, ctx: RuleContext, queue: JobQueue, mover: Mover) -> None:
        self._ctx = ctx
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
        self._waits = {key: _Wait(cell.now_s, 0) for key, job in cell.jobs.items() if job.job.awaits_moves}
        self._turns = Counter[Goal]()  # how many plans have been made for each goal
        self._unhelped = Pauses(cell, Backoff(first_s=_URGENT_EVERY_S, longest_s=2 * _ROUTINE_EVERY_S))

    def note_report(self, machine: str, seconds: float) -> None:
        """Look at a machine's new report of use, which covers this many seconds."""
        cell, row = self._cell, self._cell.machines[machine].number
        if cell.settings.moves_tasks and load_factor.is_hot_now(cell, row):
            self._hot_s[row] = self._hot_s.get(row, 0) + seconds
            if self._hot_s[row] >= _HOT_FOR_S or load_factor.is_short_of_memory(cell, row):
                self._newly_hot[row] = None
        else:
            self._hot_s.pop(row, None)
            self._newly_hot.pop(row, None)

    def move_instead(self, job: JobState) -> bool:
        """Make room for a system job by moves, if any can, and keep it from preempting until they are over.

        A move does less harm than the preemption that it replaces, so no budget or cool-down holds it back.
        """
        if not (self._cell.settings.moves_tasks and self._is_patient(job)):
            return False
        if will_move := bool(self._plan(Goal.BLOCKED, Scope(blocked=[job]), cool_down_s=0).moves):
            self._ctx.log.record(structs.replace(job.job, awaits_moves=True))
        return will_move

    def _is_patient(self, job: JobState) -> bool:
        """Note how many tasks a system job has waiting, and return whether that number has changed lately."""
        now = _Wait(self._cell.now_s, len(job.scheduling.waiting))
        if job.key not in self._waits or self._waits[job.key].tasks != now.tasks:
            self._waits[job.key] = now
        return now.since_s - self._waits[job.key].since_s <= _LONGEST_WAIT_S

    def _end_waits(self) -> None:
        """Give system jobs another turn once their moves are over, or are getting nowhere."""
        for key in list(self._waits):
            job = self._cell.jobs.get(key)
            if not (job and job.scheduling.waiting):
                del self._waits[key]
            goes_on = job and job.scheduling.waiting and self._is_patient(job) and not self._mover.is_idle
            if job and job.job.awaits_moves and not goes_on:
                self._ctx.updates.put_job(structs.replace(job.job, awaits_moves=False))

    def tick(self) -> None:
        """Make the plans that are due, except in a mass silence, when most of what looks wrong will mend by itself."""
        cell, every_s = self._cell, self._cell.settings.rebalance_every_s
        self._end_waits()
        if every_s is None or cell.observed.mass_silence:
            return
        routine_s, plans = min(every_s or _ROUTINE_EVERY_S, _ROUTINE_EVERY_S), self._turns.total()
        if self._newly_hot and self._is_due(self._relieve, _URGENT_EVERY_S):
            self._relieve()
        is_idle = self._mover.is_idle  # until it is, some plans would only repeat the moves that are waiting
        for look, period_s, may_look in (
            (self._unblock_production, min(_URGENT_EVERY_S, routine_s), True),
            (self._unblock_lower_work, routine_s, True),
            (self._forestall, every_s or _FORECASTS_EVERY_S, is_idle),
            (self._restore_spread, routine_s, is_idle),
            (self._empty_machines, every_s or math.inf, is_idle),
        ):
            # One plan in a tick keeps the master responsive.
            if may_look and self._turns.total() == plans and self._is_due(look, period_s):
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
        if load_factor.expected_to_overload(self._cell) or growth.cramped_rows(self._cell.columns):
            self._repair(Goal.HOT, Scope(hot_now=()), urgent=False)

    def _unblock_production(self) -> None:
        self._unblock(_URGENT_EVERY_S, _COOL_DOWN_S, urgent=True)

    def _unblock_lower_work(self) -> None:
        self._unblock(_ROUTINE_EVERY_S, _COOL_DOWN_FOR_LOWER_WORK_S, urgent=False)

    def _unblock(self, waited_s: float, cool_down_s: float, *, urgent: bool) -> None:
        """Make room for a few jobs that have waited this long: production and system jobs, or else the others."""
        cell, pauses = self._cell, self._unhelped
        if not self._queue.any_parked:
            return
        since_s = cell.now_s - min(waited_s, cell.settings.rebalance_every_s or waited_s)
        in_hand = {each.for_job for each in cell.round.moves}

        def is_due(job: JobState) -> bool:
            has_waited = next(iter(job.scheduling.waiting.values())) <= since_s
            is_urgent = job.need.production or job.need.system
            return is_urgent is urgent and has_waited and not (job.key in in_hand or pauses.is_paused(job.key))

        due = filter(is_due, blocked_jobs(cell))
        if blocked := heapq.nsmallest(
            _JOBS_UNBLOCKED, due, key=lambda job: (pauses.last_pause_s(job.key), urgency(job))
        ):
            found = self._repair(Goal.BLOCKED, Scope(blocked=blocked), urgent=urgent, cool_down_s=cool_down_s)
            pauses.pause(job.key for job in blocked if job.key in found.tried and job.key not in found.unblocked)

    def _restore_spread(self) -> None:
        """Use only machines that also took work at the last look, since one that has just come may go again."""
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
            budget.spend(len(self._plan(Goal.EMPTY, Scope(cost_s=budget.cost_s), _COOL_DOWN_S).moves))

    def _repair(self, goal: Goal, scope: Scope, *, urgent: bool, cool_down_s: float = _COOL_DOWN_S) -> Proposal:
        """Plan and begin moves within the budget for repairs."""
        allowed = min(self._repairs.left(urgent=urgent), scope.most_moves)
        if not (allowed and any(job.live_count and job.spec.may_move for job in self._cell.jobs.values())):
            return Proposal([], [], [], complete=False)
        found = self._plan(goal, scope._replace(most_moves=allowed, is_urgent=urgent), cool_down_s)
        self._repairs.spend(len(found.moves))
        return found

    def _plan(self, goal: Goal, scope: Scope, cool_down_s: float) -> Proposal:
        """Put the moves for one goal ahead of any that are waiting."""
        cell = self._cell
        self._turns[goal] += 1
        scope = scope._replace(effort=_EFFORT, turn=self._turns[goal], spares=self._spared(scope, cool_down_s))
        if moves := (found := propose(cell, [goal], scope)).moves:
            planned = {each.assignment for each in moves}
            self._mover.begin([*moves, *(each for each in cell.round.moves if each.assignment not in planned)])
            self._moved_s = {task: at_s for task, at_s in self._moved_s.items() if cell.now_s - at_s < DAY_S}
            self._moved_s |= {(each.job, each.task): cell.now_s for each in moves}
        return found

    def _spared(self, scope: Scope, cool_down_s: float) -> Callable[[JobState, Assignment], bool]:
        now_s, by_default = self._cell.now_s, not self._cell.settings.rebalance_every_s
        failed = self._mover.failed_since(now_s - _COOL_DOWN_S)

        def spares(job: JobState, task: Assignment) -> bool:
            has_just_moved = now_s - self._moved_s.get((job.key, task.task), -math.inf) < cool_down_s
            must_stay = job.key in failed or (by_default and not job.spec.may_move_unasked)
            return has_just_moved or must_stay or scope.spares(job, task)

        return spares
