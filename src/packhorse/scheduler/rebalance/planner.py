"""The rebalancing planner, which decides which tasks to move, and for which goal.

It pursues four goals in order: make room for blocked jobs, relieve overloaded ("hot") machines, repair spread, and
empty machines. Each move needs room under the same rules as any placement, and emptying a machine never harms a job's
spread. So no move undoes an earlier goal, the moves come to an end, and a second plan finds none.

Work is counted in units of *effort* instead of time, so that a plan is both bounded and reproducible.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import peaks
from packhorse.cell.need import FIRM, Dimension
from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey
from packhorse.model.move import Goal, Move
from packhorse.scheduler.domains import count_by, counted_rows
from packhorse.scheduler.headroom import expected_peaks
from packhorse.scheduler.rebalance.targets import best_target, spread_keys
from packhorse.scheduler.rebalance.tentative_cell import TentativeCell
from packhorse.scheduler.rebalance.unblocking import unblock
from packhorse.scheduler.spread import eligible_domains

_T = TypeVar("_T")

FULL_EFFORT = 20_000  # about a second, during which the master does nothing else
# A machine is hot above this share of its capacity. Moves fill one only to 1, so a little drift causes no more moves.
HOT = 1.05
_SOURCES_TRIED = 8


class Proposal(NamedTuple):
    """The moves that the planner found, and what they would achieve."""

    moves: list[Move]
    emptied: list[str]  # machines that would be left with system tasks at most
    unblocked: list[JobKey]
    complete: bool  # false if the planner ran out of effort or moves, so another plan may find more


def propose(
    cell: Cell,
    goals: Collection[Goal] = tuple(Goal),
    effort: int = FULL_EFFORT,
    turn: int = 0,
    spared: Collection[JobKey] = (),
) -> Proposal:
    """Plan moves for these goals, without moving the jobs in `spared`.

    The effort may not cover the whole cell, so `turn` varies where the search begins.
    """
    if not cell.machines:
        return Proposal([], [], [], complete=True)
    tentative = TentativeCell(cell, effort, spared)
    had_work, mark = tentative.work > 0, -1
    uneven = _rotated([job for job in cell.jobs.values() if job.live_count > 1], turn) if Goal.SPREAD in goals else []
    while tentative.mark() != mark and not tentative.spent:
        mark = tentative.mark()
        with tentative.half_the_effort():
            if Goal.BLOCKED in goals:
                unblock(tentative)
        with tentative.half_the_effort():
            for row in _rotated(_maybe_hot(tentative), turn) if Goal.HOT in goals else ():
                _relieve(tentative, row)
        with tentative.half_the_effort():
            uneven = [job for job in uneven if _spread(tentative, job)]
        if Goal.EMPTY in goals and tentative.mark() == mark:
            for row in _emptiest_first(tentative, turn):
                _empty(tentative, row)
        if Goal.SPREAD in goals:  # a move for another goal may have cost a job some of its spread
            uneven = [
                cell.jobs[key] for key in dict.fromkeys((*(job.key for job in uneven), *sorted(tentative.jobs_moved)))
            ]
    moves, emptied = tentative.moves, np.flatnonzero(had_work & (tentative.work == 0)).tolist()
    unblocked = dict.fromkeys(each.for_job for each in moves if each.for_job)
    return Proposal(
        moves,
        [cell.columns.machines[row].name for row in emptied],
        list(unblocked),
        not (tentative.spent or tentative.cut_short),
    )


def _rotated(things: Sequence[_T], turn: int) -> list[_T]:
    first = turn * 2_654_435_761 % len(things) if things else 0
    return [*things[first:], *things[:first]]


def _maybe_hot(tentative: TentativeCell) -> list[int]:
    """Return the machines that may be hot, by a quick test over the whole cell. `_load` gives the exact answer."""
    columns, recent = tentative.columns, tentative.cell.observed.recent_use
    capacity, charged = columns.capacity[: len(columns), FIRM], (columns.capacity - columns.free)[: len(columns), FIRM]
    loads = np.maximum(expected_peaks(columns), charged)
    loads[:, 0] = np.maximum(loads[:, 0], [recent.on(each.name).wanted_milli for each in columns.machines])
    rows: list[int] = np.flatnonzero((loads > HOT * capacity).any(axis=1)).tolist()
    return rows


def _load(tentative: TentativeCell, row: int) -> float:
    """Return a machine's load as a share of its capacity: the highest of charges, expected peak and current CPU use."""
    columns, capacity = tentative.columns, tentative.columns.capacity[row, FIRM].clip(1)
    expected = np.maximum(peaks(columns.profiles[row]) + columns.unprofiled[row], capacity - columns.free[row, FIRM])
    now = sum(_cpu_demand_milli(tentative, each) for each in tentative.on(row)) / capacity[Dimension.CPU]
    return float(max((expected / capacity).max(), now))


