"""Commits a batch. Every commit of a leader comes here encoded, whichever process makes it."""

from itertools import chain, groupby
from types import GenericAlias

import msgspec
from sqlalchemy import Connection, Engine, text, update

from packhorse.model.change import KINDS, Batch, Counters
from packhorse.store import feed, recording, schema, writing
from packhorse.store.bulk import execute
from packhorse.store.database import DeposedError, LostCommitsError, transaction
from packhorse.store.loading import read_counters

_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_DECODERS = [msgspec.msgpack.Decoder(GenericAlias(list, kind)).decode for kind in KINDS]
_RUNS = msgspec.msgpack.Decoder(tuple[Counters, list[tuple[int, msgspec.Raw]]])
_ADVANCE = text("UPDATE cell SET revision = :new, counters = :counters WHERE epoch = :epoch AND revision = :old")


def encode(batch: Batch) -> bytes:
    """Each run of changes of one kind is one array, which is decoded in one call. The result is never stored."""
    runs = [(_NUMBERS[kind], list(run)) for kind, run in groupby(batch.changes, type)]
    return recording.encode((batch.counters, runs))


def decode(encoded: bytes) -> Batch:
    counters, runs = _RUNS.decode(encoded)
    return Batch(counters, list(chain.from_iterable(_DECODERS[number](run) for number, run in runs)))


def commit(engine: Engine, batch: Batch, *, shared: bool) -> None:
    """Commit a batch. It is safe to repeat after a failure, and changes nothing if the first try succeeded."""
    counters, dialect = batch.counters, engine.dialect
    statements = [
        *writing.statements(dialect, batch.changes),
        *recording.statements(dialect, batch),
        *(feed.statements(dialect, batch) if shared else ()),
    ]
    with transaction(engine) as connection:
        if _advance(connection, counters):
            execute(connection, statements)
        elif (stored := read_counters(connection)) is None or stored.epoch != counters.epoch:
            raise DeposedError("another master has taken over the cell")
        elif stored.revision != counters.revision:
            raise LostCommitsError(
                f"it has lost commits: it is at revision {stored.revision}, not {counters.revision - 1}"
            )
        else:  # The first try may not have reached the replicas, and only a write waits for them.
            connection.execute(update(schema.cell).values(epoch=schema.cell.c.epoch))


def _advance(connection: Connection, counters: Counters) -> bool:
    """Advance the stored revision if this master is still the writer, and return whether it is.

    This is the fence. It also locks the row, so no takeover can happen between this check and the commit.
    """
    values = {"epoch": counters.epoch, "old": counters.revision - 1, "new": counters.revision}
    return connection.execute(_ADVANCE, values | {"counters": writing.as_json(counters)}).rowcount > 0
