"""Runs a command in the environment of a process task, on pipes or on a terminal."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import termios

import msgspec

from packhorse.drivers.linux.priority import USUAL, ProcessPriority, rank_processes
from packhorse.drivers.process.keeper_link import SCRIPT, RunRequest
from packhorse.drivers.sandbox import Output

_CHUNK_BYTES = 65_536
_FINAL_OUTPUT_S = 0.2  # how long to wait for output after the exit, since children may hold the pipes open


class ProcessSession:
    """The `CommandSession` of the process driver."""

    def __init__(self, process: asyncio.subprocess.Process, stdin: int, outputs: dict[int, bool]) -> None:
        self._process = process
        self._stdin = stdin
        self._outputs = outputs  # by descriptor: whether it is standard error
        self._exited = asyncio.ensure_future(process.wait())
        self._open = {stdin, *outputs}
        for each in self._open:
            os.set_blocking(each, False)

    @classmethod
    async def open(cls, request: RunRequest, rank: ProcessPriority, *, with_terminal: bool) -> "ProcessSession":
        """Start the command. The request holds secrets, so it is passed through a socket and not as arguments."""
        if with_terminal:
            ours, theirs = os.openpty()
            stdin = ours
            outputs = {ours: False}
            streams = [theirs] * 3
        else:
            (its_in, stdin) = os.pipe()
            (out, its_out) = os.pipe()
            (errors, its_errors) = os.pipe()
            outputs, streams = {out: False, errors: True}, [its_in, its_out, its_errors]
        sender, receiver = socket.socketpair()
        with sender, contextlib.ExitStack() as on_failure:
            for each in {stdin, *outputs}:
                on_failure.callback(os.close, each)
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", "-X", "utf8", SCRIPT, "--once", str(receiver.fileno())),
                    stdin=streams[0],
                    stdout=streams[1],
                    stderr=streams[2],
                    pass_fds=[receiver.fileno()],
                    start_new_session=True,
                )
            finally:
                for each in (*set(streams), receiver.detach()):
                    os.close(each)
            if rank != USUAL:  # while it still waits for the request
                rank_processes(lambda: [process.pid], rank)
            sender.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(sender, msgspec.json.encode(request))
            on_failure.pop_all()
        return cls(process, stdin, outputs)

    async def read(self) -> Output | None:
        while self._outputs:
            for descriptor, is_error in list(self._outputs.items()):
                try:
                    if data := os.read(descriptor, _CHUNK_BYTES):
                        await asyncio.sleep(0)
                        return Output(data, is_error)
                except BlockingIOError:
                    continue
                except OSError:  # a terminal raises this when its other end has closed
                    pass
                del self._outputs[descriptor]
            if self._outputs and not await self._ready(list(self._outputs), writing=False):
                break
        return None

    async def write(self, data: bytes) -> None:
        while data and self._stdin in self._open:
            try:
                data = data[os.write(self._stdin, data) :]
            except BlockingIOError:
                if not await self._ready([self._stdin], writing=True):
                    return

    async def end_input(self) -> None:
        if self._stdin in self._open and os.isatty(self._stdin):
            await self.write(b"\x04")
        elif self._stdin in self._open:
            self._open.remove(self._stdin)
            os.close(self._stdin)

    async def resize(self, rows: int, columns: int) -> None:
        if self._stdin in self._open and os.isatty(self._stdin):
            termios.tcsetwinsize(self._stdin, (rows, columns))

    async def wait(self) -> int:
        code = await asyncio.shield(self._exited)
        return code if code >= 0 else 128 - code

    async def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._outputs = {}
        while self._open:
            asyncio.get_running_loop().remove_reader(descriptor := self._open.pop())
            asyncio.get_running_loop().remove_writer(descriptor)
            os.close(descriptor)

    async def _ready(self, descriptors: list[int], *, writing: bool) -> bool:
        """Wait until a descriptor is ready. Return False if the command has ended and none became ready."""
        loop, ready = asyncio.get_running_loop(), asyncio.Future[int]()
        add, remove = (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
        for each in descriptors:
            add(each, lambda: None if ready.done() else ready.set_result(0))
        try:
            await asyncio.wait([ready, self._exited], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([ready], timeout=_FINAL_OUTPUT_S)
            return ready.done()
        finally:
            for each in self._open.intersection(descriptors):
                remove(each)
