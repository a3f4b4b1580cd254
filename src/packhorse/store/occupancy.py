"""Maintains and queries the occupancy table, which says when each task was on each machine.

The database derives the table from each commit's decisions. A row is a range of time.

An index by machine alone would have each placement write a page of its own. So the index is by *segment* first, which
is a run of consecutive assignments. A commit then writes only the few pages of the newest segment, and a query for a
machine looks into each segment in turn.
"""

from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    bindparam,
    case,
    exists,
    func,
    literal,
    select,
)

from packhorse.model.attempt import Orphan, OrphansGone
from packhorse.model.decision import Decision, Outcome
from packhorse.store.bulk import Call
from packhorse.store.schema import decisions, occupancy, state_tables
from packhorse.store.selection import PageCursor, Selection

_orphans = state_tables[Orphan]
ASSIGNMENTS_IN_A_SEGMENT = 4096
_AT_ONCE = 500
_MACHINES_AT_ONCE = 32
_NEVER = 1e18
_range = occupancy.c
_decision = decisions.c


class Range(NamedTuple):
    """The time that one assignment spent on its machine.

    The host and the amounts can be None in a row that an upgrade to format 0008 derived from older decisions.
    """

    assignment: int
    namespace: str
    job: str
    version: int
    task: int
    machine: str
    physical_host: str | None
    purchase: str | None
    cpu_milli: int | None
    memory_bytes: int | None
    gpu_milli: int | None
    opened: float
    released: float | None  # when the cell took its room back
    closed: float | None  # when the task was known to have ended; on a lost machine, this is after `released`


class NeighbourRow(NamedTuple):
    """A job of another namespace that shared a machine. `stays` counts its ranges there."""

    machine: str
    namespace: str
    job: str
    stays: int
    first_opened: float
    last_closed: float | None


class Metered(NamedTuple):
    """A namespace's use under one purchase option. Each number is an amount multiplied by the seconds it was held."""

    namespace: str
    purchase: str | None
    tasks: float
    cpu_milli: float
    memory_bytes: float
    gpu_milli: float


def _later(one: ColumnElement[Any], other: Any) -> ColumnElement[Any]:
    return case((one > other, one), else_=other)


_NEW = _decision.seq.between(bindparam("first"), bindparam("last"))
_COPIED = [
    "assignment",
    "namespace",
    "job",
    "version",
    "task",
    "machine",
    "physical_host",
    "purchase",
    "cpu_milli",
    "memory_bytes",
    "revision",
]
_OPEN = occupancy.insert().from_select(
    [*_COPIED, "gpu_milli", "opened_by", "opened", "segment"],
    select(
        *_decision[*_COPIED, "charged_gpu_milli", "seq", "at"], _decision.assignment // ASSIGNMENTS_IN_A_SEGMENT
    ).where(_NEW, _decision.machine.is_not(None)),
)
_ENDED_AT = _later(_decision.at, _range.opened)  # The wall clock may have been set back.
_IS_ORPHAN = exists().where(_orphans.c.assignment == _decision.assignment).correlate(decisions)
_RELEASE = (
    occupancy.update()
    .where(_NEW, _decision.outcome == Outcome.RELEASED.value, _decision.assignment == _range.assignment)
    .values(released_by=_decision.seq, released=_ENDED_AT, closed=case((~_IS_ORPHAN, _ENDED_AT)))
)


def follow(made: list[Decision]) -> Iterator[Call]:
    """Yield statements that open and release ranges for new decisions.

    The decisions, and any orphans that they release, must be inserted first.
    """
    bounds = {"first": made[0].seq, "last": made[-1].seq}
    if any(each.machine for each in made):
        yield Call(_OPEN, bounds)
    if any(each.outcome is Outcome.RELEASED for each in made):
        yield Call(_RELEASE, bounds)


def close(gone: OrphansGone) -> Iterator[Call]:
    """Yield statements that close the ranges of orphans that are known to have ended."""
    for start in range(0, len(gone.assignments), _AT_ONCE):
        some = gone.assignments[start : start + _AT_ONCE]
        at = _later(_range.released, gone.at)
        yield Call(occupancy.update().where(_range.assignment.in_(some)).values(closed=at))
        yield Call(_orphans.delete().where(_orphans.c.assignment.in_(some)))


