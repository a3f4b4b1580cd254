"""The last few minutes' commits, which standbys follow. Each is written in the transaction that it describes."""

from collections.abc import Callable, Iterator

import msgspec
from sqlalchemy import Connection, Dialect, delete, select

from packhorse.model.change import KINDS, Batch, Change, Counters
from packhorse.model.decision import Decision, Outcome
from packhorse.model.recording import SchedulerCall
from packhorse.store import schema
from packhorse.store.bulk import Call, Statement, inserts

_KEPT_S = 300.0
_TRIM_EVERY = 128
_AT_ONCE = 100

_entry = msgspec.json.Decoder(tuple[Counters, list[tuple[str, msgspec.Raw]]])
_decoders: dict[str, Callable[[msgspec.Raw], Change]] = {
    kind.tag: msgspec.json.Decoder(kind.type).decode for kind in KINDS.values()
}


def statements(dialect: Dialect, batch: Batch) -> Iterator[Statement | Call]:
    """Yield the statements that add a batch to the feed. A standby needs no decision but a cause for waiting."""
    counters = batch.counters
    changes = [
        (KINDS[type(each)].tag, each)
        for each in batch.changes
        if type(each) is not SchedulerCall and (type(each) is not Decision or each.outcome is Outcome.PENDING)
    ]
    row = counters.revision, counters.time_s, msgspec.json.encode((counters, changes)).decode()
    yield from inserts(dialect, schema.feed, [row], replace=False)
    if counters.revision % _TRIM_EVERY == 0:
        yield Call(delete(schema.feed).where(schema.feed.c.at < counters.time_s - _KEPT_S))


def read_after(connection: Connection, revision: int) -> list[Batch] | None:
    """Return the next few batches, or None if one has a kind of change that only a newer Packhorse knows."""
    query = select(schema.feed.c.record).where(schema.feed.c.revision > revision).order_by(schema.feed.c.revision)
    try:
        entries = map(_entry.decode, connection.scalars(query.limit(_AT_ONCE)))
        return [Batch(counters, [_decoders[kind](raw) for kind, raw in changes]) for counters, changes in entries]
    except (KeyError, msgspec.DecodeError):
        return None
