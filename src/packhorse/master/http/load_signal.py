"""Marks replies while the event loop is busy, so that clients which only watch can poll less often."""

import asyncio
import time
from typing import Any

from packhorse.master.http.asgi import App, Receive, Scope, Send
from packhorse.wire.api import BUSY_HEADER

_EVERY_S = 0.5
_BUSY_CORES = 0.5  # An idle cell of 10,000 machines uses about half of this.


class LoadSignal:
    """Measures the CPU use of the event loop's thread."""

    def __init__(self) -> None:
        self._is_busy = False
        self._last = (time.monotonic(), time.thread_time())

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            self.note(time.monotonic(), time.thread_time())

    def note(self, now_s: float, cpu_s: float) -> None:
        then_s, cpu_then_s = self._last
        self._is_busy = cpu_s - cpu_then_s > _BUSY_CORES * (now_s - then_s)
        self._last = (now_s, cpu_s)

    def wrap(self, app: App) -> App:
        """Wrap an app so that its replies carry the busy header while the loop is busy."""

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_marked(message: Any) -> None:
                if self._is_busy and message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (BUSY_HEADER.lower().encode(), b"1")]
                await send(message)

            await app(scope, receive, send_marked)

        return serve
