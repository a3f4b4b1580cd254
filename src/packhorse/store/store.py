"""Lets a master take over a cell, load it, and commit its changes."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec
from sqlalchemy import Engine, select, update

from packhorse.model.change import Batch, Checkpoint, Counters, Keyring, Snapshot
from packhorse.model.decision import Decision
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.leader_lease import LeaderLease
from packhorse.store import committing, feed, history, postgres_queries, recording, schema, upgrades, writing
from packhorse.store.bulk import execute, inserts
from packhorse.store.database import DeposedError, StoreError, transaction
from packhorse.store.loading import read_counters, read_keyring, read_snapshot

RESTORE_GAP = 10**9  # A restore raises revisions and ids by at least this much.

_T = TypeVar("_T")
_LEASE = select(*schema.lease.c["epoch", "holder", "beat"])


class CommitPosition(NamedTuple):
    """How far the database has got, and which master holds its lease."""

    holder: str
    epoch: int
    revision: int


class Store:
    """A cell's database. Its methods block. Only one thread may commit, and any thread may call the other methods.

    A commit is atomic, and succeeds only if the database is in the writer's epoch and at the revision before the batch.
    A takeover raises the epoch, so a deposed master cannot commit.
    """

    def __init__(self, engine: Engine, *, shared: bool | None = None) -> None:
        """Open the database, and create its tables if it is empty.

        A `shared` database may have standbys. By default, a database is shared if it is on PostgreSQL. A shared
        database is migrated only when this master takes over, because an older leader may be using it until then.
        """
        self.engine = engine
        self._on_postgres = engine.name == "postgresql"
        self.shared = self._on_postgres if shared is None else shared
        with transaction(engine) as connection:
            if self._on_postgres:
                postgres_queries.lock_for_setup(connection)
            upgrades.upgrade(connection, upgrades.BASELINE if self.shared else None)

    def close(self) -> None:
        self.engine.dispose()

    def lease(self) -> LeaderLease:
        with transaction(self.engine, "lease") as connection:
            return LeaderLease(*connection.execute(_LEASE).one())

    def position(self) -> CommitPosition:
        holder = select(schema.lease.c.holder).scalar_subquery()
        cell = schema.cell.c
        with transaction(self.engine, "lease") as connection:
            row = connection.execute(select(holder, cell.epoch, cell.revision)).one_or_none()
            return CommitPosition(*row) if row else CommitPosition("", 0, 0)

    def replicates_asynchronously(self) -> bool:
        if not self._on_postgres:
            return False
        with transaction(self.engine, "lease") as connection:
            return postgres_queries.replicates_asynchronously(connection)

    def claim(self, holder: str, seen: LeaderLease | None = None, salt: int | None = None) -> Counters | None:
        """Take the lease and return the cell's counters, or return None if the lease differs from `seen`.

        This raises the epoch, which fences off every earlier writer, and runs any migrations. `salt` is for a new cell.
        """
        with transaction(self.engine) as connection:
            taking = update(schema.lease).values(holder=holder, epoch=schema.lease.c.epoch + 1, beat=0)
            taking = taking.filter_by(**seen._asdict()) if seen else taking
            if not connection.execute(taking).rowcount:
                return None
            epoch = connection.execute(select(schema.lease.c.epoch)).scalar_one()
            if self._on_postgres:
                postgres_queries.end_frozen_writers(connection)
            connection.execute(update(schema.cell).values(epoch=epoch))  # This waits for any commit that is under way.
            upgrades.upgrade(connection)
            counters = read_counters(connection) or Counters(salt=secrets.randbits(32) if salt is None else salt)
            counters.epoch = epoch
            row = 1, epoch, writing.as_json(counters), counters.revision
            execute(connection, inserts(connection.dialect, schema.cell, [row], replace=True))
            if connection.scalar(select(schema.checkpoints.c.revision).limit(1)) is None:
                start = Checkpoint(read_snapshot(connection, counters))
                execute(connection, recording.checkpoint_statements(connection.dialect, start))
            return counters

    def renew(self, epoch: int) -> None:
        with transaction(self.engine, "lease") as connection:
            beat = update(schema.lease).filter_by(epoch=epoch).values(beat=schema.lease.c.beat + 1)
            if not connection.execute(beat).rowcount:
                raise DeposedError("another master has taken over the cell")

    def resign(self, epoch: int) -> None:
        """Give up the lease, so that a standby need not wait for it to run out."""
        with suppress(StoreError), transaction(self.engine, "lease") as connection:
            connection.execute(update(schema.lease).filter_by(epoch=epoch).values(holder=""))

    def load(self) -> Snapshot | None:
        """Read the whole cell. Return None if there is no cell yet, or if its format awaits a migration."""
        with transaction(self.engine, "read") as connection:
            if upgrades.format_of(connection) != upgrades.formats()[-1] or not (counters := read_counters(connection)):
                return None
            return read_snapshot(connection, counters)

    def take_over(self, salt: int | None = None) -> Snapshot:
        """Claim and load the cell without an election, for a database that has no other master."""
        self.claim("", salt=salt)
        if (snapshot := self.load()) is None:
            raise StoreError("the cell has vanished from its database")
        return snapshot

    def keyring(self) -> Keyring | None:
        with transaction(self.engine, "lease") as connection:
            return read_keyring(connection)

    def batches_after(self, revision: int) -> list[Batch] | None:
        with transaction(self.engine, "lease") as connection:
            return feed.read_after(connection, revision)

    def commit(self, batch: Batch) -> None:
        """Commit a batch. It is safe to repeat after a failure, and changes nothing if the first try succeeded."""
        committing.commit(self.engine, batch, shared=self.shared)

    def put_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Store a checkpoint. Its revision must already be committed."""
        statements = recording.checkpoint_statements(self.engine.dialect, checkpoint)
        with transaction(self.engine) as connection:
            execute(connection, statements)

    def read(self, query: Callable[..., _T], *arguments: object) -> _T:
        """Run one of this package's history queries, passing it a connection and the arguments."""
        with transaction(self.engine, "read", slow=True) as connection:
            return query(connection, *arguments)

    def decisions(self, job: Job, tasks: list[int], limit: int) -> dict[int, list[Decision]]:
        """Return the latest `limit` decisions about each of these tasks, oldest first."""
        with transaction(self.engine, "read") as connection:
            return {task: history.latest_of_task(connection, job, task, limit) for task in tasks}

    def versions(self, job: Job, limit: int) -> dict[int, JobSpec]:
        """Return the specs of the latest `limit` versions up to the job's own, oldest first."""
        columns = schema.job_versions.c
        query = select(columns.version, columns.spec).order_by(columns.version)
        query = query.where(columns.namespace == job.key.namespace, columns.name == job.key.name)
        with transaction(self.engine, "read") as connection:
            rows = connection.execute(query.where(columns.version.between(job.version - limit + 1, job.version)))
            return {version: msgspec.json.decode(spec, type=JobSpec) for version, spec in rows}

    def assignments_of(self, job: Job, task: int, limit: int) -> list[tuple[int, str]]:
        with transaction(self.engine, "read") as connection:
            return history.assignments_of(connection, job, task, limit)

    def refusal(self, key: JobKey, since_revision: int) -> Decision | None:
        """Return the last decision about a job that does not exist, if that decision refused the job."""
        if "\0" in key.name:  # PostgreSQL's text type cannot hold NUL.
            return None
        with transaction(self.engine, "read") as connection:
            return history.last_if_refused(connection, key, since_revision)
