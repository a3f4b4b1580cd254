"""Accepts TLS connections, and keeps a crowd of returning agents from shutting everybody out.

A handshake costs milliseconds of the event loop, so 10,000 at once would outlast their callers' patience, and be
wasted. An agent says what it is in its first packet. Agents queue, a few for each turn of the loop, and those that
would wait too long are hung up on before anything is spent on them. Other callers go straight in.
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

_FIRST_PACKET_S, _HANDSHAKE_S, _LONGEST_WAIT_S = 10.0, 30.0, 3.0
_MOST_WAITING, _AGENTS_A_TURN = 1000, 4
_AT_ONCE = 64


class Acceptor:
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._agents, self._knock = listener, deque[tuple[float, socket.socket]](), asyncio.Event()
        self._crowded_until_s = 0.0

    def is_crowded(self) -> bool:
        """If so, a machine's silence may be the master's own doing."""
        return time.monotonic() < self._crowded_until_s

    async def serve(self, context: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._loop, self._context, self._protocol = asyncio.get_running_loop(), context, protocol
        self._listener.setblocking(False)
        self._listen()
        try:
            while await self._knock.wait():
                while self._agents and time.monotonic() - self._agents[0][0] > _LONGEST_WAIT_S:
                    self._turn_away(self._agents.popleft()[1])
                for _ in range(min(len(self._agents), _AGENTS_A_TURN)):
                    self._let_in(self._agents.popleft()[1])
                if not self._agents:
                    self._knock.clear()
                await asyncio.sleep(0)
        finally:
            self._loop.remove_reader(self._listener)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(_AT_ONCE):
                connection, _address = self._listener.accept()
                timer = self._loop.call_later(_FIRST_PACKET_S, self._look, connection, None)
                connection.setblocking(False)
                self._loop.add_reader(connection.fileno(), self._look, connection, timer)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:  # it is out of file descriptors
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.2, self._listen)

    def _look(self, connection: socket.socket, timer: asyncio.TimerHandle | None) -> None:
        self._loop.remove_reader(connection.fileno())
        first = b""
        with contextlib.suppress(OSError):
            first = connection.recv(4096, socket.MSG_PEEK)
        if timer:
            timer.cancel()
        if not first:
            connection.close()
        elif AGENT_PROTOCOL.encode() not in first:
            self._let_in(connection)
        elif len(self._agents) < _MOST_WAITING:
            self._agents.append((time.monotonic(), connection))
            self._knock.set()
        else:
            self._turn_away(connection)

    def _turn_away(self, connection: socket.socket) -> None:
        self._crowded_until_s = time.monotonic() + _LONGEST_WAIT_S
        connection.close()

    def _let_in(self, connection: socket.socket) -> None:
        async def enter() -> None:
            with contextlib.suppress(OSError):
                await self._loop.connect_accepted_socket(
                    self._protocol, connection, ssl=self._context, ssl_handshake_timeout=_HANDSHAKE_S
                )

        background.start("a TLS handshake", enter())
