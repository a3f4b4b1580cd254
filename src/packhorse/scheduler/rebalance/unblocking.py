"""Makes room for blocked jobs with the fewest moves that a bounded search can find."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask
from packhorse.cell.fit import Machines, room_for
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import peaks, profile_of
from packhorse.cell.need import Dimension
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.scheduler.booking import missing_share
from packhorse.scheduler.fair_share import level
from packhorse.scheduler.filters import equivalence_class
from packhorse.scheduler.rebalance.targets import best_target
from packhorse.scheduler.rebalance.tentative_cell import TentativeCell
from packhorse.scheduler.static_filters import eligible

_MACHINES_TRIED, _SETS_PER_MACHINE, _SETS_TRIED = 24, 8, 64
_ALL_SETS_UP_TO = 8
_SETS = np.arange(1, 2**_ALL_SETS_UP_TO)[:, None] >> np.arange(_ALL_SETS_UP_TO) & 1


def blocked_jobs(cell: Cell) -> Iterator[JobState]:
    """Yield the jobs that have found no room, but would fit the empty cell."""
    return (
        job for job in cell.jobs.values() if job.scheduling.causes and job.placeable and not job.scheduling.hopeless
    )


def urgency(job: JobState) -> tuple[object, ...]:
    return level(job), job.job.arrival


def unblock(tentative: TentativeCell) -> None:
    blocked, failed_classes = tentative.scope.blocked, set()
    for job in sorted(blocked_jobs(tentative.cell), key=urgency) if blocked is None else blocked:
        if tentative.spent:
            return
        tentative.tried.add(job.key)
        if equivalence_class(job) not in failed_classes and not _place_waiting(tentative, job):
            failed_classes.add(equivalence_class(job))


def _place_waiting(tentative: TentativeCell, job: JobState) -> bool:
    """Make room for the job's waiting tasks, and return whether all of them got some. A gang gets all or nothing."""
    mark, all_placed = tentative.mark(), True
    for task in islice(job.scheduling.waiting, job.placeable):
        if (job.key, task) in tentative.held_for:
            continue
        if not tentative.spent and (row := _make_room(tentative, job, task)) is not None:
            tentative.place(job, task, row)
        elif tentative.spent or job.spec.gang or tentative.cell.own_row(job, task) is None:
            tentative.undo(mark if job.spec.gang else tentative.mark())
            return False
        else:  # the next task belongs on another machine
            all_placed = False
    return all_placed


def _make_room(tentative: TentativeCell, job: JobState, task: int) -> int | None:
    """Return a machine that fits the task, after moving other tasks off it if necessary, or None."""
    cell, own_row = tentative.cell, tentative.cell.own_row(job, task)

    def fits(rows: list[int]) -> list[int]:
        room = tentative.room(tentative.view(job).at_home(task), np.array(rows, np.intp))
        return [row for row, tasks in zip(rows, room.tolist(), strict=True) if tasks]

    rows = eligible(cell, job).nonzero()[0] if own_row is None else np.array([own_row])
    rows = rows[missing_share(cell, job).take(rows).argsort(kind="stable")]
    if found := fits(rows.tolist()):
        return found[0]
    nearest: list[int] = rows[:_MACHINES_TRIED].tolist()
    options = [(moved, row) for row in nearest for moved in _move_sets(tentative, job, row)]
    for moved, row in sorted(options, key=lambda each: len(each[0]))[:_SETS_TRIED]:
        mark = tentative.mark()
        for assignment in moved:
            if tentative.spent or (target := best_target(tentative, assignment, Goal.BLOCKED)) is None:
                break
            tentative.move(assignment, target, Goal.BLOCKED, job.key)
        else:
            if fits([row]):
                return row
        tentative.undo(mark)
    return None


def _move_sets(tentative: TentativeCell, job: JobState, row: int) -> Iterator[list[Assignment]]:
    """Yield sets of tasks whose removal would free enough room: the fewest tasks first, then the smallest.

    Within a set, the largest task comes first.
    """
    columns, need = tentative.columns, job.need
    tentative.effort -= 8
    if not (movable := [each for each in tentative.on(row) if each.job != job.key and tentative.may_move(each)]):
        return
    machine = Machines.of(columns, np.array([row]), need)
    freed = np.array([_held(tentative, job, each) for each in movable])
    whole = machine.emptied(columns, need).room()[0].clip(1)
    wanted = np.concatenate((need.amounts, np.full(machine.gpu_free.shape[1], need.devices), need.extras_of(need))) > 0
    sizes = (freed / whole * wanted).sum(axis=1)
    order = np.argsort(-sizes, kind="stable")
    # Try every subset of the largest few tasks, and then ever longer prefixes of all the tasks.
    few = min(len(order), _ALL_SETS_UP_TO)
    sets = np.pad(_SETS[: 2**few - 1, :few], ((0, 0), (0, len(order) - few)))
    sets = np.concatenate((sets, np.tri(len(order), dtype=np.int64)[few:]))
    after = machine[np.zeros(len(sets), np.intp)].with_room(machine.room() + sets @ freed[order])
    sets = sets[room_for(columns, after, need) > 0]
    if need.production and job.spec.needs_headroom and columns.profiled[row]:
        sets = sets[_leave_headroom(tentative, job, row, [movable[at] for at in order.tolist()], sets)]
    for chosen in sets[np.lexsort((sets @ sizes[order], sets.sum(axis=1)))[:_SETS_PER_MACHINE]]:
        yield [movable[at] for at in order[chosen > 0].tolist()]


def _leave_headroom(tentative: TentativeCell, job: JobState, row: int, tasks: list[Assignment], sets: Ints) -> Mask:
    """Return whether the machine's expected peak would fit with the job's task, and without each set of `tasks`."""
    columns = tentative.columns
    needs = (tentative.cell.jobs[each.job].needs[each.version] for each in tasks)
    leaving = np.tensordot(sets, np.array([profile_of(need) * need.production for need in needs]), 1)
    after = peaks(columns.profiles[row] + profile_of(job.need) - leaving, columns.headroom) + columns.unprofiled[row]
    fit: Mask = (after <= columns.capacity[row, : Dimension.DISK]).all(axis=1)
    return fit


def _held(tentative: TentativeCell, job: JobState, assignment: Assignment) -> Ints:
    """Return what a task holds, laid out like `Machines.room` for the blocked job."""
    theirs, machine = tentative.held_by(assignment), tentative.cell.machines[assignment.machine].spec
    share = theirs.share_of(machine.gpu_memory_bytes)
    devices = [share * (device in assignment.gpus) for device in range(tentative.columns.gpu_free.shape[1])]
    held = np.array([*theirs.amounts, *devices, *job.need.extras_of(theirs)], np.int64)
    held[Dimension.PORTS] = sum(port in machine.port_range for port in assignment.ports)
    return held
