"""Restores the spread of jobs whose replicas have become uneven over machines, zones or racks."""

import numpy as np

from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.scheduler.domains import count_by, counted_rows
from packhorse.scheduler.rebalance.targets import best_target, spread_keys
from packhorse.scheduler.rebalance.tentative_cell import TentativeCell
from packhorse.scheduler.spread import eligible_domains

_SOURCES_TRIED = 8


def even_out(tentative: TentativeCell, job: JobState) -> bool:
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
    for at in np.lexsort((cell.columns.tasks.take(rows), *(-each for each in reversed(surpluses)))).tolist():
        if len(found) == _SOURCES_TRIED or not any(each[at] for each in surpluses):
            break
        if tentative.may_move(each := tentative.at(job, ids[at])):
            found.setdefault(rows.item(at), each)
    return list(found.values())
