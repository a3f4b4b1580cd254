"""Reads the whole of a cell."""

from collections import Counter
from typing import TypeVar

import msgspec
from sqlalchemy import Connection, Table, select

from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment, Orphan
from packhorse.model.change import Counters, Keyring, Snapshot
from packhorse.model.idempotency import IdempotencyRecord
from packhorse.model.inventory import Inventory, Volume
from packhorse.model.job import Job, JobSpec
from packhorse.model.machine import Machine
from packhorse.model.mix import Mix
from packhorse.model.move import Round
from packhorse.model.namespace import Eviction, Namespace
from packhorse.model.secret import Secret
from packhorse.model.usage import Compliance, Loans, UsageDay
from packhorse.model.webhook import Webhook
from packhorse.store import history, schema

_T = TypeVar("_T")


def read_counters(connection: Connection) -> Counters | None:
    stored = connection.scalar(select(schema.cell.c.counters))
    return msgspec.json.decode(stored, type=Counters) if stored else None


def read_keyring(connection: Connection) -> Keyring | None:
    return next(iter(_records(connection, schema.keyring, Keyring)), None)


def read_snapshot(connection: Connection, counters: Counters) -> Snapshot:
    snapshot = Snapshot(
        counters=counters,
        mix=next(iter(_records(connection, schema.mixes, Mix)), Mix()),
        keyring=read_keyring(connection),
        idempotency=sorted(_records(connection, schema.idempotency, IdempotencyRecord), key=lambda each: each.at_s),
        credentials=_records(connection, schema.credentials, Credential),
        namespaces=_records(connection, schema.namespaces, Namespace),
        secrets=_records(connection, schema.secrets, Secret),
        evictions=_records(connection, schema.evictions, Eviction),
        machines=_records(connection, schema.machines, Machine),
        inventory=_records(connection, schema.inventory, Inventory),
        volumes=_records(connection, schema.volumes, Volume),
        loans=_records(connection, schema.loans, Loans),
        usage=_records(connection, schema.usage, UsageDay),
        compliance=next(iter(_records(connection, schema.compliance, Compliance)), Compliance()),
        round=next(iter(_records(connection, schema.rounds, Round)), Round()),
        jobs=_records(connection, schema.jobs, Job),
        assignments=_records(connection, schema.assignments, Assignment),
        orphans=_records(connection, schema.orphans, Orphan),
        webhooks=_records(connection, schema.webhooks, Webhook),
    )
    _add_earlier_specs(connection, snapshot)
    _add_pending_causes(connection, snapshot)
    return snapshot


def _records(connection: Connection, table: Table, kind: type[_T]) -> list[_T]:
    decode = msgspec.json.Decoder(kind).decode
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
    """So that a new master does not record again what is already on record."""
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
