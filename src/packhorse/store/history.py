"""Converts decisions to and from rows, and queries them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import structs
from sqlalchemy import ColumnElement, Connection, Select, case, exists, func, select, union_all

from packhorse.model.decision import Decision, Demand, Grounds, Outcome, Site, UnmetKind
from packhorse.model.job import Awaiting, Job, JobKey
from packhorse.store.occupancy import is_on
from packhorse.store.schema import decisions, occupancy
from packhorse.store.selection import Selection

_encode = msgspec.json.Encoder().encode
_grounds = msgspec.json.Decoder(Grounds)
# the position of the site's columns in a row
_SITE = slice(-len(Site._fields) - len(Demand._fields), -len(Demand._fields))


class UnmetRow(NamedTuple):
    """How many tasks with the same unmet demand there were, and when the last was seen."""

    want: UnmetKind
    tasks: int
    last_at: float


def to_row(decision: Decision) -> tuple[object, ...]:
    fields = structs.astuple(decision)
    cause = str(decision.cause)
    grounds = _encode(decision.grounds).decode()
    head = *fields[:4], *decision.job, decision.version, decision.task, str(decision.outcome)
    return *head, cause, grounds, *fields[10:-2], *decision.site, *decision.demand


def _from_row(row: Sequence[Any]) -> Decision:
    seq, identity, at, revision, namespace, job, version, task, outcome, cause, grounds, *rest = row
    key = JobKey(namespace, job)
    site = Site(*rest[_SITE])
    demand = Demand(*rest[_SITE.stop :])
    rest[_SITE.start :] = site, demand
    return Decision(
        seq,
        identity,
        at,
        revision,
        key,
        version,
        task,
        Outcome(outcome),
        cause,
        _grounds.decode(grounds),
        *rest,
    )


def _about(job: Job) -> ColumnElement[bool]:
    """Match the job's decisions, but not those of an earlier job with the same name."""
    columns = decisions.c
    return (
        (columns.namespace == job.key.namespace)
        & (columns.job == job.key.name)
        & (columns.revision >= job.created_revision)
    )


def latest_of_task(connection: Connection, job: Job, task: int, limit: int) -> list[Decision]:
    """Return the latest `limit` decisions about a task, oldest first."""
    query = select(decisions).where(_about(job), decisions.c.task == task).order_by(decisions.c.seq.desc()).limit(limit)
    return [_from_row(row) for row in connection.execute(query)][::-1]


def assignments_of(connection: Connection, job: Job, task: int, limit: int) -> list[tuple[int, str]]:
    """Return the ids of a task's latest assignments, each with its machine, newest first."""
    columns = decisions.c
    placed = _about(job), columns.task == task, columns.machine.is_not(None)
    query = select(columns.assignment, columns.machine).where(*placed).order_by(columns.seq.desc()).limit(limit)
    return [(row.assignment, row.machine) for row in connection.execute(query)]


def last_if_refused(connection: Connection, key: JobKey, since_revision: int) -> Decision | None:
    columns = decisions.c
    about = columns.namespace == key.namespace, columns.job == key.name, columns.task == 0
    query = select(decisions).where(*about, columns.revision >= since_revision).order_by(columns.seq.desc()).limit(1)
    row = connection.execute(query).first()
    return _from_row(row) if row and Outcome(row.outcome).is_refusal else None


def pending_causes(connection: Connection, job: Job) -> dict[int, str]:
    """Return the cause for each task whose last placement attempt left it pending."""
    tries = _about(job) & decisions.c.outcome.in_((Outcome.PLACED.value, Outcome.MIGRATED.value, Outcome.PENDING.value))
    last = select(func.max(decisions.c.seq)).where(tries).group_by(decisions.c.task)
    query = select(decisions.c.task, decisions.c.cause).where(
        decisions.c.seq.in_(last), decisions.c.outcome == Outcome.PENDING.value
    )
    return {row.task: row.cause for row in connection.execute(query)}


def between(connection: Connection, after: int, last: int | None = None, limit: int | None = None) -> list[Decision]:
    """Return the decisions after `after` and up to `last`, in order of `seq`, which is the order of their commits."""
    query = select(decisions).where(decisions.c.seq > after, *([] if last is None else [decisions.c.seq <= last]))
    return [_from_row(row) for row in connection.execute(query.order_by(decisions.c.seq).limit(limit))]


