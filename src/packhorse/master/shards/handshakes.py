"""Paces the TLS handshakes of agents, so that a crowd of them cannot shut out all other work.

A handshake costs the event loop about a millisecond. With 10,000 at once, callers would time out first, and the work
would be wasted. So agents wait in a queue, and a few start their handshakes in each turn of the loop. An agent that
would wait too long is disconnected before its handshake.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable

from packhorse import background

_HANDSHAKE_S = 30.0
_LONGEST_WAIT_S = 3.0
_MOST_WAITING = 1000
_AGENTS_PER_TURN = 4


class Handshakes:
    """Turns accepted sockets into TLS connections that speak one protocol."""

    def __init__(self, context: ssl.SSLContext, protocol: Callable[[], asyncio.BaseProtocol]) -> None:
        context.num_tickets = 0  # No client resumes a session, and tickets are expensive to make.
        self._context = context
        self._protocol = protocol
        self._waiting = deque[tuple[float, socket.socket]]()
        self._crowded_until_s = 0.0

    @property
    def is_crowded(self) -> bool:
        """Whether agents were turned away recently. If so, the master itself may be why a machine is silent."""
        return time.monotonic() < self._crowded_until_s

    def start(self, connection: socket.socket) -> None:
        async def shake_hands() -> None:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(
                    self._protocol, connection, ssl=self._context, ssl_handshake_timeout=_HANDSHAKE_S
                )

        background.start("a TLS handshake", shake_hands())

    def queue(self, connection: socket.socket) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            self._turn_away(connection)
            return
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._waiting.append((time.monotonic(), connection))

    def _turn_away(self, connection: socket.socket) -> None:
        self._crowded_until_s = time.monotonic() + _LONGEST_WAIT_S
        connection.close()

    def _take_turn(self) -> None:
        waiting = self._waiting
        while waiting and time.monotonic() - waiting[0][0] > _LONGEST_WAIT_S:
            self._turn_away(waiting.popleft()[1])
        for _ in range(min(len(waiting), _AGENTS_PER_TURN)):
            self.start(waiting.popleft()[1])
        if waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)
