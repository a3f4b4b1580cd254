"""The `together` rule, which keeps a job's tasks in one domain, or in as few domains as can hold them."""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Need
from packhorse.model.job import Kind
from packhorse.model.rules import Mode
from packhorse.scheduler.domains import DomainRule, cheapest, count_by, counted_rows
from packhorse.scheduler.static_filters import admitted


def wants_together(cell: Cell, job: JobState) -> bool:
    together = job.spec.together
    if together.mode is Mode.OFF or job.spec.replicas < 2:
        return False
    return together.mode is Mode.REQUIRE or len(cell.columns.domains(together.within).values) > 1


def _still_to_come(cell: Cell, job: JobState) -> int:
    """Count the tasks that will need room. In an update, a service has only a few waiting, but the rest will follow."""
    return (
        job.spec.replicas - len(counted_rows(cell, job))
        if job.spec.kind is Kind.SERVICE
        else len(job.scheduling.waiting)
    )


def _covers(old: Need, new: Need) -> bool:
    """Return whether the room of a task with the old need would hold a task with the new need."""
    gpus = (
        (old.devices, old.device_share, old.device_memory_bytes),
        (new.devices, new.device_share, new.device_memory_bytes),
    )
    return all(map(int.__ge__, (*old.amounts, *gpus[0]), (*new.amounts, *gpus[1])))


def _room_by_domain(cell: Cell, job: JobState, rows: Rows, room: Ints) -> Ints:
    """Count the tasks that each domain could take, including the room that outdated tasks will leave.

    Machines that lack the attribute contribute nothing.
    """
    attribute = cell.columns.domains(job.spec.together.within)
    outdated = (each for each in job.live() if each.version not in job.current)
    if leaving := [cell.row(each) for each in outdated if _covers(job.needs[each.version], job.need)]:
        whole_cell = np.bincount(leaving, minlength=len(cell.columns)) * admitted(cell, job.spec)
        whole_cell[rows] = np.maximum(whole_cell.take(rows), room)  # not the sum: host spread may allow only one
        rows, room = np.arange(len(whole_cell)), whole_cell
    totals = np.bincount(attribute.codes.take(rows), room, len(attribute.values)).astype(np.int64)
    totals[0] = 0
    return totals


def one_domain(cell: Cell, job: JobState) -> Iterator[DomainRule]:
    """Yield the hard rule, if the job has one: every task goes to the domain of the first."""
    if job.spec.together.mode is Mode.REQUIRE and job.spec.replicas > 1:
        attribute = cell.columns.domains(job.spec.together.within)

        def allows(counts: Ints) -> Mask:
            allowed: Mask = counts > 0 if counts.any() else np.ones(len(counts), np.bool_)
            allowed[0] = False
            return allowed

        counts = count_by(attribute.codes, len(attribute.values), counted_rows(cell, job))
        yield DomainRule("together", job.spec.together.within, attribute.codes, counts, allows)


def could_hold_all(cell: Cell, job: JobState, rows: Rows, room: Ints) -> Mask:
    """Return which of these machines are in a domain that has room for all the tasks still to come."""
    roomy = _room_by_domain(cell, job, rows, room) >= _still_to_come(cell, job)
    return roomy.take(cell.columns.domains(job.spec.together.within).codes.take(rows))


class TogetherRanker:
    """Prefers a domain that the job already uses, then one that holds all the remaining tasks, then the roomiest."""

    def __init__(self, cell: Cell, job: JobState, rows: Rows, room: Ints) -> None:
        attribute = cell.columns.domains(job.spec.together.within)
        self._codes, self._left = attribute.codes.take(rows), _still_to_come(cell, job)
        self._room = _room_by_domain(cell, job, rows, room)
        self._used = count_by(attribute.codes, len(attribute.values), counted_rows(cell, job)) > 0

    def best(self, contenders: Rows) -> Rows:
        self._used[0] = False
        worth = np.where(self._used, 2**40, np.minimum(self._room, self._left))
        return cheapest(contenders, self._codes, -worth)

    def placed(self, position: int) -> None:
        self._used[self._codes[position]] = True
        self._left -= 1
