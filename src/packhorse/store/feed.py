"""The last few minutes' commits, which standbys follow. Each is written in the transaction that it describes."""

from collections.abc import Callable, Iterator

import msgspec
from sqlalchemy import Connection, Dialect, delete, select

from packhorse.model.change import TAGS, Batch, Change, Counters
from packhorse.model.decision import Decision, Outcome
from packhorse.model.recording import SchedulerCall
from packhorse.store import schema
from packhorse.store.bulk import Call, Statement, inserts

_KEPT_S = 300.0
_TRIM_EVERY = 128
_AT_ONCE = 100

_entry = msgspec.json.Decoder(tuple[Counters, list[tuple[str, msgspec.Raw]]])
_decoders: dict[str, Callable[[msgspec.Raw], Change]] = {
    tag: msgspec.json.Decoder(kind).decode for kind, tag in TAGS.items()
}


def statements(dialect: Dialect, batch: Batch) -> Iterator[Statement | Call]:
    """Of the decisions, only a reason for waiting is part of the cell."""
    counters = batch.counters
    changes = [
        (TAGS[type(each)], each)
        for each in batch.changes
        if type(each) is not SchedulerCall and (type(each) is not Decision or each.outcome is Outcome.PENDING)
    ]
    row = counters.revision, counters.time_s, msgspec.json.encode((counters, changes)).decode()
    yield from inserts(dialect, schema.feed, [row], replace=False)
    if counters.revision % _TRIM_EVERY == 0:
        yield Call(delete(schema.feed).where(schema.feed.c.at < counters.time_s - _KEPT_S))


def read_after(connection: Connection, revision: int) -> list[Batch] | None:
    """The next few. None if a newer Packhorse wrote one."""
    query = select(schema.feed.c.record).where(schema.feed.c.revision > revision).order_by(schema.feed.c.revision)
    try:
        entries = map(_entry.decode, connection.scalars(query.limit(_AT_ONCE)))
        return [Batch(counters, [_decoders[kind](raw) for kind, raw in changes]) for counters, changes in entries]
    except (KeyError, msgspec.DecodeError):
        return None