def is_on(*machines: str) -> ColumnElement[bool]:
    """Match some machines' ranges through the index. A restore leaves gaps, so each segment is found from the last."""
    other = occupancy.alias("segments").c.segment
    found = select(func.min(other).label("segment")).cte("found", recursive=True, nesting=True)
    following = select(func.min(other)).where(other > found.c.segment).scalar_subquery()
    found = found.union_all(select(following).where(found.c.segment.is_not(None)))
    return _range.segment.in_(select(found.c.segment)) & _range.machine.in_(machines)


def ranges(connection: Connection, asked: Selection) -> list[Range]:
    """Return the ranges that overlap the selected period, in order of opening."""
    query = select(*_range[Range._fields]).where(
        *asked.whose(occupancy),
        *asked.during(_range.opened, _range.closed),
        *asked.beyond(_range.opened, _range.assignment),
    )
    if asked.job:
        query = query.where(_range.assignment.in_(select(_decision.assignment).where(*asked.whose(decisions))))
    elif asked.machine:
        query = query.where(is_on(asked.machine))
    query = query.order_by(_range.opened, _range.assignment).limit(asked.limit)
    return [Range._make(row) for row in connection.execute(query)]


def neighbours(connection: Connection, namespace: str, asked: Selection) -> dict[PageCursor, NeighbourRow]:
    """Return the other namespaces' jobs that were on a machine at the same time as one of this namespace's tasks.

    A page looks only at its own machines. A row's cursor is the place of its machine, and its own place there.
    """
    in_time = *asked.whose(occupancy), *asked.during(_range.opened, _range.closed)
    used = select(_range.machine).distinct().where(_range.namespace == namespace, *in_time)
    machines = sorted(connection.scalars(used.where(is_on(asked.machine)) if asked.machine else used))
    after, found = asked.after or PageCursor(0, -1), dict[PageCursor, NeighbourRow]()
    for first in range(max(int(after.at), 0), len(machines), _MACHINES_AT_ONCE):
        rows = sorted(_neighbours_on(connection, some := machines[first : first + _MACHINES_AT_ONCE], namespace, asked))
        for machine, there in groupby(rows, attrgetter("machine")):
            place = first + some.index(machine)
            found |= {cursor: row for nth, row in enumerate(there) if (cursor := PageCursor(place, nth)) > after}
        if len(found) >= asked.limit:
            break
    return dict(islice(found.items(), asked.limit))


def _neighbours_on(connection: Connection, machines: list[str], namespace: str, asked: Selection) -> list[NeighbourRow]:
    """The query takes each machine's ranges in order of opening.

    A range overlaps the namespace if an earlier range of the namespace is still open, or if the namespace's next range
    opens before this one closes.
    """
    ours = _range.namespace == namespace
    ends = func.coalesce(_range.closed, _NEVER)
    ours_until = func.max(case((ours, ends))).over(partition_by=_range.machine, order_by=_range.opened)
    ours_next = func.min(case((ours, _range.opened))).over(partition_by=_range.machine, order_by=_range.opened.desc())
    line = (
        select(*_range["machine", "namespace", "job", "opened"], ends.label("ends"))
        .add_columns(ours_until.label("ours_until"), ours_next.label("ours_next"))
        .where(is_on(*machines), *asked.whose(occupancy), *asked.during(_range.opened, _range.closed))
        .subquery()
    ).c
    group = line["machine", "namespace", "job"]
    query = (
        select(*group, func.count(), func.min(line.opened), func.nullif(func.max(line.ends), _NEVER))
        .where(line.namespace != namespace, (line.ours_until > line.opened) | (line.ours_next < line.ends))
        .group_by(*group)
    )
    return [NeighbourRow._make(row) for row in connection.execute(query)]


def metered(connection: Connection, asked: Selection, now_s: float) -> list[Metered]:
    """Sum each namespace's use.

    A range counts from its opening until its release, so a task on a lost machine costs nothing once the cell has
    released it.
    """
    from_s = asked.from_s or 0.0
    to_s = now_s if asked.to_s is None else min(asked.to_s, now_s)
    end = case((_range.released < to_s, _range.released), else_=literal(to_s, Double))
    seconds = end - _later(_range.opened, from_s)
    amounts = (func.coalesce(each, 0) for each in _range["cpu_milli", "memory_bytes", "gpu_milli"])
    group = _range["namespace", "purchase"]
    query = select(*group, func.sum(seconds), *(func.sum(seconds * each) for each in amounts))
    query = query.where(*asked.whose(occupancy), seconds > 0).group_by(*group).order_by(*group)
    return [Metered._make(row) for row in connection.execute(query.offset(asked.skipped).limit(asked.limit))]
