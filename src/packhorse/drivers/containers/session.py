"""Runs a command inside a running container."""

import asyncio
import contextlib
import os
import signal
from collections import deque

import psutil

from packhorse.drivers.containers.engine import EngineClient, EngineError, Frames, Json
from packhorse.drivers.containers.processes import locate
from packhorse.drivers.sandbox import CANNOT_START, Output

_DOCKER_EXEC_ERROR = b"OCI runtime exec failed: "  # Docker sends this as the command's output
_POLL_S = 0.05
_LONGEST_START_S = 30.0


class ContainerSession:
    """The `CommandSession` of the container driver."""

    def __init__(
        self,
        engine: EngineClient,
        path: str,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        *,
        with_terminal: bool,
    ) -> None:
        self._engine = engine
        self._path = path
        (self._reader, self._writer) = streams
        self._frames = None if with_terminal else Frames()
        self._unread = deque[Output]()
        self._ended = self._has_spoken = False

    @classmethod
    async def open(
        cls, engine: EngineClient, container: str, argv: list[str], terminal: str | None
    ) -> "ContainerSession":
        config = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True) | {"Tty": terminal is not None}
        more = {"Cmd": argv, "Env": [f"TERM={terminal}"] if terminal else []}
        path = "/exec/" + (await engine.call("POST", f"/containers/{container}/exec", config | more))["Id"]

        async def start() -> "ContainerSession":
            streams = await engine.hijack(f"{path}/start", {"Detach": False, "Tty": config["Tty"]})
            return cls(engine, path, streams, with_terminal=config["Tty"])

        starting = asyncio.create_task(start())
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:  # the engine starts the command anyway
            with contextlib.suppress(OSError):
                await (await starting).close()
            raise

    async def read(self) -> Output | None:
        with contextlib.suppress(ConnectionResetError):  # the command left some input unread
            while not self._unread and (data := await self._receive()):
                self._unread += self._frames.feed(data) if self._frames else [Output(data)]
        if not self._unread:
            return None
        output = self._unread.popleft()
        is_first = not self._has_spoken
        self._has_spoken = True
        if is_first and self._frames and output.data.startswith(_DOCKER_EXEC_ERROR):
            return Output(output.data, is_error=True)
        return output

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        async with self._engine.answering(None):
            await self._writer.drain()

    async def end_input(self) -> None:
        if self._frames:
            with contextlib.suppress(OSError):  # it has ended already
                self._writer.write_eof()
        else:  # on a terminal, Docker would hang up
            await self.write(b"\x04")

    async def resize(self, rows: int, columns: int) -> None:
        await self._engine.call("POST", f"{self._path}/resize", h=rows, w=columns)

    async def wait(self) -> int:
        try:
            while (state := await self._engine.call("GET", f"{self._path}/json"))["Running"]:
                await asyncio.sleep(_POLL_S)
        except EngineError as error:  # an engine forgets a container's commands with the container
            raise OSError("it was started, but its task ended before its exit code could be read") from error
        self._ended = True
        return CANNOT_START if state["ExitCode"] is None else int(state["ExitCode"])

    async def close(self) -> None:
        """Kill the command if the agent can see its process. No engine ends a command whose caller has disconnected."""
        with contextlib.closing(self._writer), contextlib.suppress(OSError, psutil.Error):
            if not self._ended and (state := await self._state_once_started())["Running"]:
                await asyncio.to_thread(_kill_if_inside, state["Pid"], state["ContainerID"])

    async def _receive(self) -> bytes:
        async with self._engine.answering(None):
            return await self._reader.read(65_536)

    async def _state_once_started(self) -> Json:
        """Wait until the command has a process id.

        Docker hands over its streams, and even output, before it knows the id.
        """
        async with asyncio.timeout(_LONGEST_START_S):
            while True:
                state: Json = await self._engine.call("GET", f"{self._path}/json")
                if state["Pid"] or state["ExitCode"] is not None:
                    return state
                await asyncio.sleep(_POLL_S)


def _kill_if_inside(engines_pid: int, container: str) -> None:
    if found := locate(engines_pid, container):
        for pid in (found.pid, *(child.pid for child in psutil.Process(found.pid).children(recursive=True))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
