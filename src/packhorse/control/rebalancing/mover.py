"""Carries out a round of rebalancing, as fast as each job's disruption allowance permits.

A move commits the task's new place together with its cause. From then on it is an ordinary replacement, which the job's
reconciler completes. So a new leader needs only the round and the assignments.
"""

from collections.abc import Collection, Iterator

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.control.placement.verify import verify
from packhorse.control.reconcilers.by_kind import allowed_moves
from packhorse.control.reconcilers.replacement import AllowedDisruptions
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import FAILING_STREAK, Assignment, StopCause
from packhorse.model.job import BUILT_IN_SCHEDULER, JobKey
from packhorse.model.move import Goal, Move, Round
from packhorse.model.plan import Placement, Plan
from packhorse.model.recording import CallPurpose
from packhorse.scheduler.allocation import choose_ports
from packhorse.scheduler.preemption import may_preempt, preempt
from packhorse.scheduler.rebalance.tentative_cell import is_movable

POLICY = "rebalance@1"
_MOST_UNDER_WAY = 32
_PRESSING = Goal.BLOCKED, Goal.HOT  # as many again may be under way for these, so that slow moves cannot hold them up
_MOST_TRIED = 64
_RETRY_S = 5.0
_PATIENCE_S = 1800.0  # a round that gets nowhere for this long is dropped


class Mover:
    """Starts the moves of the cell's current round a few at a time, and undoes those that fail."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = cell = ctx.cell
        self.due = False  # whether the next step should call `advance`
        # The job of each assignment that a task is moving from.
        self._under_way = {each: job.key for job in cell.jobs.values() for each in sorted(job.moving)}
        for _, stopping in map(cell.occupants.at, cell.occupants.stopping().nonzero()[0].tolist()):
            self._under_way |= {stopping.id: stopping.job} if stopping.stop is StopCause.MIGRATED else {}
        self._since_s = self._tried_s = self._moved_s = cell.now_s
        self._failed_s: dict[JobKey, float] = {}  # when a move of each job last failed

    @property
    def is_idle(self) -> bool:
        """Whether no move is under way or waiting."""
        return not (self._under_way or self._cell.round.moves)

    def failed_since(self, since_s: float) -> Collection[JobKey]:
        """Return the jobs of which a move has failed since this time, and forget the others."""
        self._failed_s = {key: at_s for key, at_s in self._failed_s.items() if at_s > since_s}
        return self._failed_s

    def begin(self, moves: list[Move]) -> None:
        """Replace the current round with these moves. An empty list cancels the round."""
        self._put(moves)
        self.due, self._moved_s = bool(moves), self._cell.now_s

    def tick(self) -> None:
        """Follow the moves under way, and ask for a step when more may be able to start."""
        cell, under_way = self._cell, len(self._under_way)
        for assignment_id, key in list(self._under_way.items()):
            if (job := cell.jobs.get(key)) and assignment_id in job.moving:
                self.undo_failed_moves(job)
            elif not (job and (old := job.assignments.get(assignment_id)) and old.live and old.stop):
                del self._under_way[assignment_id]
        if cell.round.moves:
            self.due |= len(self._under_way) < under_way or cell.now_s - self._tried_s >= _RETRY_S

    def undo_failed_moves(self, job: JobState) -> None:
        """Undo each move whose new attempt does not become healthy, and drop the job's other moves from the round."""
        for old in [job.assignments[each] for each in sorted(job.moving)]:
            new = next((each for each in job.of_task(old.task) if each.active and each.id > old.id), None)
            if new is None or self._has_failed(job, old, new):
                self._ctx.log.record(structs.replace(old, moving_since=None))
                if new:
                    self._ctx.assignments.stop(new, StopCause.MOVE_UNDONE)
                self._failed_s[job.key] = self._cell.now_s
                self._ctx.wakeups.revisit(job.key)
                self._put([each for each in self._cell.round.moves if each.job != job.key])

    def advance(self) -> None:
        """Start the moves that can start now.

        A move may need the room that another frees. So one that does not fit is dropped only when no other move is
        under way or waiting, or when the round has made no progress for too long.
        """
        cell = self._cell
        self.due = False
        self._tried_s = cell.now_s
        left: list[Move] = []
        allowances: dict[JobKey, AllowedDisruptions] = {}
        tries, waiting = 0, False
        for move in cell.round.moves:
            job = cell.jobs.get(move.job)
            if job is None or (old := job.assignments.get(move.assignment)) is None or not is_movable(cell, job, old):
                continue
            if tries < _MOST_TRIED and len(self._under_way) < _MOST_UNDER_WAY * (1 + (move.goal in _PRESSING)):
                allowed = allowances[job.key] = allowances.get(job.key) or allowed_moves(cell, job)
                tries += allowed.tasks > 0
                waiting |= allowed.tasks <= 0
                if allowed.tasks > 0 and self.start(job, old, move, overlap=allowed.overlap):
                    allowances[job.key] = allowed._replace(tasks=allowed.tasks - 1)
                    continue
            left.append(move)
        may_progress = (self._under_way or waiting) and cell.now_s - self._moved_s < _PATIENCE_S
        self._put(left if may_progress else [] if waiting or self._under_way else left[tries:])

    def _has_failed(self, job: JobState, old: Assignment, new: Assignment) -> bool:
        late = self._cell.now_s - max(old.moving_since or 0, self._since_s) > job.spec.update.deadline_s
        failing = not new.progress.healthy and (late or new.progress.streak >= FAILING_STREAK)
        return failing or self._cell.out_of_reach(new)

    def start(self, job: JobState, old: Assignment, move: Move, *, overlap: bool) -> bool:
        """Start one move if the verifier accepts it, and return whether it did."""
        if plan := plan_for(self._cell, job, move):
            with self._ctx.decisions.scheduler_call(CallPurpose.MOVE, job, [old.task], move=move):
                self._ctx.assignments.migrate(job, plan, move, overlap=overlap)
            self._under_way[old.id], self._moved_s = job.key, self._cell.now_s
        return plan is not None

    def _put(self, moves: list[Move]) -> None:
        if tuple(moves) != self._cell.round.moves:
            self._ctx.log.record(Round(tuple(moves)))


def plan_for(cell: Cell, job: JobState, move: Move) -> Plan | None:
    """Return a plan for the move that the verifier accepts, or None. Free room is tried before preemption."""
    old = job.assignments[move.assignment]
    plans = (
        Plan(
            job=job.key,
            version=job.job.version,
            scheduler=BUILT_IN_SCHEDULER,
            policy=POLICY,
            placements=[placement],
            replaces=old.id,
            uses_headroom=move.uses_headroom,
        )
        for placement in _placements(cell, job, old, move)
    )
    return next((plan for plan in plans if verify(cell, plan).accepted), None)


def _placements(cell: Cell, job: JobState, old: Assignment, move: Move) -> Iterator[Placement]:
    target = cell.machines[move.target]
    if cell.columns.free[target.number, Dimension.PORTS] >= len(job.spec.ports):
        taken, turn = set(cell.columns.ports_taken[target.number]), cell.counters.salt + cell.counters.assignment
        yield Placement(old.task, move.target, move.gpus, choose_ports(job.spec, target.spec.port_range, taken, turn))
    if move.preempts and may_preempt(cell, job):
        yield from preempt(
            cell,
            (job.using_headroom() if move.uses_headroom else job).leaving(old),
            [old.task],
            (),
            np.array([target.number], np.intp),
        )
