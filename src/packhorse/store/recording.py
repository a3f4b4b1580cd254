"""Stores what a replay needs: checkpoints, and the changes that steer placement. Both are deflated MessagePack."""

import zlib
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import NamedTuple

import msgspec
from msgspec import Raw, structs
from sqlalchemy import Connection, Dialect, func, select

from packhorse.model.change import KINDS, Batch, Change, Checkpoint, Counters, Snapshot
from packhorse.store.bulk import Statement, inserts
from packhorse.store.schema import checkpoints, recording

_NUMBERS = {kind.type: kind.number for kind in KINDS.values() if kind.number is not None}
_DECODERS: dict[int, Callable[[Raw], Change]] = {
    number: msgspec.msgpack.Decoder(kind).decode for kind, number in _NUMBERS.items()
}
_entry = msgspec.msgpack.Decoder(tuple[Counters, list[tuple[int, Raw]]])
# A NumPy scalar can pass for a number anywhere in the cell, and must be stored as one.
encode = msgspec.msgpack.Encoder(enc_hook=methodcaller("tolist")).encode
_AT_ONCE, _ITEMS_IN_A_PIECE = 50, 1000
_ARRAY_32, _MAP_32 = b"\xdd", b"\xdf"  # MessagePack's markers, each followed by a count


class RecordedCommit(NamedTuple):
    """A point in the record: a commit, its time, and the last decision up to it."""

    revision: int
    at: float
    decision: int

    @classmethod
    def of(cls, counters: Counters) -> "RecordedCommit":
        return cls(counters.revision, counters.time_s - counters.clock_skew_s, counters.decision)


def statements(dialect: Dialect, batch: Batch) -> Iterator[Statement]:
    if changes := [(number, each) for each in batch.changes if (number := _NUMBERS.get(type(each))) is not None]:
        row = *RecordedCommit.of(batch.counters), zlib.compress(encode((batch.counters, changes)), 1)
        yield from inserts(dialect, recording, [row], replace=False)


def batches_after(connection: Connection, revision: int) -> list[Batch]:
    """Return the next few batches. A commit that steers no placement has none."""
    query = select(recording.c.content).where(recording.c.revision > revision).order_by(recording.c.revision)
    entries = [_entry.decode(zlib.decompress(each)) for each in connection.scalars(query.limit(_AT_ONCE))]
    return [Batch(counters, [_DECODERS[n](raw) for n, raw in changes]) for counters, changes in entries]


class Continuation(NamedTuple):
    batches: list[Batch]
    more: bool


def continuing(connection: Connection, revision: int) -> Continuation | None:
    """Return the next few batches, or None if retention may have removed some of them."""
    batches = batches_after(connection, revision)
    oldest = connection.scalar(select(func.min(checkpoints.c.revision)))
    return None if revision < (oldest or 0) else Continuation(batches, len(batches) == _AT_ONCE)


def checkpoint_statements(dialect: Dialect, checkpoint: Checkpoint) -> list[Statement]:
    """Return the statements that store a checkpoint, without the records that do not steer placement."""
    records = Snapshot(counters=checkpoint.records.counters, earlier_specs=checkpoint.records.earlier_specs)
    records.add(record for record in checkpoint.records.records() if type(record) in _NUMBERS)
    deflater, pieces = zlib.compressobj(1), _encode_in_pieces(structs.replace(checkpoint, records=records))
    row = *RecordedCommit.of(records.counters), b"".join([*map(deflater.compress, pieces), deflater.flush()])
    return list(inserts(dialect, checkpoints, [row], replace=True))


def _encode_in_pieces(value: object) -> Iterator[bytes]:
    """In one piece, a large cell would take hundreds of MiB, and would hold the GIL for too long."""
    if isinstance(value, Checkpoint | Snapshot):
        fields = dict(zip(value.__struct_encode_fields__, structs.astuple(value), strict=True))
        yield _MAP_32 + len(fields).to_bytes(4)
        for name, each in fields.items():
            yield encode(name)
            yield from _encode_in_pieces(each)
    elif isinstance(value, list):
        yield _ARRAY_32 + len(value).to_bytes(4)
        for start in range(0, len(value), _ITEMS_IN_A_PIECE):
            yield b"".join(map(encode, value[start : start + _ITEMS_IN_A_PIECE]))
    else:
        yield encode(value)


def checkpoint_marks(connection: Connection) -> list[RecordedCommit]:
    """Return where each checkpoint is, oldest first."""
    query = select(*checkpoints.c[RecordedCommit._fields]).order_by(checkpoints.c.revision)
    return [RecordedCommit(*row) for row in connection.execute(query)]


def checkpoint_at(connection: Connection, revision: int) -> Checkpoint:
    content = connection.execute(select(checkpoints.c.content).filter_by(revision=revision)).scalar_one()
    return msgspec.msgpack.decode(zlib.decompress(content), type=Checkpoint)
