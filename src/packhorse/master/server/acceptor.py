"""Accepts connections, and decides by each one's first packet who will do its TLS handshake, and when.

An agent identifies itself in that packet. If it wants a link, its connection goes to a shard's process. Any other agent
waits in a queue, and other callers skip the queue.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from packhorse.master.shards.handshakes import Handshakes
from packhorse.wire.tokens import AGENT_PROTOCOL, LINK_PROTOCOL

_FIRST_PACKET_S = 10.0
_AT_ONCE = 64


class Acceptor:
    """Accepts the connections on one listening socket. `hand_over` returns whether a shard has taken a connection."""

    def __init__(
        self, listener: socket.socket, handshakes: Handshakes, hand_over: Callable[[socket.socket], bool]
    ) -> None:
        self._listener = listener
        self._handshakes = handshakes
        self._hand_over = hand_over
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
        elif not (LINK_PROTOCOL.encode() in first and self._hand_over(connection)):
            self._handshakes.queue(connection)
