"""Serves `packhorse exec`. The master pulls each command's output in pages, so a slow reader delays no other."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping

from packhorse import background
from packhorse.drivers.attempt import Attempt
from packhorse.drivers.sandbox import CommandSession
from packhorse.wire import link as wire

MOST_SESSIONS = 64
_ABANDONED_S = 60.0
_BUFFERED_BYTES = wire.MAX_LOG_CHUNK_BYTES


class _BufferedSession:
    """One command, with the output that has not been read yet.

    Reading from the command pauses when the buffer is full.
    """

    def __init__(self, session: CommandSession, assignment: int) -> None:
        self.session = session
        self.assignment = assignment
        self.output = bytearray()
        self.errors = bytearray()
        self.news = asyncio.Event()
        self.room = asyncio.Event()
        self.pumping = background.start("reading a command's output", self._pump())
        self.pumping.add_done_callback(lambda _: self.news.set())
        self.writing: asyncio.Future[None] | None = None
        self.timer: asyncio.TimerHandle | None = None

    async def _pump(self) -> int:
        try:
            while chunk := await self.session.read():
                (self.errors if chunk.is_error else self.output).extend(chunk.data)
                self.news.set()
                if len(self.output) + len(self.errors) >= _BUFFERED_BYTES:
                    self.room.clear()
                    await self.room.wait()
            return await self.session.wait()
        finally:
            await self.session.close()


class ExecSessions:
    """The open exec sessions of one agent. A session that nobody reads for a minute is ended."""

    def __init__(self, attempts: Mapping[int, Attempt]) -> None:
        self._attempts = attempts
        self._open = dict[str, _BufferedSession]()

    async def answer(self, asked: wire.ExecRequest) -> wire.ExecReply:
        try:
            if isinstance(asked, wire.ExecOpen):
                return await self._begin(asked)
            if (found := self._open.get(asked.session)) is None or found.assignment != asked.assignment:
                return wire.ExecReply(asked.request, error="the command is over, or its agent has restarted")
            if isinstance(asked, wire.ExecRead):
                return await self._read(found, asked)
            if isinstance(asked, wire.ExecWrite):
                return await self._write(found, asked)
            self._end(asked.session)
            return wire.ExecReply(asked.request)
        except OSError as error:
            return wire.ExecReply(asked.request, error=str(error))

    async def _begin(self, asked: wire.ExecOpen) -> wire.ExecReply:
        attempt = self._attempts.get(asked.assignment)
        if attempt is None or (part := attempt.running_part(asked.part)) is None:
            return wire.ExecReply(asked.request, error=f"its part {asked.part} is not running")
        if len(self._open) >= MOST_SESSIONS:
            return wire.ExecReply(asked.request, error=f"its machine runs {MOST_SESSIONS} such commands already")
        session = await attempt.sandbox.run_command(part, asked.command, asked.terminal)
        name = secrets.token_hex(16)
        self._open[name] = _BufferedSession(session, asked.assignment)
        self._keep_alive(name)
        if asked.size:
            with contextlib.suppress(OSError):  # it has ended already
                await session.resize(*asked.size)
        return wire.ExecReply(asked.request, session=name)

    async def _read(self, found: _BufferedSession, asked: wire.ExecRead) -> wire.ExecReply:
        self._keep_alive(asked.session)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wire.EXEC_WAIT_S):
                await found.news.wait()
        reply = wire.ExecReply(asked.request, output=bytes(found.output), errors=bytes(found.errors))
        del found.output[:], found.errors[:]
        found.room.set()
        if found.pumping.done() and not found.pumping.cancelled():
            self._end(asked.session)
            reply.code = found.pumping.result()
        else:
            found.news.clear()
        return reply

    async def _write(self, found: _BufferedSession, asked: wire.ExecWrite) -> wire.ExecReply:
        """Pass input to the command. If earlier input is still being written, tell the caller to send it again."""
        if found.writing and not (await asyncio.wait([found.writing], timeout=wire.EXEC_WAIT_S))[0]:
            return wire.ExecReply(asked.request, busy=True)
        found.writing = background.start("writing a command's input", _pass_on(found.session, asked))
        return wire.ExecReply(asked.request)

    def _keep_alive(self, name: str) -> None:
        found = self._open[name]
        if found.timer:
            found.timer.cancel()
        found.timer = asyncio.get_running_loop().call_later(_ABANDONED_S, self._end, name)

    def _end(self, name: str) -> None:
        if found := self._open.pop(name, None):
            for pending in (found.timer, found.pumping, found.writing):
                if pending:
                    pending.cancel()


async def _pass_on(session: CommandSession, asked: wire.ExecWrite) -> None:
    with contextlib.suppress(OSError):  # the command has closed its input
        if asked.size:
            await session.resize(*asked.size)
        if asked.data:
            await session.write(asked.data)
        if asked.end:
            await session.end_input()
