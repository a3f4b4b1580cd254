"""Takes checkpoints while this master leads, and exports and deletes old history if there is a retention limit."""

import asyncio
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from packhorse.cell.cell import Cell, checkpoint_of
from packhorse.files import SetupError, sync_directory, write_private
from packhorse.logbook import event
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.threads import in_thread
from packhorse.store import recording, retention
from packhorse.store.database import StoreError

_LOOK_EVERY_S = 60.0
_CHECKPOINT_EVERY_S = 86_400.0
# A checkpoint is due after this many decisions. The number grows with the cell, so checkpoints stay a small share.
_DECISIONS_BETWEEN = 100_000
_DECISIONS_FOR_EACH_TASK = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetentionPolicy:
    """How long history stays in the database, and the directory to which older history is exported."""

    keep_s: float
    exports: Path

    def __post_init__(self) -> None:
        """Check the directory now.

        Otherwise the first export would find the problem, a whole retention period later.
        """
        nearest = next(each for each in (self.exports, *self.exports.parents) if os.access(each, os.F_OK))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise SetupError(f"cannot export history to {self.exports}: the master cannot make files in {nearest}")


class Retention:
    """The background task that takes checkpoints and applies the retention policy."""

    def __init__(self, leader: Leader, limit: RetentionPolicy | None) -> None:
        self._leader = leader
        self._limit = limit
        # History is cut only at checkpoints, so a retention period needs several of them.
        self._every_s = min(_CHECKPOINT_EVERY_S, limit.keep_s / 4) if limit else _CHECKPOINT_EVERY_S

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(min(_LOOK_EVERY_S, self._every_s))
            try:
                await self._maintain()
                self._leader.metrics.record_trouble.set(0)
            except LeaderUnavailableError:
                pass
            except Exception as error:  # No failure here is a reason to stop the master.
                self._leader.metrics.record_trouble.set(1)
                is_a_bug = not isinstance(error, StoreError | OSError)
                log.error(
                    "cannot tend the history, so all of it is kept for now: %s",
                    error,
                    exc_info=is_a_bug,
                    extra=event("history.failed"),
                )

    async def _maintain(self) -> None:
        leader, store = self._leader, self._leader.store
        leader.check_lease()
        latest = (await in_thread(store.read, recording.checkpoint_marks))[-1]
        if self._is_due(leader.cell, latest):
            checkpoint = await leader.ask_at_commit(checkpoint_of)
            await in_thread(store.put_checkpoint, checkpoint)
        if limit := self._limit:
            files = retention.export_and_delete(store.engine, leader.wall_s - limit.keep_s, self._save, leader.wall_s)
            while await in_thread(next, files, None):
                await asyncio.sleep(0.05)  # SQLite has one writer at a time, so pause to let commits in.
                leader.check_lease()

    def _is_due(self, cell: Cell, latest: recording.RecordedCommit) -> bool:
        threshold = _DECISIONS_BETWEEN + _DECISIONS_FOR_EACH_TASK * len(cell.occupants.place_of)
        is_old = cell.counters.revision > latest.revision and self._leader.wall_s - latest.at >= self._every_s
        return is_old or cell.counters.decision - latest.decision > threshold

    def _save(self, name: str, content: bytes) -> None:
        assert self._limit, "nothing is exported without one"
        path = self._limit.exports / name
        for directory in reversed([each for each in path.parents if not each.exists()]):
            directory.mkdir(0o700)
            sync_directory(directory.parent)
        write_private(path, content)
