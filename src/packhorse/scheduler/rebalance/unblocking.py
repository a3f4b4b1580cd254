"""Makes room for blocked jobs, by the fewest moves that can be found."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from packhorse.cell.columns import Ints
from packhorse.cell.fit import Machines, room_for
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.scheduler.booking import missing_share
from packhorse.scheduler.fair_share import level
from packhorse.scheduler.filters import equivalence_class
from packhorse.scheduler.rebalance.targets import best_target
from packhorse.scheduler.rebalance.tentative_cell import TentativeCell
from packhorse.scheduler.static_filters import eligible

_MACHINES_TRIED, _WAYS_ON_EACH, _WAYS_TRIED = 24, 8, 64
_ALL_SETS_UP_TO = 8
_SETS = np.arange(1, 2**_ALL_SETS_UP_TO)[:, None] >> np.arange(_ALL_SETS_UP_TO) & 1


def unblock(draft: TentativeCell) -> None:
    blocked = (
        job
        for job in draft.cell.jobs.values()
        if job.scheduling.causes and job.placeable and not job.scheduling.hopeless
    )
    in_vain = set()
    for job in sorted(blocked, key=lambda job: (level(job), job.job.arrival)):
        if draft.spent:
            return
        if equivalence_class(job) not in in_vain and not _house(draft, job):
            in_vain.add(equivalence_class(job))


def _house(draft: TentativeCell, job: JobState) -> bool:
    """Returns whether all its waiting tasks have room."""
    mark, housed = draft.mark(), sum(each < 0 for each in draft.places(job))
    for task in islice(job.scheduling.waiting, housed, job.placeable):
        if draft.spent or (row := _make_room(draft, job, task)) is None:
            if job.spec.gang:
                draft.undo(mark)
            return False
        draft.place(job, task, row)
    return True


def _make_room(draft: TentativeCell, job: JobState, task: int) -> int | None:
    cell, own_row = draft.cell, draft.cell.own_row(job, task)

    def fits(rows: list[int]) -> list[int]:
        room = draft.room(draft.view(job).at_home(task), np.array(rows, np.intp))
        return [row for row, tasks in zip(rows, room.tolist(), strict=True) if tasks]

    rows = eligible(cell, job).nonzero()[0] if own_row is None else np.array([own_row])
    rows = rows[missing_share(cell, job).take(rows).argsort(kind="stable")]
    if found := fits(rows.tolist()):
        return found[0]
    nearest: list[int] = rows[:_MACHINES_TRIED].tolist()
    ways = [(way, row) for row in nearest for way in _ways(draft, job, row)]
    for way, row in sorted(ways, key=lambda each: len(each[0]))[:_WAYS_TRIED]:
        mark = draft.mark()
        for each in way:
            if draft.spent or (target := best_target(draft, each, Goal.BLOCKED)) is None:
                break
            draft.move(each, target, Goal.BLOCKED, job.key)
        else:
            if fits([row]):
                return row
        draft.undo(mark)
    return None


def _ways(draft: TentativeCell, job: JobState, row: int) -> Iterator[list[Assignment]]:
    """Sets of tasks whose leaving would free enough: the fewest first, then the smallest. Each is by size."""
    columns, need = draft.columns, job.need
    draft.effort -= 8
    if not (movable := [each for each in draft.on(row) if each.job != job.key and draft.may_move(each)]):
        return
    machine = Machines.of(columns, np.array([row]), need)
    freed = np.array([_held(draft, job, each) for each in movable])
    whole = machine.emptied(columns, need).room()[0].clip(1)
    wanted = np.concatenate((need.amounts, np.full(machine.gpu_free.shape[1], need.devices), need.extras_of(need))) > 0
    sizes = (freed / whole * wanted).sum(axis=1)
    order = np.argsort(-sizes, kind="stable")
    # Every set of the largest few, and then more and more of the rest.
    few = min(len(order), _ALL_SETS_UP_TO)
    sets = np.pad(_SETS[: 2**few - 1, :few], ((0, 0), (0, len(order) - few)))
    sets = np.concatenate((sets, np.tri(len(order), dtype=np.int64)[few:]))
    after = machine[np.zeros(len(sets), np.intp)].with_room(machine.room() + sets @ freed[order])
    sets = sets[room_for(columns, after, need) > 0]
    for chosen in sets[np.lexsort((sets @ sizes[order], sets.sum(axis=1)))[:_WAYS_ON_EACH]]:
        yield [movable[at] for at in order[chosen > 0].tolist()]


def _held(draft: TentativeCell, job: JobState, each: Assignment) -> Ints:
    """Laid out like `Machines.room` for the blocked job."""
    theirs, machine = draft.cell.jobs[each.job].needs[each.version], draft.cell.machines[each.machine].spec
    share = theirs.share_of(machine.gpu_memory_bytes)
    devices = [share * (device in each.gpus) for device in range(draft.columns.gpu_free.shape[1])]
    held = np.array([*theirs.amounts, *devices, *job.need.extras_of(theirs)], np.int64)
    held[Dimension.PORTS] = sum(port in machine.port_range for port in each.ports)
    return held