def listed(connection: Connection, asked: Selection, outcomes: Sequence[str] = ()) -> list[Decision]:
    """Return the selected decisions in order of time.

    One job's decisions come in the order in which they were made, even if the clock was set back.
    """
    columns = decisions.c
    query = select(decisions).where(*structs.replace(asked, machine=None).whose(decisions))
    query = query.where(columns.outcome.in_(outcomes)) if outcomes else query
    query = query.where(_is_on_machine(asked.machine, asked)) if asked.machine else query
    if asked.job:  # Adding 0 stops the query planner from scanning the whole table to get its order.
        seq = columns.seq + 0 if asked.task is None else columns.seq
        last = asked.after.number if asked.after else 0
        beyond = seq < last if last and asked.newest_first else seq > last
        query = query.where(*asked.when(columns.at + 0), beyond).order_by(*asked.order(seq))
    else:
        query = _by_time(query, asked, columns.at + 0 if asked.machine else columns.at)
    return [_from_row(row) for row in connection.execute(query.limit(asked.limit))]


def _is_on_machine(machine: str, asked: Selection) -> ColumnElement[bool]:
    """Match a machine's decisions, which are found through the occupancy table."""
    ranges = occupancy.c
    other = decisions.alias("other").c
    is_preemption = other.preempted_by.is_not(None), *asked.when(other.at)
    is_there = exists().where(ranges.machine == machine, ranges.assignment == other.assignment)
    return decisions.c.seq.in_(
        union_all(
            select(ranges.opened_by).where(is_on(machine)),
            select(other.seq).where(*is_preemption, is_there),
            select(ranges.released_by).where(is_on(machine)),
        )
    )


def preemptions(connection: Connection, asked: Selection) -> list[tuple[Decision, Decision | None]]:
    """Return the selected preemptions, each with the release of its victim if that has happened."""
    ranges = occupancy.c
    release = decisions.alias("release")
    joined = decisions.outerjoin(occupancy, ranges.assignment == decisions.c.assignment)
    query = select(decisions, release).select_from(joined.outerjoin(release, release.c.seq == ranges.released_by))
    query = query.where(decisions.c.preempted_by.is_not(None), *structs.replace(asked, machine=None).whose(decisions))
    query = _by_time(query.where(ranges.machine == asked.machine) if asked.machine else query, asked)
    rows = connection.execute(query.limit(asked.limit))
    width = len(decisions.c)
    return [(_from_row(row[:width]), _from_row(row[width:]) if row[width] else None) for row in rows]


def unmet(connection: Connection, asked: Selection) -> list[UnmetRow]:
    """Count the tasks that were left pending or were refused, by what they wanted and why they did not get it."""
    columns = decisions.c
    names = UnmetKind._fields[:-1]
    latest = (
        select(func.max(columns.seq))
        .where(columns.assignment.is_(None), columns.cause != Awaiting.DEPENDENCY.value)
        .where(*asked.whose(decisions), *asked.when(columns.at))
        .group_by(*columns[*names, "outcome", "namespace", "job", "task"])
    )
    # A refusal has one row for all its tasks.
    refusal = case((columns.outcome != Outcome.PENDING.value, columns.grounds))
    rows = select(*columns[*names, "at"], refusal.label("refusal")).where(columns.seq.in_(latest)).subquery().c
    query = select(*rows[*names, "refusal"], func.count(), func.max(rows.at)).group_by(*rows[*names, "refusal"])
    found: dict[UnmetKind, UnmetRow] = {}
    for *wanted, grounds, times, last_at in connection.execute(query):
        want = UnmetKind._make((*wanted, bool(grounds)))
        tasks = times * (_grounds.decode(grounds).tasks if grounds else 1)
        known = found.get(want, UnmetRow(want, 0, last_at))
        found[want] = UnmetRow(want, known.tasks + tasks, max(known.last_at, last_at))
    return list(found.values())


def _by_time(query: Select[Any], asked: Selection, at: ColumnElement[float] = decisions.c.at) -> Select[Any]:
    seq = decisions.c.seq
    return query.where(*asked.when(at), *asked.beyond(at, seq)).order_by(*asked.order(at, seq))
