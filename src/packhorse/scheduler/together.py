"""Keeping a job's tasks in one domain, or in as few as can hold them."""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.attributes import Attribute
from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.job_state import JobState
from packhorse.model.rules import Mode
from packhorse.scheduler.domains import DomainRule, cheapest, count_by, counted_rows


def domains_of(columns: Columns, within: str) -> Attribute:
    """Racks in different zones are different racks, even if they share a name."""
    if within != "rack":
        return columns.attribute(within)
    specs = (machine.spec for machine in columns.machines)
    return columns.derived(
        "racks", lambda: Attribute.of(f"{each.zone}\n{each.rack}" if each.rack else None for each in specs)
    )


def wants_together(cell: Cell, job: JobState) -> bool:
    together = job.spec.together
    if together.mode is Mode.OFF or job.spec.replicas < 2:
        return False
    return together.mode is Mode.REQUIRE or len(domains_of(cell.columns, together.within).values) > 1


def room_by_domain(attribute: Attribute, rows: Rows, room: Ints) -> Ints:
    """Machines that lack the attribute offer nothing, since nothing says that they are close."""
    totals = np.bincount(attribute.codes.take(rows), room, len(attribute.values)).astype(np.int64)
    totals[0] = 0
    return totals


def one_domain(cell: Cell, job: JobState) -> Iterator[DomainRule]:
    """The hard rule: wherever the first task is, the rest go."""
    if job.spec.together.mode is Mode.REQUIRE and job.spec.replicas > 1:
        attribute = domains_of(cell.columns, job.spec.together.within)

        def allows(counts: Ints) -> Mask:
            allowed: Mask = counts > 0 if counts.any() else np.ones(len(counts), np.bool_)
            allowed[0] = False
            return allowed

        counts = count_by(attribute.codes, len(attribute.values), counted_rows(cell, job))
        yield DomainRule("together", job.spec.together.within, attribute.codes, counts, allows)


def could_hold_all(cell: Cell, job: JobState, rows: Rows, room: Ints) -> Mask:
    """Of these machines, those in a domain where they have room for all the waiting tasks."""
    attribute = domains_of(cell.columns, job.spec.together.within)
    return (room_by_domain(attribute, rows, room) >= len(job.waiting)).take(attribute.codes.take(rows))


class Gathering:
    """Stays in a domain while it has room. The next is one that holds all the rest, or else the roomiest."""

    def __init__(self, cell: Cell, job: JobState, rows: Rows, room: Ints) -> None:
        attribute = domains_of(cell.columns, job.spec.together.within)
        self._codes, self._left = attribute.codes.take(rows), len(job.waiting)
        self._room = room_by_domain(attribute, rows, room)
        self._used = count_by(attribute.codes, len(attribute.values), counted_rows(cell, job)) > 0

    def best(self, contenders: Rows) -> Rows:
        self._used[0] = False
        worth = np.where(self._used, 2**40, np.minimum(self._room, self._left))
        return cheapest(contenders, self._codes, -worth)

    def placed(self, position: int) -> None:
        self._used[self._codes[position]] = True
        self._left -= 1
