"""Accepts TLS connections, and keeps a crowd of reconnecting agents from shutting out every other caller.

A handshake costs the event loop milliseconds. With 10,000 at once, callers would time out first, and the work would be
wasted. An agent identifies itself in its first packet. Agents wait in a queue, and a few start their handshakes in each
turn of the loop. An agent that would wait too long is disconnected before its handshake. Other callers skip the queue.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable

from packhorse import background
from packhorse.wire.tokens import AGENT_PROTOCOL

_FIRST_PACKET_S = 10.0
_HANDSHAKE_S = 30.0
_LONGEST_WAIT_S = 3.0
_MOST_WAITING = 1000
_AGENTS_PER_TURN = 4
_AT_ONCE = 64


class Acceptor:
    """Accepts the connections on one listening socket."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._agents = deque[tuple[float, socket.socket]]()
        self._agents_waiting = asyncio.Event()
        self._crowded_until_s = 0.0

    def is_crowded(self) -> bool:
        """Return whether agents were refused recently.

        If so, the master itself may be the cause of a machine's silence.
        """
        return time.monotonic() < self._crowded_until_s

    async def serve(self, context: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = context
        self._protocol = protocol
        self._listener.setblocking(False)
        self._listen()
        try:
            while await self._agents_waiting.wait():
                while self._agents and time.monotonic() - self._agents[0][0] > _LONGEST_WAIT_S:
                    self._refuse(self._agents.popleft()[1])
                for _ in range(min(len(self._agents), _AGENTS_PER_TURN)):
                    self._start_handshake(self._agents.popleft()[1])
                if not self._agents:
                    self._agents_waiting.clear()
                await asyncio.sleep(0)
        finally:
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
        """Peek at the first packet, and admit, queue or close the connection."""
        self._loop.remove_reader(connection.fileno())
        first = b""
        with contextlib.suppress(OSError):
            first = connection.recv(4096, socket.MSG_PEEK)
        if timer:
            timer.cancel()
        if not first:
            connection.close()
        elif AGENT_PROTOCOL.encode() not in first:
            self._start_handshake(connection)
        elif len(self._agents) < _MOST_WAITING:
            self._agents.append((time.monotonic(), connection))
            self._agents_waiting.set()
        else:
            self._refuse(connection)

    def _refuse(self, connection: socket.socket) -> None:
        self._crowded_until_s = time.monotonic() + _LONGEST_WAIT_S
        connection.close()

    def _start_handshake(self, connection: socket.socket) -> None:
        async def enter() -> None:
            with contextlib.suppress(OSError):
                await self._loop.connect_accepted_socket(
                    self._protocol, connection, ssl=self._context, ssl_handshake_timeout=_HANDSHAKE_S
                )

        background.start("a TLS handshake", enter())
