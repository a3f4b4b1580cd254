"""Reads the whole state of a cell from the database, as a snapshot."""

from collections import Counter
from typing import TypeVar

import msgspec
from sqlalchemy import Connection, select

from packhorse.model.change import KINDS, Counters, Keyring, Snapshot
from packhorse.model.job import JobSpec
from packhorse.store import history, schema

_T = TypeVar("_T")


def read_counters(connection: Connection) -> Counters | None:
    stored = connection.scalar(select(schema.cell.c.counters))
    return msgspec.json.decode(stored, type=Counters) if stored else None


def read_keyring(connection: Connection) -> Keyring | None:
    return next(iter(_records(connection, Keyring)), None)


def read_snapshot(connection: Connection, counters: Counters) -> Snapshot:
    snapshot = Snapshot(counters=counters)
    for kind in schema.state_tables:
        if KINDS[kind].snapshot_field:
            snapshot.add(_records(connection, kind))
    snapshot.idempotency.sort(key=lambda record: record.at_s)
    _add_earlier_specs(connection, snapshot)
    _add_pending_causes(connection, snapshot)
    return snapshot


def _records(connection: Connection, kind: type[_T]) -> list[_T]:
    table, decode = schema.state_tables[kind], msgspec.json.Decoder(kind).decode
    rows = connection.scalars(select(table.c.record).order_by(*table.primary_key))
    return [decode(record) for some in rows.partitions(10_000) for record in some]


def _add_earlier_specs(connection: Connection, snapshot: Snapshot) -> None:
    in_use = {(each.job, each.version) for each in snapshot.assignments}
    in_use |= {(job.key, job.rollout.fallback) for job in snapshot.jobs if job.rollout}
    for key, version in sorted(in_use - {(job.key, job.version) for job in snapshot.jobs}):
        query = select(schema.job_versions.c.spec).filter_by(namespace=key.namespace, name=key.name, version=version)
        spec = msgspec.json.decode(connection.execute(query).scalar_one(), type=JobSpec)
        snapshot.earlier_specs.setdefault(key, {})[version] = spec


def _add_pending_causes(connection: Connection, snapshot: Snapshot) -> None:
    """Read why each waiting task last waited, so that a new leader does not record the same cause again."""
    batch = {job.key for job in snapshot.jobs if job.spec.kind.runs_to_completion}
    moving = {each.name for each in snapshot.machines if each.draining or each.silent_for_s}
    settled = Counter(
        (each.job, each.version)
        for each in snapshot.assignments
        if (each.active and each.machine not in moving) or (each.job in batch and each.result)
    )
    for job in snapshot.jobs:
        may_wait = job.spec.kind.one_per_machine or settled[job.key, job.version] != job.spec.replicas
        if may_wait and not job.stopped and (causes := history.pending_causes(connection, job)):
            snapshot.pending_causes[job.key] = causes
