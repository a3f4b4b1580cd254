"""Turns a batch of changes into SQL statements, as each kind's declaration says.

All the statements are made before the transaction begins, so that it is short.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import msgspec
from sqlalchemy import Dialect, Table, bindparam, delete

from packhorse.model import change_kind
from packhorse.model.attempt import Assignment, OrphansGone
from packhorse.model.audit import AuditEntry
from packhorse.model.change import KINDS, AssignmentDropped, Change, JobRemoved, Pinned
from packhorse.model.change_kind import Storage
from packhorse.model.decision import Decision
from packhorse.model.job import Job
from packhorse.model.namespace import Eviction
from packhorse.store import history, occupancy, schema
from packhorse.store.bulk import Call, Row, Statement, inserts

_encode = msgspec.json.Encoder().encode
_DELETE_AT_ONCE = 500


def _getter(attributes: list[str]) -> Callable[[Change], Row]:
    get = attrgetter(*attributes)
    return get if len(attributes) > 1 else lambda change: (get(change),)


class _Put:
    """Says which row of a state table holds a record."""

    def __init__(self, table: Table, declared: change_kind.Table) -> None:
        attributes = [column.attribute or column.name for column in (*declared.key, *declared.others)]
        self.table, self.key_length = table, len(table.primary_key)
        self.columns = _getter(attributes) if attributes else lambda _: (1,)


class _Delete:
    """Deletes the rows that some changes of one kind name, with few statements."""

    def __init__(self, declared: change_kind.Delete) -> None:
        table = schema.metadata.tables[declared.table]
        *leading, last = (table.c[name] for name in declared.where)
        self._values, self._below = _getter(list(declared.where.values())), declared.below
        self._statement = delete(table).where(
            *(column == bindparam(f"p{at}") for at, column in enumerate(leading)),
            last < bindparam("last") if declared.below else last.in_(bindparam("last", expanding=True)),
        )

    def statements(self, changes: list[Change]) -> Iterator[Call]:
        groups = defaultdict[Row, list[object]](list)  # the values of the last column, by those of the others
        for values in map(self._values, changes):
            groups[values[:-1]].append(values[-1])
        for leading, lasts in groups.items():
            parameters = {f"p{at}": value for at, value in enumerate(leading)}
            chunks = (lasts[start : start + _DELETE_AT_ONCE] for start in range(0, len(lasts), _DELETE_AT_ONCE))
            for last in lasts if self._below else chunks:
                yield Call(self._statement, parameters | {"last": last})


_PUTS = {
    kind.type: _Put(schema.state_tables[kind.type], kind.storage)
    for kind in KINDS.values()
    if isinstance(kind.storage, change_kind.Table)
}
_DELETES = {
    kind.type: list(map(_Delete, kind.storage))
    for kind in KINDS.values()
    if not isinstance(kind.storage, change_kind.Table | Storage)
}
_REMOVALS = {*_DELETES, OrphansGone}


def as_json(value: object) -> str:
    return _encode(value).decode()


def statements(dialect: Dialect, changes: list[Change]) -> Iterator[Statement | Call]:
    """A name can be removed and used again in one batch, so removals keep their place among the other changes.

    An assignment's id is never used again. Dropped assignments go last, so that they do not split the other statements.
    """
    dropped: list[Change] = [change for change in changes if type(change) is AssignmentDropped]
    rest = (change for change in changes if type(change) is not AssignmentDropped) if dropped else changes
    dropped = dropped + [
        AssignmentDropped(each.job, number)
        for each in changes
        if type(each) is JobRemoved
        for number in each.assignments
    ]
    for removing, group in groupby(rest, key=lambda change: type(change) in _REMOVALS):
        some = list(group)
        yield from _removals(some) if removing else _puts(dialect, some)
    yield from _removals(dropped)


def _puts(dialect: Dialect, changes: Iterable[Change]) -> Iterator[Statement | Call]:
    # By table and key, the columns and the record. Only the last record with each key is encoded and written.
    rows: defaultdict[Table, dict[Row, tuple[Row, object]]] = defaultdict(dict)
    audit_entries: list[Row] = []
    assignments: dict[int, Assignment] = {}
    decisions: list[Decision] = []
    evicted_s = None
    for change in changes:
        if type(change) is Assignment:  # most changes are these, so they skip the general way
            assignments[change.id] = change
        elif put := _PUTS.get(type(change)):
            columns = put.columns(change)
            rows[put.table][columns[: put.key_length]] = columns, change
            if type(change) is Job:
                key = *change.key, change.version
                rows[schema.job_versions][key] = key, change.spec
            elif type(change) is Eviction:
                evicted_s = change.at_s
        elif type(change) is Decision:
            decisions.append(change)
        elif type(change) is AuditEntry:
            audit_entries.append(msgspec.structs.astuple(change))
        elif type(change) is Pinned:
            for version, spec in change.specs.items():
                key = *change.job, version
                rows[schema.job_versions][key] = key, spec
        elif KINDS[type(change)].storage is not Storage.NONE:
            raise TypeError(f"{type(change).__name__} is declared to have custom storage, but has no code here")
    for table, keyed in rows.items():
        encoded = [(*columns, as_json(record)) for columns, record in keyed.values()]
        yield from inserts(dialect, table, encoded, replace=True)
    if assignments:
        encoded = [(key, as_json(assignment)) for key, assignment in assignments.items()]
        yield from inserts(dialect, schema.state_tables[Assignment], encoded, replace=True)
    if audit_entries:
        yield from inserts(dialect, schema.audit_entries, audit_entries, replace=True)
    if decisions:
        yield from inserts(dialect, schema.decisions, list(map(history.to_row, decisions)), replace=False)
        yield from occupancy.follow(decisions)
    if evicted_s is not None:  # a new eviction clears away those that no longer count against a budget
        evictions = schema.state_tables[Eviction]
        yield Call(delete(evictions).where(evictions.c.expires < evicted_s))


def _removals(changes: Iterable[Change]) -> Iterator[Call]:
    by_kind = defaultdict[type, list[Change]](list)
    for change in changes:
        if type(change) is OrphansGone:
            yield from occupancy.close(change)
        else:
            by_kind[type(change)].append(change)
    for kind, some in by_kind.items():
        for deleting in _DELETES[kind]:
            yield from deleting.statements(some)
