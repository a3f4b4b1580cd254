"""A scratch copy of the cell on which the planner can make moves and undo them cheaply."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple, TypeVar

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows, one_row
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Need
from packhorse.model.attempt import Assignment, Progress
from packhorse.model.job import JobKey
from packhorse.model.move import Goal, Move
from packhorse.model.sizing import DAY_S, CpuMemory
from packhorse.scheduler.allocation import choose_devices, choose_ports
from packhorse.scheduler.sampling import filter_rows

_T = TypeVar("_T")

FULL_EFFORT = 20_000  # about a second, during which the master does nothing else
MAX_MOVES = 1000
_MACHINES_PER_EFFORT = 150


class Target(NamedTuple):
    """The machine that a task would move to, and whether it would have to preempt there."""

    row: int
    preempts: bool
    uses_headroom: bool = False  # as `Move.uses_headroom`


class Scope(NamedTuple):
    """What a plan may do. The defaults suit a plan that an operator has asked for."""

    effort: int = FULL_EFFORT
    most_moves: int = MAX_MOVES
    turn: int = 0  # the effort may not cover the whole cell, so this varies where the search begins
    spares: Callable[[JobState, Assignment], bool] = lambda job, assignment: False  # the tasks that must stay
    blocked: Sequence[JobState] | None = None  # the jobs to make room for, in order; None is all that wait
    hot_now: Sequence[int] | None = None  # the rows of the machines whose present load factor counts; None is all
    targets: Mask | None = None  # by row, the only machines that tasks may move to
    is_urgent: bool = True  # if not, no move may preempt, or do harm to its job's soft rules
    looks_ahead: bool = True  # whether to relieve machines for their expected load factor
    # The time of a machine that one move is worth, in a plan of so many moves. None empties machines at any cost.
    cost_s: Callable[[int], float] | None = None


class TentativeCell:
    """The cell as it would be after some moves.

    Only the columns and the machines of each job's tasks follow the moves. The verifier checks any rule that depends on
    other state. A task that has moved counts for its whole charge, because it starts again. Tasks that are stopping or
    already moving count as gone.
    """

    def __init__(self, cell: Cell, scope: Scope) -> None:
        self.scope = scope
        self.effort = scope.effort  # the work budget that is left. A unit is about 50 µs.
        self.cut_short = False
        self._real = cell
        self.cell = copy(cell)
        self.cell.columns = self.columns = cell.columns.copy()
        self._residents: dict[int, dict[int, Assignment]] = {}
        self._places: dict[JobKey, dict[int, int]] = {}
        self._steps: list[tuple[Assignment | None, Assignment, Move | None]] = []
        self._anchors = _anchors(cell)
        self.moves_made = 0
        self.held_for: set[tuple[JobKey, int]] = set()  # the waiting tasks for which room is held
        self.tried: set[JobKey] = set()  # the blocked jobs that the effort has reached
        self._release_leaving()

    @property
    def spent(self) -> bool:
        return self.effort <= 0 or self.moves_made >= self.scope.most_moves

    @property
    def moves(self) -> list[Move]:
        """The moves so far. A task that was moved twice goes straight to its last machine."""
        found: dict[int, Move] = {}
        for move in filter(None, (move for *_, move in self._steps)):
            first = found.pop(move.assignment, move)
            if move.target != first.source:
                found[move.assignment] = structs.replace(
                    first, target=move.target, gpus=move.gpus, preempts=move.preempts, uses_headroom=move.uses_headroom
                )
        return list(found.values())

    @property
    def jobs_moved(self) -> set[JobKey]:
        return {after.job for _, after, _ in self._steps}

    @contextmanager
    def half_the_effort(self) -> Iterator[None]:
        """Limit a block to half of the remaining effort, so that one goal leaves some for the next."""
        self.effort -= (kept := self.effort // 2)
        yield
        self.cut_short |= self.spent
        self.effort += kept

    @contextmanager
    def without_urgency(self) -> Iterator[None]:
        """Keep the moves of a block from preempting, and from doing harm to soft rules."""
        scope, self.scope = self.scope, self.scope._replace(is_urgent=False)
        yield
        self.scope = scope

    def in_turn(self, things: Sequence[_T]) -> list[_T]:
        """Return the things from a point that varies with the scope's turn, and round to that point again."""
        first = self.scope.turn * 2_654_435_761 % len(things) if things else 0
        return [*things[first:], *things[:first]]

    def on(self, row: int) -> list[Assignment]:
        return [each for _, each in sorted(self._on(row).items())]

    def places(self, job: JobState) -> dict[int, int]:
        """Map each of the job's up-to-date assignments to its tentative row. The caller must not change the result."""
        if job.key not in self._places:
            self._places[job.key] = job.places()
        return self._places[job.key]

    def view(self, job: JobState, without: Assignment | None = None) -> JobState:
        """Return the job as the filters should see it after the moves, optionally without one task."""
        return job.with_places(
            {each: row for each, row in self.places(job).items() if not without or each != without.id}
        )

    def at(self, job: JobState, assignment_id: int) -> Assignment:
        return self._on(self.places(job)[assignment_id])[assignment_id]

    def may_move(self, assignment: Assignment) -> bool:
        job = self._real.jobs[assignment.job]
        return (
            assignment.id > 0
            and assignment.job not in self._anchors
            and is_movable(self._real, job, job.assignments[assignment.id])
            and not self.scope.spares(job, assignment)
        )

    def held_by(self, assignment: Assignment) -> Need:
        """Return what a task holds: its reservation where it really is, and its whole charge anywhere else."""
        is_real = assignment.id in self._real.residents[assignment.machine]
        return self._real.held_by(assignment) if is_real else self._real.jobs[assignment.job].needs[assignment.version]

    def use(self, assignment: Assignment) -> CpuMemory:
        """Return the task's last observed demand, or else that of its job's other tasks, or else its charge."""
        job, recent = self._real.jobs[assignment.job], self._real.observed.recent_use
        if assignment.id > 0 and (use := recent.of(job.assignments[assignment.id])):
            return CpuMemory(use.wanted_milli, use.memory_bytes)
        return recent.by_job.get(job.key) or job.needs[assignment.version].charge

    def peak_use(self, assignment: Assignment) -> CpuMemory:
        """Return `use`, raised to the job's peak of today and yesterday if no profile says when the job is busy."""
        job, today = self._real.jobs[assignment.job], self._real.now_s // DAY_S
        days = () if job.need.profiles else self._real.history.get(job.key, {}).values()
        return CpuMemory(*map(max, self.use(assignment), (0, 0), *(day.scales for day in days if day.day >= today - 1)))

    def room(self, job: JobState, rows: Rows | None = None, gone: Mask | None = None) -> Ints:
        self.effort -= 4 + len(self.columns if rows is None else rows) // _MACHINES_PER_EFFORT * (
            1 if gone is None else 4
        )
        return filter_rows(self.cell, job, rows, gone, whole=False).room

    def move(self, assignment: Assignment, target: Target, goal: Goal, for_job: JobKey | None = None) -> None:
        """Move a task. Any victims stay in place, so a later move can count on whatever is left of their room."""
        moved = self._put_on(assignment, target.row)
        move = Move(
            assignment.job,
            assignment.task,
            assignment.id,
            assignment.machine,
            moved.machine,
            moved.gpus,
            goal,
            for_job,
            target.preempts,
            target.uses_headroom,
        )
        self._steps.append((assignment, moved, move))
        self.moves_made += 1
        self._count(assignment, -1)
        self._count(moved, +1)

    def place(self, job: JobState, task: int, row: int) -> None:
        """Hold room for a waiting task under a negative id, so that no later move takes that room."""
        stand_in = Assignment(-1 - len(self._steps), job.key, job.job.version, task, "", (), (), 0, Progress())
        self._steps.append((None, placed := self._put_on(stand_in, row), None))
        self.held_for.add((job.key, task))
        self._count(placed, +1)

    def mark(self) -> int:
        """Return a point to which `undo` can go back."""
        return len(self._steps)

    def undo(self, mark: int) -> None:
        while len(self._steps) > mark:
            before, after, _ = self._steps.pop()
            self._count(after, -1)
            if before:
                self.moves_made -= 1
                self._count(before, +1)
            else:
                self.held_for.remove((after.job, after.task))

    def _put_on(self, assignment: Assignment, row: int) -> Assignment:
        job, machine = self._real.jobs[assignment.job], self.columns.machines[row].spec
        gpus = choose_devices(
            self.columns.gpu_free[row].tolist(), job.need, job.need.share_of(machine.gpu_memory_bytes)
        )
        ports = choose_ports(job.spec, machine.port_range, set(self.columns.ports_taken[row]), 0)
        return structs.replace(assignment, machine=machine.name, gpus=gpus, ports=ports)

    def _on(self, row: int) -> dict[int, Assignment]:
        if row not in self._residents:
            residents = self._real.residents[self.columns.machines[row].name]
            self._residents[row] = {key: each for key, each in residents.items() if _stays(each)}
        return self._residents[row]

    def _count(self, assignment: Assignment, sign: int) -> None:
        job, row = self._real.jobs[assignment.job], self._real.row(assignment)
        places = self.places(job)
        (self.columns.take if sign > 0 else self.columns.release)(one_row(row), [assignment], self.held_by(assignment))
        self.columns.count_load(one_row(row), job.needs[assignment.version], sign)
        if sign > 0:
            self._on(row)[assignment.id], places[assignment.id] = assignment, row
        else:
            del self._on(row)[assignment.id], places[assignment.id]

    def _release_leaving(self) -> None:
        """Release the room of the tasks that are stopping or moving."""
        cell, columns = self._real, self.columns
        stopping = (cell.occupants.at(place) for place in cell.occupants.stopping().nonzero()[0].tolist())
        moving = ((job, job.assignments[each]) for job in cell.jobs.values() if job.moving for each in job.moving)
        for job, each in (*stopping, *moving):
            columns.release(one_row(cell.row(each)), [each], cell.held_by(each))
            if each.active:
                columns.count_load(one_row(cell.row(each)), job.needs[each.version], -1)


def is_movable(cell: Cell, job: JobState, assignment: Assignment) -> bool:
    """Return whether a task is healthy, up to date and free to move. Rollouts and drains deal with the others."""
    row = cell.row(assignment)
    settled = (
        assignment.version in job.current and not job.job.rollout and assignment.progress.healthy and _stays(assignment)
    )
    return job.spec.may_move and settled and bool(cell.columns.ready[row] and not cell.columns.draining[row])


def _stays(assignment: Assignment) -> bool:
    return assignment.active and assignment.moving_since is None


def _anchors(cell: Cell) -> set[JobKey]:
    """Return the jobs that another job's hard affinity selects. Moving one could break that rule."""
    rules = [
        (job.key.namespace, rule)
        for job in cell.jobs.values()
        if job.live_count
        for rule in job.spec.affinity
        if rule.weight is None
    ]
    return {
        other.key
        for namespace, rule in rules
        for other in cell.labelled.may_match(namespace, rule.labels)
        if rule.selects(other.spec.labels)
    }
