"""The writer process, which commits the leader's batches so that the leader can go on with its next step.

After a frame that names the database, each frame is a batch. The answer to it is an `Outcome`.
"""

import contextlib
import gc
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from packhorse import __version__
from packhorse.master.processes.channel import HEARTBEAT_S, LENGTH
from packhorse.store import committing, database
from packhorse.store.database import Engine, StoreError
from packhorse.store.sqlite import open_sqlite


class Target(Struct):
    """The database. It is not on the command line, because a URL may hold a password."""

    file: str = ""
    url: str = ""


class Outcome(Struct, array_like=True, omit_defaults=True):
    """How a commit has ended."""

    error: str = ""  # the name of a kind of StoreError, if it has failed
    text: str = ""

    def check(self) -> None:
        if self.error:
            raise getattr(database, self.error)(self.text)


class _Leader:
    """The channel to the leader."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=sys.stdin.fileno())
        self._socket.setblocking(True)
        self._lock = threading.Lock()

    def frames(self) -> Iterator[bytes]:
        with self._socket.makefile("rb") as incoming:
            while len(header := incoming.read(LENGTH.size)) == LENGTH.size:
                (length,) = LENGTH.unpack(header)
                if len(frame := incoming.read(length)) == length:
                    yield frame

    def send(self, frame: bytes) -> None:
        with self._lock:
            self._socket.sendall(LENGTH.pack(len(frame)) + frame)

    def send_heartbeats(self) -> None:
        """They go on during a commit, so the leader can tell a slow disk from a frozen process."""
        with contextlib.suppress(OSError):
            while True:
                time.sleep(HEARTBEAT_S)
                self.send(b"")


def _open(target: Target) -> Engine:
    if target.file:
        return open_sqlite(Path(target.file))
    from packhorse.store.postgres import open_postgres  # Only a master on PostgreSQL loads psycopg.

    return open_postgres(target.url)


def _serve(leader: _Leader) -> None:
    frames = leader.frames()
    target = msgspec.msgpack.decode(next(frames), type=Target)
    engine = _open(target)
    gc.freeze()
    gc.set_threshold(50_000)
    leader.send(__version__.encode())
    threading.Thread(target=leader.send_heartbeats, daemon=True).start()
    for frame in frames:
        outcome = Outcome()
        try:
            committing.commit(engine, committing.decode(frame), shared=bool(target.url))
        except StoreError as error:
            outcome = Outcome(type(error).__name__, str(error))
        leader.send(msgspec.msgpack.encode(outcome))
    engine.dispose()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, StopIteration):
        _serve(_Leader())
