"""The rebalancing planner, which decides which tasks to move, and for which goal.

It pursues four goals in order: make room for blocked jobs, relieve overloaded ("hot") machines, repair spread, and
empty machines. Each move needs room under the same rules as any placement, and emptying a machine never harms a job's
spread. So no move undoes an earlier goal, the moves come to an end, and a second plan finds none.

Work is counted in units of *effort* instead of time, so that a plan is both bounded and reproducible.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.model.job import JobKey
from packhorse.model.move import Goal, Move
from packhorse.scheduler.rebalance import emptying, relief, spreading
from packhorse.scheduler.rebalance.tentative_cell import Scope, TentativeCell
from packhorse.scheduler.rebalance.unblocking import unblock

_UNLIMITED = Scope()


class Proposal(NamedTuple):
    """The moves that the planner found, and what they would achieve."""

    moves: list[Move]
    emptied: list[str]  # machines that would be left with system tasks at most
    unblocked: list[JobKey]
    complete: bool  # false if the planner ran out of effort or moves, so another plan may find more
    tried: Collection[JobKey] = ()  # the blocked jobs for which it looked for room


def propose(cell: Cell, goals: Collection[Goal] = tuple(Goal), scope: Scope = _UNLIMITED) -> Proposal:
    """Plan moves for these goals."""
    if not cell.machines:
        return Proposal([], [], [], complete=True)
    tentative = TentativeCell(cell, scope)
    had_work, mark = tentative.columns.tasks > 0, -1
    to_empty = emptying.candidates(cell, scope.cost_s) if Goal.EMPTY in goals else []
    # Every second plan starts elsewhere. Otherwise machines that cannot be emptied would use up the effort each time.
    to_empty = tentative.in_turn(to_empty) if scope.turn % 2 and len(to_empty) > scope.effort // 100 else to_empty
    uneven = tentative.in_turn(
        [job for job in cell.jobs.values() if job.live_count > 1] if Goal.SPREAD in goals else []
    )
    while tentative.mark() != mark and not tentative.spent:
        mark = tentative.mark()
        with tentative.half_the_effort():
            if Goal.BLOCKED in goals:
                unblock(tentative)
        with tentative.half_the_effort():
            if Goal.HOT in goals:
                relief.relieve(tentative)
        with tentative.half_the_effort():
            uneven = [job for job in uneven if spreading.even_out(tentative, job)]
        if Goal.EMPTY in goals and tentative.mark() == mark:
            # Other moves may have left a machine easier to empty than the quick test found it.
            left = (cell.machines[each.source].number for each in tentative.moves)
            emptying.empty(tentative, list(dict.fromkeys((*to_empty, *left))))
        if Goal.SPREAD in goals:  # a move for another goal may have cost a job some of its spread
            uneven = [
                cell.jobs[key] for key in dict.fromkeys((*(job.key for job in uneven), *sorted(tentative.jobs_moved)))
            ]
    moves, emptied = tentative.moves, np.flatnonzero(had_work & (tentative.columns.tasks == 0)).tolist()
    unblocked = dict.fromkeys(each.for_job for each in moves if each.for_job)
    return Proposal(
        moves,
        [cell.columns.machines[row].name for row in emptied],
        list(unblocked),
        not (tentative.spent or tentative.cut_short),
        tentative.tried,
    )
