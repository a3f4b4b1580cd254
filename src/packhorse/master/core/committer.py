"""Commits batches off the event loop, on a thread or in a separate writer process.

There are two paths because each was measured to be better under some load:

- A thread costs no memory, but it must get the GIL back after every SQL statement. While the event loop is busy with
  requests, that makes a small commit several times slower.
- A writer process has its own GIL, so its commits stay fast. It costs the memory of a second interpreter.

The thread is the default. A master on SQLite starts a writer process once 200 requests for changes arrive within 2 s,
and stops the process after 5 minutes without such a burst. While the process runs, it gets every batch of at most
1,000 changes. Larger batches, and all batches on PostgreSQL, go to a thread.

A commit is safe to repeat. So if the process fails in any way, a thread commits the same batch, and only the thread's
error reaches the caller. No new process starts for a minute after a failure.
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

_BUSY_REQUESTS = 200
_WITHIN_S = 2.0
_SMALL_CHANGES = 1000
_IDLE_S = 300.0  # The process is stopped after this long without a burst of requests.
_RESTART_DELAY_S = 60.0  # the wait before another process is started, after one has failed


class Committer:
    """Commits one batch at a time, and starts and stops the writer process."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._file = None if store.shared else store.engine.url.database
        self._process: WriterProcess | None = None  # set while the process is ready for a batch
        self._keeping: asyncio.Future[None] | None = None
        self._process_lock = asyncio.Lock()  # It keeps the process from being stopped in the middle of a commit.
        self._requests = 0
        self._counted_since_s = 0.0
        self._busy_at_s = 0.0

    async def commit(self, batch: Batch) -> None:
        if not (len(batch.changes) <= _SMALL_CHANGES and await self._commit_by_process(batch)):
            await in_thread(lambda: self._store.commit(batch_without_numpy(batch)))

    async def _commit_by_process(self, batch: Batch) -> bool:
        """Return whether the writer process committed the batch."""
        async with self._process_lock:
            if (process := self._process) is None:
                return False
            try:
                await process.commit(batch_without_numpy(batch))
            except WriterError as error:
                self._process = None
                _log_gone(error)
                return False
            except asyncio.CancelledError:
                self._process = None
                raise
            return True

    def note_request(self) -> None:
        """Count a request for a change, and start the writer process if such requests come fast."""
        now_s = time.monotonic()
        if now_s - self._counted_since_s > _WITHIN_S:
            self._requests = 0
            self._counted_since_s = now_s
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
            _log_gone(error)
        else:
            try:
                while self._process and time.monotonic() - self._busy_at_s < _IDLE_S:
                    await asyncio.sleep(_WITHIN_S)
                async with self._process_lock:
                    if self._process:
                        return
            finally:
                self._process = None
                process.kill()
        await asyncio.sleep(_RESTART_DELAY_S)


def _log_gone(error: WriterError) -> None:
    log.warning("the writer process %s; a thread commits instead", error, extra=event("writer.gone"))
