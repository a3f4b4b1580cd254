"""Says in each reply whether the loop is busy, so that those who only watch can give way to the work."""

import asyncio
import time
from typing import Any

from packhorse.master.http.asgi import App, Receive, Scope, Send
from packhorse.wire.api import BUSY_HEADER

_EVERY_S = 0.5
_BUSY_CORES = 0.5  # an idle cell of 10,000 machines takes about half of this


class LoadSignal:
    def __init__(self) -> None:
        self._is_busy, self._last = False, (time.monotonic(), time.thread_time())

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            self.note(time.monotonic(), time.thread_time())

    def note(self, now_s: float, cpu_s: float) -> None:
        then_s, cpu_then_s = self._last
        self._is_busy, self._last = cpu_s - cpu_then_s > _BUSY_CORES * (now_s - then_s), (now_s, cpu_s)

    def told_by(self, app: App) -> App:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def tell(message: Any) -> None:
                if self._is_busy and message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (BUSY_HEADER.lower().encode(), b"1")]
                await send(message)

            await app(scope, receive, tell)

        return serve
