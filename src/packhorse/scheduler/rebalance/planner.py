"""What to move, and why.

Goals are pursued in order, and no move sets back an earlier one: each needs room by the same rules as any placement,
and emptying a machine never costs a job its spread. So the moves come to an end, and a second plan finds none.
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

FULL_EFFORT = 20_000  # about a second, in which a master does nothing else
HOT = 1.05  # of a machine's capacity. Moves fill one only to 1, so a little drift does not set off more.
_SOURCES_TRIED = 8


class Proposal(NamedTuple):
    moves: list[Move]
    emptied: list[str]  # machines that would be left with system tasks at most
    unblocked: list[JobKey]
    complete: bool  # if not, it ran out of effort or of moves, and another plan may find more


def propose(
    cell: Cell,
    goals: Collection[Goal] = tuple(Goal),
    effort: int = FULL_EFFORT,
    turn: int = 0,
    spared: Collection[JobKey] = (),
) -> Proposal:
    """With too little effort for the whole cell, `turn` chooses where it begins."""
    if not cell.machines:
        return Proposal([], [], [], complete=True)
    draft = TentativeCell(cell, effort, spared)
    had_work, mark = draft.work > 0, -1
    uneven = _rotated([job for job in cell.jobs.values() if job.live_count > 1], turn) if Goal.SPREAD in goals else []
    while draft.mark() != mark and not draft.spent:
        mark = draft.mark()
        with draft.half_the_effort():
            if Goal.BLOCKED in goals:
                unblock(draft)
        with draft.half_the_effort():
            for row in _rotated(_maybe_hot(draft), turn) if Goal.HOT in goals else ():
                _cool(draft, row)
        with draft.half_the_effort():
            uneven = [job for job in uneven if _spread(draft, job)]
        if Goal.EMPTY in goals and draft.mark() == mark:
            for row in _emptiest_first(draft, turn):
                _empty(draft, row)
        if Goal.SPREAD in goals:  # a move for another goal may have cost a job some of its spread
            uneven = [
                cell.jobs[key] for key in dict.fromkeys((*(job.key for job in uneven), *sorted(draft.jobs_moved)))
            ]
    moves, emptied = draft.moves, np.flatnonzero(had_work & (draft.work == 0)).tolist()
    unblocked = dict.fromkeys(each.for_job for each in moves if each.for_job)
    return Proposal(
        moves,
        [cell.columns.machines[row].name for row in emptied],
        list(unblocked),
        not (draft.spent or draft.cut_short),
    )


def _rotated(things: Sequence[_T], turn: int) -> list[_T]:
    first = turn * 2_654_435_761 % len(things) if things else 0
    return [*things[first:], *things[:first]]


def _maybe_hot(draft: TentativeCell) -> list[int]:
    columns, recent = draft.columns, draft.cell.observed.recent_use
    capacity, charged = columns.capacity[: len(columns), FIRM], (columns.capacity - columns.free)[: len(columns), FIRM]
    loads = np.maximum(expected_peaks(columns), charged)
    loads[:, 0] = np.maximum(loads[:, 0], [recent.on(each.name).wanted_milli for each in columns.machines])
    rows: list[int] = np.flatnonzero((loads > HOT * capacity).any(axis=1)).tolist()
    return rows


def _heat(draft: TentativeCell, row: int) -> float:
    """The most that is asked of it, as a share of what it has: by production's charges, by its profiles, or now."""
    columns, capacity = draft.columns, draft.columns.capacity[row, FIRM].clip(1)
    expected = np.maximum(peaks(columns.profiles[row]) + columns.unprofiled[row], capacity - columns.free[row, FIRM])
    now = sum(_asks_milli(draft, each) for each in draft.on(row)) / capacity[Dimension.CPU]
    return float(max((expected / capacity).max(), now))


def _asks_milli(draft: TentativeCell, each: Assignment) -> int:
    """What a declared task or a lower band uses beyond its charge, it was never promised. Lower work that
    cannot move is throttled instead, and is no reason to move anything else."""
    job, wanted = draft.cell.jobs[each.job], draft.use(each).cpu_milli
    if not ((need := job.needs[each.version]).production or job.spec.may_move):
        return 0
    return wanted if need.production and job.spec.is_observed else min(wanted, need.charge.cpu_milli)


