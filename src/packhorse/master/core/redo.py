"""Repeats the commits that PostgreSQL has lost by failing over to a replica that was behind.

The leader keeps its latest batches in memory, even after it has stepped down because the database was away. Each commit
names its epoch and the revision that it follows. So a batch is repeated only if the database holds an earlier revision
of the same term.
"""

import logging
import threading
from collections import deque
from contextlib import suppress

from packhorse.logbook import event
from packhorse.model.change import Batch, Counters
from packhorse.model.leader_lease import LeaderLease
from packhorse.model.quantities import MIB, count
from packhorse.store import committing
from packhorse.store.database import DeposedError, Engine, StoreError
from packhorse.store.store import Store

_MOST_BYTES = 32 * MIB
_KEPT_S = 300.0
# Agents still run the lost assignments, and would mistake a new assignment with the same id for the old one.
_IDS_SKIPPED = 10**7

log = logging.getLogger(__name__)


class RedoingStore(Store):
    """A store that repeats lost commits.

    It checks whenever its master renews, reads or gives up the lease. The master tells it to `keep` each batch that has
    been committed, and to `redo` when a commit finds that earlier ones are missing.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._batches = deque[tuple[Counters, bytes]]()  # encoded
        self._size_bytes = 0
        self._holder = ""
        self._latest_revision = 0  # the latest that this master has committed or followed
        self._lock = threading.Lock()

    def lease(self) -> LeaderLease:
        with suppress(DeposedError):
            self.redo()
        return super().lease()

    def renew(self, epoch: int) -> None:
        super().renew(epoch)
        self.redo()

    def resign(self, epoch: int) -> None:
        with suppress(StoreError):
            self.redo()
        super().resign(epoch)

    def batches_after(self, revision: int) -> list[Batch] | None:
        self._latest_revision = max(self._latest_revision, revision)
        return super().batches_after(revision)

    def claim(self, holder: str, seen: LeaderLease | None = None, salt: int | None = None) -> Counters | None:
        if (counters := super().claim(holder, seen, salt)) is None:
            return None
        if (lost := self._latest_revision - counters.revision) > 0:
            log.error(
                "the database has lost %s for good, and whatever they acknowledged; make its replication synchronous",
                count(lost, "commit"),
                extra=event("database.lost_commits", commits=lost),
            )
            counters.assignment += _IDS_SKIPPED
        with self._lock:
            self._holder = holder
            self._latest_revision = counters.revision
            self._forget()
        return counters

    def keep(self, counters: Counters, encoded: bytes) -> None:
        """This runs on the event loop, so it does not wait for the lock, which a repair holds."""
        batches = self._batches
        self._latest_revision = counters.revision
        batches.append((counters, encoded))
        self._size_bytes += len(encoded)
        while (
            not self._lock.locked()
            and batches
            and (self._size_bytes > _MOST_BYTES or counters.time_s - batches[0][0].time_s > _KEPT_S)
        ):
            self._size_bytes -= len(batches.popleft()[1])

    def _forget(self) -> None:
        self._batches = deque()
        self._size_bytes = 0

    def redo(self) -> None:
        if not self._batches:
            return
        before = self._latest_revision
        if (stored := self.position()).revision >= before and stored.holder == self._holder:
            return  # Nothing is lost. This usual case takes no lock, so it delays no commit.
        with self._lock:
            stored = self.position()
            lost = [
                committing.decode(each)
                for counters, each in self._batches.copy()
                if counters.revision > stored.revision
            ]
            if stored.holder != self._holder:
                self._forget()
            elif lost and (lost[0].counters.epoch, lost[0].counters.revision) == (stored.epoch, stored.revision + 1):
                for batch in lost:
                    super().renew(stored.epoch)  # This keeps a standby from taking over halfway.
                    self.commit(batch)
                log.warning(
                    "the database had lost %s, which this master has made again; make its replication synchronous",
                    count(len(lost), "commit"),
                    extra=event("database.repaired", commits=len(lost)),
                )
