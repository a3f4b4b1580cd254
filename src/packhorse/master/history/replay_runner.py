"""Runs each verification in its own process, and streams that process's output."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from packhorse.master.core.databases import Database
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.history import replay_program
from packhorse.master.http.asgi import HttpError
from packhorse.master.http.authentication import check_still_valid
from packhorse.model.access import Credential
from packhorse.model.event import BusyError
from packhorse.wire import api

_AT_ONCE = 2  # Each process holds a copy of the cell.


class ReplayRunner:
    """Starts `replay_program` for callers, and limits how many copies run at once."""

    def __init__(self, leader: Leader, database: Database) -> None:
        self._leader = leader
        self._database = database
        self._running = asyncio.Semaphore(_AT_ONCE)

    def start(self, caller: Credential, asked: replay_program.ReplayRequest) -> AsyncIterator[bytes]:
        if self._running.locked():
            raise BusyError(f"{_AT_ONCE} verifications are running already; try again when one has ended", 30)
        return self._lines(caller, asked)

    async def _lines(self, caller: Credential, asked: replay_program.ReplayRequest) -> AsyncIterator[bytes]:
        """Yield the process's output, with empty lines as heartbeats.

        The process is killed if the caller disconnects.
        """
        async with self._running:
            command = (sys.executable, "-P", "-m", replay_program.__name__)
            pipe = asyncio.subprocess.PIPE
            child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=2**28)
            assert child.stdin
            assert child.stdout
            try:
                child.stdin.write(msgspec.json.encode((str(self._database), isinstance(self._database, Path), asked)))
                child.stdin.close()
                while not child.stdout.at_eof():
                    check_still_valid(self._leader, caller)
                    try:
                        async with asyncio.timeout(api.WATCH_PULSE_S):
                            line = await child.stdout.readline()
                    except TimeoutError:
                        line = b"\n"
                    yield line
                if status := await child.wait():
                    message = f"the verification's process ended with status {status}; see the master's log"
                    yield b"\n" + msgspec.json.encode(api.Verification(error=message)) + b"\n"
            except (LeaderUnavailableError, HttpError) as error:
                yield msgspec.json.encode(api.Verification(error=str(error))) + b"\n"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
