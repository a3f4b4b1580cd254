"""Starts and talks to an SQLite writer process. Every wait for that process has a deadline."""

import asyncio
import socket
import subprocess
import sys
import threading
from typing import Self

from packhorse.master.threads import in_thread
from packhorse.model.change import Batch
from packhorse.store import writer

# Giving up too soon costs little, since a thread then commits instead.
_START_S = 15.0
_ANSWER_S = 2.0
_EXIT_S = 5.0


class WriterError(Exception):
    """The process cannot be used any more. The message is a clause that says why."""


class WriterProcess:
    """The master's handle on a child process that runs `packhorse.store.writer`."""

    def __init__(
        self, process: subprocess.Popen[bytes], link: tuple[asyncio.StreamReader, asyncio.StreamWriter]
    ) -> None:
        self._process = process
        (self._answers, self._requests) = link
        self._reaper = threading.Thread(target=process.wait, daemon=True)
        self._reaper.start()

    @classmethod
    async def start(cls, file: str) -> Self:
        """Start a process, and return once it is ready. Raise OSError or WriterError if that fails."""
        ours, theirs = socket.socketpair()

        def spawn() -> subprocess.Popen[bytes]:
            # In its own process group, the child gets no Ctrl-C from the terminal. It stays in the master's session, so
            # the kernel sends it SIGHUP if the master dies while the child is stopped. That frees SQLite's write lock.
            with theirs:
                command = [sys.executable, "-P", "-m", writer.__name__, file]
                return subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)

        link = await asyncio.open_connection(sock=ours)
        try:
            started = cls(await in_thread(spawn), link)
        except BaseException:
            link[1].close()
            raise
        await started._await_done(_START_S)
        return started

    async def commit(self, batch: Batch) -> None:
        """Commit a batch.

        After a WriterError, the process has been killed, and the batch may or may not be committed.
        """
        self._requests.write(writer.framed(batch))
        await self._await_done(_ANSWER_S)

    def kill(self) -> None:
        """Kill the process.

        SQLite rolls back an unfinished transaction, and no gentler signal ends a stopped process.
        """
        self._requests.close()
        self._process.kill()

    async def _await_done(self, within_s: float) -> None:
        try:
            async with asyncio.timeout(within_s):
                answer = await self._answers.read(1)
            if answer == writer.DONE:
                return
            reason = "could not commit" if answer else "has gone"
        except TimeoutError:
            reason = f"has not answered for {within_s:g} s, and was killed"
        except OSError:
            reason = "has gone"
        except asyncio.CancelledError:  # A late answer would be mistaken for the answer to the next batch.
            self.kill()
            raise
        self.kill()
        await in_thread(self._reaper.join, _EXIT_S)  # Until it exits, the process may hold SQLite's write lock.
        raise WriterError(reason)
