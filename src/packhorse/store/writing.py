"""Changes as statements. They are all made before a transaction begins, so that it is short."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import get_args

import msgspec
from sqlalchemy import Delete, Dialect, Table, bindparam, delete

from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment, Orphan, OrphansGone
from packhorse.model.audit import AuditEntry
from packhorse.model.change import (
    AssignmentDropped,
    Change,
    CredentialRevoked,
    JobRemoved,
    Keyring,
    NamespaceRemoved,
    Pinned,
    Removal,
    SecretRemoved,
    VolumeRemoved,
)
from packhorse.model.decision import Decision
from packhorse.model.idempotency import IdempotencyExpired, IdempotencyRecord
from packhorse.model.inventory import Inventory, Volume
from packhorse.model.job import Job
from packhorse.model.machine import Machine
from packhorse.model.mix import Mix
from packhorse.model.move import Round
from packhorse.model.namespace import Eviction, Namespace
from packhorse.model.recording import SchedulerCall, Term
from packhorse.model.secret import Secret
from packhorse.model.usage import Compliance, Loans, UsageDay, UsageExpired
from packhorse.model.webhook import Webhook, WebhookRemoved
from packhorse.store import history, occupancy, schema
from packhorse.store.bulk import Call, Row, Statement, inserts

_encode = msgspec.json.Encoder().encode
_DELETE_AT_ONCE = 500
_REMOVALS = frozenset(get_args(Removal))
_DROP = delete(schema.assignments).where(schema.assignments.c.id.in_(bindparam("ids", expanding=True)))


def as_json(value: object) -> str:
    return _encode(value).decode()


def statements(dialect: Dialect, changes: list[Change]) -> Iterator[Statement | Call]:
    return (Call(each) if isinstance(each, Delete) else each for each in _statements(dialect, changes))


def _statements(dialect: Dialect, changes: list[Change]) -> Iterator[Statement | Call | Delete]:
    """A name can be removed and used again in one batch, so removals keep their place in the order. Ids never are."""
    dropped = [change.id for change in changes if type(change) is AssignmentDropped]
    rest = (change for change in changes if type(change) is not AssignmentDropped) if dropped else changes
    for removing, group in groupby(rest, key=lambda change: type(change) in _REMOVALS):
        yield from (_removals if removing else partial(_puts, dialect))(list(group))
    for start in range(0, len(dropped), _DELETE_AT_ONCE):
        yield Call(_DROP, {"ids": dropped[start : start + _DELETE_AT_ONCE]})


def _puts(dialect: Dialect, changes: list[Change]) -> Iterator[Statement | Call | Delete]:
    rows: defaultdict[Table, dict[Row, Row]] = defaultdict(dict)  # by key, so the last write wins
    assignments: dict[int, Assignment] = {}
    decisions: list[Decision] = []
    for change in changes:
        if type(change) is Assignment:
            assignments[change.id] = change
        elif type(change) is Decision:
            decisions.append(change)
        elif type(change) is AuditEntry:
            rows[schema.audit_entries][change.seq,] = msgspec.structs.astuple(change)
        elif type(change) is not SchedulerCall:
            for table, key, record in _records(change):
                rows[table][key[: len(table.primary_key)]] = *key, as_json(record)
    for table, keyed in rows.items():
        yield from inserts(dialect, table, list(keyed.values()), replace=True)
    yield from inserts(
        dialect, schema.assignments, [(k, as_json(each)) for k, each in assignments.items()], replace=True
    )
    if decisions:
        yield from inserts(dialect, schema.decisions, list(map(history.to_row, decisions)), replace=False)
        yield from occupancy.follow(decisions)
    if schema.evictions in rows:  # each eviction clears away those that no longer count
        now_s = max(change.at_s for change in changes if type(change) is Eviction)
        yield delete(schema.evictions).where(schema.evictions.c.expires < now_s)


def _records(change: Change) -> Iterator[tuple[Table, Row, object]]:
    """Each with its table, and the columns that come before it."""
    match change:
        case Job():
            yield schema.jobs, change.key, change
            yield schema.job_versions, (*change.key, change.version), change.spec
        case IdempotencyRecord():
            yield schema.idempotency, (change.holder, change.key, change.at_s), change
        case Pinned():
            for version, spec in change.specs.items():
                yield schema.job_versions, (*change.job, version), spec
        case Inventory():
            yield schema.inventory, (change.machine,), change
        case Loans():
            yield schema.loans, (change.machine,), change
        case UsageDay():
            yield schema.usage, (*change.job, change.day), change
        case Compliance():
            yield schema.compliance, (1,), change
        case Round():
            yield schema.rounds, (1,), change
        case Volume():
            yield schema.volumes, (change.id,), change
        case Machine():
            yield schema.machines, (change.number,), change
        case Eviction():
            yield schema.evictions, (change.assignment, change.namespace, change.expires_s), change
        case Namespace():
            yield schema.namespaces, (change.name,), change
        case Secret():
            yield schema.secrets, (change.namespace, change.name), change
        case Mix():
            yield schema.mixes, (1,), change
        case Orphan():
            yield schema.orphans, (change.assignment,), change
        case Term():
            yield schema.terms, (change.epoch,), change
        case Webhook():
            yield schema.webhooks, (change.name, change.delivered), change
        case Keyring():
            yield schema.keyring, (1,), change
        case Credential():
            yield schema.credentials, (change.subject,), change


def _removals(changes: list[Change]) -> Iterator[Call | Delete]:
    jobs = defaultdict[str, list[str]](list)
    for change in changes:
        match change:
            case JobRemoved(job=key):
                jobs[key.namespace].append(key.name)
            case OrphansGone():
                yield from occupancy.close(change)
            case WebhookRemoved():
                yield delete(schema.webhooks).filter_by(name=change.name)
            case IdempotencyExpired():
                yield delete(schema.idempotency).where(schema.idempotency.c.at < change.before_s)
            case UsageExpired():
                yield delete(schema.usage).where(schema.usage.c.day < change.before_day)
            case CredentialRevoked():
                yield delete(schema.credentials).filter_by(subject=change.subject)
            case VolumeRemoved():
                yield delete(schema.volumes).filter_by(id=change.id)
            case SecretRemoved():
                yield delete(schema.secrets).filter_by(namespace=change.namespace, name=change.name)
            case NamespaceRemoved():
                yield delete(schema.namespaces).filter_by(name=change.name)
                yield delete(schema.evictions).filter_by(namespace=change.name)
                yield delete(schema.usage).filter_by(namespace=change.name)
    for namespace, names in jobs.items():
        for table in (schema.jobs, schema.job_versions, schema.usage):
            for start in range(0, len(names), _DELETE_AT_ONCE):
                yield delete(table).where(
                    table.c.namespace == namespace, table.c.name.in_(names[start : start + _DELETE_AT_ONCE])
                )