def _cool(draft: TentativeCell, row: int) -> None:
    """Each time, the smallest task that is enough, or else the one that helps most."""
    limit = HOT
    while not draft.spent and (heat := _heat(draft, row)) > limit:
        limit, left = 1.0, dict[int, float]()
        for each in (movable := [each for each in draft.on(row) if draft.may_move(each)]):
            draft.effort -= 2
            with draft.lifted(each):
                left[each.id] = _heat(draft, row)
        helping = (each for each in movable if left[each.id] < heat - 1e-9)
        for each in sorted(helping, key=lambda each: (left[each.id] > 1, abs(left[each.id] - 1)))[:_SOURCES_TRIED]:
            if (target := best_target(draft, each, Goal.HOT)) is not None:
                draft.move(each, target, Goal.HOT)
                break
        else:
            return


def _spread(draft: TentativeCell, job: JobState) -> bool:
    """Returns whether it is still uneven, for want of room that later moves may make."""
    while not draft.spent and job.spec.may_move and (crowded := _crowded(draft, job)):
        for each in crowded:
            if (target := best_target(draft, each, Goal.SPREAD)) is not None:
                draft.move(each, target, Goal.SPREAD)
                break
        else:
            return True
    return False


def _crowded(draft: TentativeCell, job: JobState) -> list[Assignment]:
    """Tasks in a domain that has two more than another: the most crowded first, then by the emptiest machine."""
    cell, view = draft.cell, draft.view(job)
    draft.effort -= 2 + job.live_count // 50
    rows, surpluses = np.fromiter(draft.places(job).values(), np.intp), []
    for key in spread_keys(job):
        domains, present = cell.columns.domains(key), eligible_domains(cell, job, key)
        if present.any():
            counts = count_by(domains.codes, len(domains.values), counted_rows(cell, view))
            surpluses.append((counts.take(domains.codes.take(rows)) - counts[present].min() - 1).clip(0))
    if not np.any(surpluses):
        return []
    ids, found = list(draft.places(job)), dict[int, Assignment]()
    for at in np.lexsort((draft.work.take(rows), *(-each for each in reversed(surpluses)))).tolist():
        if len(found) == _SOURCES_TRIED or not any(each[at] for each in surpluses):
            break
        if draft.may_move(each := draft.at(job, ids[at])):
            found.setdefault(rows.item(at), each)
    return list(found.values())


def _emptiest_first(draft: TentativeCell, turn: int) -> list[int]:
    """By the moves that it would take."""
    columns, rows = draft.columns, np.flatnonzero(draft.work > 0)
    free = columns.free[rows, : Dimension.DISK] / columns.capacity[rows, : Dimension.DISK].clip(1)
    ordered: list[int] = rows[np.lexsort((-free.min(axis=1), draft.work.take(rows)))].tolist()
    # Every other plan begins elsewhere, or machines that cannot be emptied would use up the effort each time.
    return _rotated(ordered, turn) if turn % 2 and len(ordered) > draft.effort // 100 else ordered


def _empty(draft: TentativeCell, row: int) -> None:
    """All of it or none, and only onto machines that are in use anyway."""
    if draft.spent:
        return
    draft.effort -= 1
    mark, work = draft.mark(), [each for each in draft.on(row) if draft.is_work(each)]
    if not all(map(draft.may_move, work)):
        return
    for each in sorted(work, key=lambda each: _bulk(draft, each), reverse=True):
        if draft.spent or (target := best_target(draft, each, Goal.EMPTY)) is None:
            draft.undo(mark)
            return
        draft.move(each, target, Goal.EMPTY)


def _bulk(draft: TentativeCell, each: Assignment) -> tuple[int, float]:
    need, capacity = draft.cell.jobs[each.job].need, draft.columns.capacity[draft.cell.row(each)].tolist()
    return need.devices * need.device_share, max(
        amount / max(whole, 1) for amount, whole in zip(need.charge, capacity, strict=False)
    )
