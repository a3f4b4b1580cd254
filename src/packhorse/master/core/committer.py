"""Commits the leader's batches, one at a time, in the writer process.

Every batch takes one path: it is encoded, and `store/committing.py` decodes and commits it. That runs on a thread of
the master's own process only while there is no writer process. A small, quiet cell has none, because it would gain
nothing for the memory of a second interpreter.

A commit is safe to repeat. So when the process dies or freezes, the same batch is committed again without it.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from packhorse.logbook import event
from packhorse.master.core.databases import Database
from packhorse.master.core.redo import RedoingStore
from packhorse.master.processes import writer
from packhorse.master.processes.channel import WRITER_PATIENCE_S
from packhorse.master.processes.child import Child, restart_pause_s
from packhorse.master.threads import in_thread
from packhorse.model.change import Batch
from packhorse.store import committing
from packhorse.store.database import LostCommitsError
from packhorse.store.store import Store

_LOOK_EVERY_S, _LOOKS_REMEMBERED = 0.5, 4
_BUSY_SHARE = 0.25  # of the time, spent in commits
_OUTCOME = msgspec.msgpack.Decoder(writer.Outcome)

log = logging.getLogger(__name__)


class Committer:
    """Sends each batch to the writer, and keeps a writer process running."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._process: Child | None = None
        self._answer: asyncio.Future[bytes | None] | None = None  # it is None if the process ends first
        self._busy_s = 0.0

    async def commit(self, batch: Batch) -> None:
        encoded, began_s = committing.encode(batch), time.monotonic()
        try:
            await self._write(encoded)
        except LostCommitsError:
            if not isinstance(self._store, RedoingStore):
                raise
            await in_thread(self._store.redo)
            await self._write(encoded)
        if isinstance(self._store, RedoingStore):
            self._store.keep(batch.counters, encoded)
        self._busy_s += time.monotonic() - began_s

    async def keep_a_process(self, database: Database, is_wanted: Callable[[], bool]) -> None:
        """Start the writer process once it is wanted or commits keep the thread busy, and again whenever it ends."""
        while not (is_wanted() or self._busy_s > _BUSY_SHARE * _LOOKS_REMEMBERED * _LOOK_EVERY_S):
            self._busy_s *= 1 - 1 / _LOOKS_REMEMBERED
            await asyncio.sleep(_LOOK_EVERY_S)
        target = writer.Target(file=str(database)) if isinstance(database, Path) else writer.Target(url=database)
        pause_s = 0.0
        while True:
            began_s, reason = time.monotonic(), await self._run_a_process(target)
            log.warning("the writer process %s; starting another", reason, extra=event("writer.gone"))
            await asyncio.sleep(pause_s := restart_pause_s(pause_s, time.monotonic() - began_s))

    async def _run_a_process(self, target: writer.Target) -> str:
        self._process = process = Child(self._take_answer, WRITER_PATIENCE_S)
        try:
            await process.start(writer.__name__)
            process.send(msgspec.msgpack.encode(target))
            return await process.wait()
        finally:
            process.kill("is no longer needed")
            self._process = None
            self._take_answer(None)

    async def _write(self, encoded: bytes) -> None:
        if (process := self._process) and process.is_ready:
            self._answer = asyncio.get_running_loop().create_future()
            process.send(encoded)
            try:
                answer = await self._answer
            except asyncio.CancelledError:  # A late answer would be mistaken for the answer to the next batch.
                process.kill("was killed in the middle of a commit, as the term has ended")
                raise
            if answer is not None:
                return _OUTCOME.decode(answer).check()
        return await in_thread(lambda: self._store.commit(committing.decode(encoded)))

    def _take_answer(self, answer: bytes | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)
