"""Gives a shard its WebSockets and its clock."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from websockets.http11 import Request

from packhorse.master.processes.channel import HEARTBEAT_S
from packhorse.master.shards.messages import Instructions, News, Refuse
from packhorse.master.shards.shard import Shard
from packhorse.master.shards.websocket import WebSocket
from packhorse.model.quantities import MIB
from packhorse.wire import link as wire

_BETWEEN_BATCHES_S = 0.005  # Each batch wakes the leader, which costs it more than a message does.
_BETWEEN_POLLS_S = 0.05
_MOST_UNSENT_BYTES = 16 * MIB


class ShardServer:
    """Runs a shard on the event loop. It sends its news with `tell`, whenever `may_tell` says that the leader reads."""

    def __init__(self, tell: Callable[[News[bytes]], None], may_tell: Callable[[], bool]) -> None:
        self._tell = tell
        self._may_tell = may_tell
        self._shard = Shard[bytes](self, heartbeat=wire.encode(wire.Status()))
        self._sockets: dict[int, WebSocket] = {}
        self._unsent_bytes = 0
        self._paused: list[WebSocket] = []
        self._told_s = -math.inf
        self._telling: asyncio.Handle | None = None
        self._polling: asyncio.TimerHandle | None = None

    async def serve(self) -> None:
        """Send news regularly, even if there is none."""
        while True:
            self._tell_soon()
            self._poll_soon()
            await asyncio.sleep(HEARTBEAT_S)

    def obey(self, instructions: Instructions[bytes]) -> None:
        self._shard.obey(instructions, time.monotonic())

    # What the WebSockets call.

    def opened(self, socket: WebSocket, request: Request) -> int:
        authorization = "".join(request.headers.get_all("Authorization")[-1:])
        link = self._shard.open(request.path.partition("?")[0], authorization, secure=socket.secure)
        self._sockets[link] = socket
        self._tell_soon()
        return link

    def received(self, link: int, message: bytes) -> None:
        self._shard.receive(link, message, time.monotonic())
        self._unsent_bytes += len(message)
        if self._unsent_bytes > _MOST_UNSENT_BYTES and (socket := self._sockets.get(link)):
            socket.transport.pause_reading()
            self._paused.append(socket)
        if self._shard.has_urgent_news:
            self._tell_soon()

    def closed(self, link: int) -> None:
        if self._sockets.pop(link, None):
            self._shard.note_closed(link)
            self._tell_soon()

    # What the shard calls.

    def admit(self, link: int) -> None:
        self._sockets[link].admit()

    def refuse(self, refusal: Refuse) -> None:
        self._sockets.pop(refusal.link).refuse(refusal)

    def send(self, link: int, messages: Sequence[bytes]) -> None:
        self._sockets[link].send(messages)

    def close(self, link: int) -> None:
        self._sockets.pop(link).transport.close()

    def _tell_soon(self) -> None:
        if self._telling is None:
            delay_s = max(self._told_s + _BETWEEN_BATCHES_S - time.monotonic(), 0)
            self._telling = asyncio.get_running_loop().call_later(delay_s, self._tell_now)

    def _tell_now(self) -> None:
        self._telling, self._told_s = None, time.monotonic()
        if self._may_tell():
            self._tell(self._shard.take_news(time.monotonic()))
        if self._shard.has_urgent_news:
            self._tell_soon()
            return
        self._unsent_bytes, paused, self._paused = 0, self._paused, []
        for socket in paused:
            if not socket.transport.is_closing():
                socket.transport.resume_reading()

    def _poll_soon(self) -> None:
        if self._polling is None and (delay_s := self._shard.next_due_s - time.monotonic()) < HEARTBEAT_S:
            self._polling = asyncio.get_running_loop().call_later(max(delay_s, _BETWEEN_POLLS_S), self._poll)

    def _poll(self) -> None:
        self._polling = None
        self._shard.run_timers(time.monotonic())
        self._poll_soon()