def _cpu_demand_milli(tentative: TentativeCell, assignment: Assignment) -> int:
    """Return the CPU demand that counts towards a machine's load.

    Only measured production counts beyond its charge, because nothing else was promised more. Lower-priority work that
    cannot move is throttled instead, so it counts for nothing.
    """
    job, wanted = tentative.cell.jobs[assignment.job], tentative.use(assignment).cpu_milli
    if not ((need := job.needs[assignment.version]).production or job.spec.may_move):
        return 0
    return wanted if need.production and job.spec.is_observed else min(wanted, need.charge.cpu_milli)


def _relieve(tentative: TentativeCell, row: int) -> None:
    """Move tasks off a hot machine until its load fits.

    Each move takes the smallest task that is enough, or else the task that helps most.
    """
    limit = HOT
    while not tentative.spent and (load := _load(tentative, row)) > limit:
        limit, left = 1.0, dict[int, float]()
        for task in (movable := [each for each in tentative.on(row) if tentative.may_move(each)]):
            tentative.effort -= 2
            with tentative.lifted(task):
                left[task.id] = _load(tentative, row)
        helping = (each for each in movable if left[each.id] < load - 1e-9)
        for task in sorted(helping, key=lambda each: (left[each.id] > 1, abs(left[each.id] - 1)))[:_SOURCES_TRIED]:
            if (target := best_target(tentative, task, Goal.HOT)) is not None:
                tentative.move(task, target, Goal.HOT)
                break
        else:
            return


def _spread(tentative: TentativeCell, job: JobState) -> bool:
    """Even out one job's spread. Return whether it is still uneven for lack of room, which later moves may create."""
    while not tentative.spent and job.spec.may_move and (crowded := _crowded(tentative, job)):
        for assignment in crowded:
            if (target := best_target(tentative, assignment, Goal.SPREAD)) is not None:
                tentative.move(assignment, target, Goal.SPREAD)
                break
        else:
            return True
    return False


def _crowded(tentative: TentativeCell, job: JobState) -> list[Assignment]:
    """Return a few movable tasks from domains that have at least two more than another, at most one per machine.

    The most crowded domains come first, and then the machines with the fewest tasks.
    """
    cell, view = tentative.cell, tentative.view(job)
    tentative.effort -= 2 + job.live_count // 50
    rows, surpluses = np.fromiter(tentative.places(job).values(), np.intp), []
    for key in spread_keys(job):
        domains, present = cell.columns.domains(key), eligible_domains(cell, job, key)
        if present.any():
            counts = count_by(domains.codes, len(domains.values), counted_rows(cell, view))
            surpluses.append((counts.take(domains.codes.take(rows)) - counts[present].min() - 1).clip(0))
    if not np.any(surpluses):
        return []
    ids, found = list(tentative.places(job)), dict[int, Assignment]()
    for at in np.lexsort((tentative.work.take(rows), *(-each for each in reversed(surpluses)))).tolist():
        if len(found) == _SOURCES_TRIED or not any(each[at] for each in surpluses):
            break
        if tentative.may_move(each := tentative.at(job, ids[at])):
            found.setdefault(rows.item(at), each)
    return list(found.values())


def _emptiest_first(tentative: TentativeCell, turn: int) -> list[int]:
    """Order the machines in use by how many moves it would take to empty them, and then by most free room."""
    columns, rows = tentative.columns, np.flatnonzero(tentative.work > 0)
    free = columns.free[rows, : Dimension.DISK] / columns.capacity[rows, : Dimension.DISK].clip(1)
    ordered: list[int] = rows[np.lexsort((-free.min(axis=1), tentative.work.take(rows)))].tolist()
    # Every second plan starts elsewhere. Otherwise machines that cannot be emptied would use up the effort each time.
    return _rotated(ordered, turn) if turn % 2 and len(ordered) > tentative.effort // 100 else ordered


def _empty(tentative: TentativeCell, row: int) -> None:
    """Move all of a machine's tasks or none, largest first, and only to machines that are already in use."""
    if tentative.spent:
        return
    tentative.effort -= 1
    mark, work = tentative.mark(), [task for task in tentative.on(row) if tentative.is_work(task)]
    if not all(map(tentative.may_move, work)):
        return
    for task in sorted(work, key=lambda task: _size(tentative, task), reverse=True):
        if tentative.spent or (target := best_target(tentative, task, Goal.EMPTY)) is None:
            tentative.undo(mark)
            return
        tentative.move(task, target, Goal.EMPTY)


def _size(tentative: TentativeCell, assignment: Assignment) -> tuple[int, float]:
    need, capacity = (
        tentative.cell.jobs[assignment.job].need,
        tentative.columns.capacity[tentative.cell.row(assignment)].tolist(),
    )
    return need.devices * need.device_share, max(
        amount / max(whole, 1) for amount, whole in zip(need.charge, capacity, strict=False)
    )
