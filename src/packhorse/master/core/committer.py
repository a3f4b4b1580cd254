"""Has batches committed without holding up the loop: on a thread, or in a writer process while requests come fast.

A thread needs the interpreter's lock back after each statement, which makes a small commit several times slower
while the loop is busy. A process costs memory, so a cell has one only for as long as that matters. A commit can be
repeated safely, so whatever goes wrong with the process, the thread tries again and has the last word.
"""

import asyncio
import logging
import time

from packhorse import background
from packhorse.logbook import event
from packhorse.master.core.writer_process import WriterError, WriterProcess
from packhorse.master.encoding import batch_without_numpy
from packhorse.master.threads import in_thread
from packhorse.model.change import Batch
from packhorse.store.store import Store

log = logging.getLogger(__name__)

_BUSY_REQUESTS, _WITHIN_S = 200, 2.0
_SMALL_CHANGES = 1000
_IDLE_S = 300.0  # after this long without being busy, the process goes
_REST_S = 60.0  # after one has failed


class Committer:
    def __init__(self, store: Store) -> None:
        self._store, self._file = store, None if store.shared else store.engine.url.database
        self._process: WriterProcess | None = None  # while it is ready for a batch
        self._keeping: asyncio.Future[None] | None = None
        self._turn = asyncio.Lock()  # so that the process is not dismissed in the middle of a commit
        self._requests, self._counted_since_s, self._busy_at_s = 0, 0.0, 0.0

    async def commit(self, batch: Batch) -> None:
        if not (len(batch.changes) <= _SMALL_CHANGES and await self._commit_by_process(batch)):
            await in_thread(lambda: self._store.commit(batch_without_numpy(batch)))

    async def _commit_by_process(self, batch: Batch) -> bool:
        async with self._turn:
            if (process := self._process) is None:
                return False
            try:
                await process.commit(batch_without_numpy(batch))
            except WriterError as error:
                self._process = None
                _say_gone(error)
                return False
            except asyncio.CancelledError:
                self._process = None
                raise
            return True

    def note_request(self) -> None:
        """For a change."""
        now_s = time.monotonic()
        if now_s - self._counted_since_s > _WITHIN_S:
            self._requests, self._counted_since_s = 0, now_s
        self._requests += 1
        if self._requests >= _BUSY_REQUESTS:
            self._busy_at_s = now_s
            if self._file and (self._keeping is None or self._keeping.done()):
                self._keeping = background.start("keeping a writer process", self._keep_a_process(self._file))

    async def _keep_a_process(self, file: str) -> None:
        try:
            self._process = process = await WriterProcess.start(file)
        except OSError as error:
            log.warning("cannot start a writer process: %s", error, extra=event("writer.failed"))
        except WriterError as error:
            _say_gone(error)
        else:
            try:
                while self._process and time.monotonic() - self._busy_at_s < _IDLE_S:
                    await asyncio.sleep(_WITHIN_S)
                async with self._turn:
                    if self._process:
                        return
            finally:
                self._process = None
                process.kill()
        await asyncio.sleep(_REST_S)


def _say_gone(error: WriterError) -> None:
    log.warning("the writer process %s; a thread commits instead", error, extra=event("writer.gone"))
