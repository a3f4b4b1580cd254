"""Copies a container's output into its part's log, which outlives the container.

Both engines drop lines when their log is followed, but not when a client is attached. So the agent attaches before the
container starts, and reads the engine's log only to fill a gap for which the agent or the engine was down.
"""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from packhorse import background
from packhorse.drivers.containers.engine import EngineClient, EngineError, Frames
from packhorse.drivers.keeper import Log
from packhorse.drivers.sandbox import Output

_CHUNK_BYTES = 2**18
_LAG_S = 0.05  # an engine may stamp a line this long after it has passed it on
_FINAL_OUTPUT_S = 5.0
_COPYING = "copying a container's output"


class OutputCopy:
    """Copies the output of one container."""

    def __init__(self, engine: EngineClient, container: str, directory: Path) -> None:
        self._engine = engine
        self._container = container
        self._directory = directory
        self._mark = directory / "copied"  # the modification time of this file says how far the output has been copied
        self._log: Log | None = None
        self._copying: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def from_the_start(self) -> None:
        self._mark.touch()
        self._note_copied(time.time_ns())
        self._copying = background.start(_COPYING, self._copy(*await self._attach()))

    async def resume(self, *, running: bool) -> None:
        """Attach again after an interruption, and copy the output that was missed."""
        if self._copying and not self._copying.done():
            return
        with contextlib.ExitStack() as on_failure, contextlib.suppress(EngineError):
            streams = None
            if running:
                with contextlib.suppress(EngineError):  # it may have ended just now
                    streams = await self._attach()
                    on_failure.callback(streams[1].close)
            await self._fill_gap(time.time_ns())
            if streams:
                self._copying = background.start(_COPYING, self._copy(*streams))
                on_failure.pop_all()

    async def finish(self) -> None:
        """Wait briefly for the last output of a container that has ended, and close the log."""
        if self._copying:
            await asyncio.wait([self._copying], timeout=_FINAL_OUTPUT_S)
        self.close()

    def close(self) -> None:
        for pending in (self._copying, self._timer):
            if pending:
                pending.cancel()
        if self._log:
            self._log.close()
            self._log = None

    def _write(self, outputs: list[Output]) -> None:
        with contextlib.suppress(OSError):  # on a full disk, losing output is better than losing the task
            self._log = self._log or Log(str(self._directory))
            self._log.write(b"".join(each.data for each in outputs))

    async def _attach(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await self._engine.hijack(f"/containers/{self._container}/attach?stream=1&stdout=1&stderr=1", {})

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        frames = Frames()
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(_CHUNK_BYTES):
                self._write(frames.feed(data))
                self._note_copied(time.time_ns())
                if self._timer:
                    self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_later(_LAG_S, lambda: self._note_copied(time.time_ns()))

    async def _fill_gap(self, until_ns: int) -> None:
        frames, since_ns = Frames(), self._mark.stat().st_mtime_ns if self._mark.exists() else 0
        span = {name: f"{ns // 10**9}.{ns % 10**9:09}" for name, ns in (("since", since_ns), ("until", until_ns))}
        path = f"/containers/{self._container}/logs"
        async with self._engine.stream("GET", path, quiet_s=60, headers=None, stdout=1, stderr=1, **span) as reply:
            async for data in reply.aiter_raw():
                self._write(frames.feed(data))
        self._note_copied(until_ns)

    def _note_copied(self, at_ns: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._mark, ns=(at_ns, at_ns))
