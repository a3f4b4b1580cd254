"""Accepts connections, and decides by each one's first packet who will do its TLS handshake, and when.

An agent identifies itself in that packet. If it wants a link, its connection goes to a shard's process. Any other agent
waits in a queue, and other callers skip the queue.
"""

import asyncio
import contextlib
import socket
from typing import Protocol

from packhorse.master.shards.handshakes import Handshakes
from packhorse.wire.tokens import AGENT_PROTOCOL, LINK_PROTOCOL

_FIRST_PACKET_S = 10.0
_AT_ONCE = 64
_SHARD_WAIT_S, _TRY_AGAIN_S = 3.0, 0.25  # An agent gives up after 5 s or more.


class LinkTakers(Protocol):
    """The shards that have processes of their own."""

    @property
    def are_wanted(self) -> bool: ...

    def hand_over(self, connection: socket.socket) -> bool: ...


class Acceptor:
    """Accepts the connections on one listening socket."""

    def __init__(self, listener: socket.socket, handshakes: Handshakes, shards: LinkTakers) -> None:
        self._listener = listener
        self._handshakes = handshakes
        self._shards = shards
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> None:
        self._listener.setblocking(False)
        self._listen()

    def __exit__(self, *error: object) -> None:
        self._loop.remove_reader(self._listener)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(_AT_ONCE):
                connection, _address = self._listener.accept()
                timer = self._loop.call_later(_FIRST_PACKET_S, self._classify, connection, None)
                connection.setblocking(False)
                self._loop.add_reader(connection.fileno(), self._classify, connection, timer)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:  # The process is out of file descriptors.
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.2, self._listen)

    def _classify(self, connection: socket.socket, timer: asyncio.TimerHandle | None) -> None:
        """Peek at the first packet, and admit, hand over, queue or close the connection."""
        self._loop.remove_reader(connection.fileno())
        first = b""
        with contextlib.suppress(OSError):
            first = connection.recv(4096, socket.MSG_PEEK)
        if timer:
            timer.cancel()
        if not first:
            connection.close()
        elif AGENT_PROTOCOL.encode() not in first:
            self._handshakes.start(connection)
        elif LINK_PROTOCOL.encode() in first and self._shards.are_wanted:
            self._hand_over(connection, self._loop.time() + _SHARD_WAIT_S)
        else:
            self._handshakes.queue(connection)

    def _hand_over(self, connection: socket.socket, give_up_s: float) -> None:
        """Wait a little for a shard that is starting, since a link stays in the process that has taken it."""
        if self._shards.hand_over(connection):
            return
        if self._loop.time() < give_up_s:
            self._loop.call_later(_TRY_AGAIN_S, self._hand_over, connection, give_up_s)
        else:
            self._handshakes.queue(connection)
