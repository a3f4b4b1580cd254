"""Starts verifications, each in a process of its own, and passes on what they say."""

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

_AT_ONCE = 2  # each holds a copy of the cell


class ReplayRunner:
    def __init__(self, leader: Leader, database: Database) -> None:
        self._leader, self._database, self._turns = leader, database, asyncio.Semaphore(_AT_ONCE)

    def start(self, caller: Credential, asked: replay_program.ReplayRequest) -> AsyncIterator[bytes]:
        if self._turns.locked():
            raise BusyError(f"{_AT_ONCE} verifications are running already; try again when one has ended", 30)
        return self._lines(caller, asked)

    async def _lines(self, caller: Credential, asked: replay_program.ReplayRequest) -> AsyncIterator[bytes]:
        """Empty ones keep the connection alive. The process ends when the caller hangs up."""
        async with self._turns:
            command, pipe = (sys.executable, "-P", "-m", replay_program.__name__), asyncio.subprocess.PIPE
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
                    trouble = f"the verification's process ended with status {status}; see the master's log"
                    yield b"\n" + msgspec.json.encode(api.Verification(error=trouble)) + b"\n"
            except (LeaderUnavailableError, HttpError) as error:
                yield msgspec.json.encode(api.Verification(error=str(error))) + b"\n"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
