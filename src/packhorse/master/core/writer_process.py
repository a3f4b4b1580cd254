"""The master's end of an SQLite writer process. Every wait on that process has a deadline."""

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
_START_S, _ANSWER_S, _EXIT_S = 15.0, 2.0, 5.0


class WriterError(Exception):
    """The process is of no more use. The message is a clause that says why."""


class WriterProcess:
    def __init__(
        self, process: subprocess.Popen[bytes], link: tuple[asyncio.StreamReader, asyncio.StreamWriter]
    ) -> None:
        self._process, (self._answers, self._requests) = process, link
        self._reaper = threading.Thread(target=process.wait, daemon=True)
        self._reaper.start()

    @classmethod
    async def start(cls, file: str) -> Self:
        """Returns once it is ready. Raises OSError or WriterError."""
        ours, theirs = socket.socketpair()

        def spawn() -> subprocess.Popen[bytes]:
            # In a group of its own it gets no Ctrl-C from the terminal. It stays in the master's session, because the
            # kernel then sends it SIGHUP if the master dies while it is stopped, and so frees SQLite's write lock.
            with theirs:
                command = [sys.executable, "-P", "-m", writer.__name__, file]
                return subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)

        link = await asyncio.open_connection(sock=ours)
        try:
            started = cls(await in_thread(spawn), link)
        except BaseException:
            link[1].close()
            raise
        await started._hear_done(_START_S)
        return started

    async def commit(self, batch: Batch) -> None:
        """After a WriterError the batch may or may not be in the database, and the process has let go of it."""
        self._requests.write(writer.framed(batch))
        await self._hear_done(_ANSWER_S)

    def kill(self) -> None:
        """SQLite undoes a transaction that is cut short. Nothing gentler ends a process that is stopped."""
        self._requests.close()
        self._process.kill()

    async def _hear_done(self, within_s: float) -> None:
        try:
            async with asyncio.timeout(within_s):
                answer = await self._answers.read(1)
            if answer == writer.DONE:
                return
            trouble = "could not commit" if answer else "has gone"
        except TimeoutError:
            trouble = f"has not answered for {within_s:g} s, and was killed"
        except OSError:
            trouble = "has gone"
        except asyncio.CancelledError:  # an answer may yet come, and would be taken for the next batch's
            self.kill()
            raise
        self.kill()
        await in_thread(self._reaper.join, _EXIT_S)  # until then it may hold SQLite's write lock
        raise WriterError(trouble)
