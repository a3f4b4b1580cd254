"""A process that commits batches to an SQLite file, for a master that is too busy to share its interpreter.

It reads batches on its standard input, which is a socket, and answers each there. It ends when that is closed.
"""

import contextlib
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from packhorse.model.change import KINDS, Batch, Change, Counters
from packhorse.store.database import StoreError
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store

DONE, FAILED = b"+", b"-"  # it also says DONE when it is ready

_LENGTH = struct.Struct("!I")
_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_DECODERS: list[Callable[[msgspec.Raw], Change]] = [msgspec.msgpack.Decoder(kind).decode for kind in _NUMBERS]
_ENTRY = msgspec.msgpack.Decoder(tuple[Counters, list[tuple[int, msgspec.Raw]]])


def framed(batch: Batch) -> bytes:
    content = msgspec.msgpack.encode((batch.counters, [(_NUMBERS[type(each)], each) for each in batch.changes]))
    return _LENGTH.pack(len(content)) + content


def _serve(store: Store, link: socket.socket) -> None:
    link.sendall(DONE)
    with link.makefile("rb") as incoming:
        while len(header := incoming.read(_LENGTH.size)) == _LENGTH.size:
            counters, changes = _ENTRY.decode(incoming.read(*_LENGTH.unpack(header)))
            try:
                store.commit(Batch(counters, [_DECODERS[number](raw) for number, raw in changes]))
            except StoreError:
                link.sendall(FAILED)
            else:
                link.sendall(DONE)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError), contextlib.closing(Store(open_sqlite(Path(sys.argv[1])))) as opened:
        _serve(opened, socket.socket(fileno=sys.stdin.fileno()))
